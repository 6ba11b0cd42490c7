//! One host of a source, with the TLS settings and the password that go with it.

use std::{borrow::Cow, fmt, net::IpAddr, path::PathBuf};

use percent_encoding::percent_decode_str;
use url::Url;

use super::{
    Protocol,
    password::Password,
    variables::{Variables, expand_path},
};
use crate::{
    base::Error,
    source::{SourceTable, TlsMode},
};

/// Shows as its host and port.
#[derive(Clone, PartialEq)]
pub(in crate::source) struct Address {
    protocol: Protocol,
    /// Without the parameters that were read into the other fields.
    pub url: Url,
    pub tls: TlsSettings,
    password: Password,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) struct TlsSettings {
    pub mode: TlsMode,
    /// Trusted in place of the system's authorities.
    pub ca_file: Option<PathBuf>,
    /// Our own certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Address {
    pub(super) fn new(
        protocol: Protocol,
        mut url: Url,
        table: &SourceTable,
        variables: Variables<'_>,
    ) -> Result<Self, Error> {
        let tls = TlsSettings::new(table, protocol, &mut url, variables)?;
        let mut address = Self { protocol, url, tls, password: Password::InUrl };
        let is_postgres = protocol == Protocol::Postgres;
        let passfile = is_postgres.then(|| take(&mut address.url, &["passfile"])).flatten();
        address.password = match expand_path(&table.password_file, variables)? {
            _ if address.has_password_in_url() => Password::InUrl,
            Some(file) => Password::File(file),
            None if is_postgres => Password::as_libpq_would(passfile, variables),
            None => Password::InUrl,
        };
        Ok(address)
    }

    pub(super) fn has_password_in_url(&self) -> bool {
        self.url.password().is_some() || self.parameter("password").is_some()
    }

    /// The password that the URL lacks. Files are read at each call, so that it can be rotated.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
    pub fn password(&self) -> Result<Option<String>, String> {
        let user = self.user();
        let host = Some(self.host()).filter(|host| !host.starts_with('/'));
        let database = Some(self.database()).filter(|name| !name.is_empty());
        let database = database.as_deref().map_or(user.clone(), decode);
        self.password.read([host.as_deref().unwrap_or("localhost"), &self.port(), &database, &user])
    }

    /// What decides which rows a session is shown, on whichever host.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
    pub fn login(&self) -> (Cow<'_, str>, Option<Cow<'_, str>>) {
        (self.user(), self.parameter("options"))
    }

    fn user(&self) -> Cow<'_, str> {
        self.parameter("user").unwrap_or(decode(self.url.username()))
    }

    /// The database, or the base path.
    pub(super) fn database(&self) -> Cow<'_, str> {
        self.parameter("dbname").unwrap_or(self.url.path().trim_matches('/').into())
    }

    /// A name, an address, or the path of a Unix socket.
    fn host(&self) -> Cow<'_, str> {
        let host = decode(self.url.host_str().unwrap_or_default());
        self.parameter("host").or_else(|| self.parameter("socket")).unwrap_or(host)
    }

    fn port(&self) -> Cow<'_, str> {
        let default = if self.protocol == Protocol::Postgres { 5432 } else { 3306 };
        let port = self.url.port_or_known_default().unwrap_or(default).to_string();
        self.parameter("port").unwrap_or(port.into())
    }

    /// A connection parameter of a database's URL.
    fn parameter(&self, name: &str) -> Option<Cow<'_, str>> {
        let found = self.url.query_pairs().find(|(key, _)| key == name);
        found.filter(|_| self.protocol != Protocol::Http).map(|(_, value)| value)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host(), self.port())
    }
}

impl TlsSettings {
    /// Merges the table's TLS fields with the parameters that database URLs commonly carry, and
    /// takes those out of `url`.
    fn new(
        table: &SourceTable,
        protocol: Protocol,
        url: &mut Url,
        variables: Variables<'_>,
    ) -> Result<Self, Error> {
        let is_http = protocol == Protocol::Http;
        let mut parameter = |names: &[&str]| (!is_http).then(|| take(url, names)).flatten();
        let mut file = |field, names: &[&str]| {
            let in_url = parameter(names).map(PathBuf::from);
            expand_path(field, variables).map(|path| path.or(in_url))
        };
        let mut ca_file = file(&table.tls_ca_file, &["sslrootcert", "ssl-ca"])?;
        let cert_file = file(&table.tls_cert_file, &["sslcert", "ssl-cert"])?;
        let key_file = file(&table.tls_key_file, &["sslkey", "ssl-key"])?;
        let trusts_system = ca_file.take_if(|file| file.as_os_str() == "system").is_some();
        let in_url = parameter(&["sslmode", "ssl-mode"]).map(|it| tls_mode(&it, ca_file.is_some()));
        let identity = match (cert_file, key_file) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => return Err(Error::config("`tls_cert_file` and `tls_key_file` go together")),
        };

        let has_files = ca_file.is_some() || identity.is_some();
        let mut hosts = url.query_pairs().filter(|(name, _)| name == "host" || name == "hostaddr");
        let local = url.host_str().is_none_or(is_local) && hosts.all(|(_, host)| is_local(&host));
        let is_https = url.scheme() == "https";
        let mode = match table.tls.or(in_url.transpose()?) {
            Some(mode) if is_http && is_https == (mode == TlsMode::Off) => {
                return Err(Error::config("`tls` contradicts the scheme of `url`"));
            }
            Some(mode) => mode,
            None if is_http && !is_https => TlsMode::Off,
            None if is_https || has_files || trusts_system => TlsMode::Require,
            // A stock local server offers a self-signed certificate, which could not be verified.
            None if local => TlsMode::Off,
            None => TlsMode::Prefer,
        };
        match mode {
            TlsMode::Off if has_files => {
                Err(Error::config("TLS files are given, but the connection is not to use TLS"))
            }
            TlsMode::VerifyCa if ca_file.is_none() => Err(Error::config(
                "tls = \"verify-ca\" needs `tls_ca_file`, since anyone can get a certificate from \
                 the system's authorities",
            )),
            _ => Ok(Self { mode, ca_file, identity }),
        }
    }
}

fn tls_mode(name: &str, has_authority: bool) -> Result<TlsMode, Error> {
    match name.to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Ok(TlsMode::Off),
        "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
        "verify-ca" if has_authority => Ok(TlsMode::VerifyCa),
        "require" | "required" | "verify-ca" | "verify-full" | "verify-identity" => {
            Ok(TlsMode::Require)
        }
        _ => Err(Error::config(
            "`sslmode` must be disable, prefer, require, verify-ca or verify-full",
        )),
    }
}

/// Removes the parameters with any of `names` from `url`, and gives the value of the first.
pub(super) fn take(url: &mut Url, names: &[&str]) -> Option<String> {
    let pairs = url.query()?.split('&').filter(|pair| !pair.is_empty());
    let (taken, kept): (Vec<_>, Vec<_>) =
        pairs.partition(|pair| names.contains(&pair.split('=').next().unwrap_or_default()));
    let value = taken.first().map(|it| decode(it.split_once('=').unwrap_or_default().1).into());
    let kept = kept.join("&");
    url.set_query(Some(kept.as_str()).filter(|kept| !kept.is_empty()));
    value
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

fn is_local(host: &str) -> bool {
    let host = decode(host);
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || host.starts_with('/') || address.is_ok_and(|it| it.is_loopback())
}
