//! Tags on leased values, and `SW.PURGE`.

use super::*;

fn lease(client: &mut Client, key: &str) -> String {
    client.call(&["SW.GET", key]).items()[2].text().to_owned()
}

fn fill(client: &mut Client, key: &str, tags: &str) {
    let (token, count) = (lease(client, key), tags.split_whitespace().count());
    client.check(&format!("SW.FILL {key} {token} VALUE v FRESH 3600000 TAGS {count} {tags}"), "1");
}

const MANY: &str = "a b c d e f g h";

#[test]
fn a_purge_voids_values_null_entries_and_earlier_leases_and_survives_a_restart() {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    client.ok("SW.PURGE nothing");
    for (key, tags) in
        [("one", "red"), ("two", "red blue"), ("three", "blue"), ("none", ""), ("many", MANY)]
    {
        fill(&mut client, key, tags);
    }
    let token = lease(&mut client, "absent");
    client.check(&format!("SW.FILL absent {token} ABSENT TAGS 1 red"), "1");
    let [late, unrelated] = ["late", "unrelated"].map(|key| lease(&mut client, key));
    client.check("SW.PURGE red other", "+OK");
    client.check(&format!("SW.FILL late {late} VALUE old TAGS 1 red"), "0");
    client.check(&format!("SW.FILL unrelated {unrelated} VALUE v TAGS 1 blue"), "1");
    assert_eq!(client.run("SW.GET absent").items()[0], "miss");
    fill(&mut client, "late", "red");
    server.kill();
    server.restart();

    let mut client = server.client();
    client.check("MGET one two three none many late", r#"[nil, nil, "v", "v", "v", "v"]"#);
    client.ok("MULTI");
    client.ok("SW.PURGE h blue");
    client.ok("MGET three many late");
    client.check("EXEC", r#"[+OK, [nil, nil, "v"]]"#);
    wait_until("void values are deleted", || client.run("DBSIZE") == 2);
    assert_error(&client.run("SW.FILL k 1 VALUE v TAGS 2 only"), "ERR", "");
}

#[test]
fn a_purge_voids_values_on_disk() {
    let server = Server::seawall(&["--maxmemory", "1"]);
    let (mut client, keys) = (server.client(), 0..crate::support::setting("SEAWALL_KEYS", 2000));
    let leases = client.pipeline(keys.clone().map(|id| ["SW.GET".into(), format!("k:{id}")]));
    client.pipeline(keys.clone().zip(&leases).map(|(id, lease)| {
        let fill = format!("SW.FILL k:{id} {} VALUE v TAGS 1 {}", lease.items()[2].text(), id % 2);
        fill.split(' ').map(str::to_owned).collect::<Vec<_>>()
    }));
    wait_until("they are on disk", || {
        client.ok("BGREWRITEAOF");
        client.info("everything").int("spilled_keys") as u64 > keys.end / 2
    });
    client.ok("SW.PURGE 1");
    assert!(
        (0..)
            .zip(get_all(&mut client, "k:", keys))
            .all(|(id, reply)| reply.is_nil() == (id % 2 == 1))
    );
}

#[test]
fn a_purge_reaches_tracking_clients_and_names_only_their_tagged_keys() {
    let server = Server::seawall(&[]);
    let (mut writer, mut reader) = (server.client(), server.client3());
    writer.ok("SW.PURGE nothing");
    for (key, tags) in [("few", "red"), ("many", MANY), ("other", "blue")] {
        fill(&mut writer, key, tags);
    }
    reader.ok("CLIENT TRACKING ON");
    reader.ok("MGET few many other");
    for (tag, key) in [("red", "few"), ("g", "many")] {
        writer.ok(&format!("SW.PURGE {tag}"));
        assert_eq!(reader.read().to_string(), format!(r#"push["invalidate", ["{key}"]]"#));
    }
}

#[test]
fn a_purge_reaches_replicas() {
    let (primary, replica) = (Server::seawall(&[]), Server::seawall(&[]));
    let (mut writer, mut reader) = (primary.client(), replica.client());
    for (key, tags) in [("before", "old"), ("few", "red"), ("kept", "blue")] {
        fill(&mut writer, key, tags);
    }
    writer.ok("SW.PURGE old");
    reader.ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()));
    fill(&mut writer, "many", MANY);
    fill(&mut writer, "more", "i j k l m");
    await_value(&mut reader, "more", r#""v""#);
    reader.check("MGET before few many kept", r#"[nil, "v", "v", "v"]"#);
    writer.ok("SW.PURGE red g");
    writer.check("WAIT 1 0", "1");
    reader.check("MGET few many kept more", r#"[nil, nil, "v", "v"]"#);
    assert_error(&reader.run("SW.PURGE blue"), "READONLY", "");
    reader.ok("REPLICAOF NO ONE");
    reader.ok("SW.PURGE blue m");
    reader.check("MGET kept more", "[nil, nil]");
}
