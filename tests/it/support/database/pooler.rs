//! PgBouncer in transaction mode, in front of a PostgreSQL server.

use std::{fs, net::TcpStream};

use tempfile::TempDir;

use super::{
    super::{Process, free_port, system_program, wait_until},
    Database, PASSWORD, never_as_root,
};

pub struct Pooler {
    pub port: u16,
    _process: Process,
    _root: TempDir,
}

impl Pooler {
    /// `settings` are lines of `pgbouncer.ini`. `None` after a loud skip.
    pub fn in_front_of(database: &Database, settings: &str) -> Option<Self> {
        let mut command = never_as_root(&system_program("pgbouncer")?);
        let root = TempDir::with_prefix("seawall-pooler-").expect("a temporary folder");
        let port = free_port();
        let configuration = format!(
            "[databases]\nshop = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\n\
             auth_file = users\npool_mode = transaction\n{settings}\n",
            database.port
        );
        fs::write(root.path().join("pgbouncer.ini"), configuration).expect("pgbouncer.ini");
        fs::write(root.path().join("users"), format!("\"app\" \"{PASSWORD}\"\n")).expect("users");
        command.arg("pgbouncer.ini").current_dir(&root);
        let mut process = Process::spawn(command, &root.path().join("pooler.log"));
        wait_until("the pooler listens", || {
            assert!(process.exited().is_none(), "the pooler ended as it started");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Some(Self { port, _process: process, _root: root })
    }

    /// As [`Database::url`].
    pub fn url(&self) -> String {
        format!("postgres://app:${{SHOP_PASSWORD}}@127.0.0.1:{}/shop", self.port)
    }

    /// A connection of `app`, as an application that shares the pooler has.
    pub fn session(&self) -> super::Session {
        let settings = format!("host=127.0.0.1 port={} dbname=shop user=app", self.port);
        super::Session::postgres(&format!("{settings} password='{PASSWORD}'")).expect("a session")
    }
}
