//! The time that a transport which is costly to probe has for connecting.

use std::{sync::Arc, time::Duration};

use transport_core::{
    Config, CopyFunction, CopyRegistry, DeviceId, DeviceType, Result, Worker, async_trait,
    block_on,
    transport::{Link, Pairing, Transport},
};

struct NoCopies;

impl CopyRegistry for NoCopies {
    fn find(&self, _: &DeviceType, _: &DeviceType) -> Option<Arc<dyn CopyFunction>> {
        None
    }
}

/// Never finishes opening its devices.
struct Stuck;

#[async_trait]
impl Transport for Stuck {
    fn name(&self) -> &str {
        "stuck"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    fn is_costly_to_probe(&self) -> bool {
        true
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        std::future::pending().await
    }
}

#[test]
fn the_only_transport_says_why_it_ran_out_of_time() {
    let [a, b] = ["a", "b"].map(|name| {
        let mut config = Config::new(name.parse().unwrap(), Arc::new(NoCopies));
        config.transports = vec![Arc::new(Stuck)];
        config.settings.silence_limit = Duration::from_secs(2);
        Worker::start(config).unwrap()
    });
    a.add_peer(b.name(), b.address()).unwrap();
    let error = block_on(a.route(b.name(), &DeviceId::CPU, &DeviceId::CPU)).unwrap_err();
    assert!(error.message().contains("did not connect within 3s"), "{error}");
}
