//! Has a sandbox's programs trust the egress's certificate authority, besides the usual ones.

use std::{collections::BTreeMap, fs, io, sync::LazyLock};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::Image;

// These are in /dev, which stays read-only even in a writable root.
const BUNDLE: &str = "/dev/trust.pem";
const JAVA_STORE: &str = "/dev/trust.jks";
const WGET_SETTINGS: &str = "/dev/trust.wgetrc";
const APT_SETTINGS: &str = "/dev/trust.apt.conf";

/// Where distributions keep their CA bundles.
const OWN_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];

/// Between them these reach OpenSSL, Go, curl, git, Python's requests, pip, Node, Deno, cargo, gRPC and AWS's tools.
const BUNDLE_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "AWS_CA_BUNDLE",
];

/// The host's own authorities, for an image that has none.
static HOST_BUNDLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    pem::encode_many(&certificates.iter().map(|der| pem::Pem::new("CERTIFICATE", der.to_vec())).collect::<Vec<_>>())
        .into()
});

/// Points programs at the files that each image is given.
pub fn add_trust_variables(env: &mut BTreeMap<String, String>) {
    let files = BUNDLE_VARIABLES.map(|name| (name, BUNDLE));
    let settings = [("SYSTEM_WGETRC", WGET_SETTINGS), ("APT_CONFIG", APT_SETTINGS)];
    env.extend(files.into_iter().chain(settings).map(|(name, path)| (name.into(), path.into())));
    let java = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    if java.contains("-Djavax.net.ssl.trustStore") {
        *java += " -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStorePassword=changeit";
    }
    *java = format!("{java} -Djavax.net.ssl.trustStore={JAVA_STORE}").trim_start().into();
}

impl Image {
    /// Writes the files for sandboxes that have secrets. They hold the image's own certificates, and `authority`.
    pub(super) fn trust(&self, authority: &str) -> io::Result<()> {
        let read = |path: &str| self.read(path, 4 << 20).filter(|content| !content.is_empty());
        let named = |variable| self.env.get(variable).and_then(|path| read(path));
        let own = named("SSL_CERT_FILE").or_else(|| OWN_BUNDLES.into_iter().find_map(read));
        let bundle = [authority.as_bytes(), own.as_ref().unwrap_or_else(|| &HOST_BUNDLE)].concat();
        let with_line = |own: Option<Vec<u8>>, line: String| [own.unwrap_or_default(), line.into()].join(&b'\n');
        let wget =
            with_line(named("SYSTEM_WGETRC").or_else(|| read("/etc/wgetrc")), format!("ca_certificate = {BUNDLE}\n"));
        let apt = with_line(named("APT_CONFIG"), format!("Acquire::https::CaInfo \"{BUNDLE}\";\n"));
        let files =
            [(JAVA_STORE, java_key_store(&bundle)), (BUNDLE, bundle), (WGET_SETTINGS, wget), (APT_SETTINGS, apt)];
        files.into_iter().try_for_each(|(path, content)| fs::write(self.path.join(&path[1..]), content))
    }
}

/// The certificates in the format JKS, which every version of Java reads, under Java's customary password.
fn java_key_store(bundle: &[u8]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xFE, 0xED, 0xFE, 0xED, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(bundle).flatten().collect();

    let mut store = [&MAGIC_AND_VERSION[..], &(certificates.len() as u32).to_be_bytes()].concat();
    for (number, der) in certificates.iter().enumerate() {
        let alias = text(&number.to_string());
        let created_at = [0; 8];
        let length = (der.len() as u32).to_be_bytes();
        store.extend([&TRUSTED_CERTIFICATE[..], &alias, &created_at, &text("X.509"), &length, der].concat());
    }
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, seal.as_ref()].concat()
}
