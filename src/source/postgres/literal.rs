//! Values that travel as text, whatever their type.

use bytes::BytesMut;
use tokio_postgres::types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked};

use crate::base::BoxError;

/// A parameter in text form, which the server reads as whatever type the statement needs.
#[derive(Debug)]
pub(super) struct Literal(pub Vec<u8>);

pub(super) fn array<'a>(elements: impl Iterator<Item = &'a [u8]>) -> Literal {
    let mut text = vec![b'{'];
    for element in elements {
        text.extend_from_slice(if text.len() == 1 { b"\"" } else { b",\"" });
        for &byte in element {
            if matches!(byte, b'"' | b'\\') {
                text.push(b'\\');
            }
            text.push(byte);
        }
        text.push(b'"');
    }
    text.push(b'}');
    Literal(text)
}

impl ToSql for Literal {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// The content of a `text` or `bytea` column.
struct Cell<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Cell<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(raw))
    }

    fn accepts(of: &Type) -> bool {
        matches!(*of, Type::TEXT | Type::BYTEA)
    }
}

pub(super) fn cells(
    row: &tokio_postgres::Row,
) -> Result<Vec<Option<&[u8]>>, tokio_postgres::Error> {
    let cell = |place| Ok(row.try_get::<_, Option<Cell<'_>>>(place)?.map(|cell| cell.0));
    (0..row.len()).map(cell).collect()
}
