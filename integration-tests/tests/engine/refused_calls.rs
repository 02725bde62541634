//! System calls that an older kernel lacks, or that a seccomp profile refuses.

use std::env::consts::ARCH;

use integration_tests::{
    data::{assert_pattern, bulk_worker, fill},
    subprocess::alone,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use tensorlane::{DType, DeviceId, Shm, transport::Transport, worker};

/// Has each of `calls` fail with `errno` from now on, where its arguments meet the conditions.
fn refuse(calls: &[libc::c_long], conditions: &[SeccompCondition], errno: i32) {
    let rules = Vec::from_iter(SeccompRule::new(conditions.to_vec()));
    let calls = calls.iter().map(|&call| (call, rules.clone())).collect();
    let (refusal, processor) = (SeccompAction::Errno(errno as u32), ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, processor).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// Moves values of several sizes between tensors of `Worker::empty`, streamed and in bulk.
fn exchange(transport: &str) {
    for builder in [worker, bulk_worker] {
        let [a, b] = ["a", "b"].map(|name| builder(name).transports([transport]).start().unwrap());
        a.add_peer("b", b.address()).unwrap();
        for len in [100, (64 << 10) + 1, 1 << 20, 9 << 20] {
            let [source, out] =
                [&a, &b].map(|it| it.empty(DType::U8, &[len], &DeviceId::CPU).unwrap());
            fill(&source, 7);
            let deliveries = [(); 2].map(|()| a.send("b", "k", &source).unwrap());
            assert_pattern(b.recv("a", "k").out(&out).wait().unwrap(), len, 7);
            assert_pattern(b.recv("a", "k").wait().unwrap(), len, 7);
            deliveries.into_iter().for_each(|it| it.wait().unwrap());
        }
    }
}

fn assert_tcp_works_and_shm_says(reason: &str) {
    exchange("tcp");
    let why = Shm::default().probe().unwrap_err();
    assert!(why.to_string().contains(reason), "{why}");
}

#[test]
fn a_kernel_without_the_seal_against_future_writes_allocates_and_sends() {
    alone(&[], || {
        let argument = |index, test, value: i32| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u64).unwrap()
        };
        let seal = libc::F_SEAL_FUTURE_WRITE;
        let adds_it = [
            argument(1, SeccompCmpOp::Eq, libc::F_ADD_SEALS),
            argument(2, SeccompCmpOp::MaskedEq(seal as u64), seal),
        ];
        refuse(&[libc::SYS_fcntl], &adds_it, libc::EINVAL);
        assert_tcp_works_and_shm_says("Linux 5.1");
    });
}

#[test]
fn a_process_that_may_not_make_memory_files_allocates_and_sends() {
    alone(&[], || {
        refuse(&[libc::SYS_memfd_create], &[], libc::EPERM);
        assert_tcp_works_and_shm_says("memfd_create");
    });
}

#[test]
fn a_limit_on_the_size_of_files_does_not_end_the_process() {
    alone(&[], || {
        setrlimit(Resource::Fsize, Rlimit { current: Some(512 << 10), maximum: None }).unwrap();
        assert_tcp_works_and_shm_says("ulimit -f");
    });
}

#[test]
fn tcp_copies_where_it_may_lend_pages_to_a_pipe_but_not_splice_them() {
    alone(&[], || {
        refuse(&[libc::SYS_splice], &[], libc::EPERM);
        exchange("tcp");
    });
}

#[test]
fn calls_that_only_add_speed_may_all_be_refused() {
    alone(&[], || {
        let calls = [
            libc::SYS_get_mempolicy,
            libc::SYS_madvise,
            libc::SYS_process_vm_readv,
            libc::SYS_sched_getattr,
            libc::SYS_sched_setattr,
            libc::SYS_vmsplice,
        ];
        refuse(&calls, &[], libc::ENOSYS);
        for transport in ["shm", "tcp", "quic"] {
            exchange(transport);
        }
    });
}
