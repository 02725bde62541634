//! [`RemoteRendezvous`], used as a framework would. Core has no transport to test it over.

use std::{sync::Arc, time::Duration};

use crate::{
    Attributes, Code, DType, Delivery, DeviceId, Error, Key, Publication, RecvOptions,
    RemoteRendezvous, Result, Select, Tensor, Value, Worker, WorkerName, async_trait, block_on,
};

const STEP: u64 = 7;
/// For operations that are meant to time out.
const SHORT: Duration = Duration::from_millis(20);
/// For operations that are meant to succeed, so that a failure is not a hang.
const LONG: Duration = Duration::from_secs(60);

/// Two connected workers, and the key "x" from `a` to `b`.
struct Pair {
    workers: [Worker; 2],
    a: Arc<dyn RemoteRendezvous>,
    b: Arc<dyn RemoteRendezvous>,
    key: Key,
}

fn pair() -> Result<Pair> {
    let start = |name| crate::worker(name).transports(["shm"]).start();
    let workers = [start("a")?, start("b")?];
    block_on(workers[0].connect(workers[1].address()))?;
    let (a, b) = (workers[0].rendezvous(STEP), workers[1].rendezvous(STEP));
    let key = Key::between(a.worker_name()?, b.worker_name()?, "x")?;
    Ok(Pair { workers, a, b, key })
}

fn within(timeout: Duration) -> RecvOptions {
    RecvOptions::new().timeout(timeout)
}

fn tensor(numbers: &[i32]) -> Value {
    Tensor::from_vec(&[numbers.len()], numbers.to_vec()).unwrap().into()
}

fn numbers(value: Value) -> Vec<i32> {
    value.into_tensor().unwrap().to_vec().unwrap()
}

fn code<T>(future: impl Future<Output = Result<T>>) -> Option<Code> {
    block_on(future).err().map(|error| error.code())
}

#[test]
fn every_wait_ends_at_its_deadline_and_consumes_nothing() -> Result<()> {
    let Pair { a, b, key, .. } = pair()?;
    let peer = &a.worker_name()?;
    let codes = [
        code(b.recv_with(&key, within(SHORT))),
        code(b.recv_any("x", within(SHORT))),
        code(b.fetch_with(peer, "w", Select::All, within(SHORT))),
        code(b.fetch_latest(peer, "w", Select::All, within(SHORT))),
        code(b.describe(peer, "w", Some(SHORT))),
        code(b.describe_latest(peer, "w", Some(SHORT))),
        code(a.send_timeout(&key.at(0, 1), tensor(&[0]), SHORT)?),
    ];
    assert_eq!(codes, [Some(Code::DeadlineExceeded); 7]);
    let delivery = a.send_timeout(&key, tensor(&[1]), LONG)?;
    assert_eq!(numbers(block_on(b.recv_with(&key, within(LONG)))?), [1]);
    delivery.wait()
}

#[test]
fn receives_take_values_in_the_order_of_the_calls_however_they_are_awaited() -> Result<()> {
    let Pair { a, b, key, .. } = pair()?;
    let receives = [0, 1, 2].map(|number| (number, b.recv_with(&key, within(LONG))));
    for number in 0..3 {
        // A delivery succeeds only once a receive has taken it, and none has been polled yet.
        a.send_timeout(&key, tensor(&[number]), LONG)?.wait()?;
    }
    for (number, receive) in receives.into_iter().rev() {
        assert_eq!(numbers(block_on(receive)?), [number]);
    }
    Ok(())
}

#[test]
fn a_dropped_receive_consumes_nothing_even_if_its_value_has_arrived() -> Result<()> {
    let Pair { a, b, key, .. } = pair()?;
    drop(b.recv_with(&key, RecvOptions::new()));
    let unseen = b.recv_with(&key, RecvOptions::new().out(tensor(&[0])));
    a.send_timeout(&key, tensor(&[1]), LONG)?.wait()?;
    drop(unseen);
    assert_eq!(numbers(block_on(b.recv_with(&key, within(LONG)))?), [1]);
    Ok(())
}

#[test]
fn a_receive_from_any_peer_fills_out_and_names_the_sender() -> Result<()> {
    let Pair { a, b, key, .. } = pair()?;
    let out = tensor(&[0, 0]);
    a.send(&key, tensor(&[1, 2]))?;
    let (sender, _) = block_on(b.recv_any("x", within(LONG).out(&out)))?;
    assert_eq!((sender, numbers(out)), (a.worker_name()?, vec![1, 2]));
    Ok(())
}

