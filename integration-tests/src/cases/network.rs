//! What a network does to a link: it goes dead or slow, loses and reorders packets, and shrinks.

use std::time::{Duration, Instant};

use tensorlane::{Code, DeviceId, Handle, Tensor, Value, block_on};

use super::{
    Case, assert_fails,
    cancelling::{POISON, PROMPTLY, is_poisoned},
    case,
    conduct::swap,
    losing_peers::{SLACK, assert_lost},
    within,
};
use crate::{
    data::{assert_pattern, await_unclaimed, blank, bytes, eventually, has_landed},
    side::Side,
};

const LEN: usize = 10 << 20;
const SILENCE: Duration = Duration::from_secs(4);
const NO_OFFLOADS: &str = "ethtool -K veth tx off rx off tso off gso off gro off";
const MEND: &str = "nft flush ruleset; tc qdisc replace dev veth root pfifo";

fn slow(megabits: u32) -> String {
    format!("tc qdisc replace dev veth root tbf rate {megabits}mbit burst 128kb latency 20ms")
}

/// Filters what comes in over the veth pair.
fn filter(rules: &str) -> String {
    let chain = format!("type filter hook input priority 0; iifname lo accept; {rules};");
    format!("nft 'table inet faults {{ chain input {{ {chain} }}; }}'")
}

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        Case {
            settings: |settings| settings.silence_limit = SILENCE,
            ..case("a_dead_network_fails_a_waiting_receive_and_a_mended_one_heals", dead, |side| {
                assert_pattern(side.worker.recv_any("anew").wait().unwrap().1, LEN, 1);
            })
        },
        Case {
            settings: |settings| settings.silence_limit = 2 * SILENCE,
            ..case("an_outage_a_second_under_the_silence_limit_loses_nothing", outage, |side| {
                side.barrier("mended");
                send_in_order(side, 1);
            })
        },
        case("a_receive_given_up_on_a_slow_network_is_never_written_again", give_up, |side| {
            send_in_order(side, 2)
        }),
        Case {
            skip_reason: |backend| {
                (backend.transport != "tcp").then(|| "it is about spliced pages".into())
            },
            ..case("a_cancelled_source_leaves_nothing_of_itself_in_a_send_queue", recall, |side| {
                let receive = side.worker.recv(side.peer, "k").start().unwrap();
                assert_fails(receive.wait(), Code::Cancelled);
                assert_pattern(side.worker.recv(side.peer, "next").wait().unwrap(), LEN, 2);
                side.worker.recv(side.peer, "next").wait().unwrap();
            })
        },
        case("connections_cut_in_mid_transfer_lose_and_repeat_nothing", cut, |side| {
            send_in_order(side, 4)
        }),
        case("a_transfer_outlasts_lost_offloads_and_a_smaller_mtu", shrink, |side| {
            send_in_order(side, 1)
        }),
        case("large_and_small_values_outlast_loss_and_reordering", lossy, |side| {
            side.barrier("lossy");
            talk_beside_bulk(side);
        }),
        Case {
            skip_reason: |backend| {
                (backend.transport == "tcp").then(|| "it is the fallback itself".into())
            },
            ..case("a_blocked_transport_gives_way_to_tcp_and_comes_back", fall_back, |side| {
                side.worker.set_transports(side.peer, [side.transport(), "tcp"]).unwrap();
                side.barrier("allowed");
                send_in_order(side, 2);
            })
        },
    ];
    cases.map(|case| Case { two_hosts: true, ..case }).into()
}

/// Sends `count` large values on one key, each followed by a small one.
fn send_in_order(side: &mut Side, count: u64) {
    let values = (0..count).flat_map(|seed| [bytes(LEN, seed), bytes(8, seed)]);
    let send = |value| side.worker.send(side.peer, "k", value).unwrap();
    Vec::from_iter(values.map(send)).into_iter().for_each(|delivery| delivery.wait().unwrap());
}

/// Starts to receive the next large value, and returns once some of it has landed.
fn start_landing(side: &Side) -> (Handle<Value>, Tensor) {
    let out = blank(LEN);
    let receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
    eventually(|| has_landed(&out, 0));
    (receive, out)
}

#[track_caller]
fn finish(side: &Side, receive: Handle<Value>, seed: u64) {
    assert_pattern(receive.wait().unwrap(), LEN, seed);
    assert_pattern(side.worker.recv(side.peer, "k").wait().unwrap(), 8, seed);
}

/// Slows the veth pair so that a transfer lasts ten seconds, and injects `fault` in the middle of one.
fn in_mid_transfer(side: &Side, seed: u64, fault: impl FnOnce()) {
    side.at_both_ends(&slow(8));
    let (receive, _) = start_landing(side);
    fault();
    assert!(!receive.is_done(), "the transfer was not caught in the middle");
    side.at_both_ends("tc qdisc replace dev veth root pfifo");
    finish(side, receive, seed);
}

fn dead(side: &mut Side) {
    let receive = side.worker.recv(side.peer, "k").start().unwrap();
    side.at_both_ends(&filter("drop"));
    within(SILENCE + SLACK, || assert_lost(receive.wait()));
    side.at_both_ends(MEND);
    side.worker.add_peer(side.peer, side.second_address()).unwrap();
    side.worker.send(side.peer, "anew", bytes(LEN, 1)).unwrap().wait().unwrap();
}

