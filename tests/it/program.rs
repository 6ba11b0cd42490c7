//! The program: its configuration, its listeners and its life as a process.

use std::{
    fs,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixStream},
    },
    path::Path,
    process::{Command, Output},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::{Builder, Certificates, Client, Server, free_port, peer_program, wait_until};

fn seawall(folder: &Path, arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_seawall"))
        .args(arguments)
        .current_dir(folder)
        .output()
        .unwrap()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn every_setting_of_redis_and_valkey_is_known_and_starts_it() {
    for peer in [Server::redis(&[]), Server::valkey(&[])].into_iter().flatten() {
        let settings = peer.client().run("CONFIG GET *").pairs();
        let lines = settings.iter().map(|(name, value)| {
            format!("{} \"{}\"\r\n", name.text().to_uppercase(), value.text())
        });
        let server =
            Builder::seawall().config(format!("\u{feff}{}", lines.collect::<String>())).start();
        let mut client = server.client();
        for (name, _) in &settings {
            assert_eq!(client.call(&["CONFIG", "GET", name.text()]).items().len(), 2, "{name}");
        }
    }
}

#[test]
fn a_promise_that_it_cannot_keep_stops_the_start() {
    let log = Builder::seawall().config("timeout 0\nimport-mode yes\n").refused();
    assert!(log.contains("server.conf, line 2: import-mode: Seawall has no import mode"), "{log}");
}

#[test]
fn a_bad_namespaces_file_stops_the_start_before_the_store_is_touched() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("n.toml"), "[[namespaces]]\nprefx = 'a'").unwrap();
    let log = Builder::seawall().in_dir(folder.path()).args(&["--namespaces", "n.toml"]).refused();
    assert!(log.contains("n.toml, line 2: unknown field `prefx`"), "{log}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn check_changes_nothing_and_names_what_is_wrong() {
    let folder = TempDir::new().unwrap();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/seawall.conf");
    assert!(seawall(folder.path(), &[example, "--dir", ".", "--check-config"]).status.success());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    fs::write(folder.path().join("db.toml"), "[[namespaces]]\nprefix = 'a'\ndb = 4").unwrap();
    fs::write(folder.path().join("twice.toml"), "[[namespaces]]\nprefix = 'a'\n".repeat(2))
        .unwrap();
    for (arguments, complaint) in [
        ("--tls-port 1 --tls-auth-clients no", "tls-port needs tls-cert-file"),
        ("--aclfile absent.acl", "absent.acl"),
        ("--user a +nonsense", "user a: Error in ACL SETUSER modifier '+nonsense'"),
        ("--rename-command flushal x", "rename-command flushal: no such command"),
        ("--namespaces db.toml --databases 4", "names a `db` beyond `databases`"),
        ("--namespaces twice.toml", "is defined twice"),
        ("--port 0", "nothing to listen on"),
        ("--dir absent", "dir: cannot use absent"),
    ] {
        let output =
            seawall(folder.path(), &Vec::from_iter(arguments.split(' ').chain(["--check-config"])));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(complaint), "{arguments}: {said}");
    }
}

#[test]
fn rewritten_settings_and_users_outlive_a_restart() {
    let mut server = Builder::seawall()
        .config("# mine\nrename-command FLUSHALL \"\"\nrename-command keys names\n")
        .start();
    let mut client = server.client();
    client.ok("CONFIG SET maxmemory 300mb save \"\"");
    client.call(&["ACL", "SETUSER", "app", "on", ">p", "~it's\"*", "+get", "(+set ~b)"]);
    client.ok("SET k v");
    client.ok("CONFIG REWRITE");
    let users = client.run("ACL LIST");

    server.restart();
    let mut client = server.client();
    assert_eq!(client.run("ACL LIST"), users);
    assert_eq!(client.info("memory").int("memory_limit"), 300 << 20);
    assert!(client.run("FLUSHALL").is_error("ERR unknown command"));
    assert!(client.run("KEYS *").is_error("ERR unknown command"));
    client.check("NAMES *", r#"["k"]"#);
    assert!(fs::read_to_string(server.dir().join("server.conf")).unwrap().starts_with("# mine\n"));
}

#[test]
fn the_unix_socket_survives_a_crash_and_goes_with_a_shutdown() {
    let mut server = Server::seawall(&[
        "--unixsocket",
        "s.sock",
        "--unixsocketperm",
        "600",
        "--pidfile",
        "s.pid",
    ]);
    server.restart();
    let [socket, pidfile] = ["s.sock", "s.pid"].map(|name| server.dir().join(name));
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    wait_until("the pid is written", || {
        fs::read_to_string(&pidfile).is_ok_and(|pid| pid.trim() == server.pid().to_string())
    });

    let second = Builder::seawall().args(&["--unixsocket", text(&socket)]).refused();
    assert!(second.contains("cannot listen on"), "{second}");

    let mut client = Client::over(UnixStream::connect(&socket).unwrap());
    assert!(client.run("CLIENT INFO").text().contains("flags=U"));
    client.send("SHUTDOWN");
    assert!(server.wait().success());
    assert!(!socket.exists() && !pidfile.exists());
}

#[test]
fn a_daemon_is_ready_when_its_parent_returns() {
    struct Stop(Pid);
    impl Drop for Stop {
        fn drop(&mut self) {
            kill_process(self.0, Signal::TERM).ok();
        }
    }
    let folder = TempDir::new().unwrap();
    let arguments = "--daemonize yes --port 0 --unixsocket s.sock --pidfile s.pid --logfile s.log";
    let start = || seawall(folder.path(), &Vec::from_iter(arguments.split(' ')));
    assert!(start().status.success());
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let stop = Stop(Pid::from_raw(read("s.pid").trim().parse().unwrap()).unwrap());
    Client::over(UnixStream::connect(folder.path().join("s.sock")).unwrap()).check("PING", "+PONG");

    let second = start();
    assert!(
        !second.status.success()
            && String::from_utf8_lossy(&second.stderr).contains("cannot listen")
    );
    drop(stop);
    wait_until("it stops", || read("s.log").contains("Stopped"));
}

#[test]
fn systemd_hears_of_readiness_and_of_the_stop() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut server = Builder::seawall()
        .env("NOTIFY_SOCKET", text(&path))
        .args(&["--supervised", "systemd", "--daemonize", "yes"])
        .start();
    server.stop();
    for expected in ["READY=1", "STOPPING=1"] {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(message[..length].trim_ascii(), expected.as_bytes());
    }
}

