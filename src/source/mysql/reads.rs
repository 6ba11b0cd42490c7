//! What a query's answers depend on.
//!
//! Any word of a query that is also the name of a table may be one. The server tells which: with
//! that word changed, it finds no such table.

use mysql_async::{Conn, prelude::Queryable};

use super::words::{Token, tokens};
use crate::source::sql::{Fault, quote, watch::Hazards};

const PROBE: &str = "seawall_no_such_table";
/// The errors for a table that is not there, or that we may not know of.
const NO_SUCH_TABLE: [u16; 4] = [1044, 1109, 1142, 1146];
const CLOCK_WORDS: [&str; 8] = [
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "utc_date",
    "utc_time",
    "utc_timestamp",
];
const VOLATILE_FUNCTIONS: [&str; 9] = [
    "now",
    "sysdate",
    "curdate",
    "curtime",
    "rand",
    "random_bytes",
    "uuid",
    "uuid_short",
    "sys_guid",
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    pub fn quoted(&self) -> String {
        format!("{}.{}", quote(&self.schema, '`'), quote(&self.name, '`'))
    }
}

#[derive(Default)]
pub(super) struct Reads {
    pub tables: Vec<Name>,
    /// Views and stored functions, each with its definition.
    pub others: Vec<(Name, String)>,
    pub hazards: Hazards,
}

pub(super) async fn of_query(connection: &mut Conn, query: &str) -> Result<Reads, Fault> {
    let database: Option<Option<String>> = connection.query_first("SELECT DATABASE()").await?;
    let database = database.flatten().unwrap_or_default();
    let (mut reads, mut texts) = (Reads::default(), vec![query.to_owned()]);
    // Otherwise any mistake in it would pass for the absence of tables.
    prepare(connection, query).await?;
    while let Some(text) = texts.pop() {
        reads.note_functions(connection, &text).await?;
        for (table, definition) in relations(connection, &text, &database).await? {
            match definition {
                _ if reads.tables.contains(&table)
                    || reads.others.iter().any(|it| it.0 == table) => {}
                None => reads.tables.push(table),
                Some(definition) => {
                    // Its text is empty without SHOW VIEW, and its tables may be hidden from us.
                    match prepare(connection, &definition).await.map_err(Fault::from) {
                        Ok(()) => texts.push(definition.clone()),
                        Err(Fault::Mistake(_)) => reads.hazards.opaque.push(format!(
                            "the view {} without SHOW VIEW on it and SELECT on its tables",
                            table.name
                        )),
                        Err(fault) => return Err(fault),
                    }
                    reads.others.push((table, definition));
                }
            }
        }
    }
    reads.hazards.volatile.sort();
    reads.hazards.volatile.dedup();
    Ok(reads)
}

async fn prepare(connection: &mut Conn, query: &str) -> mysql_async::Result<()> {
    let statement = connection.prep(query).await?;
    connection.close(statement).await
}

/// The tables that `text` names, and the views with their definitions.
async fn relations(
    connection: &mut Conn,
    text: &str,
    database: &str,
) -> Result<Vec<(Name, Option<String>)>, Fault> {
    const VIEW: &str = "SELECT view_definition FROM information_schema.views WHERE table_schema = ? AND table_name = ?";
    let all: Vec<_> = tokens(text).collect();
    let mut words: Vec<String> =
        all.iter().filter_map(Token::name).map(|it| it.to_lowercase()).collect();
    words.sort();
    words.dedup();
    let places = vec!["?"; words.len()].join(", ");
    let known = format!(
        "SELECT DISTINCT lower(table_name) FROM information_schema.tables WHERE lower(table_name) IN ({places})"
    );
    let known: Vec<String> = connection.exec(known, words).await?;
    let mut found = Vec::new();
    for (place, token) in all.iter().enumerate() {
        let Some(name) = token.name().filter(|name| known.contains(&name.to_lowercase())) else {
            continue;
        };
        if all.get(place + 1).is_some_and(|next| next.is(".")) {
            continue;
        }
        let probe = format!("{} {PROBE} {}", &text[..token.span.start], &text[token.span.end..]);
        match prepare(connection, &probe).await {
            Err(mysql_async::Error::Server(error)) if NO_SUCH_TABLE.contains(&error.code) => {
                let is_qualified = place >= 2 && all[place - 1].is(".");
                let schema = is_qualified.then(|| all[place - 2].name()).flatten();
                let table = Name {
                    schema: schema.as_deref().unwrap_or(database).into(),
                    name: name.into(),
                };
                let definition = connection.exec_first(VIEW, (&table.schema, &table.name)).await?;
                found.push((table, definition));
            }
            outcome => match outcome.map_err(Fault::from) {
                Ok(()) | Err(Fault::Mistake(_) | Fault::BadRow(_)) => {}
                Err(fault) => return Err(fault),
            },
        }
    }
    Ok(found)
}

impl Reads {
    async fn note_functions(&mut self, connection: &mut Conn, text: &str) -> Result<(), Fault> {
        const STORED: &str = "SELECT routine_schema, sql_data_access, is_deterministic
            FROM information_schema.routines WHERE routine_type = 'FUNCTION' AND routine_name = ?";
        let all: Vec<_> = tokens(text).collect();
        let mut called = Vec::new();
        for (place, token) in all.iter().enumerate() {
            let ahead = |steps: usize, word| all.get(place + steps).is_some_and(|it| it.is(word));
            if CLOCK_WORDS.iter().any(|word| token.is(word))
                || (ahead(1, "(") && VOLATILE_FUNCTIONS.iter().any(|name| token.is(name)))
                || (token.is("unix_timestamp") && ahead(2, ")"))
            {
                self.hazards.volatile.push(format!("{}()", token.text.to_ascii_lowercase()));
            } else if let Some(name) =
                token.name().filter(|it| ahead(1, "(") && !called.contains(it))
            {
                called.push(name);
            }
        }
        for name in called {
            let stored: Vec<(String, String, String)> = connection.exec(STORED, (&*name,)).await?;
            for (schema, access, is_deterministic) in stored {
                if access != "NO SQL" {
                    self.hazards.opaque.push(format!("{name}()"));
                } else if is_deterministic != "YES" {
                    self.hazards.volatile.push(format!("{name}()"));
                }
                self.others.push((Name { schema, name: name.to_string() }, access));
            }
        }
        Ok(())
    }
}
