//! How to reach a source's server.

use std::{borrow::Cow, fmt, net::IpAddr, path::PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::{SourceTable, TlsMode};
use crate::base::Error;

/// A source's address, credentials and TLS settings, with every `${VAR}` expanded.
#[derive(Clone, PartialEq)]
pub(crate) struct Endpoint {
    pub(super) protocol: Protocol,
    /// Without the parameters that were read into `tls`.
    pub(super) url: Url,
    pub(super) headers: Vec<(String, String)>,
    pub(super) tls: TlsSettings,
    pub(super) publication: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Postgres,
    MySql,
    Http,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct TlsSettings {
    pub mode: TlsMode,
    /// Trusted in place of the system's authorities.
    pub ca_file: Option<PathBuf>,
    /// Our own certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Endpoint {
    /// Expands `${VAR}` from the environment. No error repeats the URL or a header's value.
    pub(crate) fn new(table: &SourceTable) -> Result<Self, Error> {
        Self::with_variables(table, &|name| std::env::var(name).ok())
    }

    fn with_variables(table: &SourceTable, variables: Variables<'_>) -> Result<Self, Error> {
        let mut url = Url::parse(expand_url(&table.url, variables)?.trim()).map_err(|error| {
            Error::config(format!(
                "`url` is not a URL ({error}); a password with any of / ? # must be \
                 percent-encoded or come from a ${{VARIABLE}}"
            ))
        })?;
        let protocol = match url.scheme() {
            "postgres" | "postgresql" => Protocol::Postgres,
            "mysql" | "mariadb" => Protocol::MySql,
            "http" | "https" => Protocol::Http,
            _ => {
                let known = "postgres://, mysql://, http:// or https://";
                return Err(Error::config(format!("`url` must start with {known}")));
            }
        };
        if protocol != Protocol::Http && !table.headers.is_empty() {
            return Err(Error::config("`headers` is for HTTP sources only"));
        }
        if protocol != Protocol::Postgres && table.publication.is_some() {
            return Err(Error::config("`publication` is for PostgreSQL sources only"));
        }
        // In `postgres://app:12/34@db`, the start of the password would pass for a port.
        if protocol != Protocol::Http && (url.path().contains('@') || url.fragment().is_some()) {
            return Err(Error::config("`url` has a / or # in its password: percent-encode it"));
        }
        let headers = table
            .headers
            .iter()
            .map(|(name, value)| Ok((name.clone(), expand(value, variables, str::to_owned)?)))
            .collect::<Result<_, Error>>()?;
        let tls = tls_settings(table, protocol, &mut url, variables)?;
        let publication = table.publication.as_deref().unwrap_or("seawall");
        let publication = expand(publication, variables, str::to_owned)?;
        Ok(Self { protocol, url, headers, tls, publication })
    }

    /// The kind of server, its host and port, and the database or base path. Never a secret.
    pub(crate) fn identity(&self) -> String {
        let (scheme, default_port) = match self.protocol {
            Protocol::Postgres => ("postgres", 5432),
            Protocol::MySql => ("mysql", 3306),
            Protocol::Http => (self.url.scheme(), 80),
        };
        let port = self.url.port_or_known_default().unwrap_or(default_port).to_string();
        let port = self.parameter("port").unwrap_or(port.into());
        let database = self.parameter("dbname").unwrap_or(self.url.path().trim_matches('/').into());
        format!("{scheme}://{}:{port}/{database}", self.host())
    }

    /// All that can change which rows the server gives: also the user and the URL's parameters,
    /// as a hash. A new password leaves it as it is.
    pub(crate) fn definition(&self) -> String {
        let parameters = self.url.query_pairs().filter(|(name, _)| name != "password");
        let parameters = serde_json::json!(parameters.collect::<Vec<_>>()).to_string();
        format!("{}@{} {:x}", self.url.username(), self.identity(), xxh3_64(parameters.as_bytes()))
    }

    /// A name, an address, or the path of a Unix socket.
    fn host(&self) -> Cow<'_, str> {
        let host = percent_decode_str(self.url.host_str().unwrap_or_default()).decode_utf8_lossy();
        self.parameter("host").or_else(|| self.parameter("socket")).unwrap_or(host)
    }

    /// A connection parameter of a database's URL.
    fn parameter(&self, name: &str) -> Option<Cow<'_, str>> {
        let found = self.url.query_pairs().find(|(key, _)| key == name);
        found.filter(|_| self.protocol != Protocol::Http).map(|(_, value)| value)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.identity())
    }
}

