//! Whether the binary log reports every change that concerns a namespace, as rows that we can read.

use std::sync::LazyLock;

use mysql_async::Conn;
use regex::Regex;

use super::{
    MySql,
    binlog::{Followed, Interest},
    catalog::Table,
    key_reader::KeyReader,
    reads::{self, Name, Reads},
    settings::Settings,
    words::{Token, tokens},
};
use crate::source::{
    Lookup,
    sql::{
        Fault, Plan, name_parts,
        watch::{self, Effect, LogEvent, Watch},
    },
};

pub(super) struct Examined {
    pub followed: Followed,
    /// The definitions of all that it reads.
    pub fingerprint: String,
    pub is_repeatable: bool,
    pub notes: Vec<String>,
}

/// A namespace that is not covered is a [`Fault::Mistake`].
pub(super) async fn examine(
    connection: &mut super::Connection,
    settings: &Settings,
    lookup: &Lookup,
) -> Result<Examined, Fault> {
    let plan = Plan::<MySql>::new(connection, lookup).await?;
    let connection = &mut connection.link;
    let Reads { tables, others, hazards } = match watch::free_sql(lookup, '`') {
        Some(query) => reads::of_query(connection, &query).await?,
        None => Reads::default(),
    };
    let ignores_case = settings.get("lower_case_table_names") != "0";
    let is_same = |one: &Name, other: &Name| {
        same_name(&one.name, &other.name, ignores_case)
            && same_name(&one.schema, &other.schema, ignores_case)
    };
    let in_database = |table: &str| {
        let mut names = name_parts(table, '`');
        let name = names.pop().unwrap_or_default();
        Name { name, schema: names.pop().unwrap_or_else(|| settings.get("database").into()) }
    };
    let mut wanted: Vec<_> = plan
        .named_watches(lookup)
        .into_iter()
        .map(|(table, watch)| (in_database(table), watch))
        .collect();
    let is_named = |table: &Name| wanted.iter().any(|(named, _)| is_same(named, table));
    let unnamed: Vec<_> = tables.into_iter().filter(|table| !is_named(table)).collect();
    wanted.extend(unnamed.into_iter().map(|table| (table, Watch::EVERYTHING)));

    let (others, mut fingerprint): (_, String) = others.into_iter().unzip();
    let mut followed = Followed {
        tables: Vec::new(),
        others,
        watches_all: !hazards.opaque.is_empty(),
        ignores_case,
    };
    let (mut coarse, mut children) = (Vec::new(), Vec::new());
    for (name, mut watch) in wanted {
        let table = describe(connection, &name).await?;
        let readers =
            watch.columns.names().map(|column| KeyReader::new(table.column(column).ok()?));
        let readers: Option<Vec<_>> = readers.collect();
        match (&mut watch.effect, &readers) {
            (Effect::Rows { unique }, Some(_)) => *unique = table.is_unique(&watch.columns),
            (Effect::Rows { .. }, None) => {
                return Err(refusal(&name, "the type of its key cannot be read from the log"));
            }
            (Effect::Everything, _) | (_, None) => {
                watch = Watch::EVERYTHING;
                coarse.push(name.name.clone());
            }
            _ => {}
        }
        followed.tables.push((name.clone(), Interest::Watch(watch, readers.unwrap_or_default())));
        children.push((name, table.definition));
    }

    let (mut notes, mut next) = (hazards.notes(coarse), 0);
    let update_means = if lookup.table.is_some() { LogEvent::Reset } else { LogEvent::PurgedAll };
    while let Some((child, definition)) = children.get(next).cloned() {
        next += 1;
        fingerprint += &without_next_id(&definition);
        for (parent, on_delete, on_update) in cascades(&child, &definition) {
            if !children.iter().any(|(known, _)| is_same(known, &parent)) {
                children.push((parent.clone(), describe(connection, &parent).await?.definition));
            }
            let changes = [(on_delete, "a DELETE"), (!on_update.is_empty(), "a change of key")];
            let changes: Vec<_> =
                changes.into_iter().filter_map(|(cascades, it)| cascades.then_some(it)).collect();
            notes.push(format!(
                "{} in {} cascades to {} unlogged, and so voids everything",
                changes.join(" or "),
                parent.name,
                child.name
            ));
            let update_means = update_means.clone();
            followed
                .tables
                .push((parent, Interest::Cascade { on_delete, on_update, update_means }));
        }
    }
    Ok(Examined { followed, fingerprint, is_repeatable: hazards.volatile.is_empty(), notes })
}

