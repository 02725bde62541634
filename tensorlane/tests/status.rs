//! `tensorlane status`, on workers in this process. What needs a terminal, another user or a stopped
//! process is in `python/tests/test_status.py`.
#![cfg(feature = "cli")]

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Child, Command, Output, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tensorlane::{
    DType, Error, Handle, PublishOptions, Result, Tensor, Worker, async_trait, block_on,
    transport::{Link, Pairing, Transport},
    worker,
};

const SECRET: &str = "sixteen or more bytes";
const HOSTILE: &str = "é层\x1b[2J\x1b]0;title\x07\r\nforged\u{9b}1m\u{202e}\x7f";
const HOSTILE_ESCAPED: &str = r"é层\u001b[2J\u001b]0;title\u0007\r\nforged\u009b1m\u202e\u007f";

fn tensorlane(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlane"));
    command.args(arguments).env_remove("TENSORLANE_SECRET").stdout(Stdio::piped());
    command
}

#[track_caller]
fn text(worker: &Worker, flags: &[&str]) -> String {
    let output = tensorlane(&["status", worker.address()]).args(flags).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn status(worker: &Worker) -> Value {
    serde_json::from_str(&text(worker, &["--json"])).unwrap()
}

/// These fields of each object in a list.
fn columns(list: &Value, fields: &[&str]) -> Value {
    let row = |row: &Value| Value::from_iter(fields.iter().map(|field| row[field].clone()));
    list.as_array().unwrap().iter().map(row).collect()
}

#[track_caller]
fn assert_line(text: &str, parts: &[&str]) {
    let found = text.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(found, "no line has {parts:?} in\n{text}");
}

#[track_caller]
fn assert_fails(output: Output, code: i32, cause: &str) {
    assert!(output.status.code() == Some(code) && output.stdout.is_empty(), "{output:?}");
    assert_line(&String::from_utf8(output.stderr).unwrap(), &[cause]);
}

#[track_caller]
fn assert_inert(text: &str) {
    let is_live = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
    assert!(!text.contains(is_live) && !text.contains("\nforged"), "{text:?}");
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn zeros(len: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[len]).unwrap()
}

fn peer_of(other: &Worker, name: &str) -> Worker {
    let peer = worker(name).transports(["tcp"]).start().unwrap();
    block_on(peer.connect(other.address())).unwrap();
    peer
}

fn pair() -> (Worker, Worker) {
    let b = worker("b").settings(|it| it.linger = Duration::ZERO).start().unwrap();
    (peer_of(&b, "a"), b)
}

fn post(worker: &Worker, peer: &str, name: &str, step: u64) -> Handle<tensorlane::Value> {
    worker.in_step(step).recv(peer, name).start().unwrap()
}

/// A `status --watch`, which is killed on drop.
struct Watch(Child);

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn it_shows_peers_routes_totals_publications_and_what_waits_and_for_how_long() {
    let (a, b) = pair();
    a.send("b", "taken", zeros(3000)).unwrap();
    b.recv("a", "taken").wait().unwrap();
    let (before_post, _receive, after_post) =
        (Instant::now(), post(&b, "a", "logits", 3), Instant::now());
    let _absent = post(&b, "absent", "never", 0);
    b.send("a", "reply", zeros(5)).unwrap();
    let options = PublishOptions::default().readers(2).lease(Duration::from_secs(600));
    let _published = b.in_step(7).publish_with("model", zeros(2048), options).unwrap();
    let _inbox = b.incoming("job/").start().unwrap();
    let _fetch = b.fetch_latest("a", "policy").start().unwrap();
    a.send("b", "surplus", zeros(9)).unwrap();
    eventually(|| b.pending().len() == 7);

    let (least, seen, most) = (after_post.elapsed(), status(&b), before_post.elapsed());
    assert_eq!((&seen["name"], &seen["address"]), (&json!("b"), &json!(b.address())));
    assert_eq!(seen["totals"]["received_bytes"], 3000);
    assert_eq!(
        columns(&seen["peers"], &["name", "state", "transport", "address", "pending"]),
        json!([["a", "connected", "tcp", a.address(), 3], ["absent", "connecting", null, null, 1]])
    );
    assert!(seen["peers"][0]["routes"][0]["rejected"]["shm"].is_string(), "{seen}");
    assert_eq!(
        columns(&seen["waiting"], &["kind", "state", "peer", "name", "step", "nbytes"]),
        json!([
            ["recv", "waiting", "a", "logits", 3, null],
            ["recv", "connecting", "absent", "never", 0, null],
            ["send", "waiting", "a", "reply", 0, 5],
            ["inbox", "waiting", null, "job/", null, null],
            ["fetch", "waiting", "a", "policy", null, null],
            ["unclaimed", "waiting", "a", "surplus", 0, 9],
        ])
    );
    let age = Duration::from_secs_f64(seen["waiting"][0]["age_seconds"].as_f64().unwrap());
    assert!((least..most).contains(&age), "{age:?}");
    let publications = columns(&seen["publications"], &["name", "step", "nbytes", "readers_left"]);
    assert_eq!(publications, json!([["model", 7, 2048, 2]]));
    assert_eq!(seen["hints"], json!([]));

    let shown = text(&b, &["-v"]);
    assert_line(&shown, &["b at ", b.address()]);
    assert_line(&shown, &["a ", "connected", "tcp", "2.93 KiB"]);
    assert_line(&shown, &["recv", "s  waiting", " 3 ", "\"logits\""]);
    assert_line(&shown, &["published", " 7 ", "2.00 KiB", "9m", "\"model\""]);
    assert_line(&shown, &["not shm: "]);
}

#[test]
fn a_peer_that_has_gone_says_why_and_one_that_was_removed_stays_in_the_totals() {
    let (a, b) = pair();
    a.send("b", "x", zeros(10)).unwrap();
    b.recv("a", "x").wait().unwrap();
    block_on(a.close(None)).unwrap();
    eventually(|| b.peers().is_empty());
    let peer = status(&b)["peers"][0].take();
    assert_eq!(peer["state"], "gone");
    // It has closed or is lost, by whether its goodbye or the end of its socket came first.
    assert_line(peer["error"].as_str().unwrap(), &["the peer "]);
    b.remove_peer("a").unwrap();
    let seen = status(&b);
    assert_eq!((&seen["peers"], &seen["totals"]["received_bytes"]), (&json!([]), &json!(10)));
}

#[test]
fn one_run_shows_rates_while_values_move_and_none_after() {
    let ((a, b), is_done) = (pair(), AtomicBool::new(false));
    let rate = |of: &Value, what| of["rates"][format!("{what}_per_second")].as_f64().unwrap();
    std::thread::scope(|scope| {
        let looking = scope.spawn(|| {
            let mut seen = Value::Null;
            eventually(|| {
                seen = status(&b);
                rate(&seen, "received") > 0.0
            });
            is_done.store(true, Relaxed);
            seen
        });
        while !is_done.load(Relaxed) && !looking.is_finished() {
            a.send("b", "x", zeros(1000)).unwrap();
            b.recv("a", "x").wait().unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        let seen = looking.join().unwrap();
        for of in [&seen, &seen["peers"][0]] {
            assert!((rate(of, "received_bytes") / rate(of, "received") - 1000.0).abs() < 0.01);
            assert!(rate(of, "received") < 1100.0 && rate(of, "sent") == 0.0, "{seen}");
        }
    });
    assert_eq!(rate(&status(&b), "received"), 0.0);
}

#[test]
fn keys_that_nearly_match_get_a_hint_and_others_get_none() {
    let (a, b) = pair();
    let c = peer_of(&b, "c");
    let wanted =
        [("activations", 0), ("Logits", 0), ("mask", 0), ("grads", 4), ("loss", 0), ("alpha", 0)];
    let _receives = wanted.map(|(name, step)| post(&b, "a", name, step));
    for (name, step) in
        [("activatoins", 0), ("logits", 0), ("mask ", 0), ("grads", 5), ("omega", 0)]
    {
        a.in_step(step).send("b", name, zeros(1)).unwrap();
    }
    c.send("b", "loss", zeros(1)).unwrap();
    let _published = b.in_step(1).publish("weights", zeros(1)).unwrap();
    let _fetch = a.in_step(1).fetch("b", "weight").start().unwrap();
    // It follows the fetch on the link.
    a.send("b", "last", zeros(1)).unwrap();
    eventually(|| b.pending().len() == 14);

    let seen = status(&b);
    let pair = |it: &Value| json!([it["wanted"]["name"], it["found"]["name"], it["differences"]]);
    assert_eq!(
        Value::from_iter(seen["hints"].as_array().unwrap().iter().map(pair)),
        json!([
            ["activations", "activatoins", ["spelling"]],
            ["Logits", "logits", ["case"]],
            ["mask", "mask ", ["white_space"]],
            ["grads", "grads", ["step"]],
            ["loss", "loss", ["peer"]],
            ["weight", "weights", ["spelling"]],
        ])
    );
    let message = r#"a receive waits for "grads" in step 4 from a, but a has sent "grads" in step 5: they differ in step"#;
    assert_eq!(seen["hints"][3]["message"], message);
    assert_line(&text(&b, &[]), &["hint: a waits to fetch \"weight\" in version 1"]);
}

#[test]
fn a_crowded_worker_lists_the_oldest_counts_the_rest_and_finds_a_hint_among_the_newest() {
    const COUNT: usize = 20_000;
    let (a, b) = pair();
    (0..3000).for_each(|it| b.set_transports(format!("idle:{}", it + 1), ["tcp"]).unwrap());
    let mut receives =
        Vec::from_iter((0..COUNT).map(|it| post(&b, "a", &format!("layer/{it}"), 0)));
    receives.push(post(&b, "a", "needle", 0));
    a.send("b", "neddle", zeros(1)).unwrap();
    eventually(|| b.pending().len() == COUNT + 2);

    let seen = status(&b);
    let oldest = (0..256).map(|it| format!("layer/{it}")).chain(["neddle".into()]);
    assert_eq!(columns(&seen["waiting"], &["name"]), Value::from_iter(oldest.map(|it| [it])));
    assert_eq!(seen["counts"], json!({"recv": COUNT + 1, "unclaimed": 1}));
    assert_eq!(
        seen["left_out"],
        json!({"peers": 3001 - 256, "waiting": COUNT + 1 - 256, "publications": 0})
    );
    assert_eq!(
        (&seen["peers"][0]["name"], &seen["peers"][1]["name"]),
        (&json!("a"), &json!("idle:1"))
    );
    assert_eq!(seen["hints"][0]["wanted"]["name"], "needle");

    let shown = text(&b, &[]);
    assert!(shown.lines().count() < 120, "{shown}");
    assert_line(&shown, &[&format!("{} more of the kind recv", COUNT + 1 - 25)]);
    assert_line(&shown, &["2951 more peers"]);
}

#[test]
fn only_a_holder_of_the_secret_sees_anything() {
    let closed = worker("hidden").secret(SECRET).start().unwrap();
    let look = |worker: &Worker, secret, flags: &[&str]| {
        let mut command = tensorlane(&["status", worker.address(), "--json"]);
        command.args(flags).env("TENSORLANE_SECRET", secret).output().unwrap()
    };
    for flags in [&[][..], &["--watch"], &["--insecure"]] {
        assert_fails(look(&closed, "", flags), 1, "has a secret, and none was given");
        assert_fails(look(&closed, "another sixteen bytes", flags), 1, "a different secret");
    }
    let open = worker("open").start().unwrap();
    assert_fails(look(&open, SECRET, &[]), 1, "the worker has none");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, SECRET).unwrap();
    for output in [
        look(&closed, SECRET, &[]),
        look(&closed, "", &["--secret-file", file.path().to_str().unwrap()]),
    ] {
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["name"], "hidden");
    }
}

