//! One connection's random writes over every type, and Redis to say what each prefix leaves.
//!
//! After each step comes a write of its number, so a recovered server tells how far it got.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::support::{Client, Server, Value, encode};

type Command = Vec<String>;
type Contents = BTreeMap<(u8, Vec<u8>), Vec<Value>>;

/// The steps use the two before it.
const NUMBER_DB: u8 = 2;
const KEYS_PER_TYPE: u32 = 8;
/// Besides, there are enough strings for shards to have several, which the store keeps in layers.
const SPREAD_KEYS: u32 = 3000;
const STEPS_IN_FLIGHT: usize = 6;
/// In the year 2100.
const FAR: u64 = 4_102_444_800_000;
const SCRIPT: &str = "redis.call('RPUSH', KEYS[1], ARGV[1]) \
    redis.call('HINCRBY', ARGV[2], 'count', 1) return redis.call('APPEND', KEYS[2], ARGV[1])";

struct Step {
    /// One command, or a transaction.
    commands: Vec<Command>,
    acknowledged: Option<Instant>,
}

/// What a recovery kept.
pub struct Recovered {
    pub acknowledged: usize,
    /// How long before the end the oldest acknowledged write that is gone had been acknowledged.
    pub lost: Option<Duration>,
    pub flushed_all: bool,
}

pub struct History {
    rng: Rng,
    redis: Client,
    _server: Server,
    /// Steps that Redis has been given.
    settled: usize,
    steps: Vec<Step>,
    /// One in this many values is larger than a page of the store, some by far.
    pub large_one_in: u32,
    pub flush_all_one_in: u32,
}

fn words(line: &str) -> Command {
    line.split(' ').map(str::to_owned).collect()
}

impl History {
    pub fn new(rng: Rng) -> Option<Self> {
        let server = Server::redis(&["--save", ""])?;
        let (redis, steps) = (server.client(), Vec::new());
        Some(Self {
            rng,
            redis,
            _server: server,
            settled: 0,
            steps,
            large_one_in: 12,
            flush_all_one_in: 1500,
        })
    }

    fn command(&mut self) -> Command {
        let id = self.settled + self.steps.len() + 1;
        let rng = &mut self.rng;
        let repeats = match rng.u32(..self.large_one_in) {
            0 if rng.u8(..4) == 0 => rng.usize(4_000..30_000),
            0 => rng.usize(300..1500),
            _ => rng.usize(1..30),
        };
        let word = format!("{:x},", rng.u32(..));
        let (big, text) = (word.repeat(repeats), word.repeat(repeats.min(400)));
        let (n, m, few) = (rng.u32(..KEYS_PER_TYPE), rng.u32(..KEYS_PER_TYPE), rng.u32(..40));
        let any = ["s", "h", "l", "e", "z", "x"][rng.usize(..6)];
        let when = FAR + rng.u64(..1_000_000);
        words(&match rng.u8(..41) {
            0..3 => format!("SET s{n} {big}"),
            3 => format!("MSET s{n} {big} s{m} {word}"),
            4..6 => format!("APPEND s{n} {word}"),
            6 => format!("SETRANGE s{n} {} {word}", few * 400),
            7 => format!("INCR n{n}"),
            8..11 => format!("HSET h{n} f{few} {text}"),
            11 => format!("HINCRBY h{n} count 3"),
            12 => format!("HDEL h{n} f{few}"),
            13 => format!("HPEXPIREAT h{n} {when} FIELDS 1 count"),
            14..17 => format!("RPUSH l{n} {text} {word}"),
            17 => format!("LPOP l{n} 2"),
            18 => format!("LMOVE l{n} l{m} LEFT RIGHT"),
            19..21 => format!("SADD e{n} {few} {text}"),
            21 => format!("SMOVE e{n} e{m} {few}"),
            22..24 => format!("ZADD z{n} {few} {text}"),
            24 => format!("ZINCRBY z{n} 1.5 m{few}"),
            25 => format!("ZPOPMIN z{n}"),
            26..28 => format!("XADD x{n} MAXLEN 30 {id}-* f {text}"),
            28 => format!("XGROUP CREATE x{n} g 0"),
            29 => format!("XREADGROUP GROUP g c{m} COUNT 2 STREAMS x{n} >"),
            30 => format!("DEL {any}{n} s{m}"),
            31 => format!("RENAME {any}{n} {any}{m}"),
            32 => format!("PEXPIREAT {any}{n} {when}"),
            33 => format!("MOVE {any}{n} {}", few % 2),
            34 => format!("PFADD p{n} {word} {few}"),
            35 => format!("SETBIT s{n} {} 1", few * 999),
            36 => format!("GEOADD z{n} {few} {m} m{few}"),
            37..39 => {
                let pair =
                    |_| format!(" w{} {}", rng.u32(..SPREAD_KEYS), word.repeat(rng.usize(1..90)));
                format!("MSET{}", (0..few + 1).map(pair).collect::<String>())
            }
            39 => {
                let key = |_| format!(" w{}", rng.u32(..SPREAD_KEYS));
                format!("DEL{}", (0..few + 1).map(key).collect::<String>())
            }
            _ => {
                let arguments = words(&format!("2 l{n} s{m} {word} h{m}"));
                return [vec!["EVAL".to_owned(), SCRIPT.to_owned()], arguments].concat();
            }
        })
    }

