//! When a receiver holds `Taken` back, to share a write with its reply.

use std::time::Duration;

use super::star::{HUB, Star};
use crate::protocol::{Urgency, Wanted};

#[test]
fn a_verdict_waits_only_if_the_last_one_had_a_quick_reply() {
    let mut star = Star::new(1);
    let replies_after = [Some(1), Some(1), Some(1000), Some(14), None, Some(16), Some(1)];
    let waited = replies_after.map(|micros| {
        star.send(1, HUB, 0);
        star.urgency = None;
        let (peer, request) = star.request(HUB, 1, 0, Wanted::Key);
        star.input(HUB, |machine| machine.receive(peer, request)).unwrap();
        let waits = star.urgency.unwrap() == Urgency::Lazy;
        star.settle();
        if let Some(micros) = micros {
            star.now += Duration::from_micros(micros);
            star.send(HUB, 1, 0);
        }
        waits
    });
    assert_eq!(waited, [false, true, true, false, true, false, false]);
}
