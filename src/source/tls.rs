//! The client side of TLS. There is no way to turn verification off.

use std::{fmt, path::Path, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{TlsMode, endpoint::TlsSettings};
use crate::base::Error;

impl TlsSettings {
    pub(super) fn client_config(&self) -> Result<ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities()?);
        let builder = ClientConfig::builder_with_provider(Arc::new(crate::base::tls_provider()))
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .with_root_certificates(roots);
        let Some((cert_file, key_file)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_file(key_file).map_err(|it| unusable(key_file, it))?;
        builder
            .with_client_auth_cert(certificates(cert_file)?, key)
            .map_err(|error| unusable(key_file, error))
    }

    pub(super) fn authorities(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match &self.ca_file {
            Some(file) => certificates(file),
            None if self.mode == TlsMode::Off => Ok(Vec::new()),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match read {
        Ok(found) if found.is_empty() => Err(unusable(file, "it holds no PEM certificate")),
        read => read.map_err(|error| unusable(file, error)),
    }
}

fn unusable(file: &Path, reason: impl fmt::Display) -> Error {
    Error::config(format!("cannot use {}: {reason}", file.display()))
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
