//! TLS with no set-up. Each transport makes a certificate of its own, and learns the peer's inside
//! the handshake that the shared secret authenticates. It trusts that one and no other.

use std::{
    fmt,
    net::TcpStream,
    sync::{Arc, OnceLock},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use transport_core::{
    Code, Error, Result,
    transport::{Link, Pairing, StreamLink},
};

use crate::{broken, lanes::Lanes, stream};

/// The name in every certificate. It identifies nobody; the pinned key does.
pub(crate) const SERVER_NAME: &str = "tensorlane";

pub(crate) struct Identity {
    pub(crate) certificate: CertificateDer<'static>,
    key: PrivatePkcs8KeyDer<'static>,
}

#[derive(Default)]
pub(crate) struct LazyIdentity(OnceLock<Result<Identity>>);

impl LazyIdentity {
    pub(crate) fn get(&self) -> Result<&Identity> {
        let generate = || {
            let made =
                rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).map_err(failed)?;
            Ok(Identity {
                certificate: made.cert.into(),
                key: made.signing_key.serialize_der().into(),
            })
        };
        self.0.get_or_init(generate).as_ref().map_err(Error::clone)
    }
}

impl fmt::Debug for LazyIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Identity(..)")
    }
}

pub(crate) fn failed(cause: impl fmt::Display) -> Error {
    Error::new(Code::Internal, format!("cannot set up TLS: {cause}"))
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "it has no post-quantum key exchange, but builds with only a C compiler"
    )]
    let mut provider = ring::default_provider();
    // As safe as the default's first choice, and faster.
    provider
        .cipher_suites
        .sort_by_key(|suite| *suite != ring::cipher_suite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

fn only(certificate: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into()).map_err(failed).map(|()| roots)
}

impl Identity {
    pub(crate) fn client(&self, server: &[u8]) -> Result<ClientConfig> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(failed)?.with_root_certificates(only(server)?);
        builder
            .with_client_auth_cert(vec![self.certificate.clone()], self.key.clone_key().into())
            .map_err(failed)
    }

    /// Without `client`, the caller must authenticate clients in another way.
    pub(crate) fn server(&self, client: Option<&[u8]>) -> Result<ServerConfig> {
        let verifier: Arc<dyn ClientCertVerifier> = match client {
            Some(client) => {
                WebPkiClientVerifier::builder_with_provider(only(client)?.into(), provider())
                    .build()
                    .map_err(failed)?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(failed)?.with_client_cert_verifier(verifier);
        let config =
            builder.with_single_cert(vec![self.certificate.clone()], self.key.clone_key().into());
        let mut config = config.map_err(failed)?;
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// Makes a link of sockets that are all encrypted.
pub(crate) async fn secure(
    identity: &Identity,
    pairing: &mut Pairing<'_>,
    frames: TcpStream,
    lanes: Vec<TcpStream>,
) -> Result<Arc<dyn Link>> {
    let theirs = pairing.exchange(&identity.certificate).await?;
    let side = match pairing.is_dialer() {
        true => Side::Client(Arc::new(identity.client(&theirs)?).into()),
        false => Side::Server(Arc::new(identity.server(Some(&theirs))?).into()),
    };
    let frames = side.secure(tokio::net::TcpStream::from_std(frames).map_err(broken)?).await?;
    let mut lane_ends = Vec::new();
    for lane in lanes {
        let lane = {
            let _context = pairing.bulk_runtime().enter();
            tokio::net::TcpStream::from_std(lane).map_err(broken)?
        };
        let (source, sink) = tokio::io::split(side.secure(lane).await?);
        lane_ends.push(stream::lane_ends(sink, source));
    }
    let (detail, _context) =
        (format!("{} bulk connections, TLS 1.3", lane_ends.len()), pairing.bulk_runtime().enter());
    Ok(Arc::new(
        StreamLink::new(frames)
            .encrypting()
            .with_memory(Lanes::start(lane_ends))
            .with_detail(detail),
    ))
}

enum Side {
    Client(TlsConnector),
    Server(TlsAcceptor),
}

impl Side {
    async fn secure(
        &self,
        socket: tokio::net::TcpStream,
    ) -> Result<TlsStream<tokio::net::TcpStream>> {
        let name = ServerName::try_from(SERVER_NAME).map_err(failed)?;
        let secured = match self {
            Self::Client(client) => client.connect(name, socket).await.map(TlsStream::from),
            Self::Server(server) => server.accept(socket).await.map(TlsStream::from),
        };
        secured.map_err(|cause| Error::unavailable(format!("the TLS handshake failed: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn agree(client: ClientConfig, server: ServerConfig) -> bool {
        let (near, far) = tokio::io::duplex(64 << 10);
        let name = ServerName::try_from(SERVER_NAME).unwrap();
        let dialling = TlsConnector::from(Arc::new(client)).connect(name, near);
        tokio::try_join!(dialling, TlsAcceptor::from(Arc::new(server)).accept(far)).is_ok()
    }

    #[tokio::test]
    async fn each_side_takes_only_the_certificate_that_it_pinned() {
        let identities = <[LazyIdentity; 3]>::default();
        let [a, b, other] = identities.each_ref().map(|it| it.get().unwrap());
        let client = |it: &Identity| it.client(&b.certificate).unwrap();
        let server = |it: &Identity| it.server(Some(&a.certificate)).unwrap();
        assert!(agree(client(a), server(b)).await);
        assert!(!agree(client(other), server(b)).await);
        assert!(!agree(client(a), server(other)).await);
    }
}
