//! The client side of TLS.

use std::sync::Arc;

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{TlsMode, endpoint::TlsSettings};
use crate::base::{Error, tls};

impl TlsSettings {
    pub(super) fn client_config(&self) -> Result<ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities()?);
        let provider = tls::provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .expect("the provider supports the default versions");
        let builder = match self.mode {
            TlsMode::VerifyCa | TlsMode::Unverified => {
                let roots = (self.mode == TlsMode::VerifyCa).then_some(roots);
                let verifier = Arc::new(AnyName { roots, algorithms });
                builder.dangerous().with_custom_certificate_verifier(verifier)
            }
            _ => builder.with_root_certificates(roots),
        };
        let Some((cert_file, key_file)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let (chain, key) = tls::identity(cert_file, key_file)?;
        builder.with_client_auth_cert(chain, key).map_err(tls::about(key_file.display()))
    }

    pub(super) fn authorities(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match &self.ca_file {
            Some(file) => tls::certificates(file),
            None if matches!(self.mode, TlsMode::Off | TlsMode::Unverified) => Ok(Vec::new()),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

/// Takes a certificate whatever it names, if it comes from `roots` or there are none.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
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
        text += " (set `tls_ca_file` to the authority that signed the server's certificate, which \
                 for a stock MySQL is ca.pem in its data folder, with tls = \"verify-ca\"; or set \
                 tls = \"unverified\" to encrypt only)";
    } else if text.contains("not valid for name") {
        text += " (connect by a name that it has, or set tls = \"verify-ca\" to check only its \
                 authority)";
    }
    text
}
