//! Loading plugins, their life cycle, their panics, and the conformance runner.

mod exported;

use std::{
    cell::Cell,
    fs,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use integration_tests::data::{assert_pattern, blank, bulk_worker, bytes, eventually, fill};
use tensorlane::{
    Builder, Code, DType, Device, DeviceId, Region, Result, Tcp, async_trait, block_on,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

struct Built {
    library: PathBuf,
    folder: tempfile::TempDir,
}

impl Built {
    fn new(source: &str, options: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (library, log) =
            (folder.path().join("libplugin.so"), format!("-DLOG={:?}", folder.path().join("log")));
        let mut cc = Command::new("cc");
        cc.current_dir(ROOT)
            .args(["-shared", "-fPIC", "-Iplugin-abi/include", &log, source])
            .args(options);
        assert!(cc.arg("-o").arg(&library).status().unwrap().success());
        Self { library, folder }
    }

    fn fixture(options: &[&str]) -> Self {
        Self::new("integration-tests/tests/plugins/fixture.c", options)
    }

    fn worker(&self, name: &str) -> Builder {
        // SAFETY: it is our own fixture.
        unsafe { bulk_worker(name).plugin(&self.library) }
    }

    fn log(&self) -> Vec<String> {
        fs::read_to_string(self.folder.path().join("log"))
            .unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect()
    }
}

#[test]
fn a_plugin_that_cannot_be_loaded_is_named_with_the_cause() {
    let assert_refused = |built: &Built, cause: &str| {
        let error = built.worker("a").start().unwrap_err().to_string();
        assert!(error.contains("libplugin.so") && error.contains(cause), "{error}");
    };
    let cases: [(_, _, &[&str]); 6] = [
        ("-Dtensorlane_plugin=other", "symbol `tensorlane_plugin`", &[]),
        ("-DABI=7", "version 7, and this is 1", &[]),
        ("-DSIZE=16", "size of 16", &[]),
        ("-DINIT=TL_FAILED_PRECONDITION", "init failed: the licence has run out", &["init"]),
        ("-DPOLL=0", "no `poll`", &["init", "destroy context"]),
        ("-DREPLACES=0", "already a copy function from CPU to CPU", &["init", "destroy context"]),
    ];
    for (option, cause, calls) in cases {
        let built = Built::fixture(&[option]);
        assert_refused(&built, cause);
        assert_eq!(built.log(), calls);
    }
    let built = Built::fixture(&[]);
    fs::write(&built.library, "not a library").unwrap();
    assert_refused(&built, "cannot load it");
    fs::remove_file(&built.library).unwrap();
    assert_refused(&built, "No such file");
}

#[test]
fn hooks_and_copy_functions_get_their_context_and_each_buffers_attributes() {
    const LEN: usize = 1 << 20;
    // A table from a later release is longer, and is accepted.
    let built = Built::fixture(&["-DSIZE=sizeof(tl_plugin)+64"]);
    let a = built.worker("a").start().unwrap();
    assert_eq!(built.log(), ["init"]);

    let source = a.empty(DType::U8, &[LEN], &DeviceId::CPU).unwrap();
    fill(&source, 1);
    let delivery = a.send("a", "k", &source).unwrap();
    assert_pattern(a.recv("a", "k").out(blank(LEN)).wait().unwrap(), LEN, 1);
    delivery.wait().unwrap();
    eventually(|| built.log().len() == 4);
    assert_eq!(
        built.log()[1..],
        ["start context", "copy context CPU flags=15,9 len=1048576 sync=1", "forget context"]
    );

    let halves = bytes(LEN, 2).buffer().clone();
    a.send(
        "a",
        "k",
        tensorlane::Tensor::from_buffer(halves, DType::U8, &[2, LEN / 2])
            .unwrap()
            .pages(0, [1, 0])
            .unwrap(),
    )
    .unwrap();
    let error = a
        .recv("a", "k")
        .out(tensorlane::Tensor::zeros(DType::U8, &[2, LEN / 2]).unwrap())
        .wait()
        .unwrap_err();
    assert_eq!((error.code(), error.message()), (Code::Unknown, "it takes one run"));

    a.recv("a", "k").mapped().wait().unwrap();

    block_on(a.close(None)).unwrap();
    drop(a);
    eventually(|| built.log().ends_with(&["stop context".into(), "destroy context".into()]));
}

#[test]
fn a_plugin_that_cannot_connect_loses_with_its_reason() {
    let built = Built::fixture(&[]);
    let [a, b] = ["a", "b"].map(|name| built.worker(name).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    assert_eq!(
        (&*route.transport, &*route.rejected[0].0, route.rejected[0].1.message()),
        ("shm", "fixture", "no fabric")
    );
}

#[tokio::test]
async fn safe_code_cannot_have_a_copy_function_write_where_it_must_not() {
    let built = Built::fixture(&[]);
    // SAFETY: it is our own fixture.
    let function =
        unsafe { plugin_abi::Plugin::load(&built.library) }.unwrap().copies.remove(0).function;
    let on_device = integration_tests::device::blank(64);
    for dst in
        [Region::destination(blank(8)), Region::source(blank(64)), Region::destination(on_device)]
    {
        let copy =
            function.copy(Region::source(blank(64)).unwrap(), dst.unwrap(), Default::default());
        assert_eq!(copy.await.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(built.log(), ["init"]);
}

#[test]
fn events_of_unknown_kinds_are_ignored() {
    assert_carries_a_value(&Built::new("integration-tests/tests/plugins/later.c", &[]));
}

#[test]
fn a_plugin_that_was_built_for_the_first_release_still_works() {
    assert_carries_a_value(&Built::new("integration-tests/tests/plugins/first.c", &[]));
}

fn assert_carries_a_value(built: &Built) {
    const LEN: usize = 1 << 20;
    let [a, b] = ["a", "b"].map(|name| built.worker(name).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    let delivery = a.send("b", "k", bytes(LEN, 1)).unwrap();
    assert_pattern(b.recv("a", "k").wait().unwrap(), LEN, 1);
    delivery.wait().unwrap();
    // Had it failed, another transport would have carried on.
    let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    assert_eq!(&*route.transport, "c-tcp");
}

/// TCP, which panics once in the method that `PANIC_IN` names.
struct Panicky<T>(T);

static PANIC_IN: Mutex<&str> = Mutex::new("");

fn pass(method: &str) {
    let mut planned = PANIC_IN.lock().unwrap();
    if *planned == method {
        *planned = "";
        drop(planned);
        panic!("in {method}");
    }
}

/// A program exports only one transport, so this stands for the one that a test loads.
struct Chosen(Arc<dyn Transport>);

thread_local!(static CHOSEN: Cell<Option<Arc<dyn Transport>>> = const { Cell::new(None) });

plugin_abi::export!({
    let chosen = CHOSEN.take().unwrap();
    if chosen.name() == "panicky" {
        pass("init");
    }
    Chosen(chosen)
});

/// `transport`, from the other side of the ABI.
fn load(transport: Arc<dyn Transport>) -> Result<Arc<dyn Transport>> {
    CHOSEN.set(Some(transport));
    // SAFETY: the entry point is the macro's.
    unsafe { plugin_abi::Plugin::from_entry(tensorlane_plugin) }.map(|it| it.transport.unwrap())
}

#[async_trait]
impl Transport for Chosen {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn probe(&self) -> Result<String> {
        self.0.probe()
    }

    fn is_costly_to_probe(&self) -> bool {
        self.0.is_costly_to_probe()
    }

    fn reaches(&self, device: &dyn Device) -> Result<()> {
        self.0.reaches(device)
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        self.0.connect(pairing).await
    }
}

#[async_trait]
impl Transport for Panicky<Tcp> {
    fn name(&self) -> &str {
        "panicky"
    }

    fn probe(&self) -> Result<String> {
        pass("probe");
        self.0.probe()
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        pass("connect");
        Ok(Arc::new(Panicky(self.0.connect(pairing).await?)))
    }
}

impl Link for Panicky<Arc<dyn Link>> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        pass("send");
        self.0.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        pass("recv");
        self.0.poll_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(Arc::new(Panicky(self.0.memory()?)))
    }
}

#[async_trait]
impl MemoryManager for Panicky<Arc<dyn MemoryManager>> {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        pass("expose");
        Ok(Box::new(PanickyExposure(self.0.expose(region).await?)))
    }

    async fn push(
        &self,
        descriptor: &[u8],
        offset: usize,
        src: Region,
        may_lend: bool,
    ) -> Result<Pushed> {
        pass("push");
        self.0.push(descriptor, offset, src, may_lend).await
    }
}

struct PanickyExposure(Box<dyn Exposure>);

#[async_trait]
impl Exposure for PanickyExposure {
    fn descriptor(&self) -> &[u8] {
        self.0.descriptor()
    }

    async fn filled(&mut self) -> Result<()> {
        self.0.filled().await
    }
}

impl Drop for PanickyExposure {
    fn drop(&mut self) {
        pass("release");
    }
}

#[test]
fn a_panic_in_an_exported_transport_never_crosses_the_boundary() {
    let load = || load(Arc::new(Panicky(Tcp::default())));
    for method in ["init", "probe", "connect", "send", "recv", "expose", "push", "release"] {
        *PANIC_IN.lock().unwrap() = method;
        let attempt = || {
            let start = |name| bulk_worker(name).transport(load()?).transports(["panicky"]).start();
            let (a, b) = (start("a")?, start("b")?);
            let (delivery, receive) =
                (a.send("b", "k", bytes(1 << 20, 1))?, b.recv("a", "k").start()?);
            a.add_peer("b", b.address())?;
            let received = receive.wait().map(|value| assert_pattern(value, 1 << 20, 1));
            delivery.cancel();
            received
        };
        match (method, attempt()) {
            // The link is replaced, and nothing is lost.
            ("send" | "recv" | "expose" | "push" | "release", outcome) => outcome.unwrap(),
            (_, outcome) => {
                assert!(outcome.unwrap_err().message().contains(&format!("panicked: in {method}")))
            }
        }
        eventually(|| PANIC_IN.lock().unwrap().is_empty());
    }
}

fn conformance(arguments: &[&str], plugins: &str) -> Command {
    let mut runner = Command::new(env!("CARGO_BIN_EXE_tensorlane-conformance"));
    runner.args(arguments).env("TENSORLANE_PLUGINS", plugins);
    runner
}

#[test]
fn a_set_user_id_program_loads_nothing_that_its_environment_names() {
    let privileged = Built::new("integration-tests/tests/plugins/privileged.c", &[]);
    for (preload, loads) in [(&privileged.library, false), (&PathBuf::new(), true)] {
        let fixture = Built::fixture(&[]);
        let arguments = ["--transport", "tcp", "--only", "dtype"];
        let mut runner = conformance(&arguments, fixture.library.to_str().unwrap());
        assert!(runner.env("LD_PRELOAD", preload).output().unwrap().status.success());
        assert_eq!(fixture.log().contains(&"init".into()), loads);
    }
}

#[test]
fn the_runner_says_how_each_case_ended() {
    let built = Built::new("examples/c-transport/plugin.c", &["-Wall", "-Wextra", "-Werror"]);
    let library = built.library.to_str().unwrap();
    let output = conformance(
        &["--transport", "c-tcp", "--json", "--shrink", "8", "--only", "_arrives"],
        library,
    )
    .output()
    .unwrap();
    let lines = String::from_utf8(output.stdout).unwrap();
    let results =
        lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let results: Vec<_> = results
        .map(|it| format!("{} {} {}", it["transport"], it["result"], it["reason"]))
        .collect();
    assert_eq!(
        results,
        [r#""c-tcp" "passed" null"#, r#""c-tcp" "skipped" "sizes are scaled down""#]
    );
    assert!(output.status.success());

    let fixture = Built::fixture(&[]);
    for (arguments, status, says) in [
        (&["--transport", "c-tcp"][..], 1, "no transport \"c-tcp\""),
        (
            &[
                "--transport",
                "fixture",
                "--plugin",
                fixture.library.to_str().unwrap(),
                "--only",
                "dtype",
            ],
            1,
            "no fabric",
        ),
        (&["--transport", "tcp", "--only", "no such case"], 2, "no case"),
    ] {
        let output = conformance(arguments, "").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(status) && text.contains(says), "{text}");
    }
}