#[test]
fn tls_checks_client_certificates_and_reloads_on_sighup() {
    let Some(cli) = peer_program("redis", "redis-cli") else { return };
    let (ours, foreign, port) =
        (Certificates::create(), Certificates::create(), free_port().to_string());
    let mut server = Builder::seawall()
        .args(&["--tls-port", &port, "--tls-ca-cert-file", text(&ours.authority)])
        .args(&[
            "--tls-cert-file",
            text(&ours.server_cert),
            "--tls-key-file",
            text(&ours.server_key),
        ])
        .start();
    let is_served = |trusting: &Certificates, showing: Option<&Certificates>| {
        let mut command = Command::new(&cli);
        command.args(["-p", &port, "--tls", "--cacert", text(&trusting.authority)]);
        if let Some(shown) = showing {
            command.args(["--cert", text(&shown.server_cert), "--key", text(&shown.server_key)]);
        }
        command.arg("PING").output().unwrap().stdout == b"PONG\n"
    };
    assert!(is_served(&ours, Some(&ours)));
    assert!(!is_served(&ours, Some(&foreign)) && !is_served(&ours, None));

    let mut admin = server.client();
    assert!(admin.run("CONFIG SET tls-cert-file other.pem").to_string().contains("protected"));
    admin.ok("CONFIG SET tls-auth-clients no tls-ciphersuites TLS_AES_256_GCM_SHA384");
    assert!(is_served(&ours, None));

    fs::copy(&foreign.server_cert, &ours.server_cert).unwrap();
    server.signal(Signal::HUP);
    wait_until("the mismatch is noticed", || {
        server.log().contains("keeping the old TLS certificates")
    });
    assert!(is_served(&ours, None));
    fs::copy(&foreign.server_key, &ours.server_key).unwrap();
    server.signal(Signal::HUP);
    wait_until("the new certificate is served", || is_served(&foreign, None));
}

#[cfg(all(feature = "postgres", feature = "http-source"))]
#[test]
fn check_tries_each_source_and_names_those_that_do_not_answer() {
    let mock = crate::support::http_mock::HttpMock::new(|_| (404, String::new()));
    let nobody = format!("app:hunter2@127.0.0.1:{}", free_port());
    for (url, lookup, finding) in [
        (format!("postgres://{nobody}/shop"), "table = 'users'", "failed: "),
        (format!("http://{nobody}"), "path = '/{id}'", "failed: "),
        (mock.url(), "path = '/{id}'\nkeys = '/ids'", "failed: the server answered 404"),
        (mock.url(), "path = '/{id}'", "ok"),
    ] {
        let folder = TempDir::new().unwrap();
        let namespaces = format!(
            "[sources.shop]\nurl = '{url}'\ntimeout = '30s'\n\
             [[namespaces]]\nprefix = 'user:'\nsource = 'shop'\n{lookup}"
        );
        fs::write(folder.path().join("n.toml"), namespaces).unwrap();
        let output = seawall(folder.path(), &["--namespaces", "n.toml", "--check-config"]);
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(said.starts_with(&format!("namespace \"user:\": {finding}")), "{output:?}");
        assert!(output.status.success() == (finding == "ok") && !said.contains("hunter2"));
    }
}

#[test]
fn help_does_not_pass_off_memory_only_as_the_default() {
    let help = String::from_utf8(seawall(Path::new("."), &["--help"]).stdout).unwrap();
    assert!(help.contains("--save (not set)\n") && help.contains("--port 6379\n"), "{help}");
}

#[test]
fn another_program_serves_its_own_cache() {
    use seawall::{Cache, server::Server};

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listen = || runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let cache = runtime.block_on(Cache::builder().max_memory(100 << 20).open()).unwrap();
    let refused =
        runtime.block_on(Server::new(&cache).directive("maxmemory", "1").serve(listen(), async {}));
    assert!(refused.unwrap_err().to_string().starts_with("maxmemory cannot be set"));

    let (listener, (stop, stopped)) = (listen(), tokio::sync::oneshot::channel::<()>());
    let mut client = Client::connect(listener.local_addr().unwrap()).unwrap();
    let serving =
        runtime.spawn(Server::new(&cache).directive("requirepass", "a b").serve(listener, stopped));
    runtime.block_on(cache.set("from-rust", "1")).unwrap();
    assert!(client.run("GET from-rust").is_error("NOAUTH"));
    client.ok("AUTH \"a b\"");
    assert_eq!(client.run("GET from-rust"), "1");
    assert_eq!(client.info("memory").int("maxmemory"), 100 << 20);
    client.ok("SET from-resp 2");

    drop(stop);
    runtime.block_on(serving).unwrap().unwrap();
    assert!(client.is_closed());
    assert_eq!(runtime.block_on(cache.get("from-resp")).unwrap().unwrap(), "2");
    runtime.block_on(cache.close()).unwrap();
}
