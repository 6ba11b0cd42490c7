//! `fill = "application"`: the application sets its own keys, and the feed deletes them.

use super::*;
use crate::support::database::Engine;

on_each_engine!(the_feed_deletes_what_the_application_sets_and_a_late_set_is_not_kept);

const FILLED: &str = "table = 'users' | fill = 'application'";

fn the_feed_deletes_what_the_application_sets_and_a_late_set_is_not_kept(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 9);
    let mut server = shield(&database.url(), &[]);
    let (mut client, mut other) = (server.client(), server.client());
    client.ok("MSET user:1 earlier user:2 earlier");
    let file = namespaces_file(&database.url(), "timeout = '30s'", &[("user:", FILLED)]);
    std::fs::write(server.dir().join("namespaces.toml"), file).unwrap();
    client.ok("SW.RELOAD");
    let change = |client: &mut Client, statement: &str| {
        database.run(statement);
        client.ok("SW.SYNC TIMEOUT 60000");
    };
    let update = |client: &mut Client, id: u64| {
        change(client, &format!("UPDATE users SET name = concat(name, '!') WHERE id = {id}"))
    };
    client.ok("SW.SYNC TIMEOUT 60000");
    update(&mut client, 1);
    client.check("MGET user:1 user:2", r#"[nil, "earlier"]"#);
    client.ok("SET user:1 pickled EX 300");
    client.check("GET user:1", r#""pickled""#);
    assert!((290..=300).contains(&client.run("TTL user:1").int()));

    // Two readers miss, one before the change and one after. Either `SET` may be the old one.
    client.check("GET user:3", "nil");
    update(&mut client, 3);
    other.check("GET user:3", "nil");
    client.check("SET user:3 new", "+OK");
    other.check("SET user:3 old", "+OK");
    client.check("GET user:3", "nil");
    client.check("SET user:3 new NX", "+OK");
    client.check("GET user:3", r#""new""#);

    for command in [
        "SET user:4 warmed",
        "HSET user:5 name five",
        "INCR user:6",
        "EXPIRE user:1 9000",
        "PERSIST user:1",
    ] {
        client.ok(command);
    }
    client.check("EXISTS user:1 user:4 user:5 user:6", "4");
    update(&mut client, 5);
    client.check("EXISTS user:5", "0");
    change(&mut client, "TRUNCATE users");
    client.check("EXISTS user:1 user:2 user:3 user:4 user:6", "0");

    client.check("GET user:7", "nil");
    client.ok("SET user:7 before-the-gap");
    client.check("GET user:7", r#""before-the-gap""#);
    assert_eq!(counter(&mut client, "source_loads"), 0);
    server.restart();
    let mut client = server.client();
    client.check("GET user:7", "nil");

    // A value without a deadline does not outlast its feed.
    client.ok("SW.SYNC TIMEOUT 60000");
    client.check("GET user:8", "nil");
    client.ok("SET user:8 unwatched");
    client.check("TTL user:8", "-1");
    database.run(match engine.is_postgres() {
        true => "DROP PUBLICATION seawall",
        false => "SET GLOBAL binlog_format = MIXED",
    });
    await_value(&mut client, "user:8", "nil");
}
