//! A `[sources.NAME]` table as it is written in the namespaces file.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use serde::{Deserialize, Deserializer, de};

/// Holds secrets, and so has no `Debug`. [`Endpoint::new`](super::Endpoint::new) reads the fields
/// that say how to reach the server; the bounds are the engine's.
#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub(crate) struct SourceTable {
    pub url: String,
    pub feed_url: Option<String>,
    pub password_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "headers")]
    pub headers: BTreeMap<String, String>,
    pub tls: Option<TlsMode>,
    pub tls_ca_file: Option<PathBuf>,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub publication: Option<String>,
    pub timeout: Option<Period>,
    pub max_concurrency: Option<usize>,
    pub max_qps: Option<u32>,
    pub breaker_failures: Option<Share>,
    pub breaker_cooldown: Option<Period>,
}

/// Serde's own error would repeat the value, which is likely a secret.
fn headers<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let expected = r#"`headers` is a table of strings, such as { authorization = "..." }"#;
    BTreeMap::deserialize(from).map_err(|_| de::Error::custom(expected))
}

/// When a connection is encrypted, and how much of the server's certificate is verified.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TlsMode {
    Off,
    /// As `Require`, if the server offers it.
    Prefer,
    /// Verifies the chain and the host's name.
    Require,
    /// Verifies the chain only.
    VerifyCa,
    Unverified,
}

/// A length of time with its unit, such as `"2s"`, `"150ms"` or `"1h 30m"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Period(pub Duration);

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Text;
        impl de::Visitor<'_> for Text {
            type Value = Period;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a time with its unit, such as "2s" or "150ms""#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Period, E> {
                let invalid = |_| E::invalid_value(de::Unexpected::Str(text), &self);
                humantime::parse_duration(text).map(Period).map_err(invalid)
            }
        }
        from.deserialize_str(Text)
    }
}

/// A part of a whole from 0 to 1, written `0.5` or `"50%"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share(pub f64);

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let share = match toml::Value::deserialize(from)? {
            toml::Value::Float(share) => Some(share),
            toml::Value::Integer(share) => Some(share as f64),
            toml::Value::String(text) => text
                .strip_suffix('%')
                .and_then(|percent| percent.trim().parse::<f64>().ok())
                .map(|percent| percent / 100.0),
            _ => None,
        };
        let expected = r#"expected a share from 0 to 1, such as 0.5 or "50%""#;
        let share = share.filter(|share| (0.0..=1.0).contains(share));
        share.map(Share).ok_or_else(|| de::Error::custom(expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &str) -> Result<SourceTable, String> {
        toml::from_str(&format!("url = 'http://api'\n{fields}")).map_err(|error| error.to_string())
    }

    #[test]
    fn times_and_shares_are_read_as_people_write_them() {
        let table = parse("timeout = '1m 500ms'\nbreaker_failures = '25%'").unwrap();
        assert_eq!(table.timeout, Some(Period(Duration::from_millis(60_500))));
        assert_eq!(table.breaker_failures, Some(Share(0.25)));
        assert_eq!(parse("breaker_failures = 1").unwrap().breaker_failures, Some(Share(1.0)));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (fields, expected) in [
            ("timeout = 2", "a time with its unit"),
            ("timeout = 'soon'", "a time with its unit"),
            ("breaker_failures = 50", "a share from 0 to 1"),
            ("headers = 'Bearer x'", "a table of strings"),
            ("time_out = '2s'", "unknown field `time_out`"),
        ] {
            let error = parse(fields).err().unwrap();
            assert!(error.contains(expected) && error.contains("line 2"), "{error}");
        }
    }
}
