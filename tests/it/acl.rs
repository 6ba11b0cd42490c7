//! Users, passwords and permissions.

use std::fs;

use crate::support::{Builder, Client, Server};

fn logged_in(server: &Server, user: &str, password: &str) -> Client {
    let mut client = server.client();
    client.check(&format!("AUTH {user} {password}"), "+OK");
    client
}

#[test]
fn requirepass_guards_everything_but_logging_in() {
    let server = Server::seawall(&["--requirepass", "secret"]);
    let mut client = server.client();
    client.check("GET k", "-NOAUTH Authentication required.");
    assert!(client.run("HELLO 3").is_error("NOAUTH"));
    assert!(client.run("AUTH wrong").is_error("WRONGPASS"));
    assert_eq!(client.run("HELLO 3 AUTH default secret").field("server"), "redis");
    client.check("CONFIG SET requirepass other", "+OK");
    client.check("GET k", "nil");
    client.check("RESET", "+RESET");
    client.check("GET k", "-NOAUTH Authentication required.");
    assert!(client.run("AUTH secret").is_error("WRONGPASS"));
    client.check("AUTH other", "+OK");
    assert_eq!(client.info("stats").int("acl_access_denied_auth"), 2);
}

#[test]
fn a_change_reaches_connected_clients_at_once() {
    let server = Server::seawall(&[]);
    let mut admin = server.client();
    admin.ok("ACL SETUSER app on >p ~app:* +@all");
    let mut app = logged_in(&server, "app", "p");
    app.check("SET app:1 v", "+OK");
    for _ in 0..2 {
        app.check("MSET app:1 v other v", "-NOPERM No permissions to access a key");
    }
    let entry = admin.run("ACL LOG 1").items()[0].clone();
    assert_eq!(entry.field("object"), "other");
    assert_eq!(entry.field("count").int(), 2);

    admin.ok("ACL SETUSER app -@write");
    app.check("DEL app:1", "-NOPERM User app has no permissions to run the 'del' command");
    admin.check("ACL DELUSER app", "1");
    assert!(app.is_closed());
}

#[test]
fn transactions_and_scripts_are_held_to_the_same_rules() {
    let server = Server::seawall(&[]);
    let mut admin = server.client();
    admin.ok("ACL SETUSER app on >p ~app:* +@all");
    let mut app = logged_in(&server, "app", "p");
    let reply = app.call(&["EVAL", "return redis.call('set', 'other', 1)", "0"]);
    assert!(reply.is_error("ERR ACL failure in script: No permissions to access a key"), "{reply}");

    app.ok("MULTI");
    app.check("SET app:1 v", "+QUEUED");
    admin.ok("ACL SETUSER app -set");
    assert!(app.run("EXEC").items()[0].is_error("NOPERM ACLs rules changed"));
    admin.check("DBSIZE", "0");
}

#[test]
fn seawalls_own_commands_are_covered() {
    let server = Server::seawall(&[]);
    server.client().ok("ACL SETUSER app on >p ~app:* +@all -@dangerous");
    let mut app = logged_in(&server, "app", "p");
    app.ok("SW.GET app:1");
    for line in [
        "SW.GET other",
        "SW.FILL other 1 ABSENT",
        "SW.EXPLAIN other",
        "SW.INVALIDATE other",
        "SW.WARM other",
        "SW.REBUILD",
        "SW.VERIFY other",
        "SW.RELOAD",
    ] {
        assert!(app.run(line).is_error("NOPERM"), "{line}");
    }
}

#[test]
fn a_subscriber_that_loses_its_channel_is_disconnected() {
    let server = Server::seawall(&[]);
    let mut admin = server.client();
    admin.ok("ACL SETUSER app on >p &a &b +@all");
    let [mut keeps, mut loses] = ["a", "b"].map(|channel| {
        let mut client = logged_in(&server, "app", "p");
        client.ok(&format!("SUBSCRIBE {channel}"));
        client
    });
    admin.ok("ACL SETUSER app resetchannels &a");
    assert!(loses.is_closed());
    admin.check("PUBLISH a hello", "1");
    assert_eq!(keeps.read().items()[2], "hello");
}

#[test]
fn the_acl_file_loads_whole_or_not_at_all() {
    let users = "\u{feff}# ours\r\nUSER app on >it's ~* +get\r\n";
    let mut server = Builder::seawall()
        .file("users.acl", users)
        .args(&["--aclfile", "users.acl", "--requirepass", "secret"])
        .start();
    server.client().check("PING", "-NOAUTH Authentication required.");
    assert!(!server.client().call(&["AUTH", "app", "it's"]).is_error(""));

    let mut admin = logged_in(&server, "default", "secret");
    admin.ok("ACL SETUSER more on >p %R~a* (+set ~b)");
    admin.ok("ACL SAVE");
    let saved = admin.run("ACL LIST");
    server.restart();
    let mut admin = logged_in(&server, "default", "secret");
    assert_eq!(admin.run("ACL LIST"), saved);

    fs::write(server.dir().join("users.acl"), "user a on\nuser b +nonsense\n").unwrap();
    let refusal = admin.run("ACL LOAD").to_string();
    assert!(refusal.contains("users.acl:2") && refusal.contains("+nonsense"), "{refusal}");
    assert_eq!(admin.run("ACL LIST"), saved);
}

/// Which requests each rule lets through follows from the table's categories and key
/// specifications, so this holds every row that Redis also has against Redis's.
#[test]
fn every_command_has_the_arity_categories_and_keys_that_it_has_in_redis() {
    let Some(redis) = Server::redis(&[]) else { return };
    let seawall = Server::seawall(&[]);
    let (mut ours, mut theirs) = (seawall.client3(), redis.client3());
    let needs = |row: &crate::support::Value| {
        let mut needs: Vec<_> = (row.items()[8].items().iter())
            .map(|key| key.field("flags").to_string())
            .filter(|flags| !flags.contains("not_key"))
            .map(|flags| {
                let writes = ["insert", "update", "delete"].iter().any(|flag| flags.contains(flag));
                (flags.contains("access"), writes)
            })
            .collect();
        needs.sort();
        needs.dedup();
        needs
    };
    let mut differences = Vec::new();
    for name in ours.run("COMMAND LIST").items() {
        let name = name.text();
        let [our_row, their_row] = [&mut ours, &mut theirs]
            .map(|it| it.call(&["COMMAND", "INFO", name]).items()[0].clone());
        if their_row.is_nil() || name.ends_with("|help") {
            continue;
        }
        let [our_facts, their_facts] = [&our_row, &their_row].map(|row| {
            format!("{} {} {:?}", row.items()[1], row.items()[6].clone().sorted(), needs(row))
        });
        if our_facts != their_facts {
            differences.push(format!("{name}: {our_facts}, but Redis has {their_facts}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
