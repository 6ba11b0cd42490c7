//! Walks the command table, so that no command goes without tests.

use std::{collections::BTreeSet, fs};

use crate::{
    cases::family_files,
    differential::grammar,
    support::{Client, Server, Value, split_words},
};

/// Their effect lies outside the one server's keyspace, and other tests cover them.
const NOT_DATA: &[&str] = &["function", "lolwut", "sw."];

/// Every command that reads or writes keys, in lower case, as `name` or `name|subcommand`.
fn data_commands(client: &mut Client) -> BTreeSet<String> {
    let lists =
        ["read", "write"].map(|acl| client.ok(&format!("COMMAND LIST FILTERBY ACLCAT {acl}")));
    let names = lists.iter().flat_map(Value::items).map(|name| name.text().to_lowercase());
    let names: BTreeSet<_> =
        names.filter(|name| !NOT_DATA.iter().any(|prefix| name.starts_with(prefix))).collect();
    assert!(names.len() > 200, "only {names:?}");
    names
}

/// Strikes off what this command covers.
fn strike(uncovered: &mut BTreeSet<String>, words: &[Vec<u8>]) {
    for depth in 1..=words.len().min(2) {
        uncovered.remove(&String::from_utf8_lossy(&words[..depth].join(&b'|')).to_lowercase());
    }
}

#[test]
fn every_data_command_has_a_case() {
    let mut uncovered = data_commands(&mut Server::seawall(&[]).client());
    for file in family_files("cases") {
        let text = fs::read_to_string(file).unwrap();
        let requests = text.lines().filter_map(|line| Some(line.split_once(" => ")?.0));
        requests.for_each(|request| strike(&mut uncovered, &split_words(request)));
    }
    assert!(uncovered.is_empty(), "no case for {uncovered:?}");
}

#[test]
fn every_data_command_that_redis_has_too_has_a_template() {
    let Some(redis) = Server::redis(&[]) else { return };
    let ours = data_commands(&mut Server::seawall(&[]).client());
    let mut uncovered = &ours & &data_commands(&mut redis.client());
    let mut rng = fastrand::Rng::with_seed(0);
    for template in family_files("differential").iter().flat_map(|file| grammar::load(file)) {
        for command in (0..100).flat_map(|_| template.generate(&mut rng)) {
            strike(&mut uncovered, &command);
        }
    }
    assert!(uncovered.is_empty(), "no template for {uncovered:?}");
}