/// Merges the table's TLS fields with the parameters that database URLs commonly carry, and takes
/// those out of `url`.
fn tls_settings(
    table: &SourceTable,
    protocol: Protocol,
    url: &mut Url,
    variables: Variables<'_>,
) -> Result<TlsSettings, Error> {
    let path = |path: &Option<PathBuf>| {
        let expanded =
            path.as_ref().map(|it| expand(&it.to_string_lossy(), variables, str::to_owned));
        expanded.transpose().map(|path| path.map(PathBuf::from))
    };
    let mut mode = table.tls;
    let mut ca_file = path(&table.tls_ca_file)?;
    let (mut cert_file, mut key_file) = (path(&table.tls_cert_file)?, path(&table.tls_key_file)?);
    let mut local = url.host_str().is_none_or(is_local);

    if protocol == Protocol::Http {
        let by_scheme = if url.scheme() == "https" { TlsMode::Require } else { TlsMode::Off };
        if *mode.get_or_insert(by_scheme) != by_scheme {
            return Err(Error::config("`tls` contradicts the scheme of `url`"));
        }
    } else {
        let mut kept = Vec::new();
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            let file = || Some(PathBuf::from(&*value));
            match name {
                "sslmode" | "ssl-mode" => mode = mode.or(Some(tls_mode(&value)?)),
                "sslrootcert" if value == "system" => mode = mode.or(Some(TlsMode::Require)),
                "sslrootcert" | "ssl-ca" => ca_file = ca_file.or_else(file),
                "sslcert" | "ssl-cert" => cert_file = cert_file.or_else(file),
                "sslkey" | "ssl-key" => key_file = key_file.or_else(file),
                _ => kept.push(pair),
            }
            if matches!(name, "host" | "hostaddr") {
                local &= is_local(&value);
            }
        }
        let kept = kept.join("&");
        url.set_query(Some(kept.as_str()).filter(|kept| !kept.is_empty()));
    }

    let identity = match (cert_file, key_file) {
        (Some(cert), Some(key)) => Some((cert, key)),
        (None, None) => None,
        _ => return Err(Error::config("`tls_cert_file` and `tls_key_file` go together")),
    };
    let has_files = ca_file.is_some() || identity.is_some();
    let mode = match mode {
        Some(TlsMode::Off) if has_files => {
            return Err(Error::config("TLS files are given, but the connection is not to use TLS"));
        }
        Some(mode) => mode,
        None if has_files => TlsMode::Require,
        // A stock local server offers a self-signed certificate, which could not be verified.
        None if local => TlsMode::Off,
        None => TlsMode::Prefer,
    };
    Ok(TlsSettings { mode, ca_file, identity })
}

fn tls_mode(name: &str) -> Result<TlsMode, Error> {
    match name.to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Ok(TlsMode::Off),
        "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
        "require" | "required" | "verify-ca" | "verify-full" | "verify-identity" => {
            Ok(TlsMode::Require)
        }
        _ => Err(Error::config("the `sslmode` in `url` must be disable, prefer or require")),
    }
}

