//! The server's settings that a change feed depends on.

use std::collections::HashMap;

use mysql_async::Conn;

use super::catalog::show;
use crate::source::{
    Script,
    advice::Stage,
    sql::{Fault, quote},
};

/// By their names in lower case.
#[derive(Default)]
pub(super) struct Settings(HashMap<String, String>);

/// The last file of the log, and what is kept out of it.
#[derive(Default)]
pub(super) struct LogStatus {
    pub file: String,
    pub offset: Option<u64>,
    is_filtered: bool,
    is_denied: bool,
}

impl Settings {
    pub async fn read(connection: &mut Conn) -> Result<Self, Fault> {
        const QUERIES: [&str; 3] = [
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'log_bin', 'binlog_format',
                'binlog_row_image', 'binlog_row_metadata', 'log_bin_compress', 'gtid_mode',
                'log_slave_updates', 'wsrep_on', 'lower_case_table_names', 'read_only')",
            "SHOW GLOBAL STATUS WHERE Variable_name IN ('Slaves_running', 'Com_reset')",
            "SELECT 'user', CURRENT_USER() UNION ALL SELECT 'database', DATABASE()",
        ];
        let mut settings = HashMap::new();
        for query in QUERIES {
            let rows = show(connection, query).await?.into_iter();
            settings.extend(rows.map(|[name, value, ..]| (name.to_ascii_lowercase(), value)));
        }
        Ok(Self(settings))
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is_mariadb(&self) -> bool {
        self.get("version").contains("MariaDB")
    }

    pub async fn log_status(&self, connection: &mut Conn) -> Result<LogStatus, Fault> {
        let renamed = !self.is_mariadb() && connection.server_version() >= (8, 2, 0);
        let statement = if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let [file, offset, logged, ignored, _] = match show(connection, statement).await {
            Err(Fault::Mistake(_)) => {
                return Ok(LogStatus { is_denied: true, ..LogStatus::default() });
            }
            rows => rows?.pop().unwrap_or_default(),
        };
        let is_filtered = !logged.is_empty() || !ignored.is_empty();
        Ok(LogStatus { file, offset: offset.parse().ok(), is_filtered, is_denied: false })
    }

    pub fn grant(&self) -> Script {
        let (user, host) = self.get("user").rsplit_once('@').unwrap_or_default();
        let account = format!("{}@{}", quote(user, '`'), quote(host, '`'));
        let mut script = Script::default();
        script.add(
            Stage::Server,
            format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account}"),
        );
        script
    }

    /// What must change on the server before any table can be followed.
    pub fn cures(&self, log: &LogStatus) -> Script {
        let mut cures = if log.is_denied { self.grant() } else { Script::default() };
        let is_replica = !self.is_mariadb()
            || self.get("wsrep_on") == "ON"
            || !matches!(self.get("slaves_running"), "" | "0");
        for (is_needed, line) in [
            (self.get("log_bin") != "ON", "log_bin"),
            (is_replica && self.get("log_slave_updates") == "OFF", "log_slave_updates = ON"),
            // On MySQL, only a transaction's GTID tells when other connections can see it.
            (
                !self.is_mariadb() && self.get("gtid_mode") != "ON",
                "gtid_mode = ON and enforce_gtid_consistency = ON",
            ),
            // They judge a statement by its session's default database, whichever it changes.
            (
                log.is_filtered,
                "no binlog_do_db or binlog_ignore_db, which can hide a TRUNCATE or a RENAME of any table,",
            ),
        ] {
            if is_needed {
                cures.add(
                    Stage::ByHand,
                    format!("put {line} in the server's option file, and restart it"),
                );
            }
        }
        if !self.0.contains_key("binlog_row_metadata") {
            cures.add(Stage::ByHand, "upgrade to MySQL 8 or MariaDB 10.5, or later");
        }
        for (name, needed) in [
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("binlog_row_metadata", "FULL"),
            ("log_bin_compress", "OFF"),
        ] {
            if self.0.get(name).is_none_or(|value| value == needed) {
                continue;
            }
            if self.is_mariadb() {
                cures.add(Stage::Server, format!("SET GLOBAL {name} = {needed}"));
                cures.add(
                    Stage::ByHand,
                    format!("keep {name} = {needed} in the server's option file"),
                );
            } else {
                cures.add(Stage::Server, format!("SET PERSIST {name} = {needed}"));
            }
        }
        cures
    }
}
