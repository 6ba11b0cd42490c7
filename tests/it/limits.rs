//! Short requests that ask for a great deal. `docs/security.md` lists the limits.

use crate::support::{Client, Server, Value};

const TOO_LARGE: &str = "the reply would be larger than client-reply-limit";

/// `start`, then `repeated` that many times.
fn request(start: &str, repeated: &str, times: usize) -> Vec<String> {
    let repeats = std::iter::repeat_n(repeated.split(' '), times).flatten();
    start.split(' ').chain(repeats).map(String::from).collect()
}

#[track_caller]
fn assert_refused(client: &mut Client, request: &[String], reason: &str) {
    let reply = client.call(request).to_string();
    assert!(reply.starts_with('-') && reply.contains(reason), "{}: {reply:.200}", request[0]);
}

/// A server with a value of 100 KB in a key of each type, and a list of 1,000 elements.
fn filled() -> (Server, Client) {
    let server = Server::seawall(&["--client-reply-limit", "1mb"]);
    let (mut client, value) = (server.client(), "v".repeat(100_000));
    for start in ["SET k", "HSET h f", "SADD s", "ZADD z 1", "XADD x 1 f"] {
        client.call(&request(start, &value, 1));
    }
    client.call(&request("RPUSH l", "k", 1000));
    client.ok("XGROUP CREATE x g 0");
    client.ok("XREADGROUP GROUP g c STREAMS x >");
    (server, client)
}

#[test]
fn a_reply_of_gigabytes_is_refused_without_being_built() {
    const TIMES: usize = 50_000;
    let (server, mut client) = filled();
    let before = server.memory("VmHWM");
    let streams = |start| [request(start, "x", TIMES), request("0", "0", TIMES - 1)].concat();
    for request in [
        request("MGET", "k", TIMES),
        request("HMGET h", "f", TIMES),
        request(&format!("HGETEX h FIELDS {TIMES}"), "f", TIMES),
        request("SORT l BY none", "GET #", TIMES),
        request("SORT l BY none", "GET *", 1),
        request("SRANDMEMBER s", "-50000", 1),
        request("HRANDFIELD h -50000", "WITHVALUES", 1),
        request("ZRANDMEMBER z", "-50000", 1),
        request("XCLAIM x g c 0", "1-0", TIMES),
        streams("XREAD STREAMS"),
        streams("XREADGROUP GROUP g c STREAMS"),
        request("EVAL return(redis.call(unpack(ARGV))) 0 MGET", "k", 7000),
        ["EVAL_RO", "local v = redis.call('get', 'k') return {v,v,v,v,v,v,v,v,v,v,v,v}", "0"]
            .map(String::from)
            .into(),
        ["EVAL_RO", "local t = {} t[1] = t t[2] = t return t", "0"].map(String::from).into(),
    ] {
        assert_refused(&mut client, &request, TOO_LARGE);
    }
    for request in [
        request("SORT l BY none STORE out", "GET #", TIMES),
        request("SORT l BY none STORE out", "GET *", 1),
        request("SORT l ALPHA BY", "*", 1),
        request("SORT l BY", &format!("*{}", "p".repeat(1 << 20)), 1),
    ] {
        assert_refused(&mut client, &request, "SORT would need more than client-reply-limit");
    }
    assert_eq!(client.call(&request("HMGET h", "f", 10)).items().len(), 10);
    let grown = server.memory("VmHWM").saturating_sub(before);
    assert!(grown < 100 << 20, "it took {grown} bytes");
}

#[test]
fn a_transaction_shares_one_limit_and_no_pop_loses_what_it_took() {
    let (_server, mut client) = filled();
    client.call(&request("RPUSH big", &"v".repeat(100_000), 15));
    client.ok("MULTI");
    (0..20).for_each(|_| _ = client.ok("HGET h f"));
    ["INCR n", "LPOP big 14", "LPOP big", "LLEN big"].iter().for_each(|line| _ = client.ok(line));
    let replies = client.run("EXEC");
    let outline = replies.items().iter().map(|reply| match reply {
        Value::Error(text) => text.contains(TOO_LARGE).then_some("refused").unwrap().into(),
        Value::Int(number) => number.to_string(),
        Value::Array(items) => format!("{} values", items.len()),
        value => format!("{} bytes", value.bytes().len()),
    });
    let expected =
        [&["100000 bytes"; 10][..], &["refused"; 10], &["1", "14 values", "refused", "1"]];
    assert_eq!(outline.collect::<Vec<String>>(), expected.concat());
}