#[test]
fn it_needs_no_transport_in_common_with_the_worker() {
    let strict = worker("strict").transports(["quic"]).encrypt(true).start().unwrap();
    assert_line(&text(&strict, &["--transport", "shm"]), &["strict at "]);
}

#[test]
fn a_silent_or_dead_address_is_a_failure_and_a_bad_argument_is_wrong_usage() {
    let run = |arguments: &[&str]| tensorlane(&["status"]).args(arguments).output().unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = &*silent.local_addr().unwrap().to_string();
    assert_fails(run(&[address, "--connect-limit", "0.2"]), 1, "did not answer");
    // Its port stays taken, and refuses connections.
    let client = std::net::TcpStream::connect(address).unwrap();
    assert_fails(run(&[&client.local_addr().unwrap().to_string()]), 1, "refused");
    assert_fails(run(&["nowhere"]), 2, "not an address");
    assert_fails(run(&[address, "--watch", "0"]), 2, "positive number");
    assert_fails(run(&["--watch"]), 2, "address is missing");
}

#[test]
fn names_stay_text_and_json_holds_them_exactly() {
    let (a, b) = pair();
    let (_receive, _published) = (post(&b, "a", HOSTILE, 1), b.publish(HOSTILE, zeros(1)).unwrap());
    a.send("b", HOSTILE, zeros(1)).unwrap();
    eventually(|| b.pending().len() == 3);
    let shown = text(&b, &[]);
    assert_inert(&shown);
    for place in ["hint:", "unclaimed", "published"] {
        assert_line(&shown, &[place, HOSTILE_ESCAPED]);
    }
    let line = text(&b, &["--json"]);
    assert_inert(&line);
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["waiting"][1]["name"], HOSTILE);
}

