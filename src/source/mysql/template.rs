//! A namespace's `query`, with the parts of an id written into it.
//!
//! The protocol cannot send several prepared statements in one round trip, but it can several
//! statements as text. An id goes in as a hexadecimal literal, which no byte of it can break out of.

use std::sync::LazyLock;

use regex::Regex;

use super::words::tokens;
use crate::source::sql::key::Tuple;

pub(super) struct Template {
    /// Each parameter, after the text that comes before it.
    slots: Vec<(String, Slot)>,
    end: String,
}

#[derive(PartialEq)]
enum Slot {
    Text,
    /// A `LIMIT` or an `OFFSET`, which takes nothing but digits.
    Count,
    /// These servers find `'007'` and `'7up'` equal to 7, and do not tell a parameter's type. So
    /// where a query says `column = ?`, it is made to compare this column's text as well.
    Exactly(String),
}

impl Template {
    pub fn new(query: &str) -> Self {
        static BEFORE: LazyLock<Regex> = LazyLock::new(|| {
            let column = r"(?:(?:\w+|`[^`]+`)\.)*(?:\w+|`[^`]+`)";
            let pattern = format!(r"(?i)\b(?:WHERE|AND|OR|ON)\b[\s(]*({column})\s*=\s*$");
            Regex::new(&pattern).expect("a valid pattern")
        });
        const AFTER: [&str; 14] = [
            ")", "AND", "OR", "GROUP", "ORDER", "LIMIT", "WHERE", "HAVING", "UNION", "JOIN",
            "LEFT", "RIGHT", "INNER", "CROSS",
        ];
        let all: Vec<_> = tokens(query).collect();
        let count = all.iter().position(|token| token.is(";")).unwrap_or(all.len());
        let (end, all) = (all.get(count).map_or(query.len(), |it| it.span.start), &all[..count]);
        let (mut slots, mut start) = (Vec::new(), 0);
        for (place, token) in all.iter().enumerate().filter(|(_, token)| token.is("?")) {
            let mut before = &query[start..token.span.start];
            let back = |steps, word| place >= steps && all[place - steps].is(word);
            let ends_there =
                all.get(place + 1).is_none_or(|next| AFTER.iter().any(|it| next.is(it)));
            let slot = match BEFORE.captures(before).and_then(|it| it.get(1)).filter(|_| ends_there)
            {
                // Otherwise it stood in a comment.
                Some(column) if all.iter().any(|it| it.span.start == start + column.start()) => {
                    before = &before[..column.start()];
                    Slot::Exactly(column.as_str().into())
                }
                _ if back(1, "LIMIT")
                    || back(1, "OFFSET")
                    || (back(1, ",") && back(3, "LIMIT")) =>
                {
                    Slot::Count
                }
                _ => Slot::Text,
            };
            slots.push((before.to_owned(), slot));
            start = token.span.end;
        }
        Self { slots, end: query[start..end].to_owned() }
    }

    /// For each parameter, whether it is a number of rows.
    pub fn counts(&self) -> impl Iterator<Item = bool> {
        self.slots.iter().map(|(_, slot)| *slot == Slot::Count)
    }

    pub fn is_exact(&self) -> bool {
        self.slots.iter().all(|(_, slot)| matches!(slot, Slot::Exactly(_)))
    }

    /// The line break ends a trailing comment.
    pub fn fill(&self, tuple: &Tuple<'_>) -> String {
        let filled = self.slots.iter().zip(tuple).map(|((before, slot), part)| {
            let text = str::from_utf8(part).ok();
            let charset = if text.is_some() { "utf8mb4" } else { "binary" };
            let literal = format!("_{charset} X'{}'", hex::encode(part));
            match slot {
                Slot::Text => format!("{before} {literal} "),
                Slot::Count => {
                    format!("{before} {} ", text.and_then(|it| it.parse().ok()).unwrap_or(0_u64))
                }
                Slot::Exactly(column) => format!(
                    "{before}({column} = {literal} AND (CAST({column} AS BINARY) = CAST({literal} AS BINARY) \
                     OR CAST(CONVERT({column} USING utf8mb4) AS BINARY) = CAST({literal} AS BINARY)))"
                ),
            }
        });
        filled.collect::<String>() + &self.end + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_true_parameters_are_filled_and_an_id_stays_a_literal() {
        let template =
            Template::new("SELECT '?;', `?` /* ? */ FROM t WHERE lower(a) = ? LIMIT 9, ?; -- ?");
        let tuple = [&b"'; --"[..], b"20"].into_iter().map(Into::into).collect();
        let expected = "SELECT '?;', `?` /* ? */ FROM t WHERE lower(a) =  _utf8mb4 X'273b202d2d'  LIMIT 9,  20 \n";
        assert_eq!(template.fill(&tuple), expected);
        assert!(Template::new("SELECT 1 FROM t WHERE (t.a = ?) AND b=? ORDER BY c").is_exact());
        assert!(!Template::new("SELECT 1 FROM t WHERE a = ? + 1").is_exact());
    }
}
