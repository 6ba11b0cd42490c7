//! What operators see and do on a running server.

use std::time::{Duration, Instant};

use crate::support::{Client, Server, Value, wait_until};

fn line_of(observer: &mut Client, id: i64) -> String {
    observer.run(&format!("CLIENT LIST ID {id}")).text().to_owned()
}

#[test]
fn clients_are_listed_and_killed() {
    let server = Server::seawall(&[]);
    let (mut admin, mut other) = (server.client(), server.client3());
    let id = other.run("CLIENT ID").int();
    other.ok("CLIENT SETNAME worker");
    other.ok("SELECT 3");
    let line = line_of(&mut admin, id);
    for field in ["name=worker ", "db=3 ", "cmd=select ", "resp=3 ", "flags=N ", "user=default "] {
        assert!(line.contains(field), "{field} in {line}");
    }
    admin.check(&format!("CLIENT KILL ID {id}"), "1");
    assert!(other.is_closed());
    assert_eq!(line_of(&mut admin, id), "");
}

#[test]
fn replies_can_be_skipped_and_turned_off() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    for line in [
        "CLIENT REPLY SKIP",
        "INCR n",
        "INCR n",
        "CLIENT REPLY OFF",
        "INCR n",
        "NOPE",
        "CLIENT REPLY ON",
    ] {
        client.send(line);
    }
    assert_eq!(client.read().int(), 2);
    assert_eq!(client.read().to_string(), "+OK");
    assert_eq!(client.run("GET n"), "3");
}

#[test]
fn a_pause_holds_writes_until_it_is_lifted_and_ends_by_itself() {
    let server = Server::seawall(&[]);
    let (mut admin, mut writer) = (server.client(), server.client());
    admin.ok("CLIENT PAUSE 600000 WRITE");
    writer.send("SET k v");
    wait_until("the write is held back", || admin.info("clients").int("blocked_clients") == 1);
    admin.check("GET k", "nil");
    admin.ok("CLIENT UNPAUSE");
    assert_eq!(writer.read().to_string(), "+OK");

    let start = Instant::now();
    admin.ok("CLIENT PAUSE 100");
    writer.check("PING", "+PONG");
    assert!(start.elapsed() >= Duration::from_millis(100));
}

