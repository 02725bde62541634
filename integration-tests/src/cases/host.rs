//! What a busy, shared host does to a worker that runs for long.

use std::{
    fs::{self, File},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tensorlane::{Code, DType, DeviceId, block_on};

use super::{
    Case, assert_fails, case,
    conduct::swap,
    losing_peers::{SILENCE, SLACK, assert_lost},
    mutual, within,
};
use crate::{
    data::{assert_pattern, await_unclaimed, blank, bytes},
    side::Side,
};

fn swap_large(side: &Side) {
    swap(side, &bytes(side.large(), 1), &blank(side.large()));
}

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case {
            settings: |settings| settings.silence_limit = SILENCE,
            ..case("a_host_that_freezes_past_the_silence_limit_loses_nothing", freeze, |side| {
                side.worker
                    .send(side.peer, "before", bytes(side.large(), 1))
                    .unwrap()
                    .wait()
                    .unwrap();
                side.worker.send(side.peer, "after", bytes(8, 2)).unwrap().wait().unwrap();
            })
        },
        mutual("signals_on_every_thread_disturb_no_transfer", signals),
        case("a_worker_out_of_descriptors_keeps_its_peers_and_recovers", hoard, |side| {
            side.barrier("hoarding");
            swap_large(side);
            let (third, address) = (side.builder("third").start().unwrap(), side.recv_line());
            third.add_peer(side.peer, &address).unwrap();
            let mut delivery = third.send(side.peer, "k", bytes(side.large(), 3)).unwrap();
            assert!(delivery.wait_for(SLACK).is_none());
            side.barrier("waiting");
            delivery.wait().unwrap();
        }),
        Case {
            settings: |settings| settings.silence_limit = SILENCE,
            ..case("a_dead_peer_whose_forked_child_holds_its_sockets_is_lost", orphan, |side| {
                swap_large(side);
                side.send_line(&fork_sleeper().to_string());
                swap_large(side);
                side.await_death();
            })
        },
        Case {
            skip_reason: |backend| {
                (backend.transport != "shm" || backend.label.ends_with("_streamed"))
                    .then(|| "it is about shm's bulk path".into())
            },
            ..case(
                "a_filter_that_denies_cross_memory_attach_costs_one_side_a_copy",
                |side| assert_route_after(side, || {}, ["sending: two", "receiving: one"]),
                |side| assert_route_after(side, deny_attach, ["sending: one", "receiving: two"]),
            )
        },
    ]
}

/// As when a virtual machine is paused, or a container's cgroup is frozen.
fn freeze(side: &mut Side) {
    await_unclaimed(&side.worker, 1);
    let waiting = side.worker.recv(side.peer, "after").start().unwrap();
    let (both, seconds) = (format!("$PPID {}", side.second_id()), SILENCE.as_secs() + 1);
    let script = format!("kill -STOP {both}; sleep {seconds}; kill -CONT {both}");
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    assert_pattern(side.worker.recv(side.peer, "before").wait().unwrap(), side.large(), 1);
    assert_pattern(waiting.wait().unwrap(), 8, 2);
}

/// As under a sampling profiler, but with a handler that does not restart system calls.
fn signals(side: &mut Side) {
    static CAUGHT: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        CAUGHT.store(true, Relaxed);
    }
    // SAFETY: all zeros is a valid action, and the handler only stores to an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = note as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
    }
    // It ends with the process.
    std::thread::spawn(|| {
        loop {
            for thread in fs::read_dir("/proc/self/task").unwrap().flatten() {
                let id: libc::pid_t = thread.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: this takes no pointer, and reaches only threads of this process.
                unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), id, libc::SIGUSR1) };
            }
            std::thread::sleep(Duration::from_micros(300));
        }
    });
    for _ in 0..10 {
        swap_large(side);
        (0..50).for_each(|_| swap(side, &bytes(64, 1), &blank(64)));
    }
    assert!(CAUGHT.load(Relaxed));
}

fn hoard(side: &mut Side) {
    let limit = Rlimit { current: Some(512), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    side.barrier("hoarding");
    swap_large(side);
    assert_fails(side.worker.empty(DType::U8, &[1 << 20], &DeviceId::CPU), Code::ResourceExhausted);
    let address = side.worker.address().to_owned();
    side.send_line(&address);
    side.barrier("waiting");
    assert_eq!(side.worker.peers().len(), 1, "the shortage kept nobody out");
    drop(hoard);
    assert_pattern(side.worker.recv("third", "k").wait().unwrap(), side.large(), 3);
}

/// Forks a child that only sleeps, as a data loader's workers might.
fn fork_sleeper() -> libc::pid_t {
    // SAFETY: the child makes only calls that are safe after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        assert!(child > 0);
        child
    }
}

fn orphan(side: &mut Side) {
    swap_large(side);
    let child = Pid::from_raw(side.recv_line().parse().unwrap()).unwrap();
    swap_large(side);
    let receive = side.worker.recv(side.peer, "k").start().unwrap();
    side.kill();
    let delivery = side.worker.send(side.peer, "k", bytes(side.large(), 1)).unwrap();
    within(SILENCE + SLACK, || [assert_lost(receive.wait()), assert_lost(delivery.wait())]);
    kill_process(child, Signal::KILL).unwrap();
}

/// Checks the copies that the route names, after `change` has come between two transfers.
fn assert_route_after(side: &mut Side, change: fn(), copies: [&str; 2]) {
    swap_large(side);
    change();
    swap_large(side);
    let route = block_on(side.worker.route(side.peer, &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    assert!(copies.iter().all(|it| route.detail.contains(it)), "{route:?}");
}

/// Has `process_vm_readv` fail on every thread, as a container's default profile may.
fn deny_attach() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: `program` and its steps outlive the call, which copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::syscall(libc::SYS_seccomp, mode, flags, &program), 0);
    }
}
