//! Sends the same random commands to Seawall and to Redis, and compares replies and contents.

pub mod grammar;
mod likeness;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use crate::cases::family_files;
use crate::support::{Client, Server, Value, quote, seeded_rng, setting};
use grammar::{Template, Words};
use likeness::Likeness;

/// The databases that templates may touch.
const DATABASES: usize = 3;
/// Steps between changes of scene: protocol, database, favoured family, and perhaps a restart.
const STEPS_PER_SCENE: u64 = 250;
/// Relative lifetimes start a little apart on the two servers.
const CLOCK_SLACK_MILLIS: f64 = 60_000.0;
const MEMORY_ONLY: &[&str] = &["--save", ""];

#[test]
fn in_memory() {
    compare(Server::seawall(MEMORY_ONLY), 30_000, |_, _| {});
}

#[test]
fn through_spills_kills_and_restarts() {
    let mut store_reads = 0;
    let compared = compare(Server::seawall(&["--maxmemory", "1"]), 10_000, |server, rng| {
        store_reads += server.client().info("shield").int("store_reads");
        match rng.u8(..4) {
            0 => server.kill(),
            1 => server.stop(),
            _ => return,
        }
        server.restart();
    });
    assert!(!compared || store_reads > 0, "no key was ever read from disk");
}

/// Keeps the templates honest: one whose replies differ between two Redis servers is at fault.
#[test]
fn redis_agrees_with_itself() {
    let Some(redis) = Server::redis(MEMORY_ONLY) else { return };
    compare(redis, 10_000, |_, _| {});
}

/// Returns whether Redis was there to compare with.
fn compare(
    mut subject: Server,
    default_steps: u64,
    mut between_scenes: impl FnMut(&mut Server, &mut Rng),
) -> bool {
    let Some(redis) = Server::redis(MEMORY_ONLY) else { return false };
    let mut rng = seeded_rng();
    let files = family_files("differential");
    let families: Vec<_> = files.iter().map(|path| grammar::load(path)).collect();
    let mut findings = Findings::default();

    for scenes_left in (0..setting("SEAWALL_STEPS", default_steps).div_ceil(STEPS_PER_SCENE)).rev()
    {
        let mut pair = Pair { ours: subject.client(), theirs: redis.client() };
        if rng.bool() {
            pair = Pair { ours: subject.client3(), theirs: redis.client3() };
        }
        pair.both(&["SELECT", &rng.usize(..DATABASES).to_string()]);
        // Dwelling on one family builds up values worth testing; the rest bring wrong types.
        let favoured = rng.choice(&families).unwrap();
        for _ in 0..STEPS_PER_SCENE {
            let family = if rng.u8(..5) > 0 { favoured } else { rng.choice(&families).unwrap() };
            let template = rng.choice(family).unwrap();
            pair.step(template, &mut rng, &mut findings);
        }
        between_scenes(&mut subject, &mut rng);
        // Not every time, or commands would never be the first to touch a key after a restart.
        if rng.bool() || scenes_left == 0 {
            Pair { ours: subject.client(), theirs: redis.client() }.compare_contents(&mut findings);
        }
    }
    let reports: Vec<_> = findings.reports.into_values().collect();
    assert!(reports.is_empty(), "{} kinds of difference:\n\n{}", reports.len(), reports.join("\n"));
    true
}

/// The first difference of each kind, so that one run shows many faults.
#[derive(Default)]
struct Findings {
    reports: BTreeMap<String, String>,
    /// Commands since the servers were last emptied, newest first.
    history: VecDeque<Words>,
}

impl Findings {
    fn add(&mut self, kind: &str, command: &[impl AsRef<[u8]>], ours: &Value, theirs: &Value) {
        let key = command.get(1).map(AsRef::as_ref);
        let on_key = |earlier: &&Words| earlier.iter().any(|word| Some(&word[..]) == key);
        let earlier = self.history.iter().filter(on_key).take(6);
        let earlier: Vec<_> = earlier.map(|words| format!("    {:.200}\n", quote(words))).collect();
        let earlier: String = earlier.into_iter().rev().collect();
        let (command, ours, theirs) = (quote(command), ours.to_string(), theirs.to_string());
        self.reports.entry(kind.to_owned()).or_insert_with(|| {
            format!(
                "{command:.400}\n  ours  {ours:.400}\n  Redis {theirs:.400}\n  after\n{earlier}"
            )
        });
    }
}

struct Pair {
    ours: Client,
    theirs: Client,
}

impl Pair {
    fn both(&mut self, command: &[impl AsRef<[u8]>]) -> (Value, Value) {
        (self.ours.call(command), self.theirs.call(command))
    }

    fn step(&mut self, template: &Template, rng: &mut Rng, findings: &mut Findings) {
        let mut differed = false;
        for command in template.generate(rng) {
            if command[0] == b"sleep" {
                let millis = Value::bulk(&command[1]).int();
                std::thread::sleep(Duration::from_millis(millis.unsigned_abs()));
                continue;
            }
            let (ours, theirs) = self.both(&command);
            if !differed && !template.likeness.holds(&ours, &theirs) {
                findings.add(&template.line, &command, &ours, &theirs);
                differed = true;
            }
            findings.history.push_front(command);
        }
        if differed {
            self.start_afresh(findings);
        }
    }

    /// After a difference, so that it causes no others.
    fn start_afresh(&mut self, findings: &mut Findings) {
        for client in [&mut self.ours, &mut self.theirs] {
            // The difference may be a reply too many, or an open transaction.
            client.send_raw(b"DISCARD\r\nFLUSHALL\r\nECHO afresh\r\n");
            while client.read() != "afresh" {}
        }
        findings.history.clear();
    }

    fn compare_contents(&mut self, findings: &mut Findings) {
        for database in 0..DATABASES {
            self.both(&["SELECT", &database.to_string()]);
            let keys: BTreeSet<_> =
                self.ours.scan().into_iter().chain(self.theirs.scan()).collect();
            let mut checks = vec![(vec![b"KEYS".to_vec(), b"*".to_vec()], Likeness::Sorted)];
            for key in keys {
                let kind = self.theirs.call(&[b"TYPE", &key[..]]);
                checks.extend(readers(kind.text()).map(|(line, likeness)| {
                    let word = |word: &str| if word == "key" { key.clone() } else { word.into() };
                    (line.split(' ').map(word).collect(), likeness)
                }));
            }
            for (command, likeness) in checks {
                let (ours, theirs) = self.both(&command);
                if !likeness.holds(&ours, &theirs) {
                    let kind = format!("contents by {}", command[0].escape_ascii());
                    findings.add(&kind, &command, &ours, &theirs);
                    return self.start_afresh(findings);
                }
            }
        }
    }
}

/// Commands that together read all of a key of this type.
fn readers(kind: &str) -> impl Iterator<Item = (&'static str, Likeness)> {
    let contents: &[_] = match kind {
        "string" => &[("GET key", Likeness::Equal)],
        "list" => &[("LRANGE key 0 -1", Likeness::Equal)],
        "set" => &[("SMEMBERS key", Likeness::Sorted)],
        "hash" => &[("HGETALL key", Likeness::SortedPairs)],
        "zset" => &[("ZRANGE key 0 -1 WITHSCORES", Likeness::Equal)],
        "stream" => &[("XRANGE key - +", Likeness::Equal), ("XINFO GROUPS key", Likeness::Equal)],
        _ => &[],
    };
    [("TYPE key", Likeness::Equal), ("PEXPIRETIME key", Likeness::Within(CLOCK_SLACK_MILLIS))]
        .into_iter()
        .chain(contents.iter().copied())
}