fn outage(side: &mut Side) {
    let mut receive = side.worker.recv(side.peer, "k").start().unwrap();
    let began = Instant::now();
    side.at_both_ends(&filter("drop"));
    let left = (2 * SILENCE - Duration::from_secs(1)).saturating_sub(began.elapsed());
    assert!(receive.wait_for(left).is_none(), "the peer was lost too soon");
    side.at_both_ends("nft flush ruleset");
    side.barrier("mended");
    finish(side, receive, 0);
}

fn give_up(side: &mut Side) {
    for seed in 0..2 {
        side.at_both_ends(&slow(8));
        let (receive, out) = start_landing(side);
        within(PROMPTLY, || match seed {
            0 => _ = assert_fails(receive.timeout(SLACK).wait(), Code::DeadlineExceeded),
            _ => drop(receive),
        });
        out.write::<u8>().unwrap().fill(POISON);
        side.at_both_ends(MEND);
        finish(side, side.worker.recv(side.peer, "k").start().unwrap(), seed);
        assert!(is_poisoned(&out), "the destination was written after its receive had ended");
    }
}

/// The filter counts the packets that leave with what the source holds after the cancel.
fn recall(side: &mut Side) {
    let here = std::process::id();
    let count = "nft 'table inet leaks { chain output { type filter hook output priority 0;
        @th,1024,64 0xeeeeeeeeeeeeeeee counter; }; }'";
    crate::veth::run(here, &format!("{NO_OFFLOADS}; {}; {count}", slow(1)));
    let source = bytes(LEN, 1);
    let mut delivery = side.worker.send(side.peer, "k", &source).unwrap();
    assert!(delivery.wait_for(SLACK).is_none());
    delivery.cancel();
    assert_fails(within(PROMPTLY, || delivery.wait()), Code::Cancelled);
    source.copy_from(&vec![POISON; LEN]).unwrap();
    crate::veth::run(here, "tc qdisc replace dev veth root pfifo");
    side.worker.send(side.peer, "next", bytes(LEN, 2)).unwrap().wait().unwrap();
    let leaked =
        || !crate::veth::run(here, "nft list table inet leaks").contains("counter packets 0 ");
    assert!(!leaked(), "what was written after the delivery had ended has left the host");
    // The same bytes do show when they are sent.
    side.worker.send(side.peer, "next", &source).unwrap().wait().unwrap();
    assert!(leaked());
}

fn cut(side: &mut Side) {
    for seed in 0..4 {
        in_mid_transfer(side, seed, || {
            let killed = crate::veth::run(std::process::id(), "ss -HKtn state established");
            assert!(!killed.is_empty(), "this kernel cannot cut a connection");
        });
    }
    assert!(side.worker.pending().is_empty());
}

fn shrink(side: &mut Side) {
    in_mid_transfer(side, 0, || {
        side.at_both_ends(&format!("{NO_OFFLOADS}; ip link set dev veth mtu 1280"));
    });
}

fn lossy(side: &mut Side) {
    // One packet in twenty takes a slow queue, and is overtaken.
    let reorder = "tc qdisc add dev veth root handle 1: htb default 1
        tc class add dev veth parent 1: classid 1:1 htb rate 1gbit quantum 60000
        tc class add dev veth parent 1: classid 1:2 htb rate 4mbit
        nft 'table inet faults { chain output { type filter hook output priority 0;
            numgen random mod 20 == 0 meta priority set \"1:2\"; }; }'";
    let lose = filter("numgen random mod 100 == 0 counter drop");
    side.at_both_ends(&format!("{NO_OFFLOADS}\n{reorder}\n{lose}"));
    side.barrier("lossy");
    talk_beside_bulk(side);
    let counted = side.at_both_ends("nft list ruleset; tc -s class show dev veth classid 1:2");
    for counter in ["counter packets ", "Sent "] {
        let counts = counted.split(counter).skip(1).map(|rest| !rest.starts_with('0'));
        assert!(counts.eq([true, true]), "no packet was lost, or none was late: {counted}");
    }
}

fn talk_beside_bulk(side: &Side) {
    let delivery = side.worker.send(side.peer, "k", bytes(LEN, 2)).unwrap();
    let receive = side.worker.recv(side.peer, "k").start().unwrap();
    (0..20).for_each(|_| swap(side, &bytes(64, 1), &blank(64)));
    assert_pattern(receive.wait().unwrap(), LEN, 2);
    delivery.wait().unwrap();
}

fn fall_back(side: &mut Side) {
    side.worker.set_transports(side.peer, [side.transport(), "tcp"]).unwrap();
    side.barrier("allowed");
    await_unclaimed(&side.worker, 4);
    let route = || block_on(side.worker.route(side.peer, &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    assert_eq!(route().transport, side.transport());
    // Every connection of `tcp` has a worker's port at one end.
    let ports = [side.worker.address(), side.second_address()];
    let ports = ports.map(|address| address.rsplit(':').next().unwrap()).join(", ");
    let only_tcp = format!("tcp dport {{ {ports} }} accept; tcp sport {{ {ports} }} accept; drop");
    in_mid_transfer(side, 0, || _ = side.at_both_ends(&filter(&only_tcp)));
    let fallen = route();
    assert_eq!(fallen.transport, "tcp");
    assert!(fallen.rejected.iter().any(|(name, _)| name == side.transport()));

    side.at_both_ends(MEND);
    eventually(|| route().transport == side.transport());
    finish(side, side.worker.recv(side.peer, "k").start().unwrap(), 1);
    let rows = side.worker.stats();
    assert!(rows.len() == 2 && rows.iter().all(|it| it.counters.received == 2), "{rows:?}");
}
