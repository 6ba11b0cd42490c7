//! The names of tables and columns, and how they are written in SQL.

use super::Fault;
use crate::source::Lookup;

/// `name` as an identifier between `mark`s.
pub(in crate::source) fn quote(name: &str, mark: char) -> String {
    format!("{mark}{}{mark}", name.replace(mark, &format!("{mark}{mark}")))
}

/// The names in `users`, `shop.users` or `"my.shop".users`. Quotes are needed only around a dot.
pub(in crate::source) fn name_parts(table: &str, mark: char) -> Vec<String> {
    let mut quoted = false;
    let parts = table.split(|letter| {
        quoted ^= letter == mark;
        letter == '.' && !quoted
    });
    let unquote = |part: &str| match part.strip_prefix(mark).and_then(|it| it.strip_suffix(mark)) {
        Some(inner) => inner.replace(&format!("{mark}{mark}"), &mark.to_string()),
        None => part.to_owned(),
    };
    parts.map(unquote).collect()
}

pub(in crate::source) fn quote_table(table: &str, mark: char) -> String {
    let parts: Vec<_> = name_parts(table, mark).iter().map(|part| quote(part, mark)).collect();
    parts.join(".")
}

/// The name by which a statement refers to the table that it selects from.
pub(in crate::source) fn alias(table: &str, mark: char) -> String {
    quote(&name_parts(table, mark).pop().unwrap_or_default(), mark)
}

/// What to put after a condition so that the lookup's `where` holds too. The line break ends a
/// trailing comment.
pub(in crate::source) fn and_where(lookup: &Lookup) -> String {
    lookup.condition.as_ref().map(|it| format!(" AND ({it}\n)")).unwrap_or_default()
}

pub(in crate::source) fn comma_list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// The error for a column that a table or a query does not have.
pub(in crate::source) fn no_such_column<'a>(
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> Fault {
    let known = comma_list(known.map(str::to_owned));
    Fault::Mistake(format!("there is no column {name:?}; the columns are {known}"))
}

/// The columns of a table's ids: those configured, or else its primary key.
pub(in crate::source) fn key_names(
    lookup: &Lookup,
    primary: Vec<String>,
) -> Result<Vec<String>, Fault> {
    match (&lookup.key.0[..], &lookup.table) {
        ([], Some(table)) if primary.is_empty() => Err(Fault::Mistake(format!(
            "{table} has no primary key: name the columns of its ids in `key`"
        ))),
        ([], _) => Ok(primary),
        (configured, _) => Ok(configured.to_vec()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_name_stays_a_name() {
        for (written, quoted) in [
            ("Users", r#""Users""#),
            ("shop.order", r#""shop"."order""#),
            (r#""a.b"."c""d""#, r#""a.b"."c""d""#),
            (r#"x"; DROP TABLE y; --"#, r#""x""; DROP TABLE y; --""#),
        ] {
            assert_eq!(quote_table(written, '"'), quoted);
        }
    }
}