    fn add_step(&mut self) {
        let commands = match self.rng.u16(..1500) {
            _ if self.rng.u32(..self.flush_all_one_in) == 0 => vec![words("FLUSHALL")],
            0..3 => vec![words("FLUSHDB")],
            3..15 => vec![words("SWAPDB 0 1")],
            15..200 => {
                let inner: Vec<_> = (0..self.rng.u8(2..6)).map(|_| self.command()).collect();
                [vec![words("MULTI")], inner, vec![words("EXEC")]].concat()
            }
            _ => vec![self.command()],
        };
        let select = words(&format!("SELECT {}", self.rng.u8(..NUMBER_DB)));
        self.steps.push(Step { commands: [vec![select], commands].concat(), acknowledged: None });
    }

    /// Writes until the connection fails.
    pub fn write(&mut self, mut client: Client) {
        loop {
            let (first, mut batch) = (self.steps.len(), Vec::new());
            for at in first..first + STEPS_IN_FLIGHT {
                self.add_step();
                self.steps[at].commands.iter().for_each(|command| encode(&mut batch, command));
                encode(&mut batch, &words(&format!("SELECT {NUMBER_DB}")));
                encode(&mut batch, &words(&format!("SET steps {}", self.settled + at + 1)));
            }
            if client.try_send_raw(&batch).is_err() {
                return;
            }
            for step in &mut self.steps[first..] {
                for _ in 0..step.commands.len() + 2 {
                    let Ok(reply) = client.try_read() else { return };
                    let refusals = ["ERR unknown", "OOM", "IOERR", "EXECABORT"];
                    assert!(!refusals.iter().any(|code| reply.is_error(code)), "{reply}");
                }
                step.acknowledged = Some(Instant::now());
            }
        }
    }

    /// Asserts that the server holds exactly what some prefix of the steps leaves, and goes on
    /// from that prefix. `end` is when the server died.
    #[track_caller]
    pub fn reconcile(&mut self, client: &mut Client, end: Instant) -> Recovered {
        let steps = std::mem::take(&mut self.steps);
        let acknowledged = steps.iter().take_while(|step| step.acknowledged.is_some()).count();
        let flushes_all = |step: &Step| step.commands[1][0] == "FLUSHALL";
        let found = contents(client);
        client.ok(&format!("SELECT {NUMBER_DB}"));
        let mut kept = match client.run("GET steps") {
            // Whichever it was, they all leave the same.
            number if number.is_nil() => steps.iter().rposition(flushes_all).map_or(0, |at| at + 1),
            number => (number.int() as usize).saturating_sub(self.settled),
        };
        self.redis.pipeline(steps[..kept].iter().flat_map(|step| &step.commands));
        let mut expected = contents(&mut self.redis);
        if found != expected && kept < steps.len() {
            let wrong = difference(&found, &expected);
            self.redis.pipeline(&steps[kept].commands);
            expected = contents(&mut self.redis);
            let still_wrong = difference(&found, &expected);
            assert!(found == expected, "after step {kept}: {wrong}\nafter the next: {still_wrong}");
            kept += 1;
        }
        assert!(found == expected, "after step {kept}: {}", difference(&found, &expected));
        // A power cut may take this back too, and leave the number of the step before.
        self.settled += kept;
        client.ok(&format!("SET steps {}", self.settled));
        let lost = steps.get(kept).and_then(|step| step.acknowledged);
        let lost = lost.map(|at| end.saturating_duration_since(at));
        Recovered { acknowledged, lost, flushed_all: steps[..kept].iter().any(flushes_all) }
    }
}

fn difference(found: &Contents, expected: &Contents) -> String {
    let mut keys = found.keys().chain(expected.keys());
    keys.find(|&key| found.get(key) != expected.get(key)).map_or(String::new(), |key| {
        let show = |side: &Contents| -> Vec<String> {
            side.get(key)
                .into_iter()
                .flatten()
                .map(|it| format!("{:.300}", it.to_string()))
                .collect()
        };
        let name = key.1.escape_ascii();
        format!("{name} in database {} is {:?}, not {:?}", key.0, show(found), show(expected))
    })
}

/// All that can be learnt of each key.
fn contents(client: &mut Client) -> Contents {
    let mut contents = Contents::new();
    for db in 0..NUMBER_DB {
        client.ok(&format!("SELECT {db}"));
        let keys = client.scan();
        assert_eq!(client.run("DBSIZE"), keys.len() as i64);
        let questions = |key: &[u8]| {
            let key = key.escape_ascii();
            let reads: &[&str] = match key.to_string().as_bytes()[0] {
                b'h' => &["HGETALL @", "HPEXPIRETIME @ FIELDS 1 count"],
                b'l' => &["LRANGE @ 0 -1"],
                b'e' => &["SMEMBERS @"],
                b'p' => &["PFCOUNT @"],
                b'z' => &["ZRANGE @ 0 -1 WITHSCORES"],
                b'x' => &["XRANGE @ - +", "XPENDING @ g"],
                _ => &["GET @"],
            };
            let reads = reads.iter().chain(&["PEXPIRETIME @"]);
            reads.map(|read| words(&read.replace('@', &key.to_string()))).collect::<Vec<_>>()
        };
        let mut replies = client.pipeline(keys.iter().flat_map(|key| questions(key))).into_iter();
        for key in keys {
            let answers = questions(&key).into_iter().zip(&mut replies);
            let answers = answers.map(|(question, reply)| match question[0].as_str() {
                "HGETALL" => reply.sorted_pairs(),
                "SMEMBERS" => reply.sorted(),
                _ => reply,
            });
            contents.insert((db, key), answers.collect());
        }
    }
    contents
}
