//! Local copy dispatch, as in TensorFlow's `CopyTensor::ViaDMA`, on simulated devices.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use integration_tests::{
    Accelerator,
    data::{assert_pattern, assert_same, blank, bytes, tensor},
    device::{self, SIM, Simulated},
};
use tensorlane::{
    Attributes, Buffer, Bundle, Code, Completion, Copier, CopyFunction, CopyOptions, DType, Device,
    DeviceId, DeviceType, Region, Registry, Result, Stream, Tensor, Value, async_trait,
};

const CPU: DeviceId = DeviceId::CPU;
const OTHER: DeviceId = DeviceId::new(DeviceType::new("OTHER"), 0);
const MIB: usize = 1 << 20;

/// What the functions and the allocators were asked.
#[derive(Default)]
struct Log {
    /// `FROM>TO` as each copy starts, and `/FROM>TO` as it ends.
    events: Mutex<Vec<String>>,
    options: Mutex<Vec<CopyOptions>>,
    /// Whose allocator each pinned buffer came from, and how many bytes of them are alive.
    pinned_by: Mutex<Vec<DeviceId>>,
    pinned: AtomicUsize,
    most_pinned: AtomicUsize,
}

struct Logged(Simulated, Arc<Log>);
struct Pinned(usize, Arc<Log>);

impl Drop for Pinned {
    fn drop(&mut self) {
        self.1.pinned.fetch_sub(self.0, SeqCst);
    }
}

impl Device for Logged {
    fn id(&self) -> DeviceId {
        self.0.0.clone()
    }

    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer> {
        let (buffer, log) = (self.0.allocate(len, attributes)?, &self.1);
        if attributes.pinned {
            log.pinned_by.lock().unwrap().push(self.id());
            log.most_pinned.fetch_max(log.pinned.fetch_add(len, SeqCst) + len, SeqCst);
            buffer.attachment(0, || Ok(Pinned(len, log.clone())))?;
        }
        Ok(buffer)
    }

    fn mark(&self, stream: Option<Stream>) -> Result<Completion> {
        self.0.mark(stream)
    }
}

#[async_trait]
impl CopyFunction for Logged {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        let [from, to] = [&src, &dst].map(|it| it.first_device().unwrap().0.device_type().clone());
        self.1.events.lock().unwrap().push(format!("{from}>{to}"));
        self.1.options.lock().unwrap().push(options);
        let copied = self.0.copy(src, dst, options).await;
        self.1.events.lock().unwrap().push(format!("/{from}>{to}"));
        copied
    }
}

impl Log {
    fn started(&self) -> Vec<String> {
        let events = std::mem::take(&mut *self.events.lock().unwrap());
        events.into_iter().filter(|it| !it.starts_with('/')).collect()
    }
}

/// Both types copy to and from the host, and only `SIM` to `SIM` has a function of its own.
fn copier() -> (Copier, Arc<Log>) {
    let (mut registry, log) = (Registry::new(), Arc::<Log>::default());
    let logged = |id| Arc::new(Logged(Simulated(id), log.clone()));
    for pair in [[CPU, SIM], [SIM, CPU], [SIM, SIM], [CPU, OTHER], [OTHER, CPU]] {
        let [src, dst] = pair.map(|it| it.device_type().clone());
        registry.register(src, dst, logged(SIM)).unwrap();
    }
    (Copier::new(Arc::new(registry), vec![logged(SIM), logged(OTHER)]), log)
}

/// Each test has streams of its own.
fn produced(len: usize, seed: u64, stream: u64) -> Tensor {
    device::upload_later(device::blank(len), &bytes(len, seed), device::stream(stream))
}

async fn moved(copier: &Copier, value: impl Into<Value>, to: &DeviceId) -> Result<Value> {
    copier.copy_to(&value.into(), to, Attributes::default(), CopyOptions::default()).await
}

#[tokio::test]
async fn each_of_the_four_cases_takes_its_own_way() {
    let ((copier, log), source) = (copier(), bytes(1000, 1));
    let shared = moved(&copier, &source, &CPU).await.unwrap().into_tensor().unwrap();
    assert!(shared.buffer().ptr_eq(source.buffer()) && log.started().is_empty());

    let mut value = Value::from(source);
    for (to, calls) in [
        (SIM, &["CPU>SIM"][..]),
        (SIM, &["SIM>SIM"]),
        (OTHER, &["SIM>CPU", "CPU>OTHER"]),
        (CPU, &["OTHER>CPU"]),
    ] {
        value = moved(&copier, value, &to).await.unwrap();
        assert_eq!(*value.tensors().next().unwrap().device(), to);
        assert_eq!(log.started(), calls);
    }
    assert_pattern(value, 1000, 1);
}

#[tokio::test]
async fn memory_that_is_on_host_counts_as_the_hosts() {
    let ((copier, log), source, options) = (copier(), bytes(1000, 1), CopyOptions::default());
    let mut on_host = Attributes::default();
    on_host.on_host = true;
    let kept = copier.copy_to(&(&source).into(), &SIM, on_host, options).await.unwrap();
    assert!(kept.into_tensor().unwrap().buffer().ptr_eq(source.buffer()));

    on_host.pinned = true;
    let pinned =
        copier.copy_to(&produced(1000, 2, 10).into(), &OTHER, on_host, options).await.unwrap();
    assert_pattern(&pinned, 1000, 2);
    moved(&copier, pinned, &SIM).await.unwrap();
    assert_eq!(log.started(), ["SIM>CPU", "CPU>SIM"]);
}

