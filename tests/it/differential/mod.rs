//! Sends the same random commands to Seawall and to Redis, and compares replies and contents.

pub mod grammar;
mod likeness;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use fastrand::Rng;

use crate::{
    cases::family_files,
    support::{Client, Server, Value, encode, quote, seeded_rng, setting, wait_until},
};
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

/// In so small a budget every collection that has outgrown its packed form is paged.
#[test]
fn through_spills_kills_and_restarts() {
    let (mut store_reads, mut page_files) = (0, 0);
    let compared = compare(Server::seawall(&["--maxmemory", "1"]), 10_000, |server, rng| {
        store_reads += server.client().info("shield").int("store_reads");
        let files =
            std::fs::read_dir(server.dir().join("seawall-data/pages")).into_iter().flatten();
        page_files += files.flatten().filter(|file| file.file_name() != "owners").count();
        match rng.u8(..4) {
            0 => server.kill(),
            1 => server.stop(),
            _ => return,
        }
        server.restart();
    });
    assert!(!compared || store_reads > 0, "no key was ever read from disk");
    assert!(!compared || page_files > 0, "no collection was ever paged");
}

/// Keeps the templates honest: one whose replies differ between two Redis servers is at fault.
#[test]
fn redis_agrees_with_itself() {
    let Some(redis) = Server::redis(MEMORY_ONLY) else { return };
    compare(redis, 10_000, |_, _| {});
}

/// Far from the grammar Redis has quirks not worth copying, so here only survival counts.
#[test]
fn mangled_commands_are_answered_and_leave_a_store_that_opens() {
    const ODD: [&str; 8] =
        ["", "0", "-1", "nan", "(", "*", "9223372036854775807", "-9223372036854775808"];
    let mut rng = seeded_rng();
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    let files = family_files("differential");
    let templates: Vec<_> = files.iter().flat_map(|path| grammar::load(path)).collect();
    for _ in 0..setting("SEAWALL_STEPS", 20_000) {
        for mut command in rng.choice(&templates).unwrap().generate(&mut rng) {
            let (at, other) = (rng.usize(1..=command.len()), rng.usize(..command.len()));
            match rng.u8(..6) {
                0 => command.truncate(at),
                1 => command.insert(at, command[other].clone()),
                2 if at < command.len() => drop(command.remove(at)),
                3 | 4 if at < command.len() => command[at] = rng.choice(ODD).unwrap().into(),
                _ => {}
            }
            // Inside a transaction nothing blocks, and RESET ends whatever mode is left.
            let mut request = b"MULTI\r\n".to_vec();
            encode(&mut request, &command);
            client.send_raw(&[&request[..], b"EXEC\r\nRESET\r\n"].concat());
            let mut replies = std::iter::from_fn(|| client.try_read().ok());
            let answered = replies.any(|reply| reply == "RESET");
            assert!(answered, "no answer to {:.400}", quote(&command));
        }
    }
    assert!(!server.log().contains("panicked"));
    server.restart();
    server.client().ok("SET k v");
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
            let count = keys.len() as i64;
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
            wait_until("DBSIZE counts the keys there are", || self.ours.run("DBSIZE") == count);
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
