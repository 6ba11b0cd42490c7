//! `kill -9` under write load. `SEAWALL_ROUNDS` sets how many times.

use std::{collections::BTreeMap, thread, time::Duration};

use fastrand::Rng;

use crate::support::{Builder, Client, Server, encode, seeded_rng, setting};

const WRITERS: usize = 3;
const KEYS_PER_WRITER: usize = 3000;
const PIPELINE: usize = 16;

/// The budget is small, so that kills also land in checkpoints and among evictions.
#[test]
fn kills_lose_no_acknowledged_write_and_revive_no_deleted_key() {
    let mut rng = seeded_rng();
    let mut server = Server::seawall(&["--maxmemory", "2mb"]);
    let mut writers: Vec<_> = (0..WRITERS).map(|id| Writer::new(id, rng.fork())).collect();
    let mut acknowledged = 0;

    for round in 0..setting("SEAWALL_ROUNDS", 12) {
        let last_seen = thread::scope(|scope| {
            let threads = writers.iter_mut().map(|writer| {
                let client = server.client();
                scope.spawn(|| writer.write_until_cut_off(client))
            });
            let threads: Vec<_> = threads.collect();
            let (counter, reader) = (server.client(), server.client());
            scope.spawn(|| repeat_until_cut_off(counter, &["INCR", "clock"]));
            let reader = scope.spawn(|| repeat_until_cut_off(reader, &["GET", "clock"]));

            thread::sleep(Duration::from_millis(rng.u64(10..700)));
            server.kill();
            acknowledged += threads.into_iter().map(|each| each.join().unwrap()).sum::<usize>();
            reader.join().unwrap()
        });
        if rng.u8(..4) == 0 {
            // Once more, in the middle of recovery.
            server.respawn();
            thread::sleep(Duration::from_millis(rng.u64(..150)));
        }
        server.restart();

        let mut client = server.client();
        let clock = client.ok("INCR clock").int() - 1;
        assert!(clock >= last_seen, "round {round}: a reader saw {last_seen}, but {clock} is kept");
        writers.iter_mut().for_each(|writer| writer.reconcile(&mut client, round));
        let keys = writers.iter().map(|writer| writer.kept.len()).sum::<usize>() + 1;
        assert_eq!(client.run("DBSIZE"), keys as i64, "round {round}");
    }
    println!("{acknowledged} acknowledged writes");
    assert!(acknowledged > 0);
}

/// Returns the last number that the command gave.
fn repeat_until_cut_off(mut client: Client, command: &[&str]) -> i64 {
    let replies = std::iter::from_fn(|| client.try_call(command).ok());
    replies.filter(|reply| !reply.is_nil()).last().map_or(0, |reply| reply.int())
}

/// One connection with keys of its own, and a model of them.
struct Writer {
    id: usize,
    rng: Rng,
    kept: BTreeMap<String, String>,
    unanswered: Vec<Vec<String>>,
}

impl Writer {
    fn new(id: usize, rng: Rng) -> Self {
        Self { id, rng, kept: BTreeMap::new(), unanswered: Vec::new() }
    }

    fn key(&self, number: usize) -> String {
        format!("writer{}:{number}", self.id)
    }

    /// `APPEND` shows an effect that is replayed twice; the two-key commands, one that is torn.
    fn random_command(&mut self) -> Vec<String> {
        let numbers = [(); 2].map(|()| self.rng.usize(..KEYS_PER_WRITER));
        let [key, other] = numbers.map(|number| self.key(number));
        let word = format!("{:x},", self.rng.u32(..));
        let value = word.repeat(self.rng.usize(1..200));
        let words: &[&str] = match self.rng.u8(..10) {
            0..3 => &["SET", &key, &value],
            3..5 => &["APPEND", &key, &word],
            5..7 => &["MSET", &key, &value, &other, &word],
            7..9 => &["DEL", &key, &other],
            _ => &["RENAME", &key, &other],
        };
        words.iter().map(|&word| word.to_owned()).collect()
    }

    fn apply(&mut self, command: &[String]) {
        match (command[0].as_str(), &command[1..]) {
            ("APPEND", [key, tail]) => self.kept.entry(key.clone()).or_default().push_str(tail),
            ("DEL", keys) => keys.iter().for_each(|key| drop(self.kept.remove(key))),
            ("RENAME", [from, to]) => {
                let moved = self.kept.remove(from).map(|value| (to.clone(), value));
                self.kept.extend(moved);
            }
            (_, pairs) => {
                self.kept.extend(pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())));
            }
        }
    }

    /// Returns how many writes were acknowledged.
    fn write_until_cut_off(&mut self, mut client: Client) -> usize {
        let mut acknowledged = 0;
        loop {
            self.unanswered = (0..PIPELINE).map(|_| self.random_command()).collect();
            let mut batch = Vec::new();
            self.unanswered.iter().for_each(|command| encode(&mut batch, command));
            if client.try_send_raw(&batch).is_err() {
                return acknowledged;
            }
            while !self.unanswered.is_empty() {
                let Ok(reply) = client.try_read() else { return acknowledged };
                assert!(!reply.is_error("") || reply.is_error("ERR no such key"), "{reply}");
                let command = self.unanswered.remove(0);
                self.apply(&command);
                acknowledged += 1;
            }
        }
    }

    /// The server must hold the acknowledged writes, and then some whole prefix of the others.
    fn reconcile(&mut self, client: &mut Client, round: u64) {
        let keys: Vec<_> = (0..KEYS_PER_WRITER).map(|number| self.key(number)).collect();
        let replies = client.pipeline(keys.iter().map(|key| ["GET", key]));
        let present = keys.iter().zip(&replies).filter(|(_, reply)| !reply.is_nil());
        let found: BTreeMap<_, _> =
            present.map(|(key, reply)| (key.clone(), reply.text().to_owned())).collect();

        let mut unanswered = std::mem::take(&mut self.unanswered).into_iter();
        let mut fewest_wrong = keys.clone();
        while found != self.kept {
            let wrong = keys.iter().filter(|&key| found.get(key) != self.kept.get(key));
            fewest_wrong = std::cmp::min_by_key(fewest_wrong, wrong.cloned().collect(), Vec::len);
            let Some(command) = unanswered.next() else {
                let key = &fewest_wrong[0];
                panic!(
                    "round {round}: {} keys are wrong; {key} is {:.60?} and should be {:.60?}",
                    fewest_wrong.len(),
                    found.get(key),
                    self.kept.get(key),
                );
            };
            self.apply(&command);
        }
    }
}

#[test]
fn a_second_process_cannot_open_the_store() {
    let mut first = Server::seawall(&[]);
    first.client().ok("SET k before");
    let complaint = Builder::seawall().in_dir(first.dir()).refused();
    assert!(complaint.contains("another"), "the reason is not given: {complaint}");

    first.client().ok("APPEND k -after");
    first.restart();
    assert_eq!(first.client().run("GET k"), "before-after");
}

#[test]
fn memory_only_writes_no_files_and_refuses_an_existing_store() {
    let mut memory_only = Server::seawall(&["--save", ""]);
    memory_only.client().ok("SET k v");
    memory_only.stop();
    assert_eq!(memory_only.dir().read_dir().unwrap().count(), 0);

    let mut durable = Server::seawall(&[]);
    durable.client().ok("SET k v");
    durable.stop();
    Builder::seawall().in_dir(durable.dir()).args(&["--save", ""]).refused();
    durable.restart();
    assert_eq!(durable.client().run("GET k"), "v");
}
