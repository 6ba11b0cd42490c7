//! How to ask for one namespace's rows, and how its answers are made of them.

use std::collections::HashMap;

use bytes::Bytes;

use super::{
    Dialect, Fault,
    key::{Key, KeyColumn, KeyKind, Tuple},
    watch::{self, Effect, Watch},
};
use crate::source::{Loaded, Lookup, Row, Shape};

/// The most that one id's rows may come to with `shape = "rows"`.
const MAX_ROWS_BYTES: usize = 64 << 20;

pub(in crate::source) struct Plan<D: Dialect> {
    /// `None` where the application fills the namespace, and only `depends_on` is given.
    pub selection: Option<Selection<D>>,
    /// One for each entry of `depends_on`.
    pub watches: Vec<Watch>,
}

/// A lookup's `table` or `query`.
pub(in crate::source) struct Selection<D: Dialect> {
    /// For a `query`, its parameters.
    pub key: Key,
    /// Whether the statement finds a number only by the text that the server prints for it.
    pub is_exact: bool,
    /// The query for every id of a `table`.
    pub scan: Option<String>,
    pub statements: D::Statements,
}

/// One row of an answer.
pub(in crate::source) struct Record {
    /// For a table the row's true key, since the server's equality may ignore case, accents or
    /// padding. For a query, the parameters.
    pub tuple: Tuple<'static>,
    /// `None` if the one column that is served is NULL.
    pub row: Option<Row>,
    /// The text of each of [`Lookup::linked_columns`].
    pub links: Vec<Option<Vec<u8>>>,
}

impl<D: Dialect> Plan<D> {
    pub async fn new(connection: &mut D::Connection, lookup: &Lookup) -> Result<Self, Fault> {
        let selects = lookup.table.is_some() || lookup.query.is_some();
        let selection = if selects { Some(D::select(connection, lookup).await?) } else { None };
        let mut watches = Vec::new();
        for dependency in &lookup.depends_on {
            let column = D::column(connection, &dependency.table, &dependency.column).await?;
            let effect = match &dependency.result {
                Some(_) if column.kind == KeyKind::Opaque => Effect::Everything,
                Some(name) => Effect::Tags(name.clone()),
                None => selection.as_ref().map_or(Effect::Ids, |it| it.effect_of(&column)),
            };
            watches.push(match effect {
                Effect::Everything => Watch::EVERYTHING,
                effect => Watch { columns: Key(vec![column]), effect },
            });
        }
        Ok(Self { selection, watches })
    }

    /// The tables that `lookup` names, each with a watch. The dialect knows which ids are unique.
    pub fn named_watches<'a>(&self, lookup: &'a Lookup) -> Vec<(&'a str, Watch)> {
        let own = lookup.table.iter().zip(&self.selection).flat_map(|(table, selection)| {
            let rows =
                Watch { columns: selection.key.clone(), effect: Effect::Rows { unique: false } };
            // A subquery in `where` may read other rows of the same table.
            let has_subquery = lookup.condition.as_ref().is_some_and(|condition| {
                let mut words = condition.split(|it: char| !it.is_alphanumeric() && it != '_');
                words.any(|word| word.eq_ignore_ascii_case("select"))
            });
            let watches = std::iter::once(rows).chain(has_subquery.then_some(Watch::EVERYTHING));
            watches.map(|watch| (table.as_str(), watch))
        });
        let listed = lookup.depends_on.iter().map(|dependency| dependency.table.as_str());
        own.chain(listed.zip(self.watches.iter().cloned())).collect()
    }

    pub(super) fn loaded(
        &self,
        lookup: &Lookup,
        id: &[u8],
        tuple: &Tuple<'_>,
        answers: &Answers,
    ) -> Result<Loaded, Fault> {
        let records = answers.records(tuple);
        let mut tags = Vec::new();
        if self.watches.iter().any(|watch| watch.effect == Effect::IdTags) {
            tags.extend(tuple.iter().map(|part| &**part).chain([id]).map(watch::id_tag));
        }
        let records =
            if lookup.shape == Shape::Rows { records } else { &records[..records.len().min(1)] };
        for (place, name) in lookup.linked_columns().enumerate() {
            let values = records.iter().map(|record| record.links[place].as_deref());
            tags.extend(
                values.chain(records.is_empty().then_some(None)).map(|it| watch::tag(name, it)),
            );
        }
        tags.sort_unstable();
        tags.dedup();
        let row = match lookup.shape {
            Shape::Rows => Some(json_array(records)?),
            _ => records.first().and_then(|record| record.row.clone()),
        };
        Ok(Loaded { tags, ..row.into() })
    }
}

impl<D: Dialect> Selection<D> {
    /// What a changed value of `column`, which holds an id or a part of one, means for the copies.
    fn effect_of(&self, column: &KeyColumn) -> Effect {
        let has_one_spelling = matches!(column.kind, KeyKind::Integer { .. } | KeyKind::Uuid);
        let is_opaque = |column: &KeyColumn| column.kind == KeyKind::Opaque;
        match &self.key.0[..] {
            [_] if self.scan.is_some() || (self.is_exact && has_one_spelling) => Effect::Ids,
            // A table's values may be the application's own, which carry no tags.
            _ if self.scan.is_some() => Effect::Everything,
            parts if parts.is_empty() || is_opaque(column) || parts.iter().any(is_opaque) => {
                Effect::Everything
            }
            _ => Effect::IdTags,
        }
    }
}

/// The rows of one batch, by their tuples.
pub(super) struct Answers {
    by_tuple: HashMap<Tuple<'static>, (Vec<Record>, usize)>,
    /// Beyond the first row of an id, only a second is kept, to show that there are several.
    max_rows: usize,
}

impl Answers {
    pub fn new(shape: Shape) -> Self {
        Self {
            by_tuple: HashMap::new(),
            max_rows: if shape == Shape::Rows { usize::MAX } else { 2 },
        }
    }

    pub fn add(&mut self, mut record: Record) {
        let (records, bytes) = self.by_tuple.entry(std::mem::take(&mut record.tuple)).or_default();
        if records.len() < self.max_rows && *bytes <= MAX_ROWS_BYTES {
            *bytes += json(&record).len();
            records.push(record);
        }
    }

    pub fn records(&self, tuple: &Tuple<'_>) -> &[Record] {
        self.by_tuple.get(&owned(tuple)).map_or(&[], |(records, _)| records)
    }
}

pub(in crate::source) fn owned(tuple: &Tuple<'_>) -> Tuple<'static> {
    tuple.iter().map(|part| part.to_vec().into()).collect()
}

fn json(record: &Record) -> &[u8] {
    if let Some(Row::Value(json)) = &record.row { json } else { b"" }
}

fn json_array(records: &[Record]) -> Result<Row, Fault> {
    let members = records.iter().map(json).collect::<Vec<_>>().join(&b',');
    if members.len() > MAX_ROWS_BYTES {
        return Err(Fault::BadRow(format!("its rows come to over {} MB", MAX_ROWS_BYTES >> 20)));
    }
    Ok(Row::Value(Bytes::from([b"[", &members[..], b"]"].concat())))
}
