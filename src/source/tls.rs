//! The client side of TLS. There is no way to turn verification off.

use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};

use super::{TlsMode, endpoint::TlsSettings};
use crate::base::{Error, tls};

impl TlsSettings {
    pub(super) fn client_config(&self) -> Result<ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities()?);
        let builder = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
            .with_safe_default_protocol_versions()
            .expect("the provider supports the default versions")
            .with_root_certificates(roots);
        let Some((cert_file, key_file)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let (chain, key) = tls::identity(cert_file, key_file)?;
        builder.with_client_auth_cert(chain, key).map_err(tls::about(key_file.display()))
    }

    pub(super) fn authorities(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match &self.ca_file {
            Some(file) => tls::certificates(file),
            None if self.mode == TlsMode::Off => Ok(Vec::new()),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

/// A driver's error with its causes, which is where drivers keep the part worth reading.
pub(super) fn explain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    if text.contains("UnknownIssuer") || text.contains("CaUsedAsEndEntity") {
        text += " (set `tls_ca_file` to the authority that signed the server's certificate)";
    }
    text
}
