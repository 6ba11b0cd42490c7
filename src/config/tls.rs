//! Turns the `tls-*` directives into rustls configurations.

use std::{fs, path::PathBuf, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion,
    crypto::CryptoProvider,
    server::{NoServerSessionStorage, WebPkiClientVerifier},
    version::{TLS12, TLS13},
};

use super::{Config, TlsAuthClients, TlsProtocol};
use crate::base::{
    Error,
    tls::{self, Identity, about, certificates},
};

impl Config {
    /// What `tls-port` serves with. Reads the certificate files.
    pub(crate) fn tls_server(&self) -> Result<Arc<ServerConfig>, Error> {
        let provider = self.tls_provider()?;
        let verifier = if self.tls_auth_clients == TlsAuthClients::No {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let roots = self.tls_authorities()?.ok_or_else(|| {
                Error::config(
                    "checking clients' certificates needs tls-ca-cert-file or tls-ca-cert-dir; \
                     or set `tls-auth-clients no`",
                )
            })?;
            let mut verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            if self.tls_auth_clients == TlsAuthClients::Optional {
                verifier = verifier.allow_unauthenticated();
            }
            verifier.build().map_err(about("tls-ca-cert-file"))?
        };
        let (chain, key) = identity(&self.tls_cert_file, &self.tls_key_file)?
            .ok_or_else(|| Error::config("tls-port needs tls-cert-file and tls-key-file"))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&self.tls_versions())
            .map_err(about("tls-protocols"))?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(about("tls-cert-file and tls-key-file"))?;
        config.ignore_client_order = self.tls_prefer_server_ciphers;
        if !self.tls_session_caching {
            config.session_storage = Arc::new(NoServerSessionStorage {});
        }
        Ok(config.into())
    }

    /// What a replica reaches its primary with under `tls-replication`.
    pub(crate) fn tls_client(&self) -> Result<Arc<ClientConfig>, Error> {
        let roots = self.tls_authorities()?.ok_or_else(|| {
            Error::config("TLS to another server needs tls-ca-cert-file or tls-ca-cert-dir")
        })?;
        let shown = match identity(&self.tls_client_cert_file, &self.tls_client_key_file)? {
            None => identity(&self.tls_cert_file, &self.tls_key_file)?,
            own => own,
        };
        self.tls_client_with(roots, shown).map(Arc::new)
    }

    /// What a node reaches etcd with. Without authorities of its own it takes the system's.
    pub(crate) fn tls_etcd(&self) -> Result<ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        match (&self.cluster_etcd_ca_cert_file, self.tls_authorities()?) {
            (Some(file), _) => _ = roots.add_parsable_certificates(certificates(file)?),
            (None, Some(shared)) => roots = shared,
            (None, None) if self.cluster_etcd.iter().all(|url| url.starts_with("http:")) => {}
            (None, None) => {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            }
        }
        let shown = identity(&self.cluster_etcd_cert_file, &self.cluster_etcd_key_file)?;
        self.tls_client_with(roots, shown)
    }

    fn tls_client_with(
        &self,
        roots: RootCertStore,
        shown: Option<Identity>,
    ) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(self.tls_provider()?)
            .with_protocol_versions(&self.tls_versions())
            .map_err(about("tls-protocols"))?
            .with_root_certificates(roots);
        match shown {
            Some((chain, key)) => {
                builder.with_client_auth_cert(chain, key).map_err(about("the client certificate"))
            }
            None => Ok(builder.with_no_client_auth()),
        }
    }

    fn tls_provider(&self) -> Result<Arc<CryptoProvider>, Error> {
        let mut provider = tls::provider();
        if let Some(names) = &self.tls_ciphersuites {
            let chosen = names.split(':').map(|name| {
                let name_here = name.replacen("TLS_", "TLS13_", 1);
                (provider.cipher_suites.iter().copied())
                    .find(|suite| suite.suite().as_str() == Some(&name_here))
                    .ok_or_else(|| Error::config(format!("tls-ciphersuites: unsupported: {name}")))
            });
            let chosen: Vec<_> = chosen.collect::<Result<_, _>>()?;
            provider.cipher_suites.retain(|suite| suite.tls13().is_none());
            provider.cipher_suites.splice(..0, chosen);
        }
        Ok(provider.into())
    }

    fn tls_versions(&self) -> Vec<&'static SupportedProtocolVersion> {
        [(TlsProtocol::Tls13, &TLS13), (TlsProtocol::Tls12, &TLS12)]
            .into_iter()
            .filter(|(name, _)| self.tls_protocols.is_empty() || self.tls_protocols.contains(name))
            .map(|(_, version)| version)
            .collect()
    }

    fn tls_authorities(&self) -> Result<Option<RootCertStore>, Error> {
        let mut roots = RootCertStore::empty();
        if let Some(file) = &self.tls_ca_cert_file {
            for certificate in certificates(file)? {
                roots.add(certificate).map_err(about(file.display()))?;
            }
        }
        if let Some(folder) = &self.tls_ca_cert_dir {
            // As with OpenSSL, the folder may hold other files too.
            let files = fs::read_dir(folder).map_err(about(folder.display()))?.flatten();
            roots
                .add_parsable_certificates(files.flat_map(|it| certificates(&it.path())).flatten());
        }
        Ok((!roots.is_empty()).then_some(roots))
    }
}

fn identity(chain: &Option<PathBuf>, key: &Option<PathBuf>) -> Result<Option<Identity>, Error> {
    let files = chain.as_ref().zip(key.as_ref());
    files.map(|(chain, key)| tls::identity(chain, key)).transpose()
}
