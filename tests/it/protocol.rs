//! Malformed, oversized and awkwardly timed traffic.

use std::{io::Read, net::Shutdown};

use crate::support::{Server, Value, encode, seeded_rng};

/// All that the server says to `request` and a `QUIT`, up to the end of the connection.
fn transcript(server: &Server, request: &[u8]) -> Vec<Value> {
    let mut client = server.client();
    client.send_raw(&[request, b"QUIT\r\n"].concat());
    std::iter::from_fn(|| client.try_read().ok()).collect()
}

#[test]
fn odd_and_malformed_requests_get_the_answers_of_redis() {
    let Some(redis) = Server::redis(&[]) else { return };
    let server = Server::seawall(&[]);
    let mut bystander = server.client();
    let requests: &[&[u8]] = &[
        b"\r\n\n*0\r\n*-1\r\n*-10\r\nPING\n",
        b"  ECHO   \"a\\x41\\n b\"  \r\nECHO 'it\\'s'\r\nECHO \"\"\r\n",
        b"ECHO \"open\r\n",
        b"ECHO \"closed\"early\r\n",
        b"ECHO 'open\r\n",
        b"PING\r\n*abc\r\nPING\r\n",
        b"*\r\n",
        b"*+1\r\n$4\r\nPING\r\n",
        b"*01\r\n$4\r\nPING\r\n",
        b"*3000000000\r\n",
        b"*99999999999999999999\r\n",
        b"*1\r\nPING\r\n",
        b"*1\r\n:1\r\n",
        b"*1\r\n*1\r\n$4\r\nPING\r\n",
        b"*1\r\n$-1\r\n",
        b"*1\r\n$x\r\n",
        b"*1\r\n$\r\n",
        b"*1\r\n$536870913\r\n",
        b"*1\r\n$18446744073709551615\r\n",
        b"*1\r\n$0\r\n\r\n",
        b"*2\r\n$6\r\nno\r\nsu\r\n$4\r\na\r\nb\r\n",
        b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET smuggled 1\r\n",
    ];
    for request in requests {
        let expected = transcript(&redis, request);
        assert_eq!(transcript(&server, request), expected, "{}", request.escape_ascii());
        bystander.check("EXISTS smuggled", "0");
    }
}

#[test]
fn a_line_without_end_is_refused() {
    let server = Server::seawall(&[]);
    for (start, complaint) in [
        ("", "too big inline request"),
        ("*", "too big mbulk count string"),
        ("*1\r\n$", "too big bulk count string"),
    ] {
        let mut client = server.client();
        client.send_raw(format!("{start}{}", "1".repeat(66_000)).as_bytes());
        assert_eq!(client.read().to_string(), format!("-ERR Protocol error: {complaint}"));
        assert!(client.is_closed());
    }
}

#[test]
fn strangers_may_only_send_small_requests() {
    let server = Server::seawall(&["--requirepass", "secret"]);
    for (request, part) in [("*11\r\n", "multibulk"), ("*1\r\n$16385\r\n", "bulk")] {
        let complaint = Value::Error(format!("ERR Protocol error: unauthenticated {part} length"));
        assert_eq!(transcript(&server, request.as_bytes()), [complaint]);
    }
}

#[test]
fn announced_lengths_reserve_no_memory() {
    let server = Server::seawall(&[]);
    // Address space counts too: memory that is reserved but untouched is not resident.
    let before = ["VmRSS", "VmSize"].map(|field| server.memory(field));
    let announce = |request: &[u8]| {
        let mut client = server.client();
        client.send_raw(&[b"PING\r\n", request].concat());
        assert_eq!(client.read(), "PONG");
        client.send_raw(b"$1\r\nx\r\n");
        client
    };
    let requests: [&[u8]; 2] = [b"*2\r\n$4\r\nECHO\r\n$536870912\r\n", b"*2000000000\r\n"];
    let _held: Vec<_> = requests.into_iter().cycle().take(100).map(announce).collect();
    server.client().check("SET k v", "+OK");
    assert!(server.memory("VmRSS").saturating_sub(before[0]) < 50 << 20);
    assert!(server.memory("VmSize").saturating_sub(before[1]) < 4 << 30);
}

#[test]
fn a_pipeline_cut_at_random_gives_the_same_replies() {
    let mut rng = seeded_rng();
    let server = Server::seawall(&[]);
    let mut client = server.client();
    let values: Vec<_> = (0..200).map(|_| "\r\n*".repeat(1 << rng.u32(..15))).collect();
    let mut requests = Vec::new();
    for value in &values {
        encode(&mut requests, &["SET", "k", value]);
        requests.extend_from_slice(b"STRLEN k\r\n");
    }
    let mut rest = &requests[..];
    while !rest.is_empty() {
        let length = rest.len().min(1 << rng.u32(..14));
        client.send_raw(rest.split_off(..length).unwrap());
    }
    for value in &values {
        assert_eq!(
            [client.read(), client.read()],
            [Value::Simple("OK".into()), Value::Int(value.len() as i64)]
        );
    }
}