#[test]
fn a_fetch_takes_this_steps_version_and_the_latest_takes_the_highest() -> Result<()> {
    let Pair { workers, a, b, .. } = pair()?;
    let (peer, older, newer) = (&a.worker_name()?, tensor(&[1, 2]), tensor(&[3, 4, 5]));
    a.publish("w", older.clone())?;
    workers[0].rendezvous(STEP + 1).publish("w", newer.clone())?;
    let second = || Select::index([(1..2).into()]);

    assert_eq!(block_on(b.describe(peer, "w", Some(LONG)))?, older.spec());
    assert_eq!(numbers(block_on(b.fetch_with(peer, "w", second(), within(LONG)))?), [2]);
    let out = tensor(&[0]);
    block_on(b.fetch(peer, "w", second(), Some(out.clone())))?;
    assert_eq!(numbers(out), [2]);

    // Neither belongs to the step.
    b.end_step()?;
    assert_eq!(block_on(b.describe_latest(peer, "w", Some(LONG)))?, (STEP + 1, newer.spec()));
    let (version, part) = block_on(b.fetch_latest(peer, "w", second(), within(LONG)))?;
    assert_eq!((version, numbers(part)), (STEP + 1, vec![4]));
    Ok(())
}

#[test]
fn placement_options_reach_the_receive() -> Result<()> {
    let Pair { workers, a, b, key } = pair()?;
    let mut pinned = Attributes::default();
    pinned.pinned = true;
    for refused in [within(LONG).device("NPU:3".parse()?), within(LONG).mapped().attributes(pinned)]
    {
        assert_eq!(code(b.recv_with(&key, refused)), Some(Code::InvalidArgument));
    }
    let delivery = a.send(&key, workers[0].empty(DType::U8, &[1 << 20], &DeviceId::CPU)?.into())?;
    let view = block_on(b.recv_with(&key, within(LONG).mapped()))?.into_tensor()?;
    assert!(view.write::<u8>().is_err() && !delivery.is_done());
    drop(view);
    delivery.wait()
}

#[test]
fn ending_a_step_fails_its_receives_and_spares_other_steps() -> Result<()> {
    let Pair { workers, b, key, .. } = pair()?;
    let [next_a, next_b] = workers.each_ref().map(|worker| worker.rendezvous(STEP + 1));
    let (ended, spared) = (b.recv_with(&key, within(LONG)), next_b.recv_with(&key, within(LONG)));
    b.end_step()?;
    assert_eq!(code(ended), Some(Code::Aborted));
    assert_eq!(code(b.recv_with(&key, within(LONG))), Some(Code::Aborted));
    next_a.send(&key, tensor(&[1]))?;
    assert_eq!(numbers(block_on(spared)?), [1]);
    Ok(())
}

/// Has the shorthands, and no method that takes a deadline.
struct Minimal;

#[async_trait]
impl RemoteRendezvous for Minimal {
    fn step(&self) -> u64 {
        STEP
    }

    fn send(&self, _: &Key, _: Value) -> Result<Delivery> {
        panic!("a value was sent without its deadline")
    }

    async fn recv(&self, _: &Key) -> Result<Value> {
        Ok(Value::Dead)
    }

    async fn recv_into(&self, _: &Key, out: Value) -> Result<Value> {
        Ok(out)
    }

    fn publish(&self, _: &str, _: Value) -> Result<Publication> {
        Ok(Publication::new(|_| Delivery::manual().0))
    }

    async fn fetch(&self, _: &WorkerName, _: &str, _: Select, _: Option<Value>) -> Result<Value> {
        Ok(Value::Dead)
    }

    fn abort(&self, _: Error) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_method_that_an_implementor_lacks_says_so_and_ignores_no_deadline() -> Result<()> {
    let (mock, key): (&dyn RemoteRendezvous, _) = (&Minimal, Key::between("a", "b", "x")?);
    let peer = &key.src().worker;
    assert!(block_on(mock.recv(&key))?.is_dead());
    let errors = [
        ("worker_name", mock.worker_name().err()),
        ("send_timeout", mock.send_timeout(&key, Value::Dead, SHORT).err()),
        ("recv_with", block_on(mock.recv_with(&key, within(SHORT))).err()),
        ("recv_any", block_on(mock.recv_any("x", within(SHORT))).err()),
        ("fetch_with", block_on(mock.fetch_with(peer, "w", Select::All, within(SHORT))).err()),
        ("fetch_latest", block_on(mock.fetch_latest(peer, "w", Select::All, within(SHORT))).err()),
        ("describe", block_on(mock.describe(peer, "w", Some(SHORT))).err()),
        ("describe_latest", block_on(mock.describe_latest(peer, "w", Some(SHORT))).err()),
        ("end_step", mock.end_step().err()),
    ];
    for (method, error) in errors {
        let error = error.expect(method);
        assert_eq!(error.code(), Code::Unimplemented);
        assert!(error.message().contains(&format!("`{method}`")), "{error}");
    }
    Ok(())
}
