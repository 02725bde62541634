//! The default limits, in a process that may not have more than 2 GiB.

use integration_tests::{
    data::{assert_pattern, blank, bytes},
    subprocess::alone,
    usage::Usage,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use tensorlane::{Bundle, Code, DType, Error, Result, Select, Tensor, Value, worker};

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.map(drop).unwrap_err();
    let named = error.to_string().contains(cause);
    assert!(error.code() == Code::ResourceExhausted && named, "{error}");
}

#[test]
fn each_limit_refuses_by_name_within_the_cap_and_the_workers_carry_on() {
    alone(&[], || {
        setrlimit(Resource::Data, Rlimit { current: Some(2 << 30), maximum: Some(2 << 30) })
            .unwrap();
        let [a, b] = ["a", "b"].map(|name| worker(name).start().unwrap());
        a.add_peer("b", b.address()).unwrap();
        let send = |value: Value| a.send("b", "k", value);

        assert_refused(send(Tensor::zeros(DType::U8, &[1; 255]).unwrap().into()), "max_rank");
        assert_refused(a.send("b", &"n".repeat(4097), Value::Dead), "max_name_bytes");
        let nested = (0..33).fold(Value::Dead, |inner, _| Bundle::list([inner]).into());
        assert_refused(send(nested), "max_depth");
        assert_refused(send(Bundle::list(vec![Value::Dead; (1 << 20) + 1]).into()), "max_members");
        let pages = || std::iter::repeat_n(0, (1 << 24) + 1);
        assert_refused(send(blank(1).pages(0, pages()).unwrap().into()), "max_pages");
        let select = Select::index([vec![0; (1 << 24) + 1].into()]);
        assert_refused(b.fetch("a", "w").select(select).start(), "max_pages");

        let step = b.in_step(1);
        (0..1 << 20).for_each(|_| step.recv_any("k").start().unwrap().detach());
        assert_refused(step.recv_any("k").start(), "max_pending");
        b.abort(1, Error::new(Code::Aborted, "enough")).unwrap();

        // One byte, seen many times. The second size is within the limit, and over the cap.
        for (len, cause) in [((64 << 30) + 1, "max_receive_bytes"), (32 << 30, "cannot allocate")] {
            let huge = Tensor::strided(blank(1).buffer().clone(), DType::U8, &[len], Some(&[0]), 0);
            let delivery = send(huge.unwrap().into()).unwrap();
            assert_refused(b.recv("a", "k").wait(), cause);
            delivery.cancel();
            assert_eq!(delivery.wait().unwrap_err().code(), Code::Cancelled);
            integration_tests::data::await_unclaimed(&b, 0);
        }

        // Steps that are not neighbours cannot share a tombstone.
        let before = Usage::now().heap;
        (1..500_000).for_each(|number| a.end_step(2 * number).unwrap());
        let delivery = send(bytes(1 << 20, 1).into()).unwrap();
        assert_pattern(b.recv("a", "k").wait().unwrap(), 1 << 20, 1);
        delivery.wait().unwrap();
        let added = Usage::now().heap.saturating_sub(before);
        assert!(added < 16 << 20, "ended steps take {added} bytes");
    });
}
