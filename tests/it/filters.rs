//! Users' filters, which have no peer to be compared with.

use crate::support::{Client, Server, Value};

fn with_items(client: &mut Client, words: &[&str]) -> Value {
    let items: Vec<_> = (0..3000).map(|item| item.to_string()).collect();
    client.call(&words.iter().copied().chain(items.iter().map(String::as_str)).collect::<Vec<_>>())
}

#[test]
fn grown_filters_survive_a_kill_and_both_kinds_of_dump() {
    let mut server = Server::seawall(&[]);
    for family in ["BF", "CF"] {
        let command = |name: &str| format!("{family}.{name}");
        let mut client = server.client();
        client.ok("FLUSHALL");
        client.ok(&command("ADD original first"));
        with_items(&mut client, &[&command("INSERT"), "original", "ITEMS"]);
        let info = client.ok(&command("INFO original"));
        assert!(info.field("Number of filters").int() > 1);

        let mut position = "0".to_owned();
        loop {
            let dumped = client.call(&[&command("SCANDUMP"), "original", &position]);
            position = dumped.items()[0].int().to_string();
            if position == "0" {
                break;
            }
            let (load, chunk) = (command("LOADCHUNK"), dumped.items()[1].bytes());
            let loaded = client.call(&[load.as_bytes(), b"loaded", position.as_bytes(), chunk]);
            assert_eq!(loaded.to_string(), "+OK");
        }
        let payload = client.ok("DUMP original");
        client.call(&[b"RESTORE", &b"restored"[..], b"0", payload.bytes()]);

        server.restart();
        let mut client = server.client();
        for key in ["original", "loaded", "restored"] {
            assert_eq!(client.call(&[&command("INFO"), key]), info, "{family} {key}");
            let found = with_items(&mut client, &[&command("MEXISTS"), key]);
            assert_eq!(found.items().iter().map(Value::int).sum::<i64>(), 3000);
        }
    }
}
