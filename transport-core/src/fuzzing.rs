//! What the targets in `fuzz/` call. Each takes any bytes, and panics only on a fault of ours.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use crate::{
    Bundle, Code, DType, DeviceId, DeviceName, DeviceType, Endpoint, Error, Key, PublishOptions,
    Region, Settings, Tensor, Value, WorkerName, net,
    protocol::{
        Action, Attachment, BulkPath, Capabilities, Choice, Command, Destination, Effect, Epoch,
        FetchPurpose, Greeting, Job, Machine, Marker, OperationId, Part, Progress, ReceiveRequest,
        Started, Wanted, Work,
    },
    transport::{Chunk, Inbound},
    value::{Claimed, Out, Outgoing, Ties, codec},
};

/// The most memory that one input may have us use for a value.
const ROOM: usize = 1 << 16;

static SETTINGS: LazyLock<Arc<Settings>> = LazyLock::new(|| {
    let (eager_bytes, max_receive_bytes, max_pages) = (16, ROOM, 1 << 10);
    Arc::new(Settings { eager_bytes, max_receive_bytes, max_pages, ..Settings::default() })
});

static GPU: LazyLock<DeviceType> = LazyLock::new(|| "GPU".parse().unwrap());

/// Keys, names and addresses. What parses must print as text that parses to the same.
pub fn names(bytes: &[u8]) {
    fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
        if let Ok(parsed) = text.parse::<T>() {
            assert_eq!(parsed.to_string().parse::<T>().unwrap(), parsed, "{text:?}");
        }
    }
    let text = &*String::from_utf8_lossy(bytes);
    round_trip::<Key>(text);
    round_trip::<Endpoint>(text);
    round_trip::<DeviceName>(text);
    round_trip::<DeviceId>(text);
    round_trip::<WorkerName>(text);
    let _ = (net::check_address(text), crate::key::label(text, 1));
}

fn sample() -> Value {
    let cube = Tensor::from_vec(&[3, 4, 5], (0..60u16).collect()).unwrap();
    let strings = Tensor::from_strings(&[2, 2], &["", "a", "bc", "def"]).unwrap();
    let packed = Tensor::zeros(DType::PackedF4E2M1, &[2, 6]).unwrap();
    let list = Bundle::list([
        Value::Dead,
        cube.pages(1, [3, 0]).unwrap().into(),
        vec![5i64, 7].into(),
        "text".into(),
    ]);
    let members = [("c", Value::from(cube)), ("s", strings.into()), ("p", packed.into())];
    Bundle::<Value>::map(members.into_iter().chain([("l", list.into())])).unwrap().into()
}

fn outgoing(value: Value) -> Outgoing {
    Claimed::source(value).and_then(Outgoing::new).unwrap()
}

fn read_all(value: &Value) {
    if value.nbytes() <= ROOM {
        Claimed::source(value.clone()).unwrap().append_to(&mut Vec::new());
        value.tensors().for_each(|tensor| _ = tensor.to_strings());
    }
}

/// The description of a value followed by its bytes, and a selection.
pub fn values(bytes: &[u8]) {
    let mut rest = bytes;
    if let Some(form) =
        codec::take_form(&mut rest, &SETTINGS).ok().filter(|it| it.spec.nbytes() <= ROOM)
    {
        let contents = rest.iter().copied().chain(std::iter::repeat(0)).take(form.nbytes());
        let (value, mut again) = (form.with_bytes(&Vec::from_iter(contents)).unwrap(), Vec::new());
        read_all(&value);
        codec::put_form(&mut again, &value, &Ties::of(&value));
        assert_eq!(codec::take_form(&mut &*again, &SETTINGS).unwrap(), form);
    }
    if let Ok(select) = codec::take_select(&mut &*bytes, &SETTINGS) {
        let again = codec::select_to_bytes(&select, &SETTINGS).unwrap();
        assert_eq!(codec::take_select(&mut &*again, &SETTINGS).unwrap(), select);
        let sample = sample();
        for value in sample.tensors().map(Value::from).chain([sample.clone()]) {
            select.apply(&value, &SETTINGS).iter().for_each(read_all);
        }
    }
}

