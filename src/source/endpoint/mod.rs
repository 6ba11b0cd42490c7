//! How to reach a source's servers.

mod address;
mod password;
mod variables;

use std::fmt;

use url::Url;
use xxhash_rust::xxh3::xxh3_64;

pub(super) use self::address::{Address, TlsSettings};
use self::variables::{Variables, expand, expand_url};
use super::SourceTable;
use crate::base::Error;

/// A source's addresses, credentials and TLS settings, with every `${VAR}` expanded.
#[derive(Clone, PartialEq)]
pub(crate) struct Endpoint {
    pub(super) protocol: Protocol,
    pub(super) route: Route,
    /// Where the log is read, if `route` leads to a pooler or a replica.
    pub(super) feed_route: Option<Route>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) publication: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Postgres,
    MySql,
    Http,
}

/// The hosts of one URL, of which there is at least one, and which of them will do.
#[derive(Clone, PartialEq)]
pub(super) struct Route {
    pub addresses: Vec<Address>,
    pub role: Role,
}

/// The values of libpq's `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Any,
    Primary,
    Standby,
    PreferStandby,
}

impl Endpoint {
    /// Expands `${VAR}` from the environment. No error repeats the URL or a header's value.
    pub(crate) fn new(table: &SourceTable) -> Result<Self, Error> {
        Self::with_variables(table, &|name| std::env::var(name).ok())
    }

    fn with_variables(table: &SourceTable, variables: Variables<'_>) -> Result<Self, Error> {
        let (protocol, route) = Route::new("url", &table.url, table, variables)?;
        let feed = table.feed_url.as_ref().map(|url| Route::new("feed_url", url, table, variables));
        let (feed_protocol, feed_route) = feed.transpose()?.unzip();
        let is_http = protocol == Protocol::Http;
        let mistakes = [
            (!is_http && !table.headers.is_empty(), "`headers` is for HTTP sources only"),
            (
                protocol != Protocol::Postgres && table.publication.is_some(),
                "`publication` is for PostgreSQL sources only",
            ),
            (
                is_http && (table.feed_url.is_some() || table.password_file.is_some()),
                "`feed_url` and `password_file` are for SQL sources only",
            ),
            (
                feed_protocol.is_some_and(|other| other != protocol),
                "`feed_url` and `url` must name the same kind of server",
            ),
            (
                table.password_file.is_some() && route.addresses[0].has_password_in_url(),
                "give a password in `url` or a `password_file`, not both",
            ),
        ];
        if let Some((_, mistake)) = mistakes.into_iter().find(|(is_made, _)| *is_made) {
            return Err(Error::config(mistake));
        }
        let headers = table
            .headers
            .iter()
            .map(|(name, value)| Ok((name.clone(), expand(value, variables, str::to_owned)?)))
            .collect::<Result<_, Error>>()?;
        let publication = table.publication.as_deref().unwrap_or("seawall");
        let publication = expand(publication, variables, str::to_owned)?;
        Ok(Self { protocol, route, feed_route, headers, publication })
    }

    /// The first host of `url`.
    pub(super) fn address(&self) -> &Address {
        &self.route.addresses[0]
    }

    /// The kind of server, its hosts and ports, and the database or base path. Never a secret.
    pub(crate) fn identity(&self) -> String {
        let scheme = match self.protocol {
            Protocol::Postgres => "postgres",
            Protocol::MySql => "mysql",
            Protocol::Http => self.address().url.scheme(),
        };
        let hosts: Vec<_> = self.route.addresses.iter().map(Address::to_string).collect();
        format!("{scheme}://{}/{}", hosts.join(","), self.address().database())
    }

    /// All that can change which rows the server gives: also the user and the URL's parameters,
    /// as a hash. A new password leaves it as it is.
    pub(crate) fn definition(&self) -> String {
        let url = &self.address().url;
        let parameters = url.query_pairs().filter(|(name, _)| name != "password");
        let parameters = serde_json::json!(parameters.collect::<Vec<_>>()).to_string();
        format!("{}@{} {:x}", url.username(), self.identity(), xxh3_64(parameters.as_bytes()))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.identity())
    }
}