#[test]
fn a_pause_of_writes_lets_a_transaction_of_no_writes_scripts_run() {
    const READER: &str = r##""#!lua flags=no-writes\nreturn 1""##;
    for server in [Some(Server::seawall(&[])), Server::redis(&[])].into_iter().flatten() {
        let (mut admin, mut client) = (server.client(), server.client());
        let sha = client.ok(&format!("SCRIPT LOAD {READER}"));
        client.ok(r##"FUNCTION LOAD "#!lua name=l\nredis.register_function{function_name='f', callback=function() return 1 end, flags={'no-writes'}}""##);
        admin.ok("CLIENT PAUSE 600000 WRITE");
        let scripts =
            [&format!("EVAL {READER} 0"), &format!("EVALSHA {} 0", sha.text()), "FCALL f 0"];
        ["MULTI"].iter().chain(&scripts).for_each(|line| _ = client.ok(line));
        client.check("EXEC", "[1, 1, 1]");

        ["MULTI", "EVAL 'return 2' 0", "EXEC"].iter().for_each(|line| client.send(line));
        wait_until("it is held back", || admin.info("clients").int("blocked_clients") == 1);
        admin.ok("CLIENT UNPAUSE");
        assert_eq!([(); 3].map(|()| client.read().to_string()), ["+OK", "+QUEUED", "[2]"]);
    }
}

#[test]
fn the_monitor_and_the_slow_log_show_commands_but_no_passwords() {
    let server = Server::seawall(&["--slowlog-log-slower-than", "0"]);
    let (mut monitor, mut client) = (server.client(), server.client());
    monitor.check("MONITOR", "+OK");
    client.ok("AUTH default hunter2");
    client.ok("CONFIG SET timeout 0 masterauth hunter2");
    client.call(&["SET", "k", "a\"\r\n\u{e9}"]);
    client.call(&["EVAL", "return redis.call('get', 'k')", "0"]);
    for ending in [
        r#"] "AUTH" "(redacted)" "(redacted)""#,
        r#"] "SET" "k" "a\"\r\n\xc3\xa9""#,
        r#"] "EVAL" "return redis.call('get', 'k')" "0""#,
        r#" lua] "get" "k""#,
    ] {
        let line = monitor.read();
        assert!(line.text().ends_with(ending), "{line}");
    }
    let log = client.run("SLOWLOG GET -1").to_string();
    assert!(log.contains(r#""masterauth", "(redacted)""#) && !log.contains("hunter2"), "{log}");
}

#[test]
fn a_slow_command_is_timed() {
    let server =
        Server::seawall(&["--enable-debug-command", "local", "--latency-monitor-threshold", "40"]);
    let mut client = server.client();
    client.ok("DEBUG SLEEP 0.05");
    let log = client.run("SLOWLOG GET");
    let entry = log.items().iter().find(|entry| entry.items()[3].items()[0] == "DEBUG").unwrap();
    assert!(entry.items()[2].int() >= 45_000, "{entry}");
    assert!(client.run("LATENCY HISTORY command").items()[0].items()[1].int() >= 45);
    assert_eq!(client.run("LATENCY HISTOGRAM debug").field("debug").field("calls").int(), 1);
}

#[test]
fn info_counts_what_happened() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.ok("CONFIG RESETSTAT");
    let lines = ["SET k v EX 100", "GET k", "GET absent", "GET", "INCR k", "NOPE"];
    client.pipeline(lines.map(|line| line.split(' ').collect::<Vec<_>>()));
    let info = client.info("everything");
    assert!(info.text("cmdstat_get").starts_with("calls=2,"));
    assert!(info.text("cmdstat_get").ends_with("rejected_calls=1,failed_calls=0"));
    assert!(info.text("cmdstat_incr").ends_with("rejected_calls=0,failed_calls=1"));
    assert_eq!(info.text("errorstat_ERR"), "count=3");
    assert!(info.text("db0").starts_with("keys=1,expires=1,avg_ttl="));
    assert_eq!((info.int("keyspace_hits"), info.int("keyspace_misses")), (1, 1));
    assert_eq!(info.int("total_commands_processed"), 5);
    assert_eq!(info.int("process_id"), i64::from(server.pid()));
    assert_eq!(info.text("server_name"), "seawall");
}

#[test]
fn maxclients_turns_the_next_client_away() {
    let server = Server::seawall(&[]);
    let mut first = server.client();
    first.ok("CONFIG SET maxclients 1");
    let mut second = server.client();
    assert_eq!(second.read().to_string(), "-ERR max number of clients reached");
    assert!(second.is_closed());
    assert_eq!(first.info("stats").int("rejected_connections"), 1);
}

#[test]
fn idle_clients_time_out_but_waiting_ones_do_not() {
    let server = Server::seawall(&[]);
    let (mut subscriber, mut blocked, mut idle) =
        (server.client(), server.client(), server.client());
    subscriber.ok("SUBSCRIBE c");
    blocked.send("BLPOP list 0");
    wait_until("it blocks", || idle.info("clients").int("blocked_clients") == 1);
    idle.ok("CONFIG SET timeout 1");
    assert!(idle.is_closed());
    let mut admin = server.client();
    admin.ok("CONFIG SET timeout 0");
    admin.check("PUBLISH c m", "1");
    admin.ok("RPUSH list e");
    assert_eq!(blocked.read().items()[1], "e");
}

#[test]
fn a_client_that_does_not_read_is_dropped_at_its_limit() {
    let server = Server::seawall(&["--client-output-buffer-limit", "normal 1mb 0 0"]);
    let (mut monitor, mut client) = (server.client(), server.client());
    monitor.ok("MONITOR");
    let value = "v".repeat(256 << 10);
    wait_until("the monitor is dropped", || {
        client.call(&["SET", "k", &value]);
        client.info("stats").int("client_output_buffer_limit_disconnections") == 1
    });
    assert_eq!(client.info("clients").int("connected_clients"), 1);
}

#[test]
fn the_client_with_the_largest_buffers_is_evicted() {
    let server = Server::seawall(&["--maxmemory-clients", "1mb"]);
    let (mut greedy, mut modest) = (server.client(), server.client());
    greedy.send_raw(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$9000000\r\n");
    // It may be closed before all of this is written.
    greedy.try_send_raw(&vec![b'v'; 2 << 20]).ok();
    assert!(greedy.is_closed());
    assert_eq!(modest.info("stats").int("evicted_clients"), 1);
}

#[test]
fn commands_in_an_http_request_are_not_run() {
    let server = Server::seawall(&[]);
    let mut browser = server.client();
    browser.send_raw(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET k v\r\n");
    assert!(browser.is_closed());
    server.client().check("GET k", "nil");
}

#[test]
fn info_estimates_the_mean_ttl() {
    let server = Server::seawall(&[]);
    let client = &mut server.client();
    let mean = |client: &mut Client| -> u64 {
        client.info("keyspace").text("db0").split_once("avg_ttl=").unwrap().1.parse().unwrap()
    };
    client.ok("SET lasting v");
    assert_eq!(mean(client), 0);
    client.ok("SET one v EX 9000");
    assert!((8_900_000..=9_000_000).contains(&mean(client)));
    client.pipeline(
        (0..20_000)
            .map(|n| format!("SETEX {n} {} v", 1000 + n % 2 * 2000))
            .map(|line| line.split(' ').map(str::to_owned).collect::<Vec<_>>()),
    );
    assert!((1_800_000..=2_200_000).contains(&mean(client)));
}

#[test]
fn hotkeys_ranks_as_redis_does() {
    let report = |client: &mut Client| client.ok("HOTKEYS GET").items()[0].pairs();
    let field = |report: &[(Value, Value)], name: &str| {
        report.iter().find(|(it, _)| it.text() == name).unwrap().1.clone()
    };
    let servers = [Some(Server::seawall(&[])), Server::redis(&[])].into_iter().flatten();
    let outcomes = servers.map(|server| {
        let client = &mut server.client();
        let errors = [
            "GET",
            "STOP",
            "START METRICS 0",
            "START METRICS 1 x",
            "START METRICS 2 cpu cpu",
            "START METRICS 1 cpu COUNT 65",
        ]
        .map(|rest| client.run(&format!("HOTKEYS {rest}")));
        client.call(&["SET", "large", &"x".repeat(50_000)]);
        client.ok("HOTKEYS START METRICS 2 CPU NET COUNT 2");
        client.pipeline(
            vec![["INCR", "busy"]; 500].into_iter().chain([["GET", "large"], ["GET", "rare"]]),
        );
        assert!(client.run("HOTKEYS RESET").is_error("ERR hotkey tracking session in progress"));
        client.check("HOTKEYS STOP", "+OK");
        client.ok("GET large");
        let stopped = report(client);
        assert!(field(&stopped, "by-cpu-time-us").items().iter().any(|it| *it == "busy"));

        client.ok("HOTKEYS START METRICS 1 NET DURATION 1");
        wait_until("it stops by itself", || field(&report(client), "tracking-active") == 0);
        let names: Vec<_> = stopped.iter().map(|(name, _)| name.clone()).collect();
        (errors, names, field(&stopped, "by-net-bytes"))
    });
    let outcomes: Vec<_> = outcomes.collect();
    assert_eq!(outcomes[0].2.items()[0], "large");
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
}

#[test]
fn info_has_every_field_of_redis_that_the_manual_does_not_list() {
    let Some(redis) = Server::redis(&[]) else { return };
    let fields = |server: &Server| -> Vec<String> {
        server
            .client()
            .pipeline([vec!["SET", "k", "v"], vec!["HOTKEYS", "START", "METRICS", "1", "CPU"]]);
        let text = server.client().ok("INFO");
        text.text().lines().filter_map(|line| Some(line.split_once(':')?.0.to_owned())).collect()
    };
    let page = include_str!("../../docs/monitoring.md").split_once("that `INFO` lacks").unwrap().1;
    let listed: Vec<_> =
        page.split('`').skip(1).step_by(2).map(|it| it.replace('*', ".*")).collect();
    let listed = regex::Regex::new(&format!("^({})$", listed.join("|"))).unwrap();
    let (ours, mut theirs) = (fields(&Server::seawall(&[])), fields(&redis));
    theirs.retain(|field| !ours.contains(field) && !listed.is_match(field));
    assert!(theirs.is_empty(), "INFO lacks {theirs:?}");
}

#[test]
fn the_hotkeys_mode_of_redis_cli_ranks_by_use() {
    let Some(cli) = crate::support::peer_program("redis", "redis-cli") else { return };
    let server = Server::seawall(&["--maxmemory-policy", "allkeys-lfu"]);
    for (key, reads) in [("tepid", 30), ("hot", 30_000), ("warm", 2000)] {
        server
            .client()
            .pipeline([vec!["SET", key, "v"]].into_iter().chain(vec![vec!["GET", key]; reads]));
    }
    let mut command = std::process::Command::new(cli);
    let output = command.args(["-p", &server.port().to_string(), "--hotkeys"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let ranked =
        text.lines().filter_map(|line| Some(line.split_once("keyname: ")?.1.trim_matches('"')));
    assert_eq!(ranked.collect::<Vec<_>>(), ["hot", "warm", "tepid"], "{text}");
}
