//! Returning to Redis: its configuration file, its `dump.rdb`, and `seawall export`.

use std::{fs, path::Path, process::Command};

use super::fill_with_every_type;
use crate::support::{Builder, Contents, Kind, Server, wait_until};

fn export(dir: &Path) -> Result<(), String> {
    let output = Command::new(Kind::Seawall.program().unwrap()).arg("export").arg(dir).output();
    let output = output.unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

fn start_in(kind: Kind, dir: &Path, arguments: &[&str]) -> Option<Server> {
    Some(Builder::new(kind)?.in_dir(dir).args(arguments).start())
}

/// Starts Redis and Valkey on the file that Seawall has rewritten.
fn peers_on_the_file_of(seawall: &Server) -> Vec<Server> {
    let text = fs::read_to_string(seawall.dir().join("server.conf")).unwrap();
    let peers = [Kind::Redis, Kind::Valkey].into_iter().filter_map(Builder::new);
    peers.map(|peer| peer.config(&text).start()).collect()
}

#[test]
fn a_rewritten_file_starts_seawall_redis_and_valkey() {
    let primary = Server::seawall(&[]);
    let mut seawall = Builder::seawall()
        .config(format!("replicaof 127.0.0.1 {}\nsave 900 1\nhz 20\n", primary.port()))
        .args(&["--worker-threads", "1", "--appendonly", "no"])
        .start();
    let settings = [
        ("maxdisk", "9000000000"),
        ("maxmemory-policy", "allkeys-lrm"),
        ("maxmemory-samples", "0"),
        ("proc-title-template", "{title} of ours"),
        ("tls-protocols", "TLSv1.2 TLSv1.3"),
        ("availability-zone", "a"),
        ("shutdown-on-sigint", "safe"),
        ("client-output-buffer-limit", "normal 9000000 0 0 slave 0 0 0 pubsub 0 0 0"),
        ("timeout", "700"),
        ("save", ""),
    ];
    let mut client = seawall.client();
    // It is refused while the primary's snapshot loads.
    wait_until("it is promoted", || client.run("REPLICAOF NO ONE") == "OK");
    settings.iter().for_each(|(name, value)| _ = client.call(&["CONFIG", "SET", name, value]));
    client.ok("ACL SETUSER app on >pw ~* +get +sw.get (+@bloom ~b)");
    client.ok("SET k v");
    client.ok("CONFIG REWRITE");
    let (users, file) = (client.run("ACL LIST"), seawall.dir().join("server.conf"));
    let text = fs::read(&file).unwrap();

    seawall.restart();
    let mut client = seawall.client();
    for (name, value) in settings {
        assert_eq!(client.call(&["CONFIG", "GET", name]).items()[1], value);
    }
    assert_eq!(client.run("ACL LIST"), users);
    client.check("APPEND k w", "2");
    client.ok("CONFIG REWRITE");
    assert_eq!(fs::read(&file).unwrap(), text);

    for peer in peers_on_the_file_of(&seawall) {
        let mut client = peer.client();
        assert_eq!(client.info("replication").text("role"), "master");
        client.check("CONFIG GET timeout", r#"["timeout", "700"]"#);
        client.check("CONFIG GET appendonly", r#"["appendonly", "no"]"#);
        client.ok("AUTH app pw");
    }
}

#[test]
fn a_rewrite_overrides_what_included_files_and_options_declare() {
    let shared = "user kept on >a\nuser changed on >b\nuser gone on >c\nsave 5 5\n";
    let builder = Builder::seawall().file("more.conf", shared).args(&["--user", "given", "on"]);
    let included = builder.dir().join("more.conf");
    let mut seawall = builder.config(format!("include {}\n", included.display())).start();
    let mut client = seawall.client();
    for line in ["ACL SETUSER changed >d", "ACL DELUSER gone", "ACL SETUSER new on >e"] {
        client.ok(line);
    }
    client.ok("CONFIG SET save \"7 7\"");
    let users = client.run("ACL LIST");
    for _ in 0..2 {
        seawall.client().ok("CONFIG REWRITE");
        seawall.restart();
        assert_eq!(seawall.client().run("ACL LIST"), users);
    }
    for peer in peers_on_the_file_of(&seawall) {
        peer.client().check("CONFIG GET save", r#"["save", "7 7"]"#);
        peer.client().ok("AUTH new e");
    }
    // The included file still decides about a user whom nobody has changed.
    fs::write(included, shared.replace(">a", ">rotated")).unwrap();
    seawall.restart();
    seawall.client().ok("AUTH kept rotated");
}

#[test]
fn after_an_import_redis_finds_its_dump_and_a_stop_renews_it() {
    let Some(mut redis) = Server::redis(&[]) else { return };
    redis.client().ok("SET k old");
    let points = redis.client().run("CONFIG GET save");
    redis.stop();
    let dump = fs::read(redis.dir().join("dump.rdb")).unwrap();

    let mut seawall = start_in(Kind::Seawall, redis.dir(), &[]).unwrap();
    seawall.client().ok("SET k new");
    fs::remove_file(redis.dir().join("dump.rdb.imported")).unwrap();
    seawall.restart();
    assert_eq!(seawall.client().run("CONFIG GET save"), points);
    assert_eq!(fs::read(redis.dir().join("dump.rdb")).unwrap(), dump);
    seawall.restart_with(&["--save", "9 9"]);
    seawall.client().check("CONFIG GET save", r#"["save", "9 9"]"#);
    seawall.restart_with(&[]);
    seawall.stop();
    redis.restart();
    redis.client().check("GET k", r#""new""#);

    Server::seawall(&[]).client().check("CONFIG GET save", r#"["save", ""]"#);
}

#[test]
fn an_export_after_a_crash_starts_redis_with_the_same_configuration() {
    let logged = ["--appendonly", "yes", "--save", "", "--appendfilename", "a b.aof"];
    for settings in [&logged[..], &["--dbfilename", "x.rdb", "--databases", "20"]] {
        let mut seawall = Server::seawall(settings);
        fill_with_every_type(&seawall);
        assert!(export(seawall.dir()).unwrap_err().contains("in use"));
        // An export that Redis never used is no obstacle, and is not left to go stale.
        seawall.kill();
        export(seawall.dir()).unwrap();
        seawall.restart();
        assert!(!seawall.dir().join("appendonlydir").exists());
        seawall.client().ok("SET last write");
        let expected = Contents::of(seawall.client());
        seawall.kill();
        (0..2).for_each(|_| export(seawall.dir()).unwrap());

        let Some(mut redis) = start_in(Kind::Redis, seawall.dir(), settings) else { return };
        Contents::of(redis.client()).assert_equals(&expected);
        redis.client().ok("SET newer 1");
        redis.stop();
        assert!(export(seawall.dir()).unwrap_err().contains("was not written by Seawall"));
        redis.restart();
        redis.client().check("GET newer", r#""1""#);
    }
}

#[test]
fn instances_that_share_a_dir_keep_their_own_keys() {
    let dir = tempfile::tempdir().unwrap();
    let instances = [
        &["--dbfilename", "a.rdb", "--appendonly", "yes"][..],
        &["--dbfilename", "b.rdb", "--appendonly", "yes", "--appendfilename", "b.aof"],
        &["--dbfilename", "c.rdb"],
    ];
    for settings in instances.iter().rev() {
        let Some(mut redis) = start_in(Kind::Redis, dir.path(), settings) else { return };
        redis.client().call(&["SET", settings[1], "1"]);
        redis.stop();
    }
    let check = |kind, settings: &[&str], count: usize| {
        let server = start_in(kind, dir.path(), settings).unwrap();
        server.client().check("KEYS *", &format!("[{:?}]", settings[1]));
        assert_eq!(server.client().call(&["INCR", settings[1]]), count as i64);
        server
    };
    instances.iter().rev().for_each(|settings| _ = check(Kind::Seawall, settings, 2));
    let together = instances.map(|settings| check(Kind::Seawall, settings, 3));
    drop(together);
    export(dir.path()).unwrap();
    instances.iter().for_each(|settings| _ = check(Kind::Redis, settings, 4));
}

#[test]
fn an_instance_that_differs_only_in_its_append_only_files_is_refused() {
    let mut first = Server::seawall(&["--appendonly", "yes"]);
    first.client().ok("SET k v");
    first.stop();
    for name in ["--appendfilename", "--appenddirname"] {
        let second = Builder::seawall().in_dir(first.dir());
        let complaint = second.args(&["--appendonly", "yes", name, "other"]).refused();
        assert!(complaint.contains("a `dbfilename` of its own"), "{complaint}");
    }
    first.restart();
    first.client().check("GET k", r#""v""#);
}

#[test]
fn a_store_follows_a_dbfilename_that_is_set_while_it_runs() {
    let mut seawall = Server::seawall(&["--enable-protected-configs", "yes"]);
    let _neighbour = start_in(Kind::Seawall, seawall.dir(), &["--dbfilename", "taken.rdb"]);
    let mut client = seawall.client();
    assert!(client.run("CONFIG SET dbfilename taken.rdb").to_string().contains("belongs to"));
    client.ok("CONFIG SET dbfilename new.rdb");
    client.ok("SET k v");
    for name in ["new.rdb", "dump.rdb"] {
        seawall.restart_with(&["--dbfilename", name]);
        seawall.client().check("GET k", r#""v""#);
    }
}