impl Route {
    /// `field` is what errors call `template`.
    fn new(
        field: &str,
        template: &str,
        table: &SourceTable,
        variables: Variables<'_>,
    ) -> Result<(Protocol, Self), Error> {
        let mistake = |what: &str| Error::config(format!("`{field}` {what}"));
        let text = expand_url(template, variables)?;
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let protocol = match scheme.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => Protocol::Postgres,
            "mysql" | "mariadb" => Protocol::MySql,
            "http" | "https" => Protocol::Http,
            _ => return Err(mistake("must start with postgres://, mysql://, http:// or https://")),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let mut route = Self { addresses: Vec::new(), role: Role::Any };
        for host in hosts.split(',') {
            let mut url =
                Url::parse(&format!("{scheme}://{user}{host}{path}")).map_err(|error| {
                    mistake(&format!(
                        "is not a URL ({error}); a password with any of / ? # must be \
                     percent-encoded or come from a ${{VARIABLE}}"
                    ))
                })?;
            if protocol == Protocol::Http {
                if host != hosts {
                    return Err(mistake("must name one host"));
                }
            } else if url.path().contains('@') || url.fragment().is_some() {
                // In `postgres://app:12/34@db`, the start of the password would pass for a port.
                return Err(mistake("has a / or # in its password: percent-encode it"));
            } else if let Some(role) = address::take(&mut url, &["target_session_attrs"]) {
                route.role = Role::named(&role)?;
            }
            route.addresses.push(Address::new(protocol, url, table, variables)?);
        }
        Ok((protocol, route))
    }
}

impl Role {
    fn named(name: &str) -> Result<Self, Error> {
        match name {
            "any" => Ok(Self::Any),
            "read-write" | "primary" => Ok(Self::Primary),
            "read-only" | "standby" => Ok(Self::Standby),
            "prefer-standby" => Ok(Self::PreferStandby),
            _ => Err(Error::config(
                "`target_session_attrs` must be any, read-write, primary, read-only, standby or \
                 prefer-standby",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;

    use super::*;
    use crate::source::TlsMode;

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
        let password =
            percent_decode_str(shop.address().url.password().unwrap()).decode_utf8().unwrap();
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
            ("url = 'mysql://db/shop?ssl-mode=VERIFY_CA&ssl-ca=ca.pem'", TlsMode::VerifyCa),
            ("url = 'postgres://db/shop?sslmode=verify-ca'", TlsMode::Require),
            ("url = 'mysql://db/shop?ssl-mode=DISABLED'", TlsMode::Off),
            ("url = 'mysql://localhost/shop'\ntls_ca_file = 'ca.pem'", TlsMode::Require),
        ] {
            let endpoint = endpoint(fields).unwrap();
            assert_eq!(endpoint.address().tls.mode, mode, "{fields}");
            assert!(!endpoint.address().url.as_str().contains("ssl"));
        }
    }

    #[test]
    fn each_of_several_hosts_gets_the_rest_of_the_url() {
        let url =
            "postgres://app:a,b@one:1,[::1],three/shop?target_session_attrs=primary&options=x";
        let Route { addresses, role } = endpoint(&format!("url = '{url}'")).unwrap().route;
        let urls: Vec<_> = addresses.iter().map(|address| address.url.to_string()).collect();
        let expected = ["one:1", "[::1]", "three"];
        assert_eq!(urls, expected.map(|host| format!("postgres://app:a,b@{host}/shop?options=x")));
        assert_eq!(role, Role::Primary);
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
            ("url = 'mysql://db'\ntls = 'verify-ca'", "needs `tls_ca_file`"),
            ("url = 'mysql://db'\nfeed_url = 'postgres://app:s3cr@db'", "same kind of server"),
            ("url = 'mysql://app:s3cr@db'\npassword_file = 'f'", "not both"),
            ("url = 'postgres://a,b/shop?target_session_attrs=s3cr'", "must be any, read-write"),
        ] {
            let error = endpoint(fields).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("s3cr"), "{error}");
        }
    }
}