/// Chunk headers, for a destination of 200 bytes. No byte may be given out twice.
pub fn chunks(bytes: &[u8]) {
    let (inbound, out) = (Inbound::default(), Tensor::zeros(DType::U8, &[200]).unwrap());
    let exposure = inbound.expose(Region::destination(&out).unwrap()).unwrap();
    let mut given = [false; 200];
    for &header in bytes.as_chunks::<{ Chunk::HEADER }>().0 {
        // Hardly any input has the right checksum, so the fields are also taken as they are.
        let [_, offset, len] = bytemuck::cast::<_, [u64; 3]>(header).map(|it| it as usize);
        let chunk = Chunk::decode(header).or(Chunk::new(exposure.descriptor(), offset, len));
        let Ok(Some(landing)) = chunk.and_then(|chunk| inbound.land(chunk)) else { continue };
        for run in landing.region().runs() {
            let bytes = &mut given[run.offset..][..run.len];
            assert!(!bytes.contains(&true));
            bytes.fill(true);
        }
        landing.finish();
    }
}

/// A peer's frames, mixed with a caller's operations: each step is a kind, a length and that many
/// bytes. Whatever the peer says, every operation must end when the worker closes.
pub fn session(mut bytes: &[u8]) {
    let [here, there] = ["a", "b"].map(|name| name.parse::<WorkerName>().unwrap());
    let mut machine = Machine::new(here.clone(), 1, SETTINGS.clone(), Instant::now());
    let greeting = Greeting {
        name: there.clone(),
        incarnation: 2,
        silence_limit: Duration::from_secs(10),
        eager_window: 1400,
        checksum: bytes.first() == Some(&0xff),
        advertised: None,
        we_dialled: true,
    };
    let (peer, epoch) = (machine.peer_id(&there), Epoch::from_random([0; 8]));
    let bulk_path = [BulkPath::Push, BulkPath::Pull, BulkPath::None][bytes.len() % 3];
    let paths = [Capabilities { bulk_path, exposes_ahead: true, mixes_types: true }].into();
    let (session, choice) = (epoch.first_of_session(), Choice::default());
    let link =
        Attachment { session, resumed: false, epoch, offset: 0, choice, paths, max_streamed: 64 };
    machine.attach(&greeting, link).unwrap();
    let (mut started, mut tasks) = (Vec::<Started>::new(), Vec::new());
    while let [kind, len, rest @ ..] = bytes {
        let body;
        (body, bytes) = rest.split_at(rest.len().min(usize::from(*len)));
        let (step, name) = (u64::from(kind >> 4 & 1), if kind & 32 == 0 { "" } else { "k" });
        let tensor = || Value::from(Tensor::zeros(DType::U8, &[body.len()]).unwrap());
        let receive = |wanted| {
            let out = (kind & 64 != 0)
                .then(|| Claimed::destination(tensor()).and_then(Out::new).unwrap());
            let (key, placement) =
                (Key::new(there.clone(), here.clone(), name), Default::default());
            ReceiveRequest { step, key, wanted, out, placement }
        };
        match kind & 15 {
            0..7 => {
                let framed = [&(body.len() as u32).to_le_bytes(), body].concat();
                machine.ingest(peer, epoch, &framed, false);
            }
            7 => started.extend(machine.receive(Some(peer), receive(Wanted::Key))),
            8 if len & 1 != 0 => started.extend(machine.receive(None, receive(Wanted::Inbox))),
            8 => started.extend(machine.receive(None, receive(Wanted::Any))),
            9 => {
                let purpose =
                    if len & 2 != 0 { FetchPurpose::Describe } else { FetchPurpose::Read };
                let wanted = Wanted::Fetch {
                    selection: vec![0],
                    latest: len & 1 != 0,
                    purpose,
                    waits: true,
                };
                started.extend(machine.receive(Some(peer), receive(wanted)));
            }
            10 => {
                let key = Key::new(here.clone(), there.clone(), name);
                started.extend(machine.send(peer, (step, &key), outgoing(tensor()), |_| {}));
            }
            11 => {
                let published = machine.publish(
                    step,
                    name,
                    outgoing(sample()),
                    PublishOptions::default().readers(1 + usize::from(len & 1)),
                );
                started.extend(
                    published
                        .map(|it| Started { id: OperationId::Publication(it.id), slot: it.slot }),
                );
            }
            12 => {
                let chosen = started.get(usize::from(*len));
                chosen.iter().for_each(|it| machine.fail(it.id, Error::new(Code::Cancelled, "")));
            }
            13 => match tasks.pop() {
                Some(Job::Serve(job)) => machine.served(job.id, Ok(()), Work::default()),
                Some(Job::Receive(job)) => {
                    let value = match job.destination {
                        Destination::Given(landing) => Ok(landing.out.clone()),
                        Destination::New(form, _) => form.zeros(),
                    };
                    machine.received(job.id, value, Work::default());
                }
                _ => {}
            },
            14 => _ = machine.abort(1, None),
            _ if kind & 128 == 0 => _ = machine.ingest(peer, epoch, body, true),
            _ => {
                // Hardly any marker has the right checksum, so each kind is also acted on as it is.
                let _ = Marker::starts(body).then(|| Marker::first(body));
                let mut ids = &[*len & 127; 2][..];
                let (send, serve) = codec::take(&mut ids).unwrap();
                tasks.extend(machine.begin_stream(peer, epoch, send).map(Job::Receive));
                machine.on_lent(peer, epoch, serve);
                if let Some(job) = machine.next_stream(peer, epoch) {
                    machine.served(job.id, Ok(()), Work::default());
                }
            }
        }
        settle(&mut machine, &mut tasks);
    }
    let stages = [Machine::start_closing, Machine::fail_everything, Machine::say_goodbye];
    for stage in stages.into_iter().chain([Machine::abandon_tasks as fn(&mut _)]) {
        stage(&mut machine);
        settle(&mut machine, &mut tasks);
    }
    assert!(started.iter().all(|it| it.slot.is_done()), "an operation never ended");
    assert!(machine.view().pending().into_keys().is_empty());
}

