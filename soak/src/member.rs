//! One life of one worker, in a process of its own.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use integration_tests::{
    data::{assert_pattern, bytes, eventually_within},
    usage::Usage,
};
use rustix::process::{Signal, set_parent_process_death_signal};
use tensorlane::{Code, Worker, block_on};

use crate::{
    Arguments,
    messages::{Edge, Event, Order, name, report},
    traffic::End,
};

/// What the buffers of one link may keep of their growth.
const SLACK_PER_PEER: usize = 1 << 20;

pub fn slack(workers: u8) -> usize {
    SLACK_PER_PEER * usize::from(workers)
}

pub fn run(arguments: &Arguments, index: usize, life: u64, port: u64) -> Result<(), String> {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(|cause| cause.to_string())?;
    std::panic::set_hook(Box::new(|panic| {
        report(&Event::Wrong(panic.to_string()));
        std::process::abort();
    }));
    // Left to itself, glibc keeps ever more freed memory in each thread's arena, which looks like a leak.
    // SAFETY: no other thread is allocating yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    let start = |port| {
        let builder = tensorlane::worker(name(index)).listen(format!("127.0.0.1:{port}"));
        // So that values of one size are streamed between some workers, and not between others.
        let stream_bytes = (index % 2 == 1).then_some(128 << 10);
        builder.checksum(arguments.checksum).settings(|it| it.stream_bytes = stream_bytes).start()
    };
    let worker = match start(port) {
        // Some connection has taken the old port meanwhile.
        Err(error) if error.code() == Code::AlreadyExists => start(0),
        started => started,
    };
    let worker = worker.map_err(|error| error.to_string())?;
    let peers = Vec::from_iter((0..arguments.workers.into()).filter(|&peer| peer != index));
    for &peer in &peers {
        let transport = &arguments.transports[(index + peer) % arguments.transports.len()];
        worker.set_transports(name(peer), [transport]).map_err(|error| error.to_string())?;
    }
    report(&Event::Listening(worker.address().to_owned()));

    let (largest, stops) = (arguments.largest as usize, [(); 2].map(|()| AtomicBool::new(false)));
    std::thread::scope(|scope| {
        let mut threads = [Vec::new(), Vec::new()];
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let mut usage = None;
            match serde_json::from_str(&line).expect("it is an order") {
                Order::Peer(peer, address) => {
                    worker.add_peer(name(peer), &address).unwrap();
                    continue;
                }
                Order::Start => {
                    for (&peer, fixed) in peers.iter().flat_map(|it| [(it, false), (it, true)]) {
                        let [sender, receiver] = [(index, peer, 0), (peer, index, 1)].map(|it| {
                            let edge = Edge { from: it.0, to: it.1, fixed };
                            End { worker: &worker, edge, largest, stop: &stops[it.2] }
                        });
                        threads[0].push(scope.spawn(move || sender.send(life)));
                        threads[1].push(scope.spawn(move || receiver.receive()));
                    }
                    continue;
                }
                order @ (Order::StopSending | Order::StopReceiving) => {
                    let side = usize::from(matches!(order, Order::StopReceiving));
                    stops[side].store(true, Relaxed);
                    threads[side].drain(..).for_each(|thread| thread.join().unwrap());
                }
                Order::Greet => greet(&worker, &peers, largest),
                Order::Measure(start) => usage = Some(settle(start, slack(arguments.workers))),
                Order::Close => {
                    assert!(worker.pending().is_empty(), "{:?} is left", worker.pending());
                    block_on(worker.close(None)).unwrap();
                }
            }
            report(&Event::Done(usage));
        }
    });
    Ok(())
}

fn greet(worker: &Worker, peers: &[usize], largest: usize) {
    // The first is too large for a stream, so that the bulk path is set up as well.
    for (len, count) in [(largest.max(17 << 20), 1), (largest, 1), (60_000, 64)] {
        let (source, all) = (bytes(len, 1), peers.repeat(count));
        let send = |&peer: &usize| worker.send(name(peer), "greeting", &source).unwrap();
        let deliveries = Vec::from_iter(all.iter().map(send));
        for peer in all {
            assert_pattern(worker.recv(name(peer), "greeting").wait().unwrap(), len, 1);
        }
        deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
    }
}

/// Buffers shrink within a few heartbeats, and a thread that has done blocking work stays ten seconds.
fn settle(start: Option<Usage>, slack: usize) -> Usage {
    std::thread::sleep(Duration::from_secs(3));
    eventually_within(Duration::from_secs(15), || {
        std::thread::sleep(Duration::from_millis(100));
        start.is_none_or(|start| Usage::now().is_back_at(&start, slack))
    });
    Usage::now()
}
