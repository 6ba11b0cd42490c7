//! A throw-away certificate, and connections that trust it.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub const SERVER_ARGS: &[&str] =
    &["--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem", "--tls-auth-clients", "no"];

pub struct Tls(Arc<ClientConfig>);

impl Tls {
    /// Writes the files that [`SERVER_ARGS`] names into `dir`.
    pub fn create_in(dir: &Path) -> Self {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
            -keyout key.pem -out cert.pem -subj /CN=localhost \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
        let made = Command::new("openssl").args(arguments.split(' ')).current_dir(dir).output();
        assert!(made.as_ref().is_ok_and(|output| output.status.success()), "openssl: {made:?}");

        let mut roots = RootCertStore::empty();
        let certificate = CertificateDer::from_pem_file(dir.join("cert.pem")).expect("PEM");
        roots.add(certificate).expect("a usable certificate");
        let provider = rustls::crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .expect("ring supports them")
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self(config.into())
    }

    pub fn connect(&self, socket: TcpStream) -> StreamOwned<ClientConnection, TcpStream> {
        let name = "localhost".try_into().expect("a host name");
        StreamOwned::new(ClientConnection::new(self.0.clone(), name).expect("a session"), socket)
    }
}
