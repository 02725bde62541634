//! The built-in transports, and placeholders for those that were not compiled in.

use std::sync::Arc;

use transport_core::{
    Code, Error, Result, async_trait,
    transport::{Link, Pairing, Transport},
};

/// Every built-in transport with its default settings, best first. One whose feature is off is
/// there too, and says so when it is [probed](Transport::probe).
pub(crate) fn built_in_transports() -> Vec<Arc<dyn Transport>> {
    macro_rules! backend {
        ($feature:literal, $transport:expr) => {{
            #[cfg(feature = $feature)]
            let transport = Arc::new($transport);
            #[cfg(not(feature = $feature))]
            let transport = Arc::new(Unusable($feature, not_compiled_in($feature)));
            transport
        }};
    }
    vec![
        backend!("shm", crate::Shm::default()),
        match rdma_turned_off() {
            Some(why) => Arc::new(Unusable("rdma", why)),
            None => backend!("rdma", crate::Rdma::default()),
        },
        backend!("ucx", crate::Ucx::restricted()),
        backend!("tcp", crate::Tcp::default()),
        backend!("quic", crate::Quic::default()),
    ]
}

/// The configurations that replace the defaults when the user asks for a transport by name.
pub(crate) fn built_in_when_named() -> Vec<Arc<dyn Transport>> {
    let all: [Option<Arc<dyn Transport>>; _] = [
        #[cfg(feature = "rdma")]
        rdma_turned_off().map(|_| Arc::new(crate::Rdma::default()) as _),
        #[cfg(feature = "ucx")]
        Some(Arc::new(crate::Ucx::default())),
    ];
    all.into_iter().flatten().collect()
}

fn rdma_turned_off() -> Option<Error> {
    #[cfg(feature = "rdma")]
    return crate::Rdma::turned_off();
    #[cfg(not(feature = "rdma"))]
    None
}

#[allow(dead_code, reason = "unused when every feature is on")]
fn not_compiled_in(feature: &str) -> Error {
    Error::new(Code::Unimplemented, "it was not compiled in")
        .with_remedy(format!("build tensorlane with the `{feature}` feature"))
}

/// Stands in the place of the transport with this name, and says why.
struct Unusable(&'static str, Error);

#[async_trait]
impl Transport for Unusable {
    fn name(&self) -> &str {
        self.0
    }

    fn probe(&self) -> Result<String> {
        Err(self.1.clone())
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Err(self.1.clone())
    }
}
