//! Whether the binary log reports every change of a table as rows that we can read.

use std::{collections::HashMap, sync::LazyLock};

use mysql_async::Conn;
use regex::Regex;

use super::{
    binlog::{Followed, KeyReader},
    plan::{Table, show},
};
use crate::source::sql::{Fault, feed::Subscriber, name_parts, quote_table};

/// The settings that a feed depends on, by their names in lower case.
#[derive(Default)]
pub(super) struct Settings(HashMap<String, String>);

impl Settings {
    pub async fn read(connection: &mut Conn) -> Result<Self, Fault> {
        const QUERIES: [&str; 3] = [
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'log_bin', 'binlog_format',
                'binlog_row_image', 'binlog_row_metadata', 'log_bin_compress', 'gtid_mode',
                'log_slave_updates', 'wsrep_on', 'lower_case_table_names')",
            "SHOW GLOBAL STATUS LIKE 'Slaves_running'",
            "SELECT 'user', CURRENT_USER() UNION ALL SELECT 'database', DATABASE()",
        ];
        let mut settings = HashMap::new();
        for query in QUERIES {
            let rows = show(connection, query).await?.into_iter();
            settings.extend(rows.map(|[name, value, ..]| (name.to_ascii_lowercase(), value)));
        }
        Ok(Self(settings))
    }

    fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is_mariadb(&self) -> bool {
        self.get("version").contains("MariaDB")
    }

    pub fn grant(&self) -> String {
        let (user, host) = self.get("user").rsplit_once('@').unwrap_or_default();
        format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{user}'@'{host}';")
    }

    /// What must change on the server before any table can be followed.
    pub fn cures(&self) -> Vec<String> {
        let restart_with = |line| format!("{line} in the server's option file, and a restart;");
        let mut cures = Vec::new();
        if self.get("log_bin") != "ON" {
            cures.push(restart_with("log_bin"));
        }
        let is_replica = !self.is_mariadb()
            || self.get("wsrep_on") == "ON"
            || !matches!(self.get("slaves_running"), "" | "0");
        if is_replica && self.get("log_slave_updates") == "OFF" {
            cures.push(restart_with("log_slave_updates = ON"));
        }
        // On MySQL, only a transaction's GTID tells when other connections can see it.
        if !self.is_mariadb() && self.get("gtid_mode") != "ON" {
            cures.push(restart_with("gtid_mode = ON and enforce_gtid_consistency = ON"));
        }
        if !self.0.contains_key("binlog_row_metadata") {
            cures.push("MySQL 8 or MariaDB 10.5, or later;".into());
        }
        for (name, needed) in [
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("binlog_row_metadata", "FULL"),
            ("log_bin_compress", "OFF"),
        ] {
            if self.0.get(name).is_some_and(|value| value != needed) {
                cures.push(format!("SET GLOBAL {name} = {needed};"));
            }
        }
        cures
    }
}

/// `logged` and `ignored` are the server's `binlog_do_db` and `binlog_ignore_db`. Gives the table's
/// definition too. A table that is not covered is a [`Fault::Mistake`].
pub(super) async fn examine(
    connection: &mut Conn,
    settings: &Settings,
    [logged, ignored]: [&str; 2],
    subscriber: &Subscriber,
) -> Result<(Followed, String), Fault> {
    static NEXT_ID: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r" AUTO_INCREMENT=\d+").expect("a valid pattern"));

    let table =
        Table::describe(connection, &quote_table(&subscriber.table, '`'), &subscriber.lookup)
            .await?;
    let refusal =
        |flaw: &str| Fault::Mistake(format!("{} has no change feed: {flaw}", subscriber.table));
    if let Some(flaw) = flaw(&table.definition) {
        return Err(refusal(&flaw));
    }
    let mut names = name_parts(&subscriber.table, '`');
    let name = names.pop().unwrap_or_default();
    let schema = names.pop().unwrap_or_else(|| settings.get("database").to_owned());
    let ignores_case = settings.get("lower_case_table_names") != "0";
    let lists_schema = |list: &str| list.split(',').any(|it| same_name(it, &schema, ignores_case));
    let is_logged = if logged.is_empty() { !lists_schema(ignored) } else { lists_schema(logged) };
    if !is_logged {
        return Err(refusal("binlog_do_db or binlog_ignore_db keeps its database out of the log"));
    }
    let readers = table.key.iter().map(|column| {
        let flaw =
            format!("the type of its key column {} cannot be read from the log", column.name);
        KeyReader::new(column).ok_or_else(|| refusal(&flaw))
    });
    let followed = Followed {
        schema,
        name,
        ignores_case,
        readers: readers.collect::<Result<_, _>>()?,
        key: table.id_key(),
        unique: table.key_is_unique,
    };
    Ok((followed, NEXT_ID.replace(&table.definition, "").into_owned()))
}

pub(super) fn same_name(one: &str, other: &str, ignores_case: bool) -> bool {
    one == other || (ignores_case && one.to_lowercase() == other.to_lowercase())
}

/// What lets a table's rows change without a row event, judging by `SHOW CREATE TABLE`.
fn flaw(definition: &str) -> Option<String> {
    if !definition.starts_with("CREATE TABLE") {
        return Some("it is a view, or we may not read all its columns".into());
    }
    let cascade = definition.lines().map(str::trim_start).find(|line| {
        let rules = line.rsplit_once(')').map_or("", |(_, rules)| rules);
        line.starts_with("CONSTRAINT") && (rules.contains("CASCADE") || rules.contains("SET "))
    });
    if let Some(constraint) = cascade {
        return Some(format!(
            "the server does not log what a foreign key cascades; change to RESTRICT the rules of {}",
            constraint.trim_end_matches(',')
        ));
    }
    let options = definition.rsplit_once("\n) ").map_or("", |(_, options)| options);
    if options.contains("WITH SYSTEM VERSIONING") {
        return Some("it is system-versioned".into());
    }
    let engine = options.strip_prefix("ENGINE=").and_then(|rest| rest.split_whitespace().next());
    (engine != Some("InnoDB")).then(|| "it needs ALTER TABLE ... ENGINE = InnoDB".into())
}
