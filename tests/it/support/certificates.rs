//! A throw-away authority, and a certificate from it.

use std::{path::PathBuf, process::Command};

use tempfile::TempDir;

pub struct Certificates {
    pub authority: PathBuf,
    /// Valid for 127.0.0.1 and for no name.
    pub server_cert: PathBuf,
    pub server_key: PathBuf,
    _folder: TempDir,
}

impl Certificates {
    pub fn create() -> Self {
        let folder = TempDir::with_prefix("seawall-tls-").expect("a temporary folder");
        let openssl = super::system_program("openssl").expect("openssl is installed");
        for particulars in [
            "-keyout ca.key -out ca.pem -subj /CN=authority",
            "-keyout server.key -out server.pem -subj /CN=server -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ] {
            let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
            let arguments = common.split(' ').chain(particulars.split(' '));
            let made = Command::new(&openssl).args(arguments).current_dir(&folder).output();
            assert!(made.as_ref().is_ok_and(|output| output.status.success()), "openssl: {made:?}");
        }
        let [authority, server_cert, server_key] =
            ["ca.pem", "server.pem", "server.key"].map(|name| folder.path().join(name));
        Self { authority, server_cert, server_key, _folder: folder }
    }
}

pub fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