/// Takes all outputs. Each task does what it is told at once, on a value of 64 bytes, until it is
/// told to finish. New ones go to `tasks`.
fn settle(machine: &mut Machine, tasks: &mut Vec<Job>) {
    const LEN: usize = 64;
    let mut effects = Vec::new();
    loop {
        machine.flush(|_, journal, _| {
            journal.send_to(&mut Vec::new(), usize::MAX);
        });
        if !machine.has_actions() {
            break;
        }
        for action in Vec::from_iter(machine.take_actions()) {
            let (task, progress) = match action {
                Action::Start(job) => {
                    let task = job.task();
                    tasks.push(*job);
                    (task, Progress::Ready { len: LEN, reaches: vec![true], slot: 8 })
                }
                Action::Command(task, Command::Plan) => {
                    let parts = [(0..8, false), (8..LEN, true)];
                    let parts = parts.map(|(range, staged)| Part { range, staged }).into();
                    (
                        task,
                        Progress::Planned { parts, is_last: true, max_staged: 8, is_light: true },
                    )
                }
                Action::Command(task, Command::Expose(Part { range, staged })) => {
                    let device_type = (!staged).then_some(&*GPU);
                    (task, Progress::Exposed { offset: range.start, device_type, descriptor: &[] })
                }
                Action::Command(task, Command::Release(offset, _)) => {
                    (task, Progress::Released { offset })
                }
                Action::Command(task, Command::Move { range, .. }) => {
                    assert!(range.end <= LEN, "it moves bytes outside the value");
                    (task, Progress::Moved { range, lent: true })
                }
                Action::Command(task, Command::Read(_)) => (task, Progress::Read(&|_| {})),
                Action::Command(task, Command::Write(offset, bytes)) => {
                    assert!(offset + bytes.len() <= LEN, "it writes outside the value");
                    (task, Progress::Written)
                }
                _ => continue,
            };
            machine.progress(task, progress);
        }
    }
    machine.take_effects(&mut effects);
    let mut has_selected = false;
    for effect in effects {
        match effect {
            Effect::Complete(slot, result) => {
                assert!(!slot.is_done(), "an operation ended twice");
                slot.complete(result);
            }
            Effect::Select(selection) => {
                selection.is_for_another_thread();
                machine.selected(selection.run());
                has_selected = true;
            }
            _ => {}
        }
    }
    if has_selected {
        settle(machine, tasks);
    }
}
