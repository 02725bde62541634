//! The rendezvous as TensorFlow's own tests describe it, on an edge within one worker and on an
//! edge between two.

use std::{sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use integration_tests::{
    data::{assert_pattern, await_unclaimed, blank, bytes, eventually},
    device::{self, SIM},
};
use tensorlane::{
    Attributes, Code, Delivery, Endpoint, Error, Fate, Handle, Key, Publication, RemoteRendezvous,
    Result, Select, Tensor, Value, Worker, WorkerName, async_trait,
};

const STEP: u64 = 123;

struct Edge {
    from: Worker,
    to: Worker,
}

impl Edge {
    fn new(remote: bool) -> Self {
        let start = |name| device::add_to(tensorlane::worker(name)).start().unwrap().in_step(STEP);
        let from = start("/job:mnist/replica:1/task:2");
        let to = if remote { start("/job:mnist/replica:1/task:20") } else { from.clone() };
        from.add_peer(to.name(), to.address()).unwrap();
        Self { from, to }
    }

    fn key(&self, name: &str) -> Key {
        format!(
            "{:#}/cpu:0;{:x};{:#}/cpu:1;{name};0:0",
            self.from.name(),
            self.from.incarnation(),
            self.to.name()
        )
        .parse()
        .unwrap()
    }

    fn send(&self, name: &str, text: &str) -> Delivery {
        self.from.send_key(&self.key(name), string(text)).unwrap()
    }

    fn recv(&self, name: &str) -> Handle<Value> {
        self.to.recv_key(&self.key(name)).start().unwrap()
    }
}

fn string(text: &str) -> Value {
    Tensor::from_strings(&[], &[text]).unwrap().into()
}

fn text(received: Result<Value>) -> String {
    String::from_utf8(received.unwrap().into_tensor().unwrap().to_strings().unwrap().remove(0))
        .unwrap()
}

fn code<T: std::fmt::Debug>(result: Result<T>) -> Code {
    result.unwrap_err().code()
}

macro_rules! on_both_edges {
    ($(async fn $name:ident($edge:ident) $body:block)*) => {
        $(async fn $name($edge: Edge) $body)*

        mod within_a_worker {
            $(#[tokio::test] async fn $name() { super::$name(super::Edge::new(false)).await })*
        }

        mod between_workers {
            $(#[tokio::test(flavor = "multi_thread")] async fn $name() { super::$name(super::Edge::new(true)).await })*
        }
    };
}

on_both_edges! {
    async fn either_side_may_come_first(edge) {
        drop(edge.send("foo", "sent first"));
        await_unclaimed(&edge.to, 1);
        assert_eq!(text(edge.recv("foo").await), "sent first");
        let receive = edge.recv("foo");
        edge.send("foo", "sent second").await.unwrap();
        assert_eq!(text(receive.await), "sent second");
    }

    async fn a_thread_echoes_one_key_to_another(edge) {
        let (echo, from) = (edge.to.clone(), edge.from.name().clone());
        let thread = std::thread::spawn(move || echo.send(&from, "bar", echo.recv(&from, "foo").wait()?)?.wait());
        edge.from.send(edge.to.name(), "foo", string("secret")).unwrap();
        assert_eq!(text(edge.from.recv(edge.to.name(), "bar").await), "secret");
        thread.join().unwrap().unwrap();
    }

    async fn a_waiting_receive_is_cancelled_alone(edge) {
        let receives = [(); 4].map(|()| edge.recv("foo"));
        receives[1].cancel();
        receives[3].cancel();
        drop([edge.send("foo", "one"), edge.send("foo", "two")]);
        let [first, second, third, fourth] = receives;
        assert_eq!([text(first.await), text(third.await)], ["one", "two"]);
        assert_eq!([code(second.await), code(fourth.await)], [Code::Cancelled; 2]);
    }

    async fn a_cancel_after_delivery_does_nothing(edge) {
        let receive = edge.recv("foo");
        let mut delivery = edge.send("foo", "hello");
        eventually(|| delivery.is_done());
        receive.cancel();
        delivery.cancel();
        assert_eq!(text(receive.await), "hello");
        assert!(delivery.wait_for(Duration::ZERO).unwrap().is_ok());
    }

    async fn a_receive_that_is_out_of_time_still_takes_a_queued_value(edge) {
        let expired = || edge.to.recv_key(&edge.key("foo")).timeout(Duration::ZERO);
        let error = expired().await.unwrap_err();
        assert_eq!((error.code(), error.peer()), (Code::DeadlineExceeded, Some(edge.from.name())));
        assert!(error.key().unwrap().contains("foo"));
        edge.send("foo", "queued");
        await_unclaimed(&edge.to, 1);
        assert_eq!(text(expired().await), "queued");
        // Nothing of the timed-out receive is left for this to trip over.
        edge.to.abort(STEP, Error::new(Code::Aborted, "")).unwrap();
    }

    async fn a_send_that_is_out_of_time_is_taken_back(edge) {
        let delivery = edge.send("foo", "late");
        await_unclaimed(&edge.to, 1);
        assert_eq!(code(delivery.timeout(Duration::from_millis(10)).await), Code::DeadlineExceeded);
        await_unclaimed(&edge.to, 0);
        edge.send("foo", "next");
        assert_eq!(text(edge.recv("foo").await), "next");
    }

    async fn a_receive_that_is_dropped_unseen_gives_its_value_back(edge) {
        let out = blank(8);
        let receive = edge.to.recv_key(&edge.key("foo")).out(&out).start().unwrap();
        edge.from.send_key(&edge.key("foo"), bytes(8, 1)).unwrap().await.unwrap();
        edge.from.send_key(&edge.key("foo"), bytes(8, 2)).unwrap();
        await_unclaimed(&edge.to, 1);
        drop(receive);
        out.write::<u8>().unwrap().fill(0);
        assert_pattern(edge.recv("foo").await.unwrap(), 8, 1);
        assert_pattern(edge.recv("foo").await.unwrap(), 8, 2);
    }

    async fn a_hundred_keys_from_sixteen_threads_each_reach_their_own_receiver(edge) {
        std::thread::scope(|scope| {
            for thread in 0..16 {
                let edge = &edge;
                scope.spawn(move || {
                    let keys = |of| (0..100).filter(move |key| key % 16 == of).map(|key| key.to_string());
                    let receives: Vec<_> = keys(thread).map(|key| (edge.recv(&key), key)).collect();
                    keys((thread + 5) % 16).for_each(|key| drop(edge.send(&key, &key)));
                    receives.into_iter().for_each(|(receive, key)| assert_eq!(text(receive.wait()), key));
                });
            }
        });
    }

    async fn ten_thousand_receives_on_one_key_get_their_values_in_order(edge) {
        let early: Vec<_> = (0..5000).map(|_| edge.recv("foo")).collect();
        let deliveries: Vec<_> = (0..10_000).map(|number| edge.send("foo", &number.to_string())).collect();
        let receives = early.into_iter().chain((0..5000).map(|_| edge.recv("foo")));
        assert!(join_all(receives).await.into_iter().map(text).eq((0..10_000).map(|number| number.to_string())));
        try_join_all(deliveries).await.unwrap();
    }

    async fn a_dead_value_keeps_its_place_and_is_counted(edge) {
        for value in [string("before"), Value::Dead, string("after")] {
            edge.from.send_key(&edge.key("foo"), value).unwrap();
        }
        assert_eq!(text(edge.recv("foo").await), "before");
        assert!(edge.to.recv_key(&edge.key("foo")).out(blank(4)).await.unwrap().is_dead());
        assert_eq!(text(edge.recv("foo").await), "after");
        eventually(|| edge.from.stats().iter().any(|row| (row.counters.sent, row.counters.dead_sent) == (3, 1)));
    }

    async fn steps_frames_and_devices_keep_keys_apart(edge) {
        let keys = [edge.key("foo"), edge.key("foo").at(0, 1), Key::new(edge.from.name().clone(), edge.to.name().clone(), "foo")];
        let all = || [STEP, 0].into_iter().flat_map(|step| keys.iter().map(move |key| (step, key)));
        for (step, key) in all() {
            edge.from.rendezvous(step).send(key, string(&format!("{step} {key}"))).unwrap();
        }
        for (step, key) in all().collect::<Vec<_>>().into_iter().rev() {
            assert_eq!(text(edge.to.rendezvous(step).recv(key).await), format!("{step} {key}"));
        }
    }

    async fn an_abort_fails_present_and_future_calls_with_the_first_status(edge) {
        let (receive, queued) = (edge.recv("foo"), edge.send("bar", "queued"));
        await_unclaimed(&edge.to, 1);
        edge.to.rendezvous(STEP).abort(Error::new(Code::Internal, "first")).unwrap();
        edge.to.abort(STEP, Error::new(Code::Aborted, "second")).unwrap();
        edge.to.end_step(STEP).unwrap();
        let errors = [
            receive.await.unwrap_err(),
            queued.await.unwrap_err(),
            edge.to.recv_key(&edge.key("bar")).await.unwrap_err(),
            edge.to.send(edge.from.name(), "foo", Value::Dead).unwrap_err(),
            edge.to.publish("foo", Value::Dead).unwrap_err(),
        ];
        for error in &errors {
            assert_eq!((error.code(), error.message(), error.is_secondary()), (Code::Internal, "first", false));
        }
        assert_eq!(errors[1].fate(), Some(Fate::NotDelivered));
    }

    async fn an_abort_that_races_with_a_receive_always_reaches_it(edge) {
        for step in 1..100 {
            let aborter = edge.from.clone();
            let thread = std::thread::spawn(move || aborter.abort(step, Error::new(Code::Aborted, "")));
            let error = edge.to.in_step(step).recv_key(&edge.key("foo")).await.unwrap_err();
            assert_eq!((error.code(), error.is_secondary()), (Code::Aborted, true));
            thread.join().unwrap().unwrap();
        }
    }

    async fn ending_a_step_frees_it_and_nothing_brings_it_back(edge) {
        let (receive, source) = (edge.recv("foo"), bytes(1 << 20, 1));
        let publication = edge.to.publish("bar", &source).unwrap();
        edge.to.end_step(STEP).unwrap();
        edge.to.end_step(999).unwrap();
        assert_eq!(code(receive.await), Code::Aborted);
        assert_eq!(code(edge.from.send_key(&edge.key("late"), Value::Dead).and_then(Delivery::wait)), Code::Aborted);
        assert_eq!(code(edge.from.fetch(edge.to.name(), "bar").await), Code::Aborted);
        assert!(edge.to.pending().is_empty() && source.write::<u8>().is_ok());
        publication.withdraw(None).await.unwrap();
        assert_eq!([code(edge.to.end_step(0)), code(edge.to.abort(0, Error::invalid("")))], [Code::InvalidArgument; 2]);
    }

    async fn closing_cancels_waiting_receives(edge) {
        let receive = edge.recv("foo");
        edge.to.close(None).await.unwrap();
        assert_eq!(code(receive.await), Code::Cancelled);
        assert_eq!(code(edge.to.recv_key(&edge.key("foo")).await), Code::FailedPrecondition);
        edge.to.close(None).await.unwrap();
    }

    async fn a_key_must_name_this_worker_its_devices_and_its_incarnation(edge) {
        let stranger: Endpoint = "/job:mnist/replica:1/task:200/cpu:0".parse().unwrap();
        let key = edge.key("foo");
        let on_gpu = |end: &Endpoint| Endpoint { device: Some("GPU:0".parse().unwrap()), ..end.clone() };
        for src in [stranger.clone(), on_gpu(key.src())] {
            assert_eq!(code(edge.from.send_key(&Key::new(src, key.dst().clone(), "foo"), Value::Dead)), Code::InvalidArgument);
        }
        for dst in [stranger, on_gpu(key.dst())] {
            assert_eq!(code(edge.to.recv_key(&Key::new(key.src().clone(), dst, "foo")).await), Code::InvalidArgument);
        }
        let stale = key.with_incarnation(7890);
        assert_eq!(code(edge.from.send_key(&stale, Value::Dead)), Code::Aborted);
        let error = edge.to.recv_key(&stale).await.unwrap_err();
        assert!(error.message().contains("1ed2") && error.message().contains(&format!("{:x}", edge.from.incarnation())));
    }

    async fn the_keys_device_decides_where_the_result_lives_unless_on_host(edge) {
        let key = Key::new(edge.from.name().clone(), Endpoint { worker: edge.to.name().clone(), device: Some(SIM) }, "x");
        drop([(); 2].map(|()| edge.from.send_key(&key, bytes(100_000, 1)).unwrap()));
        let on_device = edge.to.recv_key(&key).await.unwrap().into_tensor().unwrap();
        assert_pattern(device::download(&on_device), 100_000, 1);
        let mut on_host = Attributes::default();
        on_host.on_host = true;
        assert_pattern(edge.to.recv_key(&key).attributes(on_host).await.unwrap(), 100_000, 1);
    }

    async fn a_fetch_never_shares_the_published_memory(edge) {
        let (source, rendezvous) = (bytes(300_000, 1), edge.to.rendezvous(STEP));
        let publication = edge.from.rendezvous(STEP).publish("w", (&source).into()).unwrap();
        let fetched = rendezvous.fetch(edge.from.name(), "w", Select::All, None).await.unwrap();
        publication.withdraw(None).await.unwrap();
        source.write::<u8>().unwrap().fill(0);
        assert_pattern(fetched, 300_000, 1);
    }
}

#[tokio::test]
async fn an_edge_within_a_worker_copies_on_the_same_device_after_the_senders_stream() {
    let (edge, stream) = (Edge::new(false), device::stream(7));
    let source = device::upload_later(device::blank(16).with_stream(stream), &bytes(16, 1), stream);
    edge.from.send(edge.to.name(), "foo", &source).unwrap();
    let received = edge.to.recv(edge.from.name(), "foo").await.unwrap().into_tensor().unwrap();
    assert!(*received.device() == SIM && !received.buffer().ptr_eq(source.buffer()));
    assert_pattern(device::download(&received), 16, 1);
}

#[tokio::test]
async fn a_framework_can_mock_the_trait() {
    struct Refusing;

    #[async_trait]
    impl RemoteRendezvous for Refusing {
        fn step(&self) -> u64 {
            1
        }

        fn send(&self, _: &Key, _: Value) -> Result<Delivery> {
            let (delivery, resolve) = Delivery::manual();
            std::thread::spawn(|| resolve(Err(Error::unavailable("mock"))));
            Ok(delivery)
        }

        async fn recv(&self, _: &Key) -> Result<Value> {
            Ok(Value::Dead)
        }

        async fn recv_into(&self, _: &Key, out: Value) -> Result<Value> {
            Ok(out)
        }

        fn publish(&self, _: &str, value: Value) -> Result<Publication> {
            let delivery = self.send(&Key::between("a", "b", "")?, value)?;
            Ok(Publication::new(|_| delivery))
        }

        async fn fetch(
            &self,
            _: &WorkerName,
            _: &str,
            _: Select,
            _: Option<Value>,
        ) -> Result<Value> {
            Ok(Value::Dead)
        }

        fn abort(&self, status: Error) -> Result<()> {
            Err(status)
        }
    }

    let rendezvous: Arc<dyn RemoteRendezvous> = Arc::new(Refusing);
    assert_eq!(
        code(rendezvous.publish("w", Value::Dead).unwrap().withdraw(None).await),
        Code::Unavailable
    );
}
