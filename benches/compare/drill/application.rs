//! An application that reads users by id, in each of three ways.

use std::{
    collections::HashMap,
    thread::sleep,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{runtime::Runtime, sync::Semaphore};
use tokio_postgres::{NoTls, Statement};
use xxhash_rust::xxh3::xxh3_128;

use crate::support::{
    Client, Value,
    database::{Database, PASSWORD},
};

/// Seawall's defaults, which the application's own pool has too.
const CONNECTIONS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(2);
const JITTER: f64 = 0.2;
const NULL_MS: u64 = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    CacheAside,
    /// A Bloom filter, null values, a lock for each key and jittered lifetimes.
    Recipe,
    Seawall,
}

impl Way {
    pub const ALL: [Self; 3] = [Self::CacheAside, Self::Recipe, Self::Seawall];

    pub fn name(self) -> &'static str {
        match self {
            Self::CacheAside => "Redis, cache-aside",
            Self::Recipe => "Redis, textbook recipe",
            Self::Seawall => "Seawall",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Row,
    Absent,
    Failed,
}

pub struct Application {
    way: Way,
    lifetime: Duration,
    pool: Option<Pool>,
    filter: Bloom,
}

impl Application {
    /// `query` takes an id and gives a row's JSON. Ids run from 1 to `rows`.
    pub fn new(way: Way, database: &Database, query: &str, rows: u64, lifetime: Duration) -> Self {
        let pool = (way != Way::Seawall).then(|| Pool::connect(database, query));
        Self { way, lifetime, pool, filter: Bloom::of(rows) }
    }

    /// Reads `ids` together, with pipelines to the cache and to the database.
    pub fn read(&self, cache: &mut Client, ids: &[u64]) -> Vec<Answer> {
        let mut answers = HashMap::new();
        let mut wanted = ids.to_vec();
        wanted.retain(|&id| self.way != Way::Recipe || self.filter.may_hold(id));
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let mut missed = look_up(cache, &wanted, &mut answers);
            match self.way {
                Way::Seawall => break,
                Way::CacheAside => {
                    self.load(cache, &missed, &mut answers);
                    break;
                }
                Way::Recipe => missed = self.load_under_locks(cache, &missed, &mut answers),
            }
            if missed.is_empty() || Instant::now() > deadline {
                answers.extend(missed.into_iter().map(|id| (id, Answer::Failed)));
                break;
            }
            sleep(Duration::from_millis(10));
            wanted = missed;
        }
        ids.iter().map(|id| answers.get(id).copied().unwrap_or(Answer::Absent)).collect()
    }

