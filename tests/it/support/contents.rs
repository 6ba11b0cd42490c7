//! Everything that a server holds, read through ordinary commands, for comparing servers.

use std::collections::BTreeMap;

use super::{Client, Value};

/// The databases that tests use.
const DATABASES: usize = 3;

#[derive(PartialEq)]
pub struct Contents(BTreeMap<(usize, Vec<u8>), Vec<Value>>);

impl Contents {
    /// Values, deadlines of keys and fields, consumer groups, and function libraries.
    pub fn of(mut client: Client) -> Self {
        let mut contents = BTreeMap::new();
        for db in 0..DATABASES {
            client.ok(&format!("SELECT {db}"));
            for key in client.scan() {
                contents.insert((db, key.clone()), read_key(&mut client, &key));
            }
        }
        let libraries = client.ok("FUNCTION LIST WITHCODE");
        let sources = libraries.items().iter().map(|library| library.field("library_code"));
        contents.insert((DATABASES, b"functions".to_vec()), vec![Value::Array(sources.collect()).sorted()]);
        Self(contents)
    }

    pub fn key_count(&self) -> usize {
        self.0.len() - 1
    }

    /// Describes the first few keys that differ, if any do.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let show = |parts: Option<&Vec<Value>>| Value::Array(parts.cloned().unwrap_or_default()).to_string();
        let differing = self.0.keys().chain(other.0.keys()).filter(|key| self.0.get(key) != other.0.get(key));
        let described = differing.take(3).map(|place @ (db, key)| {
            let (left, right) = (show(self.0.get(place)), show(other.0.get(place)));
            let same = left.bytes().zip(right.bytes()).take_while(|(left, right)| left == right).count();
            let (key, from) = (key.escape_ascii(), same.saturating_sub(200));
            format!("{key} in database {db}:\n  {:.500}\n  {:.500}\n", &left[from..], &right[from..])
        });
        Some(described.collect::<String>()).filter(|text| !text.is_empty())
    }

    #[track_caller]
    pub fn assert_equals(&self, other: &Self) {
        self.difference(other).inspect(|difference| panic!("the servers differ:\n{difference}"));
    }
}

fn read_key(client: &mut Client, key: &[u8]) -> Vec<Value> {
    let mut ask = |command: &str, rest: &[&[u8]]| {
        let words: Vec<_> = command.split(' ').map(str::as_bytes).chain([key]).chain(rest.iter().copied()).collect();
        client.call(&words)
    };
    let mut parts = vec![ask("TYPE", &[]), ask("PEXPIRETIME", &[])];
    match parts[0].text() {
        "string" => parts.push(ask("GET", &[])),
        "list" => parts.push(ask("LRANGE", &[b"0", b"-1"])),
        "set" => parts.push(ask("SMEMBERS", &[]).sorted()),
        "zset" => {
            let scored = ask("ZRANGE", &[b"0", b"-1", b"WITHSCORES"]).pairs();
            // Redis itself loses the sign of a zero in a small set.
            let score = |text: Value| Value::bulk((text.text().parse::<f64>().expect("a score") + 0.0).to_string());
            parts.extend(scored.into_iter().flat_map(|(member, text)| [member, score(text)]));
        }
        "hash" => {
            let fields = ask("HGETALL", &[]).sorted_pairs();
            let (pairs, count) = (fields.pairs(), (fields.pairs().len()).to_string());
            let names = pairs.iter().map(|(name, _)| name.bytes());
            let deadlines = ask("HPEXPIRETIME", &[b"FIELDS", count.as_bytes()].into_iter().chain(names).collect::<Vec<_>>());
            parts.extend([fields, deadlines]);
        }
        "stream" => {
            let stream = ask("XINFO STREAM", &[b"FULL", b"COUNT", b"0"]);
            parts.extend(["last-generated-id", "entries-added", "entries"].map(|name| stream.field(name)));
            for group in stream.field("groups").items() {
                parts.extend(["name", "last-delivered-id"].map(|name| group.field(name)));
                // Of each pending entry its id, owner and count: servers time a delivery themselves.
                let pending = group.field("pending");
                parts.extend(pending.items().iter().flat_map(|entry| [0, 1, 3].map(|at| entry.items()[at].clone())));
                parts.extend(group.field("consumers").items().iter().map(|consumer| consumer.field("name")));
            }
        }
        _ => parts.push(ask("DUMP", &[])),
    }
    parts
}
