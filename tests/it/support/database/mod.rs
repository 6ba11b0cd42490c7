//! Real SQL servers, each with a database `shop` and a user `app` who may read it.

mod pooler;
mod session;

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;
use rustix::process::Signal;
use tempfile::TempDir;

pub use self::{pooler::Pooler, session::Session};
use super::{Certificates, Process, free_port, peer_program, system_program, wait_until};

/// The password of `app`. A URL cannot hold it as it is.
pub const PASSWORD: &str = "hunter2/@#?%:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Version 15.
    Postgres,
    Postgres18,
    MariaDb,
    MySql,
}

impl Engine {
    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::Postgres18)
    }

    fn server_program(self) -> Option<PathBuf> {
        match self {
            Self::Postgres => peer_program("postgres15", "postgres"),
            Self::MariaDb => system_program("mariadbd"),
            Self::Postgres18 => peer_program("postgres", "postgres"),
            Self::MySql => peer_program("mysql", "mysqld"),
        }
    }

    fn feed_settings(self) -> &'static [&'static str] {
        match self {
            Self::Postgres | Self::Postgres18 => &["wal_level=logical"],
            Self::MariaDb => &["log_bin=binlog", "binlog_format=ROW", "binlog_row_metadata=FULL"],
            Self::MySql => {
                &["gtid_mode=ON", "enforce_gtid_consistency=ON", "binlog_row_metadata=FULL"]
            }
        }
    }
}

/// A running server. Dropping it stops it and removes its files.
pub struct Database {
    pub engine: Engine,
    pub port: u16,
    process: Option<Process>,
    program: PathBuf,
    settings: Vec<String>,
    root: TempDir,
}

impl Database {
    /// With its default settings, which allow no change feed. `None` after a loud skip.
    pub fn stock(engine: Engine) -> Option<Self> {
        Self::with_settings(engine, &[])
    }

    pub fn with_settings(engine: Engine, settings: &[&str]) -> Option<Self> {
        let mut database = Self::without_files(engine, settings)?;
        database.copy_files();
        database.start();
        database.create_shop();
        Some(database)
    }

    fn without_files(engine: Engine, settings: &[&str]) -> Option<Self> {
        let root = TempDir::with_prefix("seawall-db-").expect("a temporary folder");
        let program = engine.server_program()?;
        let settings = settings.iter().map(|&setting| setting.to_owned()).collect();
        Some(Self { engine, port: free_port(), process: None, program, settings, root })
    }

