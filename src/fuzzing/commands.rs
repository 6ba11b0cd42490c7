use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;

use super::{
    Target, halves,
    model::{Model, check_value, encoded},
    requests,
};
use crate::{
    base::{Clock, Millis, number::parse_int, words},
    command::FAMILIES,
    config::Config,
    engine::{Engine, Limits, LogReader, Mode, Options, Passage, Tx},
    keyspace::Db,
    resp::Reply,
    session::{Peer, Pipeline, Session, Shared, Stop},
};

/// Lines of requests go through a server's dispatch. Each gets one well-formed reply; the effects
/// that they journal rebuild exactly the keys that the server has; its sums of keys and memory are
/// right; and every value survives the store and `DUMP`. `sleep N` moves the clock.
pub const COMMANDS: Target = Target { check, generate: requests::session };

const START: Millis = 1_000_000_000_000;
/// Administration could reach files and other servers, and the rest would silence replies.
const SETTINGS: [&str; 5] = [
    "user default on nopass ~* &* +@all -@admin -migrate -client|reply",
    "proto-max-bulk-len 1mb",
    "client-reply-limit 1mb",
    "notify-keyspace-events KEA",
    "save ",
];

struct Server {
    shared: Arc<Shared>,
    effects: Mutex<Vec<u8>>,
    clock: Arc<AtomicU64>,
    /// Commands may make timers and tasks, but it never runs them.
    runtime: Runtime,
}

thread_local!(static SERVER: Server = Server::new());

impl Server {
    fn new() -> Self {
        let clock = Arc::new(AtomicU64::new(START));
        let limits =
            Limits { max_memory: Some(16 << 20), max_entries: Some(1 << 13), ..Limits::default() };
        let options = Options {
            folder: None,
            databases: 2,
            limits,
            clock: Clock::Manual(clock.clone()),
            ..Options::default()
        };
        let (engine, effects) = (Engine::open(options).unwrap(), Mutex::default());
        engine.role.set_mode(Mode::FEEDING, true);
        let directives = SETTINGS.map(|line| line.split_once(' ').unwrap());
        let config = Config::from_directives(&directives.map(|(a, b)| (a.into(), b.into())));
        let shared =
            Shared::new(FAMILIES, engine, config.unwrap(), CancellationToken::new()).unwrap();
        let runtime = Builder::new_current_thread().enable_time().build().unwrap();
        Self { shared, effects, clock, runtime }
    }

    fn read_log(&self) {
        let keep = |passage: Passage<'_>| {
            if let Passage::Effects(effects) = passage {
                self.effects.lock().extend_from_slice(effects);
            }
            Ok(())
        };
        LogReader::new(Default::default()).read(&self.shared.engine, keep).unwrap();
    }

    fn take_effects(&self) -> Vec<u8> {
        self.read_log();
        std::mem::take(&mut self.effects.lock())
    }

    /// Runs the requests on an empty server.
    fn run(&self, text: &[u8]) {
        let _context = self.runtime.enter();
        let flush = |tx: &mut Tx<'_>| tx.flush(&[Db::SYSTEM, Db::FIRST, Db::numbered(1)]);
        self.shared.engine.run_blocking(Db::FIRST, flush).unwrap();
        self.take_effects();
        self.clock.store(START, SeqCst);
        fastrand::seed(0);

        let connect =
            || (Session::accept(self.shared.clone(), Peer::default()).unwrap(), Reply::default());
        let (mut session, mut reply) = connect();
        for words in text.split(|&byte| byte == b'\n').flat_map(words::split) {
            let words: Vec<_> = words.into_iter().flat_map(expand).collect();
            let Some(name) = words.first().map(|name| name.to_ascii_lowercase()) else { continue };
            if name == b"sleep" {
                let millis = words.get(1).and_then(|it| parse_int(it)).unwrap_or(0);
                self.clock.fetch_add(millis.clamp(0, 1 << 32) as u64, SeqCst);
                continue;
            }
            if makes_a_vast_string(&words) {
                continue;
            }
            let mut request = Reply::default();
            request.bulks(&words);
            let shared = session.shared.clone();
            let attempt = || {
                let input = (None, &mut request.contiguous());
                Pipeline::default().run((&shared, &mut session), input, &mut reply)
            };
            let stop =
                std::iter::repeat_with(attempt).take(100).find(|stop| *stop != Stop::Waiting);
            if session.next.is_some() || matches!(stop, None | Some(Stop::Malformed)) {
                (session, reply) = connect();
                continue;
            }
            let mut rest = reply.contiguous();
            skip_reply(&mut rest);
            let may_push = name.ends_with(b"subscribe") || name == b"exec";
            assert!(rest.is_empty() || may_push, "a second reply: {}", rest.escape_ascii());
            reply.clear(0);
            self.read_log();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.engine.close().unwrap();
    }
}

