//! Limits and bad input: each is refused with its cause, and the worker stays usable.

use integration_tests::data::{assert_pattern, assert_same, await_unclaimed, blank, bytes};
use tensorlane::{
    Buffer, Bundle, Code, DType, DeviceId, Fate, Result, Select, Settings, Tensor, Value, Worker,
    worker,
};

fn pair(sender: fn(&mut Settings), receiver: fn(&mut Settings)) -> (Worker, Worker) {
    let (a, b) = (
        worker("a").settings(sender).start().unwrap(),
        worker("b").settings(receiver).start().unwrap(),
    );
    a.add_peer("b", b.address()).unwrap();
    (a, b)
}

fn assert_usable(a: &Worker, b: &Worker) {
    let delivery = a.send("b", "usable", bytes(8, 1)).unwrap();
    assert_pattern(b.recv("a", "usable").wait().unwrap(), 8, 1);
    delivery.wait().unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, code: Code, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.code() == code && error.to_string().contains(cause), "{error}");
}

fn nested(depth: usize) -> Value {
    (0..depth).fold(Value::Dead, |inner, _| Bundle::list([inner]).into())
}

#[test]
fn each_default_limit_lets_its_last_value_through_and_names_its_setting() {
    let (a, b) = pair(|_| {}, |_| {});
    let deep = |rank| Tensor::zeros(DType::U8, &vec![1; rank]).unwrap().into();
    let wide = |members| Bundle::list(vec![Value::Dead; members]).into();
    let paged = |pages| blank(1).pages(0, std::iter::repeat_n(0, pages)).unwrap().into();
    type Make<'a> = &'a dyn Fn(usize) -> Value;
    let limits: [(_, _, Make<'_>); 4] = [
        ("max_rank", 254, &deep),
        ("max_depth", 32, &nested),
        ("max_members", 1 << 20, &wide),
        ("max_pages", 1 << 24, &paged),
    ];
    for (setting, limit, make) in limits {
        assert_refused(a.send("b", "k", make(limit + 1)), Code::ResourceExhausted, setting);
        let value = make(limit);
        a.send("b", "k", &value).unwrap();
        assert!(b.recv("a", "k").wait().unwrap().spec() == value.spec());
    }
    assert_refused(
        a.send("b", &"n".repeat(4097), Value::Dead),
        Code::ResourceExhausted,
        "max_name_bytes",
    );
    a.send("b", &"n".repeat(4096), Value::Dead).unwrap();
    assert!(b.recv("a", &"n".repeat(4096)).wait().unwrap().is_dead());
}

#[test]
fn the_receivers_own_limits_fail_the_delivery() {
    let (a, b) = pair(|_| {}, |it| (it.max_depth, it.max_unclaimed_bytes) = (2, 100_000));
    assert_refused(
        a.send("b", "k", nested(3)).unwrap().wait(),
        Code::ResourceExhausted,
        "max_depth",
    );
    let [_kept, refused] = [1, 2].map(|seed| a.send("b", "k", bytes(60_000, seed)).unwrap());
    let refused = refused.wait();
    assert_eq!(refused.as_ref().unwrap_err().fate(), Some(Fate::NotDelivered));
    assert_refused(refused, Code::ResourceExhausted, "max_unclaimed_bytes");
    assert_pattern(b.recv("a", "k").wait().unwrap(), 60_000, 1);
    assert_usable(&a, &b);
}

#[test]
fn too_many_pending_operations_are_refused_at_once() {
    let (a, b) = pair(|it| it.max_pending = 3, |_| {});
    let receives = [(); 3].map(|()| a.recv("b", "k").start().unwrap());
    assert_refused(a.send("b", "k", Value::Dead), Code::ResourceExhausted, "max_pending");
    drop(receives);
    assert_usable(&a, &b);
}

#[test]
fn a_value_too_large_to_allocate_stays_receivable_into_out() {
    let (a, b) = pair(|_| {}, |it| it.max_receive_bytes = 1000);
    for len in [1001, 1 << 20] {
        a.send("b", "k", bytes(len, 1)).unwrap();
        assert_refused(b.recv("a", "k").wait(), Code::ResourceExhausted, "max_receive_bytes");
        assert_pattern(b.recv("a", "k").out(blank(len)).wait().unwrap(), len, 1);
    }
}

#[test]
fn an_out_that_cannot_hold_a_value_is_refused_unwritten() {
    let (a, b) = pair(|_| {}, |_| {});
    a.send("b", "k", Bundle::list([bytes(4, 1), bytes(4, 2)])).unwrap();
    await_unclaimed(&b, 1);
    let pool = blank(8);
    let part = |start: i64, step: i64| {
        pool.select(&[tensorlane::Index::Slice {
            start: Some(start),
            stop: Some(start + 4 * step),
            step,
        }])
        .unwrap()
    };
    let repeated = Tensor::strided(pool.buffer().clone(), DType::U8, &[4], Some(&[0]), 0).unwrap();
    static CONSTANT: [u8; 4] = [0; 4];
    // SAFETY: the memory is static, and marked as read-only.
    let constant =
        unsafe { Buffer::from_raw(CONSTANT.as_ptr().cast_mut(), 4, DeviceId::CPU, false, ()) };
    for (out, cause) in [
        ([part(0, 1), part(3, 1)], "overlaps"),
        ([pool.pages(0, [0, 1, 1, 2]).unwrap(), blank(4)], "overlaps"),
        ([repeated, blank(4)], "overlaps"),
        ([part(0, 1), Tensor::from_buffer(constant, DType::U8, &[4]).unwrap()], "read-only"),
        ([part(0, 1), blank(5)], "member 1"),
    ] {
        assert_refused(
            b.recv("a", "k").out(Bundle::list(out)).wait(),
            Code::InvalidArgument,
            cause,
        );
    }
    assert_refused(
        b.recv("a", "k").select(Select::index([0.into()])).wait(),
        Code::InvalidArgument,
        "only a fetch",
    );
    assert_same(&pool, blank(8));
    // Members that interleave without touching are fine.
    b.recv("a", "k").out(Bundle::list([part(0, 2), part(1, 2)])).wait().unwrap();
    assert_same(part(1, 2), bytes(4, 2));
}

#[test]
fn a_small_fetch_cannot_make_the_publisher_copy_without_bound() {
    let (a, b) = pair(|_| {}, |_| {});
    a.publish("s", Tensor::from_strings(&[1, 1], &["x"]).unwrap()).unwrap();
    let repeats = Select::index([vec![0; 1 << 15].into(), vec![0; 1 << 16].into()]);
    assert_refused(b.describe("a", "s").select(repeats).wait(), Code::ResourceExhausted, "repeats");
    assert_usable(&a, &b);
}

#[test]
fn imported_memory_that_the_kernel_refuses_fails_only_its_own_receive() {
    static CONSTANT: [u8; 1 << 20] = [1; 1 << 20];
    let [a, b] = ["a", "b"].map(|name| worker(name).transports(["tcp"]).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    // SAFETY: calling it writable is the mistake under test. Only the kernel tries, and it fails.
    let buffer =
        unsafe { Buffer::from_raw(CONSTANT.as_ptr().cast_mut(), 1 << 20, DeviceId::CPU, true, ()) };
    a.send("b", "k", bytes(1 << 20, 1)).unwrap();
    let out = Tensor::from_buffer(buffer, DType::U8, &[1 << 20]).unwrap();
    assert_refused(
        b.recv("a", "k").out(out).wait(),
        Code::InvalidArgument,
        "cannot write to `out`",
    );
    assert_pattern(b.recv("a", "k").wait().unwrap(), 1 << 20, 1);
}

#[test]
fn foreign_memory_is_kept_alive_until_its_transfer_is_over() {
    let ((a, b), elements) =
        (pair(|_| {}, |_| {}), std::sync::Arc::new(bytes(1 << 20, 1).to_vec::<u8>().unwrap()));
    let (address, alive) = (elements.as_ptr().cast_mut(), std::sync::Arc::downgrade(&elements));
    // SAFETY: the owner holds the vector, which nothing writes to.
    let buffer = unsafe { Buffer::from_raw(address, 1 << 20, DeviceId::CPU, false, elements) };
    let delivery =
        a.send("b", "k", Tensor::from_buffer(buffer, DType::U8, &[1 << 20]).unwrap()).unwrap();
    assert_eq!(alive.strong_count(), 1);
    assert_pattern(b.recv("a", "k").wait().unwrap(), 1 << 20, 1);
    delivery.wait().unwrap();
    assert_eq!(alive.strong_count(), 0);
}
