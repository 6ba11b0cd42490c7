//! Values in the binary log, as text.

use std::time::{Duration, UNIX_EPOCH};

use mysql_async::Value;

use super::{catalog::Declared, text};
use crate::source::sql::key::{KeyKind, wrap_integer};

/// How to get from a key column's value in the log to the text that a query would give.
pub(super) enum KeyReader {
    /// The driver's idea of the sign is not to be trusted.
    Integer {
        bits: u32,
        signed: bool,
    },
    Bytes,
    /// Text in a character set that agrees with UTF-8 on ASCII only.
    Ascii,
    /// The log leaves out trailing zeros.
    Padded(usize),
    Uuid,
    Enum(Vec<String>),
    Temporal {
        decimals: Option<u8>,
    },
    /// Seconds since 1970, in decimal.
    Epoch {
        decimals: u8,
    },
}

impl KeyReader {
    pub fn new(column: &Declared) -> Option<Self> {
        let decimals = column.size().unwrap_or(0) as u8;
        Some(match (column.base_type.as_str(), column.kind()) {
            _ if column.compressed => return None,
            (_, KeyKind::Integer { bits, signed }) => Self::Integer { bits, signed },
            ("binary", _) => Self::Padded(column.size()?),
            (_, KeyKind::Binary { .. } | KeyKind::Decimal) => Self::Bytes,
            ("uuid", _) => Self::Uuid,
            ("date", _) => Self::Temporal { decimals: None },
            ("datetime", _) => Self::Temporal { decimals: Some(decimals) },
            ("timestamp", _) => Self::Epoch { decimals },
            ("enum", _)
                if !column.detail.contains(['\\', '?']) && !column.detail.contains("''") =>
            {
                Self::Enum(column.detail.trim_matches('\'').split("','").map(Into::into).collect())
            }
            ("enum" | "set", _) => return None,
            _ => match column.charset()? {
                "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Self::Bytes,
                charset if charset.starts_with("latin") || charset.starts_with("cp12") => {
                    Self::Ascii
                }
                _ => return None,
            },
        })
    }

    /// `None` if the value cannot be told.
    pub fn text(&self, value: &Value) -> Option<Vec<u8>> {
        let padded = |bytes: &[u8], size: usize| {
            [bytes, &vec![0; size.saturating_sub(bytes.len())]].concat()
        };
        let text = match (self, value) {
            (&Self::Integer { bits, signed }, &Value::Int(number)) => {
                wrap_integer(number.into(), bits, signed).to_string()
            }
            (&Self::Integer { bits, signed }, &Value::UInt(number)) => {
                wrap_integer(number.into(), bits, signed).to_string()
            }
            (Self::Bytes, Value::Bytes(bytes)) => return Some(bytes.clone()),
            (Self::Ascii, Value::Bytes(bytes)) if bytes.is_ascii() => return Some(bytes.clone()),
            (&Self::Padded(size), Value::Bytes(bytes)) => return Some(padded(bytes, size)),
            (Self::Uuid, Value::Bytes(bytes)) => uuid(&padded(bytes, 16)),
            (Self::Enum(labels), &Value::Int(place)) => {
                labels.get(usize::try_from(place).ok()?.checked_sub(1)?)?.clone()
            }
            (&Self::Temporal { decimals }, _) => text::temporal(value, decimals)?,
            (&Self::Epoch { decimals }, Value::Bytes(bytes)) => {
                let text = str::from_utf8(bytes).ok()?;
                let (seconds, micros) = text.split_once('.').unwrap_or((text, "000000"));
                let since = Duration::from_secs(seconds.parse::<u32>().ok()?.into());
                let moment = humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string();
                let moment = if since.is_zero() { "0000-00-00 00:00:00" } else { &moment };
                let point = if decimals == 0 { "" } else { "." };
                let fraction = micros.get(..decimals.into())?;
                format!("{}{point}{fraction}", moment.replace('T', " ").trim_end_matches('Z'))
            }
            _ => return None,
        };
        Some(text.into_bytes())
    }
}

/// Sixteen bytes in the usual form.
pub(super) fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
}
