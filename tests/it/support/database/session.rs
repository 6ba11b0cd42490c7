//! A test's own connection to a database.

use std::sync::LazyLock;

use mysql_async::prelude::Queryable;
use tokio::runtime::Runtime;
use tokio_postgres::{NoTls, SimpleQueryMessage};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.expect("a runtime")
});

/// One blocking connection.
pub struct Session(Option<Link>);

enum Link {
    Postgres(tokio_postgres::Client),
    MySql(mysql_async::Conn),
}

impl Session {
    pub(super) fn postgres(url: &str) -> Result<Self, seawall::BoxError> {
        let (client, socket) = RUNTIME.block_on(tokio_postgres::connect(url, NoTls))?;
        RUNTIME.spawn(socket);
        Ok(Self(Some(Link::Postgres(client))))
    }

    pub(super) fn mysql(options: mysql_async::OptsBuilder) -> Result<Self, seawall::BoxError> {
        Ok(Self(Some(Link::MySql(RUNTIME.block_on(mysql_async::Conn::new(options))?))))
    }

    /// Runs statements given as bytes, which a MySQL session may read in any character set.
    pub fn run_bytes(&mut self, sql: &[u8]) {
        let Some(Link::MySql(connection)) = &mut self.0 else { panic!("only MySQL takes bytes") };
        RUNTIME.block_on(connection.query_drop(sql)).expect("the statement runs");
    }

    /// Runs statements, and gives the cells of their rows one after another. NULL is `"NULL"`.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Vec<String> {
        match RUNTIME.block_on(self.cells(sql)) {
            Ok(cells) => cells.into_iter().map(|cell| cell.unwrap_or("NULL".into())).collect(),
            Err(error) => panic!("{sql:.300}: {error:?}"),
        }
    }

    /// The last cell of the answer.
    #[track_caller]
    pub fn number(&mut self, sql: &str) -> u64 {
        self.run(sql).last().and_then(|cell| cell.parse().ok()).expect("a number")
    }

    /// How many queries for rows by id the server has answered. On MySQL, key scans count too.
    pub fn lookups(&mut self) -> u64 {
        self.number(match self.0 {
            Some(Link::Postgres(_)) => {
                "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements
                 WHERE userid = 'app'::regrole AND query ~ 'row_to_json|::text FROM \"'"
            }
            _ => "SHOW GLOBAL STATUS LIKE 'Com_stmt_execute'",
        })
    }

    async fn cells(&mut self, sql: &str) -> Result<Vec<Option<String>>, seawall::BoxError> {
        let mut cells = Vec::new();
        match self.0.as_mut().expect("open until dropped") {
            Link::Postgres(client) => {
                for message in client.simple_query(sql).await? {
                    if let SimpleQueryMessage::Row(row) = message {
                        cells.extend((0..row.len()).map(|place| row.get(place).map(str::to_owned)));
                    }
                }
            }
            Link::MySql(connection) => {
                let mut answers = connection.query_iter(sql).await?;
                loop {
                    let rows: Vec<mysql_async::Row> = answers.collect().await?;
                    let values = rows.into_iter().flat_map(mysql_async::Row::unwrap);
                    cells.extend(values.map(mysql_async::from_value::<Option<String>>));
                    if answers.is_empty() {
                        break;
                    }
                }
            }
        }
        Ok(cells)
    }
}

impl Drop for Session {
    /// The MySQL driver says goodbye in a task.
    fn drop(&mut self) {
        let _runtime = RUNTIME.enter();
        self.0 = None;
    }
}
