//! Values as text and as JSON, in the forms that PostgreSQL sources give.

use std::borrow::Cow;

use mysql_async::{Column, Value, consts::ColumnType::*};
use serde::de::IgnoredAny;

const BINARY_CHARSET: u16 = 63;

/// What the server would print for `value`, except that a BIT is a number. `None` for NULL.
pub(super) fn text<'a>(value: &'a Value, column: &Column) -> Option<Cow<'a, [u8]>> {
    let text = match *value {
        Value::NULL => return None,
        Value::Bytes(ref bits) if column.column_type() == MYSQL_TYPE_BIT => {
            bits.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)).to_string()
        }
        Value::Bytes(ref bytes) => return Some(bytes.into()),
        Value::Int(number) => number.to_string(),
        Value::UInt(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Double(number) => number.to_string(),
        Value::Date(..) | Value::Time(..) => {
            let is_day = matches!(column.column_type(), MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE);
            temporal(value, (!is_day).then_some(column.decimals()))?
        }
    };
    Some(text.into_bytes().into())
}

/// A number of the text protocol, as the binary protocol would have given it.
pub(super) fn typed(value: Value, column: &Column) -> Value {
    let Value::Bytes(bytes) = &value else { return value };
    let text = || str::from_utf8(bytes).unwrap_or_default();
    let number = match column.column_type() {
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
        | MYSQL_TYPE_LONGLONG | MYSQL_TYPE_YEAR => {
            text().parse().map(Value::Int).or(text().parse().map(Value::UInt)).ok()
        }
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => text().parse().map(Value::Double).ok(),
        _ => None,
    };
    number.unwrap_or(value)
}

/// A date, or with `decimals` a time of day or a moment. `None` for any other value.
pub(super) fn temporal(value: &Value, decimals: Option<u8>) -> Option<String> {
    let clock = |hours: u32, minutes: u8, seconds: u8, micros: u32| {
        let fraction = match decimals.map_or(0, |decimals| usize::from(decimals.min(6))) {
            0 => String::new(),
            decimals => format!(".{micros:06}")[..=decimals].to_owned(),
        };
        format!("{hours:02}:{minutes:02}:{seconds:02}{fraction}")
    };
    match *value {
        Value::Date(year, month, day, hours, minutes, seconds, micros) => {
            let time =
                decimals.map(|_| format!(" {}", clock(hours.into(), minutes, seconds, micros)));
            Some(format!("{year:04}-{month:02}-{day:02}{}", time.unwrap_or_default()))
        }
        Value::Time(negative, days, hours, minutes, seconds, micros) => {
            let hours = days.saturating_mul(24).saturating_add(hours.into());
            let sign = if negative { "-" } else { "" };
            Some(format!("{sign}{}", clock(hours, minutes, seconds, micros)))
        }
        _ => None,
    }
}

/// A JSON object of `cells`. MariaDB keeps JSON as text, so `json_columns` names such columns.
pub(super) fn json_object<'a>(
    cells: impl Iterator<Item = (&'a Value, &'a Column)>,
    json_columns: &[String],
) -> String {
    let members = cells.map(|(value, column)| {
        let name = column.name_str();
        let holds_json = json_columns.iter().any(|known| *known == name);
        format!("{}:{}", json_string(&name), json(value, column, holds_json))
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

fn json(value: &Value, column: &Column, holds_json: bool) -> String {
    let Some(bytes) = text(value, column) else { return "null".into() };
    let text = String::from_utf8_lossy(&bytes);
    match (column.column_type(), value) {
        (MYSQL_TYPE_BIT | MYSQL_TYPE_JSON, _)
        | (_, Value::Int(_) | Value::UInt(_) | Value::Float(_) | Value::Double(_)) => text.into(),
        (MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL, _) => {
            // JSON allows none of the zeros that ZEROFILL adds.
            let digits = text.trim_start_matches('0');
            let zero = if digits.is_empty() || digits.starts_with('.') { "0" } else { "" };
            format!("{zero}{digits}")
        }
        (MYSQL_TYPE_TIMESTAMP, _) => format!("\"{}+00:00\"", text.replace(' ', "T")),
        (MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIME, _) => {
            format!("\"{}\"", text.replace(' ', "T"))
        }
        _ if column.character_set() == BINARY_CHARSET => {
            format!("\"\\\\x{}\"", hex::encode(&bytes))
        }
        _ if holds_json && serde_json::from_str::<IgnoredAny>(&text).is_ok() => text.into(),
        _ => json_string(&text),
    }
}

fn json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
