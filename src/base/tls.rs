//! What the server and the sources' clients share of TLS: the cryptography, and PEM files.

use std::{fmt::Display, path::Path};

use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::Error;

/// A certificate chain and its key.
pub(crate) type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// It is passed to every configuration, since the process's default is the application's to choose.
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

pub(crate) fn identity(chain: &Path, key: &Path) -> Result<Identity, Error> {
    let unreadable = about(format!("cannot read an unencrypted PEM key from {}", key.display()));
    Ok((certificates(chain)?, PrivateKeyDer::from_pem_file(key).map_err(unreadable)?))
}

/// At least one.
pub(crate) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(about(file.display()))?;
    if found.is_empty() {
        return Err(Error::config(format!("{} holds no PEM certificate", file.display())));
    }
    Ok(found)
}

/// Blames an error on a file or a setting.
pub(crate) fn about<E: Display>(subject: impl Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::config(format!("{subject}: {cause}"))
}
