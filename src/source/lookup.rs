//! Which rows of a source a namespace serves, and in what form.

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Endpoint, Shape, endpoint::Protocol};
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
    /// Rows of `table` that fail it are absent.
    pub condition: Option<String>,
    pub query: Option<String>,
    pub depends_on: Vec<Dependency>,
    pub keys: Option<String>,
    pub path: Option<String>,
    pub value: Option<String>,
    pub shape: Shape,
}

/// An entry of `depends_on`: `table.column`, or `table.column = name`.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(try_from = "String")]
pub(crate) struct Dependency {
    pub table: String,
    pub column: String,
    /// The column of the result that holds the same value. Without one, the id holds it.
    pub result: Option<String>,
}

impl TryFrom<String> for Dependency {
    type Error = String;

    fn try_from(entry: String) -> Result<Self, String> {
        let (source, result) = entry.split_once('=').map_or((&*entry, None), |(a, b)| (a, Some(b)));
        let name = |text: &str| text.trim().trim_matches(['"', '`']).to_owned();
        let (table, column) = source.rsplit_once('.').unwrap_or_default();
        let (table, column, result) = (table.trim().to_owned(), name(column), result.map(name));
        if table.is_empty() || column.is_empty() || result.as_deref() == Some("") {
            return Err(format!(
                r#"expected "table.column" or "table.column = name", not {entry:?}"#
            ));
        }
        Ok(Self { table, column, result })
    }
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
    /// All that decides what a copy holds. Stored copies of any other definition are void.
    pub(crate) fn definition(&self, endpoint: &Endpoint) -> String {
        let Self { table, key, columns, condition, query, depends_on, path, value, shape, .. } =
            self;
        let (is_hash, is_rows) = (*shape == Shape::Hash, *shape == Shape::Rows);
        let what = (endpoint.definition(), table, &key.0, &columns.0, query, path, value, is_hash);
        // A lookup without these keeps the text under which its stored copies were made.
        match condition.is_some() || !depends_on.is_empty() || is_rows {
            true => serde_json::json!((what, condition, depends_on, is_rows)).to_string(),
            false => serde_json::json!(what).to_string(),
        }
    }

    /// The result's columns that `depends_on` names, in its order.
    pub(crate) fn linked_columns(&self) -> impl Iterator<Item = &str> {
        self.depends_on.iter().filter_map(|dependency| dependency.result.as_deref())
    }

    /// Refuses fields that contradict each other, or that mean nothing to this kind of source.
    pub(super) fn validate(&self, protocol: Protocol) -> Result<(), Error> {
        let (table, query) = (self.table.is_some(), self.query.is_some());
        let picks_columns = !self.key.0.is_empty() || !self.columns.0.is_empty();
        let (value, hash) = (self.value.is_some(), self.shape == Shape::Hash);
        let (depends, rows) = (!self.depends_on.is_empty(), self.shape == Shape::Rows);
        let mistake = match (protocol, &self.path) {
            (Protocol::Http, _) if depends => "`depends_on` is for SQL sources only",
            (Protocol::Http, _) if table || query || picks_columns => {
                "`table`, `key`, `columns` and `query` are for SQL sources; HTTP takes a `path`"
            }
            (Protocol::Http, path) if !path.as_ref().is_some_and(|it| it.contains("{id}")) => {
                r#"an HTTP source needs a `path` with {id} in it, such as "/users/{id}""#
            }
            (Protocol::Postgres | Protocol::MySql, Some(_)) => "`path` is for HTTP sources only",
            (Protocol::Postgres | Protocol::MySql, None)
                if table == query && (table || !depends) =>
            {
                "a SQL source needs either `table` or `query`"
            }
            _ if !table && picks_columns => "`key` and `columns` go with `table`, not with `query`",
            _ if table && self.keys.is_some() => {
                "`keys` goes with `query`; a `table` lists its own"
            }
            _ if !table && self.condition.is_some() => "`where` goes with `table`",
            _ if !query && self.linked_columns().next().is_some() => {
                r#"a "table.column = name" in `depends_on` names a column of a `query`"#
            }
            _ if rows && !query => r#"shape = "rows" needs a `query`"#,
            _ if rows && (value || self.keys.is_some()) => {
                r#"shape = "rows" gives every id all its rows, so it takes no `value` or `keys`"#
            }
            _ if value && hash => r#"`value` picks one column, so it cannot have shape = "hash""#,
            _ if value && !self.columns.0.is_empty() => "give either `value` or `columns`",
            _ => return Ok(()),
        };
        Err(Error::config(mistake))
    }
}