    /// A read replica of a server [`with_feed`](Self::with_feed), which has caught up.
    pub fn replica(&self) -> Self {
        let mut replica = Self::without_files(self.engine, &[]).expect("the primary's program");
        replica.settings.clone_from(&self.settings);
        let port = self.port;
        if self.engine.is_postgres() {
            let mut backup = replica.command(&self.program.with_file_name("pg_basebackup"));
            backup.args(["-D", "data", "-R", "-N", "-cfast", "-h127.0.0.1", "-Upostgres"]);
            backup.arg(format!("-p{port}"));
            let mut backup = Process::spawn(backup, &replica.root.path().join("setup.log"));
            assert!(backup.wait().success(), "the primary could not be copied");
            replica.start();
            return replica;
        }
        replica.settings.extend([format!("server_id={}", replica.port), "relay_log=relay".into()]);
        replica.copy_files();
        // It holds MySQL's name for the server.
        let _ = fs::remove_file(replica.root.path().join("data/auto.cnf"));
        replica.start();
        self.run("CREATE USER copier@'%'; GRANT REPLICATION SLAVE ON *.* TO copier@'%'");
        replica.connect("mysql").expect("a connection").run(&match self.engine {
            Engine::MySql => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port},
                 SOURCE_USER = 'copier', SOURCE_AUTO_POSITION = 1; START REPLICA"
            ),
            _ => format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port},
                 MASTER_USER = 'copier', MASTER_USE_GTID = slave_pos; START REPLICA"
            ),
        });
        wait_until("the replica has caught up", || {
            let copier = "SELECT count(*) FROM mysql.user WHERE user = 'copier'";
            replica.connect("mysql").is_ok_and(|mut session| session.number(copier) == 1)
        });
        replica
    }

    /// Has a [`replica`](Self::replica) stop applying its primary's changes, or go on.
    pub fn hold_replay(&self, held: bool) {
        self.run(match (self.engine.is_postgres(), held) {
            (true, true) => "SELECT pg_wal_replay_pause()",
            (true, false) => "SELECT pg_wal_replay_resume()",
            (false, true) => "STOP REPLICA SQL_THREAD",
            (false, false) => "START REPLICA SQL_THREAD",
        });
    }

    /// With the settings and the grants of a change feed, and on PostgreSQL a publication of all.
    pub fn with_feed(engine: Engine) -> Option<Self> {
        let database = Self::with_settings(engine, engine.feed_settings())?;
        database.run(match engine {
            Engine::Postgres | Engine::Postgres18 => {
                "ALTER ROLE app REPLICATION; CREATE PUBLICATION seawall FOR ALL TABLES"
            }
            _ => "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO app@'%'",
        });
        Some(database)
    }

    pub fn restart_with_feed_settings(&mut self) {
        self.restart_with(self.engine.feed_settings());
    }

    /// Adds settings such as `max_connections=5`.
    pub fn restart_with(&mut self, settings: &[&str]) {
        self.settings.extend(settings.iter().map(|&setting| setting.to_owned()));
        self.stop();
        self.start();
    }

    /// From now on it offers TLS, and `app` must use it.
    pub fn require_tls(&mut self, certificates: &Certificates) {
        let [cert, key] =
            [&certificates.server_cert, &certificates.server_key].map(|file| self.take_in(file));
        if self.engine.is_postgres() {
            self.write_access_rules("hostssl", "");
            self.restart_with(&[
                "ssl=on",
                &format!("ssl_cert_file={cert}"),
                &format!("ssl_key_file={key}"),
            ]);
        } else {
            self.run("ALTER USER app@'%' REQUIRE SSL");
            self.restart_with(&[&format!("ssl_cert={cert}"), &format!("ssl_key={key}")]);
        }
    }

    /// After [`require_tls`](Self::require_tls): `app` must also show a certificate from this authority.
    pub fn require_client_certificates(&mut self, certificates: &Certificates) {
        let authority = self.take_in(&certificates.authority);
        if self.engine.is_postgres() {
            self.write_access_rules("hostssl", "clientcert=verify-ca");
            self.restart_with(&[&format!("ssl_ca_file={authority}")]);
        } else {
            self.run("ALTER USER app@'%' REQUIRE X509");
            self.restart_with(&[&format!("ssl_ca={authority}")]);
        }
    }

    /// The path of the server's own private copy of `file`.
    fn take_in(&self, file: &Path) -> String {
        let copy = self.root.path().join(file.file_name().expect("a file"));
        fs::copy(file, &copy).expect("a copy");
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).expect("a private file");
        copy.display().to_string()
    }

    /// The URL of `app`, whose password it leaves to the variable `SHOP_PASSWORD`.
    pub fn url(&self) -> String {
        let scheme = if self.engine.is_postgres() { "postgres" } else { "mysql" };
        format!("{scheme}://app:${{SHOP_PASSWORD}}@127.0.0.1:{}/shop", self.port)
    }

    /// A new connection to `shop` with every right.
    pub fn session(&self) -> Session {
        self.connect("shop").expect("the database accepts a connection")
    }

    /// Runs statements in a session of their own, and gives the cells of their rows.
    #[track_caller]
    pub fn run(&self, sql: &str) -> Vec<String> {
        self.session().run(sql)
    }

    /// Runs a script one statement at a time, as a console does, and not as one transaction.
    pub fn run_each(&self, script: &str) {
        let mut session = self.session();
        script.split_terminator(";\n").for_each(|statement| _ = session.run(statement));
    }

    /// Inserts a row of `values` for each `n` from 1 to `count`.
    pub fn fill(&self, table: &str, values: &str, count: u64) {
        let numbers = match self.engine {
            Engine::Postgres | Engine::Postgres18 => format!("generate_series(1, {count}) n"),
            Engine::MariaDb => format!("(SELECT CAST(seq AS SIGNED) n FROM seq_1_to_{count}) s"),
            Engine::MySql => format!(
                "JSON_TABLE(CONCAT('[0', REPEAT(',0', {count} - 1), ']'), '$[*]' COLUMNS (n FOR ORDINALITY)) s"
            ),
        };
        self.run(&format!("INSERT INTO {table} SELECT {values} FROM {numbers}"));
    }

    pub fn lookups(&self) -> u64 {
        self.session().lookups()
    }

    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            // SIGINT is PostgreSQL's fast shutdown. Killed, it would leave shared memory behind.
            process.signal(if self.engine.is_postgres() { Signal::INT } else { Signal::TERM });
            process.wait();
        }
    }

    pub fn start(&mut self) {
        let mut command = self.command(&self.program);
        if self.engine.is_postgres() {
            command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-F"]);
            command
                .args(["--shared_preload_libraries=pg_stat_statements", "--shared_buffers=32MB"]);
        } else {
            command.args(self.mysql_files()).args(["--bind-address=127.0.0.1", "--socket=socket"]);
            command.args([
                "--skip-name-resolve",
                "--innodb-flush-log-at-trx-commit=2",
                "--sync-binlog=0",
            ]);
            if self.engine == Engine::MySql {
                command.args(["--mysqlx=OFF", "--performance-schema=OFF"]);
            }
        }
        command.arg(format!("--port={}", self.port));
        command.args(self.settings.iter().map(|setting| format!("--{setting}")));
        let mut process = Process::spawn(command, &self.root.path().join("server.log"));
        wait_until("the database answers", || {
            assert!(process.exited().is_none(), "the database ended as it started");
            self.connect(self.system_database()).is_ok()
        });
        self.process = Some(process);
    }

    fn system_database(&self) -> &'static str {
        if self.engine.is_postgres() { "postgres" } else { "mysql" }
    }

    fn mysql_files(&self) -> Vec<String> {
        let root = self.root.path().display();
        let small_log = "--loose-innodb-log-file-size=8M".into();
        let mut options = vec![
            "--no-defaults".into(),
            format!("--datadir={root}/data"),
            format!("--tmpdir={root}"),
            small_log,
        ];
        if self.engine == Engine::MySql {
            options.push("--innodb-redo-log-capacity=8M".into());
        }
        options.extend(is_root().then(|| "--user=root".into()));
        options
    }

    /// Making a server's files takes seconds, so one set is kept for each build of it.
    fn copy_files(&self) {
        static MAKING: Mutex<()> = Mutex::new(());
        let copy = |from: &Path, to: &Path| {
            let copied = Command::new("cp").arg("-a").args([from, to]).status();
            assert!(copied.is_ok_and(|status| status.success()), "cannot copy {from:?}");
        };
        let built = fs::metadata(&self.program).expect("the server's program").mtime();
        let shelf = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let (kept, data) =
            (shelf.join(format!("{:?}-{built}", self.engine)), self.root.path().join("data"));
        let turn = MAKING.lock();
        if kept.exists() {
            drop(turn);
            copy(&kept, &data);
        } else {
            self.create_files();
            fs::create_dir_all(shelf).expect("cargo's folder for tests");
            let partial = TempDir::new_in(shelf).expect("a temporary folder");
            copy(&data, partial.path());
            // It fails if another run of the tests was quicker.
            let _ = fs::rename(partial.path().join("data"), kept);
        }
        if self.engine.is_postgres() {
            self.write_access_rules("host", "");
        }
    }

    fn create_files(&self) {
        let mut command = self.command(&match self.engine {
            Engine::Postgres | Engine::Postgres18 => self.program.with_file_name("initdb"),
            Engine::MariaDb => {
                system_program("mariadb-install-db").expect("it comes with mariadbd")
            }
            Engine::MySql => self.program.clone(),
        });
        match self.engine {
            Engine::Postgres | Engine::Postgres18 => {
                command.args(["-D", "data", "-U", "postgres", "-N", "-EUTF8", "--no-locale"])
            }
            Engine::MariaDb => command.args(self.mysql_files()).arg("--skip-test-db"),
            Engine::MySql => command.args(self.mysql_files()).arg("--initialize-insecure"),
        };
        let mut process = Process::spawn(command, &self.root.path().join("setup.log"));
        assert!(process.wait().success(), "the database's files could not be made");
    }

    fn write_access_rules(&self, app_connection: &str, options: &str) {
        let rules = format!(
            "host all,replication postgres all trust\n{app_connection} all app all scram-sha-256 {options}\n"
        );
        fs::write(self.root.path().join("data/pg_hba.conf"), rules).expect("pg_hba.conf");
    }

    fn create_shop(&self) {
        let mut system = self.connect(self.system_database()).expect("a connection");
        if self.engine.is_postgres() {
            system.run("CREATE DATABASE shop");
            self.run(&format!(
                "CREATE EXTENSION pg_stat_statements; CREATE ROLE app LOGIN PASSWORD '{PASSWORD}';
                 ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO app"
            ));
        } else {
            system.run(&format!(
                "CREATE DATABASE shop CHARACTER SET utf8mb4;
                 CREATE USER app@'%' IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON shop.* TO app@'%'"
            ));
        }
    }

    fn connect(&self, name: &str) -> Result<Session, seawall::BoxError> {
        if self.engine.is_postgres() {
            return Session::postgres(&format!(
                "postgres://postgres@127.0.0.1:{}/{name}",
                self.port
            ));
        }
        let socket = self.root.path().join("data/socket").display().to_string();
        // MariaDB lets in whoever owns its files, and root.
        let user = if self.engine == Engine::MySql { "root".into() } else { user_name() };
        let options = mysql_async::OptsBuilder::default().socket(Some(socket));
        Session::mysql(options.user(Some(user)).db_name(Some(name)))
    }

    fn command(&self, program: &Path) -> Command {
        let mut command =
            if self.engine.is_postgres() { never_as_root(program) } else { Command::new(program) };
        command.current_dir(self.root.path());
        command
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let (true, Some(process)) = (self.engine.is_postgres(), &mut self.process) {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// For a program that refuses to run as root. No other user can read root's peers, so root takes
/// another number in a user namespace.
fn never_as_root(program: &Path) -> Command {
    if !is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-user=1"]).arg(program);
    command
}

fn user_name() -> String {
    let output = Command::new("id").arg("-un").output().expect("the id program");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
