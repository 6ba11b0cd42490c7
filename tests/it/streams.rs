//! What a stream's patches must carry, and reads that wait.

use crate::support::{Client, Server, Value, wait_until};

/// Records every operation that a stream has, each against a stream that already exists.
const CHANGES: &str = "
XGROUP CREATE x g 0
XGROUP CREATE x gone $ ENTRIESREAD 1
XADD x 2 a 2
XADD x 3 b 3
XADD x 4 a 4
XADD x 5 a 5
XADD x 6 a 6
XADD x 7 a 7
XADD x 8 a 8
XGROUP DESTROY x gone
XGROUP CREATECONSUMER x g idle
XREADGROUP GROUP g ann COUNT 6 STREAMS x >
XREADGROUP GROUP g ann COUNT 4 STREAMS x 0
XREADGROUP GROUP g bob COUNT 1 NOACK STREAMS x >
XACK x g 2
XTRIM x MINID 3 ACKED
XTRIM x MAXLEN 6 DELREF
XNACK x g FATAL IDS 2 5 4
XCLAIM x g cat 0 6 IDLE 5000 RETRYCOUNT 9
XAUTOCLAIM x g dan 0 3 COUNT 1
XGROUP DELCONSUMER x g dan
XDEL x 7
XGROUP SETID x g 6 ENTRIESREAD 6
XSETID x 9999999999999 ENTRIESADDED 20
XCFGSET x IDMP-MAXSIZE 7
XADD x IDMP p token * a 9
XADD x IDMP p token * a 9";

fn change(client: &mut Client) {
    CHANGES.trim().lines().for_each(|line| _ = client.ok(line));
}

#[test]
fn every_change_survives_a_kill_and_a_clean_stop() {
    let mut server = Server::seawall(&[]);
    server.client().ok("XADD x 1 a 1");
    change(&mut server.client());
    let before = server.client().ok("XINFO STREAM x FULL");
    for stop in [Server::kill, Server::stop] {
        stop(&mut server);
        server.restart();
        assert_eq!(server.client().ok("XINFO STREAM x FULL"), before);
    }
}

#[test]
fn a_redis_replica_accepts_every_change() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.ok("XADD x 1 a 1");
    let Some(redis) = Server::redis(&["--replicaof", "127.0.0.1", &server.port().to_string()])
    else {
        return;
    };
    let mut replica = redis.client();
    wait_until("the first sync", || replica.run("XLEN x") == 1);
    change(&mut client);
    client.ok("SET done 1");
    wait_until("the changes", || replica.run("GET done") == "1");
    for line in ["XRANGE x - +", "XINFO GROUPS x", "XPENDING x g"] {
        assert_eq!(replica.ok(line), client.ok(line), "{line}");
    }
    let pending = |client: &mut Client| -> Value {
        client.ok("XINFO STREAM x FULL").field("groups").items()[0].field("pending")
    };
    assert_eq!(pending(&mut replica), pending(&mut client));
    assert_eq!(replica.info("stats").int("unexpected_error_replies"), 0);
}

#[test]
fn blocked_readers_get_what_follows_the_moment_they_asked() {
    let server = Server::seawall(&[]);
    let [mut writer, mut reader, mut member] = [(); 3].map(|()| server.client());
    writer.ok("XADD x 1 a 1");
    writer.ok("XGROUP CREATE x g $");
    reader.send("XREAD BLOCK 0 STREAMS other x $ $");
    member.send("XREADGROUP GROUP g ann BLOCK 0 STREAMS x >");
    wait_until("both to block", || writer.info("clients").int("blocked_clients") == 2);
    assert_eq!(writer.ok("XINFO CONSUMERS x g").items().len(), 1);
    writer.ok("XADD x 2 a 2");
    for client in [&mut reader, &mut member] {
        assert_eq!(client.read().to_string(), r#"[["x", [["2-0", ["a", "2"]]]]]"#);
    }

    member.send("XREADGROUP GROUP g ann BLOCK 0 STREAMS x >");
    wait_until("it to block", || writer.info("clients").int("blocked_clients") == 1);
    writer.ok("DEL x");
    assert!(member.read().is_error("NOGROUP"));
}

#[test]
fn a_blocked_claim_wakes_when_an_entry_has_idled_long_enough() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.ok("XADD x 1 a 1");
    client.ok("XGROUP CREATE x g 0");
    client.ok("XREADGROUP GROUP g ann STREAMS x >");
    let read = client.ok("XREADGROUP GROUP g bob BLOCK 0 CLAIM 300 STREAMS x >");
    let [id, _, idle, deliveries] = read.items()[0].items()[1].items()[0].items() else {
        panic!("not a claimed entry: {read}");
    };
    assert_eq!((id.text(), deliveries.int()), ("1-0", 1));
    assert!(idle.int() >= 300);
}
