//! What one client's commands send to others: messages, notifications and invalidations.

use std::{collections::BTreeMap, thread};

use crate::support::{Client, Server, wait_until};

#[track_caller]
fn expect(client: &mut Client, push: &str) {
    assert_eq!(client.read().to_string(), push);
}

#[test]
fn every_subscriber_gets_every_message_in_order() {
    const MESSAGES: usize = 2000;
    let server = Server::seawall(&["--worker-threads", "4"]);
    let mut subscribers = [server.client(), server.client3(), server.client(), server.client3()];
    for (index, subscriber) in subscribers.iter_mut().enumerate() {
        subscriber.ok(if index < 2 { "SUBSCRIBE news" } else { "PSUBSCRIBE n*" });
    }
    // Some are large enough to be shared instead of copied.
    let message =
        |n: usize| format!("{n}{}", "x".repeat(if n.is_multiple_of(100) { 50_000 } else { 0 }));
    thread::scope(|threads| {
        for mut subscriber in subscribers {
            threads.spawn(move || {
                for n in 0..MESSAGES {
                    assert_eq!(subscriber.read().items().last().unwrap().text(), message(n));
                }
            });
        }
        let requests = (0..MESSAGES).map(|n| ["PUBLISH".to_owned(), "news".to_owned(), message(n)]);
        assert!(server.client().pipeline(requests).iter().all(|receivers| *receivers == 4));
    });
    let mut client = server.client();
    wait_until("closed connections are unsubscribed", || {
        client.run("PUBSUB CHANNELS").items().is_empty() && client.run("PUBSUB NUMPAT") == 0
    });
    client.check("PUBLISH news m", "0");
}

#[test]
fn a_subscriber_that_does_not_read_is_disconnected() {
    for limits in ["pubsub 1mb 0 0", "pubsub 0 1mb 1"] {
        let server = Server::seawall(&["--client-output-buffer-limit", limits]);
        let (mut stuck, mut publisher) = (server.client(), server.client());
        stuck.ok("SUBSCRIBE c");
        let message = "x".repeat(64 * 1024);
        wait_until("the subscriber is dropped", || {
            publisher.call(&["PUBLISH", "c", &message]) == 0
        });
        wait_until("its connection is gone", || {
            publisher.info("clients").int("connected_clients") == 1
        });
        assert_eq!(publisher.info("stats").int("client_output_buffer_limit_disconnections"), 1);
    }
}

