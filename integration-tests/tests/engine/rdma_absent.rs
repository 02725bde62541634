//! The RDMA transport where it has no device.

use std::sync::Arc;

use tensorlane::{Builder, DeviceId, Rdma, block_on};

/// A worker with no device. On a machine that has some, it asks for one that is not there.
fn worker(name: &str) -> Builder {
    let mut devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten();
    let rdma = if devices.next().is_some() {
        Rdma::default().devices(["absent0"])
    } else {
        Rdma::default()
    };
    tensorlane::worker(name).transport(Arc::new(rdma))
}

fn says_why(error: &tensorlane::Error) -> bool {
    ["there is no RDMA device", "there is no device"]
        .iter()
        .any(|why| error.message().contains(why))
}

#[test]
fn routing_moves_on_and_keeps_the_reason() {
    let [a, b] = ["a", "b"].map(|name| worker(name).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
    assert!(says_why(why), "{why}");
}

#[test]
fn asking_for_it_by_name_is_an_error_that_says_why() {
    let error = worker("a").transports(["rdma"]).start().err().unwrap();
    assert!(says_why(&error), "{error}");
}
