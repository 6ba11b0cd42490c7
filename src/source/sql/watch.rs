//! What a changed row means for a namespace.

use std::{borrow::Cow, sync::LazyLock};

use icu_normalizer::DecomposingNormalizerBorrowed;
use regex::Regex;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{and_where, comma_list, key::Key, quote_table};
use crate::source::{Change, Lookup};

/// What a namespace is told.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) enum LogEvent {
    Changed(Change, Vec<u8>),
    Purged(u64),
    PurgedAll,
    Reset,
}

/// A namespace's interest in one table.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) struct Watch {
    pub columns: Key,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) enum Effect {
    /// The columns are the key of the namespace's own table. Where ids are not `unique`, another
    /// row may still have the old one, so it is not reported as gone.
    Rows {
        unique: bool,
    },
    /// The column holds an id.
    Ids,
    /// It holds an id, or a part of one, which may be spelt in other ways too.
    IdTags,
    /// It holds what the result's column of this name does.
    Tags(String),
    Everything,
}

/// The text of each watched column of a row, before or after its change. `None` if there is no
/// such row, or one of them is NULL.
pub(in crate::source) type Texts<'a> = Option<Vec<Cow<'a, [u8]>>>;

impl Watch {
    pub const EVERYTHING: Self = Self { columns: Key(Vec::new()), effect: Effect::Everything };

    /// What to tell of a change whose values the log does not give.
    pub fn unknown(&self) -> LogEvent {
        if matches!(self.effect, Effect::Rows { .. }) {
            LogEvent::Reset
        } else {
            LogEvent::PurgedAll
        }
    }

    pub fn notice(&self, old: Texts<'_>, new: Texts<'_>, mut tell: impl FnMut(LogEvent)) {
        let same = old == new;
        let (old, new) = (old.as_ref(), new.as_ref().filter(|_| !same));
        let tuple = |texts: &Vec<Cow<'_, [u8]>>| self.columns.tuple(texts.iter().map(Some));
        let ids = |texts: Option<_>| {
            texts.and_then(tuple).map(|it| self.columns.ids(&it)).unwrap_or_default()
        };
        let both = || ids(old).into_iter().chain(ids(new));
        match &self.effect {
            Effect::Rows { unique } => {
                let left = if *unique && !same { Change::Deleted } else { Change::Updated };
                ids(old).into_iter().for_each(|id| tell(LogEvent::Changed(left, id)));
                ids(new).into_iter().for_each(|id| tell(LogEvent::Changed(Change::Inserted, id)));
            }
            Effect::Ids => both().for_each(|id| tell(LogEvent::Changed(Change::Updated, id))),
            Effect::IdTags => both().for_each(|id| tell(LogEvent::Purged(id_tag(&id)))),
            Effect::Tags(name) => {
                let values = old.into_iter().chain(new).map(|texts| Some(&*texts[0]));
                // The row may complete a join that gave no row, or a NULL.
                values.chain([None]).for_each(|value| tell(LogEvent::Purged(tag(name, value))));
            }
            Effect::Everything => tell(LogEvent::PurgedAll),
        }
    }
}

pub(super) fn id_tag(id: &[u8]) -> u64 {
    tag("", Some(id))
}

/// The tag of answers that have `value` in the column `name`.
pub(super) fn tag(name: &str, value: Option<&[u8]>) -> u64 {
    let seed = xxh3_64(name.to_lowercase().as_bytes());
    value.map_or(seed, |value| xxh3_64_with_seed(&fold(value), seed))
}

/// One spelling for the values that a server may find equal, whatever their case, accents, padding
/// or scale. Folding too much costs only a reload.
fn fold(value: &[u8]) -> Cow<'_, [u8]> {
    static IDLE_ZEROS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(-?)0+|(\.[0-9]*?)0+\b").expect("a valid pattern"));
    let is_plain = !value.starts_with(b"0") && value.iter().all(u8::is_ascii_digit);
    let Some(text) = str::from_utf8(value).ok().filter(|_| !is_plain) else { return value.into() };
    let text = IDLE_ZEROS.replace_all(text, "$1$2");
    let letters = DecomposingNormalizerBorrowed::new_nfkd().normalize_iter(text.chars());
    let letters = letters.flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.filter(|letter| letter.is_alphanumeric()).collect::<String>().into_bytes().into()
}

/// The SQL of `lookup` that a person wrote, and that may therefore read anything.
pub(in crate::source) fn free_sql(lookup: &Lookup, mark: char) -> Option<String> {
    let Some(table) = &lookup.table else { return lookup.query.clone() };
    let (table, condition) = (quote_table(table, mark), and_where(lookup));
    (!condition.is_empty()).then(|| format!("SELECT 1 FROM {table} WHERE true{condition}"))
}

/// What a query's answers depend on beside the tables that it names.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::source) struct Hazards {
    /// Functions and views that may read any table.
    pub opaque: Vec<String>,
    /// Functions of the time or of chance.
    pub volatile: Vec<String>,
}

impl Hazards {
    /// What `--check-config` says of them, and of the `coarse` tables.
    pub fn notes(&self, coarse: Vec<String>) -> Vec<String> {
        let note = |names: &[String], text: &str| {
            (!names.is_empty()).then(|| text.replace("{}", &comma_list(names.iter().cloned())))
        };
        let notes = [
            note(&coarse, "any change to {} voids everything; `depends_on` can narrow that"),
            note(&self.opaque, "we cannot see into {}, so a change to any table voids everything"),
            note(
                &self.volatile,
                "it depends on the time or on chance, through {}, which no feed reports: only its \
                 lifetimes bound that",
            ),
        ];
        notes.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_a_server_may_find_equal_have_one_tag() {
        let tag = |value: &str| id_tag(value.as_bytes());
        for (one, other) in [
            ("Ada@Example.com ", "ada@example.com"),
            ("Straße", "STRASSE"),
            ("Zoë", "zoe"),
            ("007", "7"),
            ("12.50", "12.5"),
            ("12.00", "12"),
            ("0.00", "0"),
            ("2024-01-01 10:00:00.500+00", "2024-01-01 10:00:00.5+00"),
        ] {
            assert_eq!(tag(one), tag(other), "{one}");
        }
        for (one, other) in [("10", "100"), ("Иван", "Пётр"), ("a1", "a2")] {
            assert_ne!(tag(one), tag(other), "{one}");
        }
    }
}
