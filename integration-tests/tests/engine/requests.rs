//! Serving requests from Rust: plain values, the inbox, and publications that end by themselves.
//! The Python tests go through the cases, and the simulation through the orders of events.

use std::time::Duration;

use integration_tests::data::{assert_pattern, await_unclaimed, blank, bytes};
use tensorlane::{
    Bundle, Code, DeviceId, Ending, Endpoint, Error, Fate, Key, MemberKey, Plain, PublishOptions,
    Value, Worker, block_on, worker,
};

const SIZES: [usize; 3] = [8, 200_000, 32 << 20];

fn pair() -> (Worker, Worker) {
    let (a, b) = (worker("a").start().unwrap(), worker("b").start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    (a, b)
}

#[test]
fn plain_values_arrive_beside_a_tensor_for_which_alone_there_is_an_out() {
    let (a, b) = pair();
    for len in SIZES {
        let members = [
            (MemberKey::Name("kv"), Value::from(bytes(len, 1))),
            (MemberKey::Name("1"), "name".into()),
            (MemberKey::Integer(1), Bundle::tuple([Value::from(true), u64::MAX.into()]).into()),
            (MemberKey::Name("tokens"), Vec::from_iter(0..100_000i64).into()),
        ];
        let (sent, out) = (Value::from(Bundle::keyed(members).unwrap()), blank(len));
        a.send("b", "k", &sent).unwrap();
        let got = b.recv("a", "k").out(Bundle::map([("kv", &out)]).unwrap()).wait().unwrap();
        assert_pattern(&out, len, 1);
        assert_eq!(got.spec(), sent.spec());
        assert_eq!(got.get("1").and_then(Value::as_str), Some("name"));
        assert_eq!(got.get("tokens").and_then(Value::as_ints).unwrap()[99_999], 99_999);
    }
    let too_long = Plain::from(vec![0i64; 9 << 20]);
    let error = a.send("b", "k", Bundle::list([too_long.clone(), too_long])).unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
}

#[test]
fn an_offer_has_the_full_key_and_outlives_a_wait_that_was_dropped_unseen() {
    let (a, b) = pair();
    let on_cpu = Endpoint { worker: b.name().clone(), device: Some(DeviceId::CPU) };
    for (seed, len) in (0..).zip(SIZES) {
        let key = Key::new(a.name().clone(), on_cpu.clone(), "job/a\nb").at(3, -1);
        let delivery = a.in_step(5).send_key(&key, bytes(len, seed)).unwrap();
        await_unclaimed(&b, 1);
        let unseen = b.incoming("job/").start().unwrap();
        assert!(unseen.is_done());
        drop(unseen);
        let offer = b.incoming("job/").wait().unwrap();
        assert_eq!((offer.key(), offer.step(), offer.spec().nbytes()), (&key, 5, len));
        // The receive needs no offer once it has begun.
        let receive = offer.accept().start().unwrap();
        drop(offer);
        assert_pattern(receive.wait().unwrap(), len, seed);
        delivery.wait().unwrap();
    }
}

#[test]
fn a_rejection_has_the_servers_code_even_within_one_worker() {
    let (a, b) = pair();
    for sender in [&a, &b] {
        let delivery = sender.send("b", "job", bytes(1 << 20, 0)).unwrap();
        let offer = b.incoming("").wait().unwrap();
        offer.reject(Error::new(Code::PermissionDenied, "not yours")).unwrap();
        let error = delivery.wait().unwrap_err();
        assert_eq!(
            (error.code(), error.fate()),
            (Code::PermissionDenied, Some(Fate::NotDelivered))
        );
        assert!(error.message().contains("not yours"), "{error}");
    }
}

#[test]
fn a_publication_says_why_it_ended_and_frees_its_memory_first() {
    let (a, b) = pair();
    let source = bytes(1 << 20, 0);
    let named = PublishOptions::default().named_readers([a.name().clone(), b.name().clone()]);
    let publication = a.publish_with("kv", &source, named).unwrap();
    b.fetch("a", "kv").wait().unwrap();
    assert_eq!(publication.end().unwrap().get(), None);
    a.release("a", "kv").start().unwrap();
    assert_eq!(block_on(publication.end().unwrap()), Ending::Read);
    source.write::<u8>().unwrap().fill(0);

    let leased = PublishOptions::default().lease(Duration::from_millis(10));
    let publication = a.publish_with("other", &source, leased).unwrap();
    assert_eq!(publication.end().unwrap().wait(), Ending::Expired);
    assert_eq!(publication.renew(None).unwrap_err().code(), Code::NotFound);
    publication.withdraw(None).wait().unwrap();
    assert_eq!(
        b.recv("a", "k").without_waiting().wait().unwrap_err().code(),
        Code::InvalidArgument
    );
}
