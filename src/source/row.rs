//! What a source holds for one id, and how JSON becomes that.

use bytes::Bytes;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Shape {
    #[default]
    Json,
    Hash,
    /// All rows of a query, as a JSON array.
    Rows,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Row {
    /// A JSON object, one column's bytes, or an HTTP body.
    Value(Bytes),
    /// Column names and their text, without the NULL ones, for `shape = "hash"`.
    Fields(Vec<(Bytes, Bytes)>),
}

impl Row {
    /// The members of a JSON object, or `None` if `json` is something else.
    pub(crate) fn fields_of(json: &[u8]) -> Option<Vec<(Bytes, Bytes)>> {
        let members: IndexMap<String, &RawValue> = serde_json::from_slice(json).ok()?;
        let field = |(name, json): (String, _)| Some((name.into(), json_text(json)?));
        Some(members.into_iter().filter_map(field).collect())
    }

    /// As in Redis, a hash without fields does not exist.
    pub(crate) fn exists(&self) -> bool {
        !matches!(self, Self::Fields(fields) if fields.is_empty())
    }
}

/// A string's content, or any other value as it was written. `None` for null.
pub(super) fn json_text(json: &RawValue) -> Option<Bytes> {
    let text = serde_json::from_str::<Option<String>>(json.get());
    text.unwrap_or_else(|_| Some(json.get().to_owned())).map(Bytes::from)
}