#[test]
fn large_values_stay_whole_whatever_arrives_around_them() {
    let mut rng = seeded_rng();
    for args in [&[][..], &["--save", ""]] {
        let server = Server::seawall(args);
        let mut client = server.client();
        let values = [300_000, 262_144, 3_000_000, 262_143, 300_000, 9].map(|length| {
            let mut value = vec![0; length];
            rng.fill(&mut value);
            value
        });
        let mut requests = Vec::new();
        for (key, value) in (b'a'..).zip(&values) {
            encode(&mut requests, &[b"SET", &[key][..], value, b"EX", b"1000"]);
            encode(&mut requests, &[b"APPEND", &[key][..], b"tail"]);
        }
        let mut rest = &requests[..];
        while let Some(piece) = rest.split_off(..rng.usize(1..200_000).min(rest.len().max(1))) {
            client.send_raw(piece);
        }
        (0..2 * values.len()).for_each(|_| drop(client.read()));
        for (key, value) in (b'a'..).zip(&values) {
            let stored = client.call(&[b"GET", &[key][..]]);
            assert!(stored.bytes() == [value, &b"tail"[..]].concat(), "key {}", char::from(key));
        }
    }
}

#[test]
fn a_slow_reader_costs_little_memory_and_delays_nobody() {
    const REQUESTS: usize = 2000;
    let server = Server::seawall(&[]);
    let value = vec![b'v'; 256 << 10];
    let mut slow = server.client();
    slow.call(&[b"SET", b"big", &value[..]]);
    let before = server.memory("VmHWM");

    slow.send_raw(&b"GET big\r\n".repeat(REQUESTS));
    let mut other = server.client();
    (1..=500).for_each(|count| assert_eq!(other.run("INCR n"), count));
    (0..REQUESTS).for_each(|_| assert!(slow.read().bytes() == value));
    let grown = server.memory("VmHWM").saturating_sub(before);
    assert!(grown < 150 << 20, "500 MB of replies took {grown} bytes of memory");
}

/// redis-py and many others write a whole pipeline before they read any of its replies.
#[test]
fn a_huge_pipeline_written_before_any_read_does_not_deadlock() {
    const REQUESTS: usize = 60_000;
    let server = Server::seawall(&[]);
    let value = "v".repeat(1000);
    let mut request = Vec::new();
    encode(&mut request, &["SET", "k", &value, "GET"]);
    let mut client = server.client();
    client.call(&["SET", "k", &value]);
    client.send_raw(&request.repeat(REQUESTS));
    (0..REQUESTS).for_each(|_| assert_eq!(client.read(), value.as_str()));
}

#[test]
fn whole_requests_before_a_half_close_are_answered_and_a_torn_one_is_dropped() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.send_raw(b"SET whole 1\r\n*3\r\n$3\r\nSET\r\n$4\r\ntorn\r\n$5\r\nab");
    client.stream().get_ref().shutdown(Shutdown::Write).unwrap();
    let mut replies = String::new();
    client.stream().read_to_string(&mut replies).unwrap();
    assert_eq!(replies, "+OK\r\n");
    server.client().check("KEYS *", r#"["whole"]"#);
}

#[test]
fn a_slow_command_does_not_shorten_the_ttls_that_follow_it_in_a_pipeline() {
    let server = Server::seawall(&["--enable-debug-command", "yes"]);
    let mut client = server.client();
    let set = |key| ["SET", key, "v", "EX", "1000"];
    client.pipeline([&set("before")[..], &["DEBUG", "SLEEP", "0.2"], &set("after")]);
    let [before, after] = ["before", "after"].map(|key| client.call(&["PEXPIRETIME", key]).int());
    assert!(after - before >= 190, "{before}, {after}");
}

#[test]
fn a_scan_of_keys_on_disk_is_silenced_and_outlasts_a_half_close_like_any_other() {
    use std::io::{Read, Write};
    let mut server = Server::seawall(&[]);
    server.client().ok("SET cold v");
    server.stop();
    server.restart();
    let mut socket = std::net::TcpStream::connect(server.addr()).unwrap();
    socket.write_all(b"CLIENT REPLY SKIP\r\nSCAN 0\r\nKEYS *\r\nINCR after\r\n").unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let mut replies = String::new();
    socket.read_to_string(&mut replies).unwrap();
    assert_eq!(replies, "*1\r\n$4\r\ncold\r\n:1\r\n");
}