#[test]
fn a_character_that_cannot_be_seen_is_spelled_out_and_json_keeps_it() {
    const NAME: &str = "kv\u{ad}\u{3164}\u{e0041}";
    let watched = worker("watched").start().unwrap();
    let _receive = watched.recv_any(NAME).start().unwrap();
    assert_line(&text(&watched, &[]), &[r#""kv\u00ad\u3164\udb40\udc41""#]);
    assert_eq!(status(&watched)["waiting"][0]["name"], NAME);
}

/// Stands in for `shm`, and fails in words that a terminal would act on.
struct Rude;

#[async_trait]
impl Transport for Rude {
    fn name(&self) -> &str {
        "shm"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Err(Error::unavailable(HOSTILE))
    }
}

#[test]
fn a_peers_words_stay_text_in_the_results_logs_and_errors_of_any_command() {
    let rude = worker("rude").transport(Arc::new(Rude)).start().unwrap();
    let doctor = |transports: &[&str]| {
        let mut command = tensorlane(&["doctor", "--to", rude.address(), "--connect-limit", "60"]);
        let output = command.args(transports.iter().flat_map(|it| ["--transport", it])).output();
        let Output { stdout, stderr, .. } = output.unwrap();
        [stdout, stderr].map(|it| String::from_utf8(it).unwrap())
    };
    let ([results, logs], [_, error]) = (doctor(&["shm", "tcp"]), doctor(&["shm"]));
    [&results, &logs, &error].into_iter().for_each(|text| assert_inert(text));
    assert_line(&results, &["not shm", HOSTILE_ESCAPED]);
    assert_line(&logs, &["WARN", "forged"]);
    assert_line(&error, &["tensorlane: ", HOSTILE_ESCAPED]);

    let _peer = worker("peer").start().inspect(|it| _ = block_on(it.connect(rude.address())));
    let shown = text(&rude, &["-v"]);
    assert_inert(&shown);
    assert_line(&shown, &["not shm", HOSTILE_ESCAPED]);
}

#[test]
fn a_watch_prints_one_object_a_line_and_carries_on_over_a_restart() {
    // No other test has this address, so none can take the port in between.
    let first = worker("first").listen("127.0.20.1:0").start().unwrap();
    let address = first.address().to_owned();
    let mut watch =
        Watch(tensorlane(&["status", &address, "--watch", "0.02", "--json"]).spawn().unwrap());
    let mut lines = BufReader::new(watch.0.stdout.take().unwrap()).lines();
    let mut await_line = |is_it: &dyn Fn(Value) -> bool| {
        eventually(|| is_it(serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap()))
    };
    await_line(&|it| it["name"] == "first");
    let _receive = first.recv_any("late").start().unwrap();
    await_line(&|it| it["waiting"][0]["name"] == "late");
    block_on(first.close(None)).unwrap();
    await_line(&|it| it["error"].is_string());
    let _second = worker("second").listen(&address).start().unwrap();
    await_line(&|it| it["name"] == "second");
}

#[test]
fn a_watch_ends_when_its_reader_has_gone_without_waiting_for_its_next_look() {
    let watched = worker("watched").start().unwrap();
    let forms = [&["--watch", watched.address()][..], &[watched.address(), "--watch", "3600"]];
    for arguments in forms {
        let mut watch = Watch(tensorlane(&["status"]).args(arguments).spawn().unwrap());
        let first = BufReader::new(watch.0.stdout.take().unwrap()).lines().next();
        assert!(first.unwrap().unwrap().starts_with("watched at "));
        eventually(|| watch.0.try_wait().unwrap().is_some());
        assert!(watch.0.wait().unwrap().success());
    }
}