/// `%3` is the words `0 1 2`, and `ab*2` is `abab`.
fn expand(word: Vec<u8>) -> Vec<Vec<u8>> {
    let count = |digits| parse_int(digits).filter(|count| (1..=5000).contains(count));
    match (&word[..], halves(&word, b'*')) {
        ([b'%', digits @ ..], _) if let Some(count) = count(digits) => {
            (0..count).map(|number| number.to_string().into()).collect()
        }
        (_, (text @ ([_] | [_, _]), digits)) if let Some(count) = count(digits) => {
            vec![text.repeat(count as usize)]
        }
        _ => vec![word.clone()],
    }
}

/// Strings of up to 512 MB are allowed, but would use up the fuzzer's time and memory.
fn makes_a_vast_string(words: &[Vec<u8>]) -> bool {
    let pads = |word: &Vec<u8>| {
        matches!(&*word.to_ascii_lowercase(), b"setbit" | b"setrange" | b"bitfield")
    };
    let mut numbers =
        words.iter().filter_map(|word| parse_int(word.strip_prefix(b"#").unwrap_or(word)));
    words.iter().any(pads) && numbers.any(|number| (1 << 17..1 << 32).contains(&number))
}

/// Panics unless `rest` starts with a whole reply.
fn skip_reply(rest: &mut &[u8]) {
    let line;
    (line, *rest) = halves(rest, b'\n');
    let [kind, text @ .., b'\r'] = line else { panic!("no reply: {}", line.escape_ascii()) };
    let length = || parse_int(text).unwrap();
    match kind {
        b'$' | b'=' if length() >= 0 => {
            *rest = rest[length() as usize..].strip_prefix(b"\r\n").unwrap();
        }
        b'*' | b'~' | b'>' => (0..length()).for_each(|_| skip_reply(rest)),
        b'%' => (0..2 * length()).for_each(|_| skip_reply(rest)),
        _ => assert!(b"+-:$_,#(".contains(kind) && !text.contains(&b'\r')),
    }
}

/// What a made-up session journals, from which the targets of stored formats get their inputs.
pub(super) fn sample_effects(random: &mut Rng) -> Vec<u8> {
    SERVER.with(|server| {
        server.run(&requests::session(random));
        server.take_effects()
    })
}

fn check(data: &[u8]) {
    SERVER.with(|server| {
        server.run(data);
        let (engine, mut model) = (&server.shared.engine, Model::default());
        let compare = engine.run_blocking(Db::FIRST, |tx| {
            tx.quiesce()?;
            model.apply(&server.take_effects()).unwrap();
            // Looking at a key removes whatever of it has expired.
            model.0.keys().try_for_each(|(db, key)| tx.in_db(*db, |tx| tx.exists(key).map(drop)))
        });
        compare.unwrap();
        model.apply(&server.take_effects()).unwrap();
        assert_eq!(engine.shards.statistics().resident_keys, model.0.len() as u64);
        engine.shards.assert_sums();
        for ((db, key), (meta, value)) in &model.0 {
            let mut expected = Vec::new();
            value.encode(&mut expected);
            let compare = engine.run_blocking(*db, |tx| {
                tx.exclusive()?;
                let entry = tx.peek(key)?.expect("the journal has a key that the server lacks");
                assert_eq!((entry.meta(), entry.kind()), (*meta, value.kind()));
                assert!(
                    encoded(entry) == expected,
                    "the journal has another {}",
                    key.escape_ascii()
                );
                Ok(())
            });
            compare.unwrap();
        }
        model.entries().for_each(|entry| check_value(&entry));
    });
}
