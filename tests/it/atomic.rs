//! Transactions and scripts among other clients: atomicity, BUSY, persistence and limits.

use std::thread;

use crate::support::{Client, Server, Value, wait_until};

const LIBRARY: &str =
    "#!lua name=lib\nredis.register_function('echo', function(keys, args) return args[1] end)";

fn wait_until_busy(client: &mut Client) {
    wait_until("the server says BUSY", || client.run("GET k").is_error("BUSY"));
}

#[test]
fn no_client_sees_half_of_a_transaction_or_a_script() {
    const ROUNDS: i64 = 500;
    let server = Server::seawall(&["--worker-threads", "4"]);
    server.client().ok("MSET a 0 b 0");
    thread::scope(|threads| {
        let (mut multi, mut script, mut reader) =
            (server.client(), server.client(), server.client());
        threads.spawn(move || {
            for _ in 0..ROUNDS {
                for line in ["MULTI", "INCR a", "DECR b", "EXEC"] {
                    multi.ok(line);
                }
            }
        });
        threads.spawn(move || {
            for _ in 0..ROUNDS {
                script.ok(r#"EVAL "redis.call('incr', 'a') redis.call('decr', 'b')" 0"#);
            }
        });
        wait_until("both have finished", || {
            let values: Vec<i64> = reader
                .run("MGET a b")
                .items()
                .iter()
                .map(|it| it.text().parse().unwrap())
                .collect();
            assert_eq!(values[0], -values[1]);
            values[0] == 2 * ROUNDS
        });
    });
}

#[test]
fn watch_loses_no_update() {
    let server = Server::seawall(&["--worker-threads", "4"]);
    server.client().ok("SET n 0");
    thread::scope(|threads| {
        for mut client in [(); 4].map(|()| server.client()) {
            threads.spawn(move || {
                let mut added = 0;
                while added < 100 {
                    client.ok("WATCH n");
                    let next = client.run("GET n").text().parse::<i64>().unwrap() + 1;
                    client.ok("MULTI");
                    client.ok(&format!("SET n {next}"));
                    added += i32::from(!client.run("EXEC").is_nil());
                }
            });
        }
    });
    assert_eq!(server.client().run("GET n"), "400");
}

#[test]
fn a_slow_script_can_be_killed_with_one_worker_thread() {
    let server = Server::seawall(&["--worker-threads", "1", "--busy-reply-threshold", "20"]);
    let (mut runner, mut other) = (server.client(), server.client());
    runner.ok(r##"FUNCTION LOAD "#!lua name=l\nredis.register_function('spin', function() while true do end end)""##);
    for (request, kill, wrong_kill) in [
        (r#"EVAL "while true do redis.pcall('get', 'k') end" 0"#, "SCRIPT KILL", "FUNCTION KILL"),
        ("FCALL spin 0", "FUNCTION KILL", "SCRIPT KILL"),
    ] {
        runner.send(request);
        wait_until_busy(&mut other);
        assert!(server.client().run("PING").is_error("BUSY"));
        assert!(other.run(wrong_kill).is_error("BUSY"));
        other.check(kill, "+OK");
        assert!(runner.read().is_error(&format!("ERR Script killed by user with {kill}")));
        other.check("GET k", "nil");
    }
}

#[test]
fn a_script_that_wrote_ends_only_with_the_server_and_leaves_nothing() {
    let mut server = Server::seawall(&["--busy-reply-threshold", "20"]);
    let (mut runner, mut other) = (server.client(), server.client());
    other.ok("SET k before");
    runner.send(r#"EVAL "redis.call('set', 'k', 'half') while true do end" 0"#);
    wait_until_busy(&mut other);
    assert!(other.run("SCRIPT KILL").is_error("UNKILLABLE"));
    assert!(other.run("SHUTDOWN").is_error("BUSY"));
    other.send("SHUTDOWN NOSAVE");
    server.wait();
    server.restart();
    assert_eq!(server.client().run("GET k"), "before");
}

#[test]
fn functions_outlive_the_process_and_a_flush() {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    assert_eq!(client.call(&["FUNCTION", "LOAD", LIBRARY]), "lib");
    client.call(&["FUNCTION", "LOAD", &LIBRARY.replace("lib", "gone").replace("echo", "gone")]);
    client.ok("FUNCTION DELETE gone");
    client.ok("FLUSHALL");
    server.restart();
    let mut client = server.client();
    assert_eq!(client.run("FCALL echo 0 hello"), "hello");
    assert!(client.run("FCALL gone 0").is_error("ERR Function not found"));
    assert_eq!(client.run("DBSIZE"), 0);
    client.ok("FUNCTION FLUSH");
    server.restart();
    server.client().check("FUNCTION LIST", "[]");
}

#[test]
fn function_dumps_pass_to_and_from_redis() {
    let Some(redis) = Server::redis(&[]) else { return };
    let server = Server::seawall(&[]);
    let carry = |from: &mut Client, to: &mut Client, policy: &str| {
        let payload = from.run("FUNCTION DUMP");
        to.call(&[b"FUNCTION", &b"RESTORE"[..], payload.bytes(), policy.as_bytes()])
    };
    let (mut theirs, mut ours) = (redis.client(), server.client());
    theirs.call(&["FUNCTION", "LOAD", LIBRARY]);
    assert!(!carry(&mut theirs, &mut ours, "APPEND").is_error(""));
    assert!(carry(&mut theirs, &mut ours, "APPEND").is_error("ERR Library lib already exists"));
    assert!(!carry(&mut theirs, &mut ours, "REPLACE").is_error(""));
    theirs.ok("FUNCTION FLUSH");
    assert!(!carry(&mut ours, &mut theirs, "FLUSH").is_error(""));
    assert_eq!(theirs.run("FUNCTION LIST WITHCODE"), ours.run("FUNCTION LIST WITHCODE"));
    assert_eq!(theirs.run("FCALL echo 0 hello"), "hello");
}

#[test]
fn the_memory_limit_can_be_changed_while_running() {
    let server = Server::seawall(&["--script-memory-limit", "2mb"]);
    let mut client = server.client();
    let request = r#"EVAL "return #string.rep('x', 4e6)" 0"#;
    assert!(client.run(request).is_error("ERR not enough memory"));
    client.ok("CONFIG SET script-memory-limit 64mb");
    assert_eq!(client.run(request), 4_000_000);
    client.ok(r#"EVAL "return #string.rep('x', 2e7)" 0"#);
    assert!(client.info("memory").int("used_memory_lua") < 4 << 20);
}

#[test]
fn a_script_has_the_rights_of_its_user() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.ok("ACL SETUSER app on nopass ~mine:* +@all -del");
    client.ok("AUTH app any");
    client.check(r#"EVAL "return redis.call('set', 'mine:1', 'v')" 0"#, "+OK");
    for call in ["'get', 'other'", "'del', 'mine:1'", "'publish', 'c', 'm'"] {
        assert!(
            client
                .call(&["EVAL", &format!("redis.call({call})"), "0"])
                .is_error("ERR ACL failure in script")
        );
        assert!(
            client.call(&["EVAL", &format!("return redis.acl_check_cmd({call})"), "0"]).is_nil()
        );
    }
    client.ok("MULTI");
    client.ok("GET mine:1");
    server.client().ok("ACL SETUSER app -get");
    assert!(client.run("EXEC").items()[0].is_error("NOPERM"));
}

#[test]
fn a_queue_is_bounded_like_other_input() {
    let server = Server::seawall(&["--client-query-buffer-limit", "1mb"]);
    let mut client = server.client();
    client.ok("MULTI");
    let value = "x".repeat(100_000);
    let replies: Vec<Value> = (0..20).map(|_| client.call(&["SET", "k", &value])).collect();
    assert!(replies[19].is_error("ERR the transaction is larger than client-query-buffer-limit"));
    assert!(client.run("EXEC").is_error("EXECABORT"));
    client.check("EXISTS k", "0");
}

#[test]
fn without_room_nothing_is_refused_halfway() {
    let server = Server::seawall(&["--save", ""]);
    let (mut client, mut queued) = (server.client(), server.client());
    client.ok("MSET a 1 b 1");
    client.ok("SETRANGE ballast 100000 x");
    queued.ok("MULTI");
    queued.ok("SET c 1");
    client.ok("CONFIG SET maxmemory 1");
    assert!(queued.run("EXEC").is_error("EXECABORT Transaction discarded because of: OOM"));
    for (script, is_refused) in [
        ("return redis.call('get', 'a')", false),
        ("return redis.call('set', 'c', 1)", true),
        ("redis.call('del', 'b') return redis.call('set', 'c', 1)", false),
        ("#!lua\nreturn 1", true),
        ("#!lua flags=no-writes\nreturn 1", false),
        ("#!lua flags=allow-oom\nreturn redis.call('set', 'c', 1)", false),
    ] {
        assert_eq!(client.call(&["EVAL", script, "0"]).is_error("OOM"), is_refused, "{script}");
        client.ok("MULTI");
        client.call(&["EVAL", script, "0"]);
        assert_eq!(client.run("EXEC").items()[0].is_error("OOM"), is_refused, "{script}");
    }
}

#[test]
fn a_long_transaction_holds_up_only_the_shards_of_its_keys() {
    let server = Server::seawall(&["--worker-threads", "2", "--enable-debug-command", "yes"]);
    let (mut multi, mut same) = (server.client(), server.client());
    let mut others = [(); 3].map(|()| server.client());
    for line in ["MULTI", "SET held 1", "DEBUG SLEEP 600", "SET held 2"] {
        multi.ok(line);
    }
    multi.send("EXEC");
    let answers_soon = |client: &mut Client, line: &str| {
        let patience = Some(std::time::Duration::from_secs(3));
        client.stream().get_ref().set_read_timeout(patience).unwrap();
        client.send(line);
        client.try_read().ok()
    };
    wait_until("the transaction runs", || {
        answers_soon(&mut same, "GET held").inspect(|it| assert!(it.is_nil(), "{it}")).is_none()
    });
    // One key in 256 shares the shard.
    let served = others
        .iter_mut()
        .zip(0..)
        .filter_map(|(client, n)| answers_soon(client, &format!("INCR k{n}")));
    assert!(served.count() >= 2);
}

#[test]
fn keys_lists_a_large_database_whole_beside_scripts() {
    const KEYS: usize = 30_000;
    let server = Server::seawall(&["--worker-threads", "1"]);
    let (mut lister, mut scripts) = (server.client(), server.client());
    lister
        .pipeline((0..KEYS).map(|number| ["SET".to_owned(), format!("k{number}"), "v".to_owned()]));
    let mut runs = 0;
    wait_until("scripts have run in the middle of a KEYS", || {
        let listed = thread::scope(|threads| {
            let listing = threads.spawn(|| lister.run("KEYS *"));
            while !listing.is_finished() {
                scripts.ok(&format!(r#"EVAL "redis.call('set', 'new{runs}', 1)" 0"#));
                runs += 1;
            }
            listing.join().unwrap()
        });
        let number = |key: &Value| key.text().strip_prefix("new")?.parse::<usize>().ok();
        let new: Vec<_> = listed.items().iter().filter_map(number).collect();
        assert_eq!(listed.items().len() - new.len(), KEYS);
        // A listing of one moment would have the new keys up to some number, and no others.
        new.iter().any(|&number| number >= new.len())
    });
}
