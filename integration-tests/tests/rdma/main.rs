//! The RDMA transport on two verbs devices, which `TENSORLANE_TEST_RDMA` names: the conformance kit
//! over pull and over push, and what only this transport does. `scripts/test-rdma` runs it.

mod access;
mod cards;
mod command;
mod devices;
mod fabric;
mod memory;
mod nearest;
mod pair;
mod paths;
mod settings;
mod stand_in;

use std::{
    env,
    process::{Command, ExitCode},
    sync::Arc,
};

use integration_tests::{
    Backend,
    tiers::Group::{DataPath, Transport},
};
use libtest_mimic::{Arguments, Trial};
use tensorlane::{Rdma, transport::Direction};

/// The device of each of two workers.
fn devices() -> [String; 2] {
    let names = env::var("TENSORLANE_TEST_RDMA").expect("run this through scripts/test-rdma");
    let (first, second) = names.split_once(',').expect("it names two devices");
    [first.to_owned(), second.to_owned()]
}

/// Whether this is the throwaway guest, which is slow, and whose links may be changed.
fn in_guest() -> bool {
    env::var_os("TENSORLANE_TEST_GUEST").is_some()
}

fn trial(name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

fn guest_trial(name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    let skipped = format!("{name} (skipped: it runs only in the guest)");
    trial(if in_guest() { name } else { &skipped }, test).with_ignored_flag(!in_guest())
}

/// Has `test`, which is the trial `name`, run in a copy of this program that `launcher` starts.
fn in_copy(
    name: &str,
    launcher: impl FnOnce() -> Command + Send + 'static,
    test: impl FnOnce() + Send + 'static,
) -> impl FnOnce() + Send + 'static {
    const INSIDE: &str = "TENSORLANE_TEST_IN_COPY";
    let name = name.to_owned();
    move || {
        if env::var_os(INSIDE).is_some() {
            return test();
        }
        let mut command = launcher();
        command.arg(env::current_exe().unwrap()).args(["--exact", &name]).env(INSIDE, "1");
        let report = pair::run(&mut command);
        assert!(report.contains("1 passed"), "{report}");
    }
}

const MODES: [(&str, Direction); 2] = [("pull", Direction::Pull), ("push", Direction::Push)];

/// The test over pull, and over push.
fn both_ways(name: &str, test: fn(Direction)) -> [Trial; 2] {
    MODES.map(|(label, mode)| trial(&format!("{label}::{name}"), move || test(mode)))
}

fn backend(label: &str, mode: Direction) -> Backend {
    let backend = Backend::new(label, "rdma", move |builder| {
        let device = &devices()[usize::from(integration_tests::is_second_process())];
        builder.transport(Arc::new(Rdma::default().mode(mode).devices([device])))
    });
    backend.shrink(if in_guest() { 64 } else { 1 })
}

/// With both devices in each process, so that each transfer chooses its rails.
fn two_rails(label: &str, mode: Direction) -> Backend {
    let backend = Backend::new(&format!("two_rails_{label}"), "rdma", move |builder| {
        builder.transport(Arc::new(Rdma::default().mode(mode).devices(devices())))
    });
    backend.shrink(if in_guest() { 64 } else { 1 }).by_tier(&[], &[])
}

fn main() -> ExitCode {
    if env::var_os("TENSORLANE_TEST_RDMA").is_none() {
        let name = "rdma (skipped: it needs verbs devices; scripts/test-rdma runs it)";
        let skipped = trial(name, || drop(devices())).with_ignored_flag(true);
        return libtest_mimic::run(&Arguments::from_args(), vec![skipped]).exit_code();
    }
    stand_in::preload_if_asked();
    cuda_stand_in::install().set("dma_buf", 1);
    let mut backends = vec![
        backend("pull", Direction::Pull).by_tier(&[], &[DataPath]),
        backend("push", Direction::Push).by_tier(&[], &[DataPath, Transport]),
    ];
    backends.extend(MODES.map(|(label, mode)| two_rails(label, mode)));
    backends.extend(devices::backends().map(|backend| backend.by_tier(&[], &[DataPath])));
    let more = [
        paths::trials,
        memory::trials,
        access::trials,
        devices::trials,
        cards::trials,
        settings::trials,
        nearest::trials,
        command::trials,
        fabric::trials,
    ];
    integration_tests::run_with(&backends, more.iter().flat_map(|trials| trials()).collect())
}