#[test]
fn a_blocked_client_still_gets_pushes() {
    let server = Server::seawall(&[]);
    let (mut blocked, mut other) = (server.client3(), server.client());
    blocked.ok("SUBSCRIBE c");
    blocked.send("BLPOP l 0");
    wait_until("it blocks", || other.info("clients").int("blocked_clients") == 1);
    other.ok("PUBLISH c m");
    expect(&mut blocked, r#"push["message", "c", "m"]"#);
    other.ok("RPUSH l a");
    expect(&mut blocked, r#"["l", "a"]"#);
}

#[test]
fn notifications_match_those_of_redis() {
    let Some(redis) = Server::redis(&[]) else { return };
    let commands = [
        "SET s 1",
        "INCR s",
        "SET s 2 EX 100",
        "PERSIST s",
        "APPEND s x",
        "GET absent",
        "RENAME s t",
        "COPY t u",
        "MOVE u 1",
        "RPUSH l a b",
        "LPOP l 2",
        "HSET h f v",
        "HDEL h f",
        "SADD e m",
        "SET e v",
        "ZADD z 1 m",
        "ZPOPMIN z",
        "XADD x 1-1 f v",
        "GETDEL t",
        "DEL x e absent",
        "PUBLISH __keyend end",
    ];
    let [theirs, ours] = [redis, Server::seawall(&[])].map(|server| {
        let (mut listener, mut client) = (server.client(), server.client());
        client.ok("CONFIG SET notify-keyspace-events EAnmoc");
        listener.ok("PSUBSCRIBE __key*");
        for line in commands {
            client.ok(line);
        }
        let mut by_key = BTreeMap::<_, Vec<String>>::new();
        // Only the order for each key is compared: RENAME and MOVE announce a new key a step later.
        while let [_, _, channel, key] = listener.read().items()
            && let Some((database, event)) = channel.text().split_once(':')
        {
            by_key.entry(format!("{database} {key}")).or_default().push(event.to_owned());
        }
        by_key
    });
    assert_eq!(theirs.len(), 10);
    assert_eq!(ours, theirs);
}

#[test]
fn invalidations_can_be_redirected_to_a_resp2_subscriber() {
    let server = Server::seawall(&[]);
    let (mut listener, mut reader, mut writer) =
        (server.client(), server.client3(), server.client());
    let id = listener.run("CLIENT ID").int();
    listener.ok("SUBSCRIBE __redis__:invalidate");
    reader.ok(&format!("CLIENT TRACKING ON REDIRECT {id}"));
    reader.ok("MGET a b");
    writer.ok("SET a 1");
    expect(&mut listener, r#"["message", "__redis__:invalidate", ["a"]]"#);
    drop(listener);
    wait_until("it is gone", || writer.info("clients").int("connected_clients") == 2);
    writer.ok("SET b 1");
    expect(&mut reader, &format!(r#"push["tracking-redir-broken", {id}]"#));
}

#[test]
fn the_tracking_table_is_bounded_by_invalidating() {
    let server = Server::seawall(&["--tracking-table-max-keys", "10"]);
    let mut client = server.client3();
    client.ok("CLIENT TRACKING ON");
    let keys: Vec<String> = (0..50).map(|n| format!("k{n}")).collect();
    client.ok(&format!("MGET {}", keys.join(" ")));
    let mut invalidated = 0;
    while invalidated < 40 {
        invalidated += client.read().items()[1].items().len();
    }
    assert_eq!(client.info("stats").int("tracking_total_keys"), 10);
    drop(client);
    let mut client = server.client();
    wait_until("the table is freed", || client.info("stats").int("tracking_total_keys") == 0);
}

/// A reply that arrived after its own invalidation, or a change between a read and its entry in
/// the table, would leave the local copy stale for ever.
#[test]
fn a_local_cache_always_catches_up_with_a_racing_writer() {
    const LAST: i64 = 3000;
    let server = Server::seawall(&["--worker-threads", "4"]);
    let (mut reader, mut writer) = (server.client3(), server.client());
    writer.ok("SET n 0");
    reader.ok("CLIENT TRACKING ON");
    thread::scope(|threads| {
        threads.spawn(move || (0..LAST).for_each(|_| _ = writer.ok("INCR n")));
        while reader.run("GET n").text() != LAST.to_string() {
            expect(&mut reader, r#"push["invalidate", ["n"]]"#);
        }
    });
}

#[test]
fn a_read_from_disk_is_tracked_and_is_no_change() {
    let mut server = Server::seawall(&[]);
    server.client().ok("SET k old");
    server.stop();
    server.restart();
    let (mut reader, mut writer) = (server.client3(), server.client());
    reader.ok("CLIENT TRACKING ON");
    reader.check("GET k", r#""old""#);
    reader.check("PING", "+PONG");
    assert_eq!(writer.info("shield").int("store_reads"), 1);
    writer.ok("SET k new");
    expect(&mut reader, r#"push["invalidate", ["k"]]"#);
}

#[test]
fn a_message_counts_once_against_the_memory_of_all_its_subscribers() {
    let server = Server::seawall(&["--maxmemory-clients", "16mb", "--worker-threads", "1"]);
    let mut subscribers: Vec<_> = (0..50).map(|_| server.client()).collect();
    subscribers.iter_mut().for_each(|subscriber| _ = subscriber.ok("SUBSCRIBE news"));
    let message = "m".repeat(1 << 20);
    assert_eq!(server.client().call(&["PUBLISH", "news", &message]), 50);
    for subscriber in &mut subscribers {
        assert_eq!(subscriber.read().items()[2].bytes().len(), message.len());
    }
}

#[test]
fn what_a_command_sends_its_own_client_precedes_the_next_reply() {
    for server in [Some(Server::seawall(&[])), Server::redis(&[])].into_iter().flatten() {
        let mut client = server.client3();
        client.ok("CLIENT TRACKING ON");
        client.ok("SUBSCRIBE news");
        client.send_raw(
            b"*3\r\n$7\r\nPUBLISH\r\n$4\r\nnews\r\n$1\r\nm\r\nGET k\r\nSET k v\r\nPING\r\n",
        );
        let order = [(); 6].map(|()| client.read().to_string()).join(" ");
        let expected = r#"1 push["message", "news", "m"] nil +OK push["invalidate", ["k"]] +PONG"#;
        assert_eq!(order, expected, "{:?}", server.kind());
    }
}

#[test]
fn subkey_notifications_are_those_of_redis() {
    let Some(redis) = Server::redis(&[]) else { return };
    let heard = [redis, Server::seawall(&[]), Server::seawall(&["--save", ""])].map(|server| {
        let (mut listener, mut client) = (server.client(), server.client());
        client.ok("CONFIG SET notify-keyspace-events VITSh");
        listener.ok("PSUBSCRIBE *");
        for line in [
            "HSET h a 1 a 2 bb 3 FIELDS 4",
            r#"HSET "two\nlines" "x|y" 1"#,
            "HSETNX h a 1",
            "HDEL h FIELDS absent",
            "HEXPIRE h 1000 FIELDS 2 a absent",
            "HINCRBY h a 1",
            "HGETEX h PERSIST FIELDS 2 a bb",
            "HSETEX h EX 1000 FIELDS 2 e 1 f 2",
            "HGETDEL h FIELDS 3 e f bb",
            "SADD other m",
            "HPEXPIRE h 20 FIELDS 1 a",
        ] {
            client.ok(line);
        }
        let mut heard = vec![client.run("CONFIG GET notify-keyspace-events").to_string()];
        while !heard.last().unwrap().contains("hexpired|h") {
            heard.push(listener.read().to_string());
        }
        heard
    });
    assert_eq!(heard[1], heard[0]);
    assert_eq!(heard[2], heard[0]);
}
