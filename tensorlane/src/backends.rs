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
            let transport = Arc::new(Missing($feature));
            transport
        }};
    }
    vec![
        backend!("shm", crate::Shm::default()),
        backend!("rdma", crate::Rdma::default()),
        backend!("ucx", crate::Ucx::restricted()),
        backend!("tcp", crate::Tcp::default()),
        backend!("quic", crate::Quic::default()),
    ]
}

/// The configurations that replace the defaults when the user asks for a transport by name.
pub(crate) fn built_in_when_named() -> Vec<Arc<dyn Transport>> {
    vec![
        #[cfg(feature = "ucx")]
        Arc::new(crate::Ucx::default()),
    ]
}

#[allow(dead_code, reason = "unused when every feature is on")]
struct Missing(&'static str);

#[async_trait]
impl Transport for Missing {
    fn name(&self) -> &str {
        self.0
    }

    fn probe(&self) -> Result<String> {
        let error = Error::new(Code::Unimplemented, "it was not compiled in");
        Err(error.with_remedy(format!("build tensorlane with the `{}` feature", self.0)))
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Err(Error::new(Code::Unimplemented, "it was not compiled in"))
    }
}
