//! The list of unsupported commands in `docs/commands.md`, against the real Redis.

use crate::support::Server;

#[test]
fn the_commands_listed_as_unsupported_are_exactly_those_missing() {
    let Some(redis) = Server::redis(&[]) else { return };
    let server = Server::seawall(&[]);
    let (_, page) = include_str!("../../docs/commands.md").split_once("## Unsupported").unwrap();
    let rows = page.lines().take_while(|line| !line.starts_with("## "));
    let table: String = rows.filter(|line| line.starts_with('|')).collect();
    let ours = server.client().ok("COMMAND LIST");
    for name in redis.client().ok("COMMAND LIST").items() {
        let shown = name.text().to_uppercase().replace('|', " ");
        let every_subcommand = shown.split_once(' ').map(|(parent, _)| format!("`{parent} *`"));
        let is_listed = table.contains(&format!("`{shown}`"))
            || every_subcommand.is_some_and(|all| table.contains(&all));
        let is_missing = !ours.items().contains(name);
        assert_eq!(is_listed, is_missing, "docs/commands.md is wrong about {shown}");
    }
}
