//! Mutual TLS between nodes, with no set-up. Each node makes a key at start-up and lists its certificate in the
//! database. Nodes therefore trust exactly those who can write to the database, who could mint any token anyway.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::{
    egress::cryptography,
    model::{Id, Node, NodeState},
};

/// The server name in every node's certificate. A client tells nodes apart by trusting only one certificate.
const NAME: &str = "node.sandboxd.invalid";

pub struct Keys {
    pub certificate: String,
    key: String,
    own: CertificateDer<'static>,
    signer: Arc<SingleCertAndKey>,
}

impl Keys {
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        let mut parameters = CertificateParams::new([NAME.into()])?;
        parameters.distinguished_name.push(DnType::CommonName, Id::generate().to_string());
        let certificate = parameters.self_signed(&key)?;
        let own = certificate.der().clone();
        let private = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let signer = Arc::new(CertifiedKey::from_der(vec![own.clone()], private, &cryptography())?.into());
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem(), own, signer })
    }

    pub fn for_calling(&self, node: &Node) -> ClientTlsConfig {
        let tls = ClientTlsConfig::new().domain_name(NAME).ca_certificate(Certificate::from_pem(&node.certificate));
        tls.identity(Identity::from_pem(&self.certificate, &self.key))
    }

    pub fn for_answering(&self, nodes: &[Node]) -> Arc<ServerConfig> {
        let listed = nodes.iter().filter(|node| node.state != NodeState::Lost);
        let theirs = listed.flat_map(|node| CertificateDer::from_pem_slice(node.certificate.as_bytes()));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(theirs.chain([self.own.clone()]));
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography()).clear_root_hint_subjects();
        let mut tls = ServerConfig::builder_with_provider(cryptography())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(verifier.build().expect("our own certificate is a root"))
            .with_cert_resolver(self.signer.clone());
        tls.alpn_protocols = vec![b"h2".into()];
        Arc::new(tls)
    }
}
