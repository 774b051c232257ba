//! The certificate authority that terminates TLS for hosts that get secrets. Its key is made at each start, and never
//! leaves memory.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use crate::config::Network;

const HTTP_1: &[u8] = b"http/1.1";

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The key shared by every server certificate that this authority issues.
    server_key: KeyPair,
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "sandboxd egress");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(params, KeyPair::generate()?)?,
            server_key: KeyPair::generate()?,
        })
    }

    /// The authority's certificate, for sandboxes to trust.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// A TLS acceptor that presents a certificate for `name` to the sandbox.
    pub(super) fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let chain = vec![self.issue(name).map_err(io::Error::other)?];
        let key = self.server_key.serialize_der();
        let config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let config = config.with_no_client_auth().with_single_cert(chain, PrivatePkcs8KeyDer::from(key).into());
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![HTTP_1.into()];
        Ok(Arc::new(config).into())
    }

    fn issue(&self, name: &str) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut params = CertificateParams::new([name.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, "a host behind sandboxd");
        params.serial_number = Some(SerialNumber::from_slice(uuid::Uuid::new_v4().as_bytes()));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.server_key, &self.issuer)?.into())
    }
}

/// Opens TLS to the real server. Fails unless its certificate is valid for `name`.
pub async fn verify(server: TcpStream, name: &str, network: &Network) -> io::Result<TlsStream<TcpStream>> {
    let mut roots = SYSTEM_ROOTS.clone();
    roots.add_parsable_certificates(network.authorities.iter().cloned());
    let config = ClientConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let mut config = config.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.into()];
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, server).await
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and the other provider needs a larger toolchain")]
pub fn cryptography() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