    /// Fills the cache in bulk, as a warm-up script would.
    pub fn warm(&self, cache: &mut Client, ids: &[u64]) {
        if self.way == Way::Seawall {
            assert!(self.read(cache, ids).iter().all(|answer| *answer == Answer::Row));
        } else {
            let row = |id| format!(r#"{{"id":{id},"name":"user {id}"}}"#);
            cache.pipeline(
                ids.iter().map(|&id| self.set(id, row(id), self.lifetime.as_millis() as u64)),
            );
        }
    }

    /// Gives the ids whose locks others hold.
    fn load_under_locks(
        &self,
        cache: &mut Client,
        ids: &[u64],
        answers: &mut HashMap<u64, Answer>,
    ) -> Vec<u64> {
        let lock = |id| ["SET", &format!("lock:{id}"), "1", "NX", "PX", "5000"].map(str::to_owned);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (&id, reply) in ids.iter().zip(cache.pipeline(ids.iter().map(lock))) {
            if reply.is_nil() { &mut theirs } else { &mut ours }.push(id);
        }
        // The last holder may have filled the key since we missed it.
        let missing = look_up(cache, &ours, answers);
        self.load(cache, &missing, answers);
        cache.pipeline(ours.iter().map(|id| ["DEL".to_owned(), format!("lock:{id}")]));
        theirs
    }

    fn load(&self, cache: &mut Client, ids: &[u64], answers: &mut HashMap<u64, Answer>) {
        if ids.is_empty() {
            return;
        }
        let Some(rows) = self.pool.as_ref().and_then(|pool| pool.query(ids)) else {
            return answers.extend(ids.iter().map(|&id| (id, Answer::Failed)));
        };
        let mut writes = Vec::new();
        for (&id, row) in ids.iter().zip(rows) {
            answers.insert(id, if row.is_some() { Answer::Row } else { Answer::Absent });
            match row {
                Some(row) => writes.push(self.set(id, row, self.lifetime.as_millis() as u64)),
                None if self.way == Way::Recipe => {
                    writes.push(self.set(id, String::new(), NULL_MS))
                }
                None => {}
            }
        }
        cache.pipeline(writes);
    }

    fn set(&self, id: u64, value: String, lifetime_ms: u64) -> [String; 5] {
        let jitter = if self.way == Way::Recipe { JITTER * fastrand::f64() } else { 0.0 };
        let lifetime_ms = (lifetime_ms as f64 * (1.0 - jitter)).ceil();
        ["SET".into(), format!("user:{id}"), value, "PX".into(), lifetime_ms.to_string()]
    }
}

/// Notes what the cache knows, and gives the ids for which it says nil.
fn look_up(cache: &mut Client, ids: &[u64], answers: &mut HashMap<u64, Answer>) -> Vec<u64> {
    let replies = cache.pipeline(ids.iter().map(|id| ["GET".to_owned(), format!("user:{id}")]));
    let answer = |reply: &Value| match reply {
        _ if reply.is_error("") => Answer::Failed,
        _ if *reply == "" => Answer::Absent,
        _ => Answer::Row,
    };
    let mut missed = Vec::new();
    for (&id, reply) in ids.iter().zip(replies) {
        if reply.is_nil() {
            missed.push(id);
        } else {
            answers.insert(id, answer(&reply));
        }
    }
    missed
}

struct Pool {
    idle: parking_lot::Mutex<Vec<(tokio_postgres::Client, Statement)>>,
    turns: Semaphore,
    runtime: Runtime,
}

impl Pool {
    fn connect(database: &Database, query: &str) -> Self {
        let runtime = Runtime::new().expect("a runtime");
        let mut config = tokio_postgres::Config::new();
        config.host("127.0.0.1").port(database.port).user("app").password(PASSWORD).dbname("shop");
        let idle = runtime.block_on(join_all((0..CONNECTIONS).map(|_| async {
            let (client, socket) = config.connect(NoTls).await.expect("a connection");
            tokio::spawn(socket);
            let statement = client.prepare(query).await.expect("a valid query");
            (client, statement)
        })));
        Self { idle: idle.into(), turns: Semaphore::new(CONNECTIONS), runtime }
    }

    /// One query for each id. `None` if one fails, or no connection is free in time.
    fn query(&self, ids: &[u64]) -> Option<Vec<Option<String>>> {
        self.runtime.block_on(async {
            let _turn = tokio::time::timeout(TIMEOUT, self.turns.acquire()).await.ok()?.ok()?;
            let (client, statement) = self.idle.lock().pop().expect("one for each turn");
            let query = async |&id| client.query_opt(&statement, &[&(id as i64)]).await;
            let rows = join_all(ids.iter().map(query)).await;
            self.idle.lock().push((client, statement));
            rows.into_iter().map(|row| Some(row.ok()?.map(|row| row.get(0)))).collect()
        })
    }
}

/// A classic Bloom filter in the application's memory, sized for 0.1% false positives.
struct Bloom(Vec<bool>);

impl Bloom {
    fn of(rows: u64) -> Self {
        let mut filter = Self(vec![false; (rows as f64 * 14.378).ceil() as usize]);
        for id in 1..=rows {
            filter.places(id).for_each(|place| filter.0[place] = true);
        }
        filter
    }

    fn may_hold(&self, id: u64) -> bool {
        self.places(id).all(|place| self.0[place])
    }

    fn places(&self, id: u64) -> impl Iterator<Item = usize> + use<> {
        let (hash, size) = (xxh3_128(&id.to_le_bytes()), self.0.len() as u64);
        let (start, step) = (hash as u64, (hash >> 64) as u64);
        (0..10).map(move |n| (start.wrapping_add(step.wrapping_mul(n)) % size) as usize)
    }
}