fn is_local(host: &str) -> bool {
    let host = percent_decode_str(host).decode_utf8_lossy();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || host.starts_with('/') || address.is_ok_and(|it| it.is_loopback())
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Variables among the credentials are percent-encoded, so that any password works as it is.
fn expand_url(template: &str, variables: Variables<'_>) -> Result<String, Error> {
    let credentials_end = template.find("://").and_then(|scheme_end| {
        let start = scheme_end + "://".len();
        Some(start + template[start..].split(['/', '?']).next()?.rfind('@')?)
    });
    let (credentials, rest) = template.split_at(credentials_end.unwrap_or(0));
    let encode = |value: &str| utf8_percent_encode(value, NON_ALPHANUMERIC).to_string();
    Ok(expand(credentials, variables, encode)? + &expand(rest, variables, str::to_owned)?)
}

fn expand(
    template: &str,
    variables: Variables<'_>,
    encode: impl Fn(&str) -> String,
) -> Result<String, Error> {
    let mut pieces = template.split("${");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) =
            piece.split_once('}').ok_or_else(|| Error::config("a `${` lacks its `}`"))?;
        let unset = || Error::config(format!("the environment variable {name} is not set"));
        expanded += &encode(&variables(name).ok_or_else(unset)?);
        expanded += rest;
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWORD: &str = "s3cr@t/#?% :x";

    fn endpoint(fields: &str) -> Result<Endpoint, Error> {
        Endpoint::with_variables(&toml::from_str(fields).unwrap(), &|name| match name {
            "PASSWORD" => Some(PASSWORD.into()),
            "WHOLE" => Some("mysql://app:s3cr%40t@db:3307/shop".into()),
            _ => None,
        })
    }

    #[test]
    fn any_password_works_from_a_variable_and_is_never_shown() {
        let shop = endpoint("url = 'postgresql://app:${PASSWORD}@db/shop'").unwrap();
        let password = percent_decode_str(shop.url.password().unwrap()).decode_utf8().unwrap();
        assert_eq!(password, PASSWORD);
        assert_eq!(format!("{shop:?}"), "postgres://db:5432/shop");
        assert_eq!(endpoint("url = '${WHOLE}'").unwrap().identity(), "mysql://db:3307/shop");
        let api =
            endpoint("url = 'https://api/v1/?host=s3cr'\nheaders.key = 'a ${PASSWORD}'").unwrap();
        assert_eq!(api.headers[0].1, format!("a {PASSWORD}"));
        assert_eq!(api.identity(), "https://api:443/v1");
    }

    #[test]
    fn the_definition_follows_the_user_and_the_parameters_but_not_the_password() {
        let definition = |url| endpoint(&format!("url = 'postgres://{url}'")).unwrap().definition();
        assert_eq!(definition("app:old@db/shop"), definition("app:new@db:5432/shop"));
        assert_ne!(definition("app@db/shop"), definition("other@db/shop"));
        assert_ne!(definition("app@db/shop"), definition("app@db/shop?options=-csearch_path%3Dx"));
    }

    #[test]
    fn tls_follows_the_host_the_url_and_the_table() {
        for (fields, mode) in [
            ("url = 'postgres://db/shop'", TlsMode::Prefer),
            ("url = 'postgres://[::1]/shop'", TlsMode::Off),
            ("url = 'postgres:///shop?host=/run/postgresql'", TlsMode::Off),
            ("url = 'postgres:///shop?host=db'", TlsMode::Prefer),
            ("url = 'postgres://localhost/shop?sslmode=verify-full'", TlsMode::Require),
            ("url = 'mysql://db/shop?ssl-mode=DISABLED'", TlsMode::Off),
            ("url = 'mysql://localhost/shop'\ntls_ca_file = 'ca.pem'", TlsMode::Require),
        ] {
            let endpoint = endpoint(fields).unwrap();
            assert_eq!(endpoint.tls.mode, mode, "{fields}");
            assert!(!endpoint.url.as_str().contains("ssl"));
        }
    }

    #[test]
    fn mistakes_are_named_without_the_secret() {
        for (fields, expected) in [
            ("url = 'postgres://app:${NOPE}@db/shop'", "NOPE is not set"),
            ("url = 'postgres://app:s3cr/t@db/shop'", "percent-encoded"),
            ("url = 'postgres://app:12/s3cr@db/shop'", "percent-encode"),
            ("url = 's3cr:t@db/shop'", "must start with postgres://"),
            ("url = 'mysql://db'\nheaders.key = 's3cr'", "HTTP sources only"),
            ("url = 'http://api'\ntls_ca_file = 'ca.pem'", "not to use TLS"),
            ("url = 'https://api'\ntls_key_file = 'key.pem'", "go together"),
        ] {
            let error = endpoint(fields).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("s3cr"), "{error}");
        }
    }
}
