//! SW.GET and SW.FILL, with no configuration at all.

use std::{collections::HashSet, thread::sleep, time::Duration};

use super::*;

/// Asserts the state and the value of a reply, and gives its token.
#[track_caller]
fn token(reply: Value, state: &str, value: &str) -> String {
    let items = reply.items();
    assert_eq!((items[0].text(), items[1].to_string().as_str()), (state, value));
    items[2].text().to_owned()
}

#[track_caller]
fn lease(client: &mut Client, key: &str) -> String {
    token(client.call(&["SW.GET", key]), "miss", "nil")
}

/// Clients whose `SW.GET key` waits for another's fill.
fn waiters(server: &Server, key: &str, count: i64) -> Vec<Client> {
    let mut observer = server.client();
    let before = counter(&mut observer, "coalesced_waits");
    let mut waiters: Vec<_> = (0..count).map(|_| server.client()).collect();
    waiters.iter_mut().for_each(|waiter| waiter.send(&format!("SW.GET {key} WAIT 600000")));
    wait_until("they all wait", || counter(&mut observer, "coalesced_waits") >= before + count);
    waiters
}

#[test]
fn one_caller_fills_and_the_others_get_its_answer() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    for (key, fill, answer) in
        [("k", "VALUE v", r#"["hit", "v", nil]"#), ("none", "ABSENT", r#"["null", nil, nil]"#)]
    {
        let token = lease(&mut client, key);
        let mut others = waiters(&server, key, 20);
        assert_error(&server.client().run(&format!("SW.GET {key} WAIT 10")), "UNAVAILABLE", "");
        server.client().check(&format!("GET {key}"), "nil");
        client.check(&format!("SW.FILL {key} 1{token} {fill}"), "0");
        client.check(&format!("SW.FILL {key} {token} {fill}"), "1");
        client.check(&format!("SW.FILL {key} {token} VALUE late"), "0");
        others.iter_mut().for_each(|other| assert_eq!(other.read().to_string(), answer));
        client.check(&format!("SW.GET {key}"), answer);
    }
    client.check("KEYS *", r#"["k"]"#);
    assert!((90..=120).contains(&client.run("TTL k").int()));
    client.ok("SET none owned");
    client.check("SW.GET none", r#"["hit", "owned", nil]"#);
    client.ok("DEL none");
    lease(&mut client, "none");
    client.ok("LPUSH list x");
    assert_error(&client.run("SW.GET list"), "WRONGTYPE", "");
}

#[test]
fn a_token_passes_on_after_a_failure_a_disconnection_or_its_time() {
    let server = Server::seawall(&[]);
    let mut first = server.client();
    let failed = lease(&mut first, "k");
    let mut second = waiters(&server, "k", 1).remove(0);
    first.check(&format!("SW.FILL k {failed} FAILED"), "1");
    let abandoned = token(second.read(), "miss", "nil");

    let mut third = waiters(&server, "k", 1).remove(0);
    drop(second);
    let expired = token(third.read(), "miss", "nil");
    first.check(&format!("SW.FILL k {abandoned} VALUE v"), "0");

    let last = token(first.run("SW.GET k WAIT 50000"), "miss", "nil");
    third.check(&format!("SW.FILL k {expired} VALUE old"), "0");
    first.check(&format!("SW.FILL k {last} VALUE v"), "1");
}

#[test]
fn a_lease_lasts_as_long_as_was_asked_and_a_late_fill_counts_if_nobody_took_over() {
    let server = Server::seawall(&[]);
    let (mut first, mut second) = (server.client(), server.client());
    let [late, taken] = ["late", "taken"]
        .map(|key| token(first.run(&format!("SW.GET {key} LEASE 1")), "miss", "nil"));
    let long = token(second.run("SW.GET taken LEASE 3600000 WAIT 60000"), "miss", "nil");
    lease(&mut first, "another");
    first.check(&format!("SW.FILL late {late} VALUE v"), "1");
    first.check(&format!("SW.FILL taken {taken} VALUE old"), "0");
    assert_error(&first.run("SW.GET taken WAIT 20"), "UNAVAILABLE", "");
    second.check(&format!("SW.FILL taken {long} VALUE v"), "1");
    assert_error(&first.run("SW.GET k LEASE 0"), "ERR", "LEASE");
}

#[test]
fn a_namespace_may_keep_no_null_entry_and_serve_an_old_value_only_after_a_failure() {
    let fields = "null_for = '0s'\nfresh_for = '1ms'\nstale_for = '0s'\nstale_if_error = '1h'";
    let file = format!("[[namespaces]]\nprefix = 'a:'\n{fields}");
    let server = Builder::seawall().file("n.toml", file).args(&["--namespaces", "n.toml"]).start();
    let mut client = server.client();
    let absent = lease(&mut client, "a:none");
    let mut others = waiters(&server, "a:none", 5);
    client.check(&format!("SW.FILL a:none {absent} ABSENT"), "1");
    others.iter_mut().for_each(|other| assert_eq!(other.read().items()[0], "null"));

    let first = lease(&mut client, "a:1");
    client.check(&format!("SW.FILL a:1 {first} VALUE old"), "1");
    sleep(Duration::from_millis(5));
    client.check("GET a:1", "nil");
    client.check("EXISTS a:1", "0");
    let reload = lease(&mut client, "a:1");
    client.check(&format!("SW.FILL a:1 {reload} FAILED"), "1");
    token(client.run("SW.GET a:1"), "stale", r#""old""#);
}

#[test]
fn a_write_or_a_delete_voids_the_token_and_none_repeats() {
    let mut server = Server::seawall(&[]);
    let mut tokens = HashSet::new();
    for (change, left) in
        [("SET k mine", r#""mine""#), ("DEL k", "nil"), ("INCR k", r#""1""#), ("FLUSHALL", "nil")]
    {
        let mut client = server.client();
        client.ok("DEL k");
        let token = lease(&mut client, "k");
        let mut waiter = waiters(&server, "k", 1).remove(0);
        client.ok(change);
        client.check(&format!("SW.FILL k {token} VALUE old"), "0");
        client.check("GET k", left);
        assert_eq!(waiter.read().items()[1].to_string(), left);
        assert!(tokens.insert(token));
        server.restart();
    }
}

#[test]
fn a_stale_value_is_served_to_all_and_reloaded_by_one() {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    for (key, lifetimes) in [("k", "FRESH 10 STALE 3600000"), ("brief", "FRESH 10 STALE 10")] {
        let token = lease(&mut client, key);
        client.check(&format!("SW.FILL {key} {token} VALUE old {lifetimes}"), "1");
    }
    sleep(Duration::from_millis(30));
    server.restart();
    let mut client = server.client();
    client.check("MGET k brief", r#"["old", nil]"#);
    let reload = token(client.run("SW.GET k"), "stale", r#""old""#);
    server.client().check("SW.GET k", r#"["stale", "old", nil]"#);
    client.check(&format!("SW.FILL k {reload} VALUE new FRESH 0"), "1");
    sleep(Duration::from_millis(5));
    let reload = token(client.run("SW.GET k"), "stale", r#""new""#);
    client.check(&format!("SW.FILL k {reload} ABSENT"), "1");
    client.check("EXISTS k", "0");
}

#[test]
fn a_namespace_with_a_source_gives_no_token() {
    let mock = crate::support::http_mock::HttpMock::new(|path| {
        (if path == "/1" { 200 } else { 404 }, "row".into())
    });
    let server = shield(&mock.url(), &[("a:", "path = '/{id}'")]);
    server.client().check("SW.GET a:1", r#"["hit", "row", nil]"#);
    server.client().check("SW.GET a:2", r#"["null", nil, nil]"#);
}