#[test]
fn a_write_gives_what_it_took_and_earlier_replies_count_against_nothing() {
    let (_server, mut client) = filled();
    let value = "v".repeat(2 << 20);
    client.ok("XGROUP CREATE stream g 0 MKSTREAM");
    for (fill, take) in [
        ("SET big", "GETSET big x"),
        ("SET big", "SET big x GET"),
        ("SET big", "GETEX big PXAT 1"),
        ("RPUSH queue", "LMOVE queue work LEFT LEFT"),
        ("RPUSH queue", "EVAL return(redis.call('lpop','queue')) 0"),
        ("HSET fields f", "HGETEX fields PXAT 1 FIELDS 1 f"),
        ("XADD stream 1-1 f", "XCLAIM stream g c 0 1-1 FORCE"),
        ("XADD stream * f", "XREADGROUP GROUP g c NOACK STREAMS stream >"),
    ] {
        client.call(&request(fill, &value, 1));
        assert!(client.call(&request(take, "", 0)).to_string().contains(&value), "{take}");
    }
    assert_refused(&mut client, &request("HGETEX h EX 100 FIELDS 20", "f", 20), TOO_LARGE);
    assert_eq!(client.run("HTTL h FIELDS 1 f").items(), [Value::Int(-1)]);
    let replies = client.pipeline([request("MGET", "k", 2), request("MGET", "k", 10)]);
    assert_eq!(replies[1].items().len(), 10);
}

#[test]
fn work_that_a_request_would_multiply_is_refused_or_left_out() {
    let (_server, mut client) = filled();
    let pattern = "?".repeat(8193);
    for start in ["KEYS", "SCAN 0 MATCH", "HSCAN h 0 MATCH", "PSUBSCRIBE", "PUBSUB CHANNELS"] {
        assert_refused(&mut client, &request(start, &pattern, 1), "longer than 8 KB");
    }
    let name = "n".repeat(1025);
    for line in ["XGROUP CREATE x @ 0", "XGROUP CREATECONSUMER x g @", "XCLAIM x g @ 0 1-0"] {
        assert_refused(&mut client, &request(&line.replace('@', &name), "", 0), "longer than 1 KB");
    }
    let fields = request(&format!("BITFIELD {}", "k".repeat(1 << 20)), "INCRBY u8 0 1", 129);
    assert_refused(&mut client, &fields, "too many BITFIELD operations");
    client.ok("EVAL \"for i = 1, 1000 do redis.call('zadd', 'z', i, i) end\" 0");
    assert_refused(&mut client, &request("ZUNION 20000", "z", 20_000), "repeated");

    client.ok("SET bits \"\\x0f\"");
    for (times, expected) in [(100_000, 0), (100_001, 4)] {
        assert_eq!(client.call(&request("BITOP XOR out", "bits", times)), 1);
        assert_eq!(client.run("BITCOUNT out"), expected);
    }
    assert_eq!(client.call(&request("BITOP ONE out", "k", 1_000_000)), 100_000);
    client.check("BITCOUNT out", "0");
}

#[test]
fn sizes_that_an_argument_announces_are_bounded() {
    let (_server, mut client) = filled();
    let long = "n".repeat(4097);
    assert_refused(&mut client, &request("CLIENT SETNAME", &long, 1), "4096 bytes");
    assert_refused(&mut client, &request("CLIENT TRACKING ON BCAST PREFIX", &long, 1), "1024");
    for (line, reason) in [
        ("SETRANGE k 536870912 x", "maximum allowed size"),
        ("SETBIT k 4294967296 1", "out of range"),
        ("LCS k k", "Insufficient memory"),
        ("SRANDMEMBER s -9223372036854775807", "128 MB"),
        ("BF.RESERVE f 1e-300 1073741824", "Insufficient memory"),
    ] {
        assert_refused(&mut client, &request(line, "", 0), reason);
    }
}

#[test]
fn what_one_client_leaves_waiting_is_bounded() {
    let server = Server::seawall(&["--client-query-buffer-limit", "1mb"]);
    let (mut client, half) = (server.client(), "k".repeat(600_000));
    client.ok("MULTI");
    assert_eq!(client.call(&["GET", &half]), "QUEUED");
    assert_refused(&mut client, &request("GET", &half, 1), "client-query-buffer-limit");
    assert!(client.run("EXEC").is_error("EXECABORT"));
    client.call(&["WATCH", &half]);
    assert_refused(&mut client, &request("WATCH", "more", 1), "client-query-buffer-limit");
    client.call(&["SUBSCRIBE", &half]);
    assert_refused(&mut client, &request("SUBSCRIBE", &half, 1), "client-query-buffer-limit");
    assert!(client.try_call(&["PING", &half.repeat(4)]).is_err());
}