#[tokio::test]
async fn the_way_through_the_host_overlaps_its_legs_in_little_pinned_memory() {
    let ((copier, log), len) = (copier(), 21 * MIB + 5);
    let out = moved(&copier, produced(len, 1, 20), &OTHER).await.unwrap().into_tensor().unwrap();
    assert_pattern(device::download(&out), len, 1);

    let (mut under_way, mut overlapped) = (Vec::new(), false);
    for event in log.events.lock().unwrap().iter() {
        match event.strip_prefix('/') {
            Some(ended) => {
                drop(under_way.remove(under_way.iter().position(|it| it == ended).unwrap()))
            }
            None => under_way.push(event.clone()),
        }
        overlapped |=
            ["SIM>CPU", "CPU>OTHER"].iter().all(|leg| under_way.iter().any(|it| it == leg));
    }
    assert!(overlapped && under_way.is_empty());
    assert!(log.pinned_by.lock().unwrap().iter().all(|by| *by == SIM));
    assert_eq!((log.most_pinned.load(SeqCst), log.pinned.load(SeqCst)), (6 * MIB, 0));
}

#[tokio::test]
async fn a_failed_first_leg_skips_the_second_and_frees_its_memory() {
    let (copier, log) = copier();
    let error = moved(&copier, device::broken(40 * MIB), &OTHER).await.unwrap_err();
    assert_eq!(error.message(), "the memory is broken");
    let events = log.events.lock().unwrap().len();
    let started = log.started();
    assert!(started.len() <= 3 && started.iter().all(|it| it == "SIM>CPU"), "{started:?}");
    assert_eq!((events, log.pinned.load(SeqCst)), (2 * started.len(), 0));
}

#[tokio::test]
async fn the_stream_index_reaches_the_function_of_a_pair() {
    let ((copier, log), mut options) = (copier(), CopyOptions::default());
    options.stream_index = 7;
    copier.copy_into(&device::blank(8).into(), &device::blank(8).into(), options).await.unwrap();
    assert_eq!(*log.options.lock().unwrap(), [options]);
}

#[tokio::test]
async fn sync_dst_compute_decides_whether_earlier_users_of_the_destination_come_first() {
    let (copier, _) = copier();
    for (through_host, sync) in [(false, true), (false, false), (true, true), (true, false)] {
        let source = if through_host { produced(100, 1, 30) } else { bytes(100, 1) };
        let out = Simulated(OTHER).upload_later(Simulated(OTHER).blank(100), &bytes(100, 9), 31);
        let mut options = CopyOptions::default();
        options.sync_dst_compute = sync;
        copier.copy_into(&source.into(), &(&out).into(), options).await.unwrap();
        device::synchronize(device::stream(31));
        assert_pattern(device::download(&out), 100, if sync { 1 } else { 9 });
    }
}

#[tokio::test]
async fn a_bundle_is_copied_member_by_member_until_the_first_error() {
    let (copier, log) = copier();
    let bundle = |on_device: Tensor| {
        let inner = Bundle::list([Value::from(on_device), Value::Dead]).with_metadata([("k", "v")]);
        let members = [("z", Value::from(tensor(DType::F32, &[3, 5], 1))), ("a", inner.into())];
        Bundle::map(members).unwrap()
    };
    let there = moved(&copier, bundle(produced(9, 2, 40)), &OTHER).await.unwrap();
    assert_eq!(log.started(), ["CPU>OTHER", "SIM>CPU", "CPU>OTHER"]);
    assert_same(moved(&copier, there, &CPU).await.unwrap(), bundle(bytes(9, 2)));

    let (src, dst) = ([bytes(8, 1), device::broken(8), bytes(8, 3)], [(); 3].map(|()| blank(8)));
    let [from, to] = [&src, &dst].map(|it| Value::from(Bundle::list(it)));
    copier.copy_into(&from, &to, CopyOptions::default()).await.unwrap_err();
    assert_same(Bundle::list(dst), Bundle::list([bytes(8, 1), blank(8), blank(8)]));
}

#[tokio::test]
async fn what_cannot_be_copied_says_why() {
    let (copier, _) = copier();
    let strings = Bundle::map([("words", Tensor::from_strings(&[1], &["a"]).unwrap())]).unwrap();
    let bare = Copier::new(Arc::new(Registry::new()), vec![Arc::new(Simulated(SIM))]);
    let unlike = copier.copy_into(&blank(8).into(), &blank(9).into(), CopyOptions::default()).await;
    for (error, code, words) in [
        (
            moved(&copier, strings, &SIM).await.err(),
            Code::InvalidArgument,
            "\"words\": byte strings",
        ),
        (moved(&bare, blank(8), &OTHER).await.err(), Code::InvalidArgument, "no device OTHER:0"),
        (moved(&bare, blank(8), &SIM).await.err(), Code::Unimplemented, "from CPU to SIM"),
        (unlike.err(), Code::InvalidArgument, "uint8[8] to uint8[9]"),
    ] {
        let error = error.unwrap();
        assert!(error.code() == code && error.message().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_pair_is_registered_once_unless_it_is_replaced() {
    let (mut registry, logs) = (Registry::new(), [(); 2].map(|()| Arc::<Log>::default()));
    let [first, second] = logs.clone().map(|log| Arc::new(Logged(Simulated(SIM), log)));
    let (cpu, sim) = (DeviceType::CPU, SIM.device_type().clone());
    registry.register(cpu.clone(), sim.clone(), first).unwrap();
    let error = registry.register(cpu.clone(), sim.clone(), second.clone()).unwrap_err();
    assert_eq!(error.code(), Code::AlreadyExists);
    registry.replace(cpu, sim, second);
    let copier = Copier::new(Arc::new(registry), vec![Arc::new(Simulated(SIM))]);
    moved(&copier, blank(8), &SIM).await.unwrap();
    assert_eq!(logs.map(|log| log.started().len()), [0, 1]);
}
