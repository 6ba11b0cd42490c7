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
            let keys = client.scan();
            let kinds = client.pipeline(keys.iter().map(|key| [b"TYPE", &key[..]]));
            let readers =
                keys.iter().zip(&kinds).map(|(key, kind)| words(reader(kind.text()), key));
            let values = client.pipeline(readers);
            let deadlines = client.pipeline(keys.iter().map(|key| words("PEXPIRETIME key", key)));
            for (((key, kind), value), deadline) in
                keys.into_iter().zip(kinds).zip(values).zip(deadlines)
            {
                let mut parts = essentials(&mut client, &key, kind.text(), value);
                parts.extend([kind, deadline]);
                contents.insert((db, key), parts);
            }
        }
        let libraries = client.ok("FUNCTION LIST WITHCODE");
        let sources = libraries.items().iter().map(|library| library.field("library_code"));
        contents.insert(
            (DATABASES, b"functions".to_vec()),
            vec![Value::Array(sources.collect()).sorted()],
        );
        Self(contents)
    }

    pub fn key_count(&self) -> usize {
        self.0.len() - 1
    }

    /// Describes the first few keys that differ, if any do.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let show = |parts: Option<&Vec<Value>>| {
            Value::Array(parts.cloned().unwrap_or_default()).to_string()
        };
        let differing =
            self.0.keys().chain(other.0.keys()).filter(|key| self.0.get(key) != other.0.get(key));
        let described = differing.take(3).map(|place @ (db, key)| {
            let (left, right) = (show(self.0.get(place)), show(other.0.get(place)));
            let same =
                left.bytes().zip(right.bytes()).take_while(|(left, right)| left == right).count();
            let (key, from) = (key.escape_ascii(), same.saturating_sub(200));
            format!(
                "{key} in database {db}:\n  {:.500}\n  {:.500}\n",
                &left[from..],
                &right[from..]
            )
        });
        Some(described.collect::<String>()).filter(|text| !text.is_empty())
    }

    #[track_caller]
    pub fn assert_equals(&self, other: &Self) {
        self.difference(other).inspect(|difference| panic!("the servers differ:\n{difference}"));
    }
}

fn words<'a>(line: &'a str, key: &'a [u8]) -> Vec<&'a [u8]> {
    line.split(' ').map(|word| if word == "key" { key } else { word.as_bytes() }).collect()
}

fn reader(kind: &str) -> &'static str {
    match kind {
        "string" => "GET key",
        "list" => "LRANGE key 0 -1",
        "set" => "SMEMBERS key",
        "zset" => "ZRANGE key 0 -1 WITHSCORES",
        "hash" => "HGETALL key",
        "stream" => "XINFO STREAM key FULL COUNT 0",
        _ => "DUMP key",
    }
}

/// What must be the same on two servers, from what [`reader`] gave.
fn essentials(client: &mut Client, key: &[u8], kind: &str, value: Value) -> Vec<Value> {
    match kind {
        _ if value.is_error("") => vec![value],
        "set" => vec![value.sorted()],
        "zset" => {
            // Redis itself loses the sign of a zero in a small set.
            let score = |text: Value| {
                Value::bulk((text.text().parse::<f64>().expect("a score") + 0.0).to_string())
            };
            value.pairs().into_iter().flat_map(|(member, text)| [member, score(text)]).collect()
        }
        "hash" => {
            let fields = value.sorted_pairs();
            let (pairs, count) = (fields.pairs(), fields.pairs().len().to_string());
            let mut request = vec![b"HPEXPIRETIME", key, b"FIELDS", count.as_bytes()];
            request.extend(pairs.iter().map(|(name, _)| name.bytes()));
            // Redis 7.0 lacks the command, and none of its fields expires.
            let lasting = || Value::Array(vec![Value::Int(-1); pairs.len()]);
            let deadlines = client.call(&request);
            vec![if deadlines.is_error("ERR unknown") { lasting() } else { deadlines }, fields]
        }
        "stream" => {
            let mut parts = ["last-generated-id", "entries-added", "entries"]
                .map(|name| value.field(name))
                .to_vec();
            for group in value.field("groups").items() {
                parts.extend(["name", "last-delivered-id"].map(|name| group.field(name)));
                // Of each pending entry its id, owner and count: servers time a delivery themselves.
                // Consumers with none are left out, as not every command that makes one is replicated.
                let pending = group.field("pending");
                parts.extend(
                    pending
                        .items()
                        .iter()
                        .flat_map(|entry| [0, 1, 3].map(|at| entry.items()[at].clone())),
                );
            }
            parts
        }
        _ => vec![value],
    }
}
