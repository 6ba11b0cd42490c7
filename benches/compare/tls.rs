//! A throw-away certificate, and connections that trust it.

use std::{net::TcpStream, sync::Arc};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::support::{Certificates, tls_provider};

pub struct Tls {
    files: Certificates,
    client: Arc<ClientConfig>,
}

impl Tls {
    pub fn create() -> Self {
        let files = Certificates::create();
        let mut roots = RootCertStore::empty();
        let authority = CertificateDer::from_pem_file(&files.authority).expect("PEM");
        roots.add(authority).expect("a usable certificate");
        let client = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider supports them")
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { files, client: client.into() }
    }

    pub fn server_args(&self) -> [&str; 6] {
        let [cert, key] = [&self.files.server_cert, &self.files.server_key]
            .map(|path| path.to_str().expect("a UTF-8 path"));
        ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    }

    pub fn connect(&self, socket: TcpStream) -> StreamOwned<ClientConnection, TcpStream> {
        let name = socket.peer_addr().expect("a connected socket").ip().into();
        let session = ClientConnection::new(self.client.clone(), name).expect("a session");
        StreamOwned::new(session, socket)
    }
}
