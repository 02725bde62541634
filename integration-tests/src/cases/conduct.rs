//! Promises 6 to 9: no silent fallback, closed by default, bounded, and free when idle.

use std::{
    collections::HashSet,
    fs,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};
use tensorlane::{Buffer, Code, DType, DeviceId, Tensor, Value, block_on};

use super::{Case, assert_fails, case, mutual};
use crate::{
    data::{assert_pattern, blank, bytes, eventually, eventually_within, has_landed},
    side::Side,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        mutual("the_route_and_the_counters_name_the_transport_that_was_asked_for", |side| {
            swap(side, &bytes(side.large(), 1), &blank(side.large()));
            let route =
                block_on(side.worker.route(side.peer, &DeviceId::CPU, &DeviceId::CPU)).unwrap();
            assert_eq!((route.transport.as_str(), route.staged), (side.transport(), false));
            assert!(
                route
                    .rejected
                    .iter()
                    .all(|(name, why)| name != side.transport() && !why.message().is_empty())
            );
            let rows = side
                .worker
                .stats()
                .into_iter()
                .map(|it| (it.transport, it.counters.sent_bytes, it.counters.received_bytes));
            assert_eq!(
                Vec::from_iter(rows),
                [(route.transport, side.large() as u64, side.large() as u64)]
            );
        }),
        mutual("every_socket_stays_on_loopback", |side| {
            swap(side, &bytes(side.large(), 1), &blank(side.large()));
            // Looking while another link is made may also catch a listener that is soon closed.
            let (third, mut addresses) = (side.extra_worker("third"), HashSet::new());
            eventually(|| {
                addresses.extend(bound_addresses());
                side.worker.peers().contains(third.name())
            });
            // As the kernel prints 127.0.0.1, ::ffff:127.0.0.1 and ::1.
            let is_loopback =
                |ip: &String| ip.ends_with("0100007F") || ip == "00000000000000000000000001000000";
            assert!(!addresses.is_empty() && addresses.iter().all(is_loopback), "{addresses:?}");
        }),
        mutual("a_worker_with_another_secret_gets_nothing", |side| {
            let _publication = side.worker.publish("w", bytes(8, 1)).unwrap();
            let stranger =
                side.builder("stranger").secret("not the secret of the case").start().unwrap();
            stranger.add_peer(side.worker.name(), side.worker.address()).unwrap();
            assert_fails(stranger.fetch(side.worker.name(), "w").wait(), Code::Unauthenticated);
            assert!(side.worker.peers().iter().all(|peer| peer.job() == side.peer));
        }),
        case(
            "memory_is_let_go_once_its_transfers_are_over",
            |side| {
                let [(cancelled, a), (filled, b)] = [(); 2].map(|()| watched(blank(side.long())));
                let receive = side.worker.recv(side.peer, "k").out(&cancelled).start().unwrap();
                eventually(|| has_landed(&cancelled, 0));
                drop((receive, cancelled));
                assert_pattern(
                    side.worker.recv(side.peer, "k").out(filled).wait().unwrap(),
                    side.long(),
                    1,
                );
                assert_freed(&[a, b]);
            },
            |side| {
                let (source, owner) = watched(bytes(side.long(), 1));
                side.worker.register(&source).unwrap();
                side.worker.send(side.peer, "k", source).unwrap().wait().unwrap();
                assert_freed(&[owner]);
            },
        ),
        Case {
            needs_gib: 2,
            ..mutual("a_large_transfer_takes_no_copy_of_its_tensor", |side| {
                let (source, out) = (bytes(side.long(), 1), bytes(side.long(), 2));
                swap(side, &bytes(side.large(), 1), &blank(side.large()));
                // This resets the peak to the present.
                fs::write("/proc/self/clear_refs", "5").unwrap();
                let before = peak_resident();
                swap(side, &source, &out);
                let added = peak_resident().saturating_sub(before);
                assert!(
                    added < side.long() / 2,
                    "{} bytes each way took {added} more",
                    side.long()
                );
            })
        },
        mutual("a_value_past_a_limit_is_refused_and_the_link_carries_on", |side| {
            let error = assert_fails(
                side.worker.send(side.peer, &"n".repeat(4097), Value::Dead),
                Code::ResourceExhausted,
            );
            assert!(error.to_string().contains("max_name_bytes"));
            swap(side, &bytes(side.large(), 1), &blank(side.large()));
        }),
        mutual("an_idle_link_takes_under_one_percent_of_a_core", |side| {
            swap(side, &bytes(side.large(), 1), &blank(side.large()));
            let mut waiting = side.worker.recv(side.peer, "never").start().unwrap();
            // The best of a few seconds, as the first may still hold the end of the transfer.
            let mut shares = (0..5).map(|_| {
                let (before, started) = (cpu_time(), Instant::now());
                assert!(waiting.wait_for(Duration::from_millis(1100)).is_none());
                (cpu_time() - before).div_duration_f64(started.elapsed())
            });
            assert!(shares.any(|share| share < 0.01), "it is never idle");
            side.barrier("measured");
        }),
    ]
}

/// Both sides send `source`, which has the pattern for 1, and receive into `out`.
pub(super) fn swap(side: &Side, source: &Tensor, out: &Tensor) {
    let delivery = side.worker.send(side.peer, "swap", source).unwrap();
    assert_pattern(side.worker.recv(side.peer, "swap").out(out).wait().unwrap(), out.nbytes(), 1);
    delivery.wait().unwrap();
}

/// A tensor over imported memory, and a way to see whether that is still held.
fn watched(memory: Tensor) -> (Tensor, Weak<Tensor>) {
    let (len, owner) = (memory.nbytes(), Arc::new(memory));
    let alive = Arc::downgrade(&owner);
    // SAFETY: the owner keeps the memory, and is used for nothing else.
    let buffer = unsafe { Buffer::from_raw(owner.address(), len, DeviceId::CPU, true, owner) };
    (Tensor::from_buffer(buffer, DType::U8, &[len]).unwrap(), alive)
}

fn assert_freed(owners: &[Weak<Tensor>]) {
    let freed = || owners.iter().all(|owner| owner.strong_count() == 0);
    assert!(eventually_within(Duration::from_secs(5), freed), "a buffer is still held");
}

pub(super) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap()
}

fn peak_resident() -> usize {
    crate::usage::status("VmHWM") << 10
}

/// The local IP address of each of this process's TCP and UDP sockets, in hex.
fn bound_addresses() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let ours: HashSet<_> = links.map(|link| link.to_string_lossy().into_owned()).collect();
    let tables = ["tcp", "tcp6", "udp", "udp6"]
        .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines().skip(1))
        .map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| ours.contains(&format!("socket:[{}]", row[9])))
        .map(|row| row[1].split(':').next().unwrap().to_owned())
        .collect()
}
