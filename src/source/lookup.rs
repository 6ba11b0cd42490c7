//! Which rows of a source a namespace serves, and in what form.

use serde::{Deserialize, Deserializer, de};

use super::{Shape, endpoint::Protocol};
use crate::base::Error;

/// The fields of a namespace that its source's driver reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    /// `users` or `schema.users`.
    pub table: Option<String>,
    /// The columns of the id. Empty means the primary key.
    pub key: Names,
    /// Empty means all.
    pub columns: Names,
    pub query: Option<String>,
    pub keys: Option<String>,
    pub path: Option<String>,
    pub value: Option<String>,
    pub shape: Shape,
}

/// Column names, written as one string or as a list of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Names(pub Vec<String>);

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(from)? {
            toml::Value::String(name) => Ok(Self(vec![name])),
            list => list
                .try_into()
                .map(Self)
                .map_err(|_| de::Error::custom("expected a column's name, or a list of them")),
        }
    }
}

impl Lookup {
    /// Refuses fields that contradict each other, or that mean nothing to this kind of source.
    pub(super) fn validate(&self, protocol: Protocol) -> Result<(), Error> {
        let (table, query) = (self.table.is_some(), self.query.is_some());
        let picks_columns = !self.key.0.is_empty() || !self.columns.0.is_empty();
        let (value, hash) = (self.value.is_some(), self.shape == Shape::Hash);
        let mistake = match (protocol, &self.path) {
            (Protocol::Http, _) if table || query || picks_columns => {
                "`table`, `key`, `columns` and `query` are for SQL sources; HTTP takes a `path`"
            }
            (Protocol::Http, path) if !path.as_ref().is_some_and(|it| it.contains("{id}")) => {
                r#"an HTTP source needs a `path` with {id} in it, such as "/users/{id}""#
            }
            (Protocol::Postgres | Protocol::MySql, Some(_)) => "`path` is for HTTP sources only",
            (Protocol::Postgres | Protocol::MySql, None) if table == query => {
                "a SQL source needs either `table` or `query`"
            }
            _ if query && picks_columns => "`key` and `columns` go with `table`, not with `query`",
            _ if table && self.keys.is_some() => {
                "`keys` goes with `query`; a `table` lists its own"
            }
            _ if value && hash => r#"`value` picks one column, so it cannot have shape = "hash""#,
            _ if value && !self.columns.0.is_empty() => "give either `value` or `columns`",
            _ => return Ok(()),
        };
        Err(Error::config(mistake))
    }
}