async fn describe(connection: &mut Conn, name: &Name) -> Result<Table, Fault> {
    let table = Table::describe(connection, &name.quoted()).await?;
    flaw(&table.definition).map_or(Ok(table), |flaw| Err(refusal(name, flaw)))
}

fn refusal(table: &Name, flaw: &str) -> Fault {
    Fault::Mistake(format!("{} has no change feed: {flaw}", table.name))
}

fn without_next_id(definition: &str) -> String {
    static NEXT_ID: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r" AUTO_INCREMENT=\d+").expect("a valid pattern"));
    NEXT_ID.replace(definition, "").into_owned()
}

pub(super) fn same_name(one: &str, other: &str, ignores_case: bool) -> bool {
    one == other || (ignores_case && one.to_lowercase() == other.to_lowercase())
}

/// What lets a table's rows change without a row event, judging by `SHOW CREATE TABLE`.
fn flaw(definition: &str) -> Option<&'static str> {
    if !definition.starts_with("CREATE TABLE") {
        return Some(
            "it is a view (a `query` on it would follow its tables), or we may not read all its columns",
        );
    }
    let all: Vec<_> = tokens(definition).collect();
    let engine = all.windows(3).find(|it| it[0].is("ENGINE") && it[1].is("="));
    if has(&all, ["WITH", "SYSTEM", "VERSIONING"]) {
        Some("it is system-versioned")
    } else if engine.is_some_and(|it| it[2].is("InnoDB")) {
        None
    } else {
        Some("its engine is not InnoDB")
    }
}

fn has(all: &[Token<'_>], words: [&str; 3]) -> bool {
    all.windows(3).any(|run| run.iter().zip(words).all(|(token, word)| token.is(word)))
}

/// The parents whose changes cascade to `child`: whether a DELETE does, and of which columns an
/// UPDATE does.
fn cascades(child: &Name, definition: &str) -> Vec<(Name, bool, Vec<String>)> {
    let all: Vec<_> = tokens(definition).collect();
    let names = |list: &[Token<'_>]| {
        list.iter().filter_map(Token::name).map(String::from).collect::<Vec<_>>()
    };
    let keys = all.split(|token| token.is("REFERENCES")).skip(1).filter_map(|clause| {
        let mut pieces = clause.split(|token| token.is("(") || token.is(")"));
        let (mut parent, columns) = (names(pieces.next()?), names(pieces.next()?));
        let rules = pieces.next()?.split(|token| token.is(",")).next()?;
        let acts = |on| has(rules, ["ON", on, "CASCADE"]) || has(rules, ["ON", on, "SET"]);
        let parent =
            Name { name: parent.pop()?, schema: parent.pop().unwrap_or(child.schema.clone()) };
        let on_update = if acts("UPDATE") { columns } else { Vec::new() };
        (acts("DELETE") || acts("UPDATE")).then(|| (parent, acts("DELETE"), on_update))
    });
    keys.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_definition_is_read_past_its_comments_and_names() {
        let definition = "CREATE TABLE `t` (
              `ENGINE=x` int COMMENT 'REFERENCES `a` (`b`) ON DELETE CASCADE',
              CONSTRAINT `f` FOREIGN KEY (`a`) REFERENCES `quiet` (`id`) ON DELETE RESTRICT,
              CONSTRAINT `g` FOREIGN KEY (`a`, `b`) REFERENCES `db`.`p` (`x`, `y`) ON UPDATE SET NULL
            ) /*!50100 TABLESPACE `space` */ ENGINE=InnoDB";
        let name = |schema: &str, name: &str| Name { schema: schema.into(), name: name.into() };
        assert_eq!(flaw(definition), None);
        assert!(flaw(&definition.replace("InnoDB", "MyISAM")).is_some());
        let expected = (name("db", "p"), false, vec!["x".to_owned(), "y".to_owned()]);
        assert_eq!(cascades(&name("shop", "t"), definition), [expected]);
    }
}
