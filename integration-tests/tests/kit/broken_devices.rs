//! The kit notices when the wait for a stream is left out, on either side.

use std::sync::Arc;

use integration_tests::{
    Backend, Verdict,
    device::{SIM, Simulated},
};
use libtest_mimic::Trial;
use tensorlane::{Attributes, Buffer, Completion, Device, DeviceId, Result, Stream};

/// The simulated device, with no wait for one of its streams.
struct SkipsWait(Stream);

impl Device for SkipsWait {
    fn id(&self) -> DeviceId {
        SIM
    }

    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer> {
        Simulated(SIM).allocate(len, attributes)
    }

    fn mark(&self, stream: Option<Stream>) -> Result<Completion> {
        Simulated(SIM).mark(stream.filter(|stream| *stream != self.0))
    }
}

/// A label, the stream that is not waited for, and what the case says.
const OMISSIONS: [(&str, u64, Option<&str>); 3] = [
    ("no_wait_is_left_out", 0, None),
    ("the_wait_for_the_producer_is_left_out", 1, Some("the first wrong word")),
    ("the_wait_for_the_destination_is_left_out", 2, Some("differs")),
];

pub fn backends() -> Vec<Backend> {
    let backends = OMISSIONS.map(|(label, stream, _)| {
        Backend::new(label, "tcp", move |builder| {
            builder.device(Arc::new(SkipsWait(integration_tests::device::stream(stream))))
        })
        .shrink(16)
    });
    backends.into()
}

pub fn trials() -> Vec<Trial> {
    let trials = backends().into_iter().zip(OMISSIONS).map(|(backend, (label, _, complaint))| {
        Trial::test(format!("broken::{label}"), move || {
            match (backend.check("device_memory_moves_in_order_with_its_streams"), complaint) {
                (Verdict::Passed, None) => Ok(()),
                (Verdict::Failed(why), Some(complaint)) if why.contains(complaint) => Ok(()),
                (verdict, _) => Err(format!("{verdict:?}").into()),
            }
        })
    });
    trials.collect()
}
