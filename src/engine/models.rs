//! loom models of the engine's races. Each runs production code on two shards, with no threads of
//! the engine's own: the model's threads play the reader, the checkpointer and the clients.

use std::{sync::Arc, time::Duration};

use loom::{future::block_on, thread};

use super::{
    Engine, Event, Fill, FillOptions, Intent, LEASE_MILLIS, Lease, Leased, Limits, Options, Ttl,
    Tx, TxError, Waits,
    open::new_manifest,
    shield::{ActiveNamespace, Epochs, FilterState},
};
use crate::{
    base::{Clock, KeyHasher},
    bloom::CountingFilter,
    flight::Outcome,
    keyspace::{Body, Db, DbShard, Entry, Meta},
    namespace::Namespace,
    source::Change,
    sync::Mutex,
};

const KEY: &[u8] = b"key";
/// loom's default is too small for an unoptimised transaction.
const STACK_WORDS: usize = 1 << 16;

pub(super) fn spawn<T: Send + 'static, R: Send + 'static>(
    shared: &Arc<T>,
    work: impl FnOnce(&T) -> R + Send + 'static,
) -> thread::JoinHandle<R>
where
    Arc<T>: Send,
{
    let shared = shared.clone();
    thread::Builder::new().stack_size(STACK_WORDS).spawn(move || work(&shared)).unwrap()
}

pub(super) fn model(body: impl Fn() + Send + Sync + 'static) {
    let body = Arc::new(body);
    loom::model(move || spawn(&body, |body| body()).join().unwrap());
}

/// Its database shards behave as if there were a store, and it has room for nothing that is saved.
pub(super) fn engine() -> (Arc<Engine>, impl Fn(u64)) {
    let now = Arc::new(std::sync::atomic::AtomicU64::new(1_000_000));
    let options = Options {
        folder: Some("unused".into()),
        databases: 1,
        limits: Limits::default(),
        clock: Clock::Manual(now.clone()),
        ..Options::default()
    };
    let mut manifest = new_manifest(1, 1).unwrap();
    manifest.hasher = KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8));
    let pass = move |millis| _ = now.fetch_add(millis, std::sync::atomic::Ordering::SeqCst);
    (Arc::new(Engine::empty(&options, &manifest, 1 << 30)), pass)
}

pub(super) fn on_keys<R>(
    engine: &Engine,
    intent: Intent,
    keys: &[&[u8]],
    mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
) -> R {
    engine.run_blocking(Db::FIRST, |tx| tx.begin(intent, keys).and_then(|()| body(tx))).unwrap()
}

pub(super) fn set(engine: &Engine, key: &[u8], value: &[u8]) {
    on_keys(engine, Intent::Write, &[key], |tx| tx.put_string(key, value, Ttl::Clear, Event::SET));
}

fn in_db_shard<R>(engine: &Engine, work: impl FnOnce(&mut DbShard) -> R) -> R {
    work(&mut engine.shards.of(engine.hash(KEY)).lock().db_shards[Db::FIRST.index()])
}

fn in_memory(engine: &Engine) -> Option<Vec<u8>> {
    in_db_shard(engine, |db_shard| {
        Some(db_shard.entry(db_shard.find(engine.hash(KEY), KEY)?).text()?.to_vec())
    })
}

/// Runs `change` against the completion of a read from the store, and returns what memory then has.
fn race_with_load(change: fn(&Engine)) -> Option<Vec<u8>> {
    let (engine, _) = engine();
    in_db_shard(&engine, |db_shard| db_shard.counts.keys = 1);
    let mut waits = Waits::default();
    let mut tx = Tx::new(&engine, Db::FIRST, &mut waits);
    assert!(matches!(
        tx.begin(Intent::Read, &[KEY]).and_then(|()| tx.exists(KEY)),
        Err(TxError::Wait)
    ));
    drop(tx);
    let reader = spawn(&engine, |engine| {
        let read = engine.cold_reads.receiver.try_recv().unwrap();
        engine.complete_cold_read(
            read,
            Ok(Some(Entry::new(KEY, Body::Text(b"old"), Meta::default()))),
        );
    });
    let writer = spawn(&engine, change);
    block_on(engine.wait(&mut waits));
    [reader, writer].into_iter().for_each(|thread| thread.join().unwrap());
    in_memory(&engine)
}

#[test]
fn loom_a_write_beats_a_load() {
    model(|| assert_eq!(race_with_load(|engine| set(engine, KEY, b"new")).unwrap(), b"new"));
}

#[test]
fn loom_a_delete_beats_a_load() {
    let delete = |engine: &Engine| {
        _ = on_keys(engine, Intent::Write, &[KEY], |tx| tx.delete(KEY, Event::DEL))
    };
    model(move || assert_ne!(race_with_load(delete).unwrap_or_default(), b"old"));
}

fn lease_get(engine: &Engine) -> Leased {
    on_keys(engine, Intent::Read, &[KEY], |tx| tx.shield().lease_get(KEY, LEASE_MILLIS, |_| ())).0
}

fn fill(engine: &Engine, lease: &Lease, value: &[u8]) -> bool {
    let own = FillOptions { fresh_for: Some(Duration::ZERO), ..FillOptions::default() };
    on_keys(engine, Intent::Write, &[KEY], |tx| {
        tx.shield().fill(KEY, lease.token, Fill::Value(value), own)
    })
}

#[test]
fn loom_a_loader_that_is_cancelled_or_panics_strands_nobody() {
    model(|| {
        let (engine, _) = engine();
        let Leased::Miss(lease) = lease_get(&engine) else { panic!("the first caller loads") };
        let caller = |engine: &Engine| loop {
            match lease_get(engine) {
                Leased::Pending(flight, _) => match block_on(flight.completed()) {
                    Outcome::Failed(_) => {}
                    _ => break None,
                },
                Leased::Miss(lease) => break Some(fill(engine, &lease, b"second try")),
                _ => break None,
            }
        };
        let callers = [spawn(&engine, caller), spawn(&engine, caller)];
        // Cancelling a task and unwinding from a panic both come down to this.
        drop(lease);
        let fills: Vec<bool> =
            callers.into_iter().filter_map(|caller| caller.join().unwrap()).collect();
        assert_eq!(fills, [true]);
    });
}

#[test]
fn loom_a_write_beats_a_refresh() {
    model(|| {
        let (engine, pass) = engine();
        let Leased::Miss(lease) = lease_get(&engine) else { panic!("the first caller loads") };
        assert!(fill(&engine, &lease, b"first"));
        drop(lease);
        pass(1);
        let refresher = spawn(&engine, |engine| {
            if let Leased::Stale(Some(lease)) = lease_get(engine) {
                fill(engine, &lease, b"refreshed");
            }
        });
        set(&engine, KEY, b"written");
        refresher.join().unwrap();
        assert_eq!(in_memory(&engine).unwrap(), b"written");
    });
}

#[test]
fn loom_a_rebuild_denies_no_row_whatever_the_feed_does_meanwhile() {
    const STAYS: u64 = 1;
    /// A deleted row that shares all its counters with the one that stays.
    const DELETED: u64 = STAYS;
    const INSERTED: u64 = 2;
    let filter_of = |hashes: &[u64]| {
        let mut filter = CountingFilter::new(64, 0.001);
        hashes.iter().for_each(|&hash| filter.add(hash));
        filter
    };
    let start = tokio::time::Instant::now();
    let second = move |number| start + Duration::from_secs(number);
    model(move || {
        let (policy, stop) = (Arc::new(Namespace::new("a:")), Default::default());
        let namespace =
            Arc::new(ActiveNamespace::new(policy, Db::FIRST, None, Epochs::default(), stop));
        let mut state = FilterState::new(namespace.clone());
        state.begin_scan();
        assert!(state.finish_scan(filter_of(&[STAYS, DELETED]), true, second(1)));
        state.on_heartbeat(second(2));
        // One task applies the feed's messages and the ends of scans, in whatever order they come.
        let shared = Arc::new((Mutex::new(state), Mutex::new(vec![STAYS])));
        let feed = spawn(&shared, move |(state, table)| {
            state.lock().on_heartbeat(second(3));
            state.lock().on_change(Change::Deleted, DELETED);
            table.lock().push(INSERTED);
            state.lock().on_change(Change::Inserted, INSERTED);
        });
        let (state, table) = &*shared;
        state.lock().begin_scan();
        let scanned = filter_of(&table.lock());
        assert!(state.lock().finish_scan(scanned, true, second(4)));
        feed.join().unwrap();
        assert_eq!(
            [STAYS, INSERTED].map(|hash| namespace.filter.may_contain(hash, false)),
            [Some(true); 2]
        );
    });
}

/// Two keys in different shards, with one unit each.
pub(super) fn two_accounts(engine: &Engine) -> [&'static [u8]; 2] {
    let shard = |key: &[u8]| engine.shards.layout.shard(engine.hash(key));
    let other =
        [b"a", b"b", b"c", b"d", b"e", b"f"].into_iter().find(|key| shard(*key) != shard(KEY));
    let accounts = [KEY, other.unwrap()];
    accounts.iter().for_each(|key| set(engine, key, &[1]));
    accounts
}

fn add(tx: &mut Tx<'_>, key: &[u8], amount: i8) -> Result<(), TxError> {
    let balance = tx.string(key)?.unwrap()[0].wrapping_add_signed(amount);
    tx.put_string(key, &[balance], Ttl::Clear, Event::SET)
}

pub(super) fn transfer(engine: &Engine, [from, to]: [&[u8]; 2]) {
    on_keys(engine, Intent::Write, &[from, to], |tx| {
        add(tx, from, -1).and_then(|()| add(tx, to, 1))
    });
}

fn balances(engine: &Engine, accounts: [&[u8]; 2]) -> [u8; 2] {
    on_keys(engine, Intent::Read, &accounts, |tx| {
        Ok(accounts.map(|key| tx.string(key).unwrap().unwrap()[0]))
    })
}

#[test]
fn loom_opposed_two_key_commands_neither_deadlock_nor_interleave() {
    model(|| {
        let (engine, _) = engine();
        let [first, second] = two_accounts(&engine);
        let opposed = spawn(&engine, move |engine| transfer(engine, [second, first]));
        transfer(&engine, [first, second]);
        opposed.join().unwrap();
        assert_eq!(balances(&engine, [first, second]), [1, 1]);
    });
}

#[test]
fn loom_an_exclusive_transaction_is_atomic_over_keys_that_it_never_declared() {
    model(|| {
        let (engine, _) = engine();
        let accounts = two_accounts(&engine);
        let script = spawn(&engine, move |engine| {
            let transfer = |tx: &mut Tx<'_>| {
                tx.exclusive()?;
                tx.nest(|tx| {
                    [(accounts[1], -1), (accounts[0], 1)].into_iter().try_for_each(
                        |(key, amount)| {
                            tx.begin(Intent::Write, &[key])
                                .and_then(|()| add(tx, key, amount))
                                .map(|()| tx.finish())
                        },
                    )
                })
            };
            engine.run_blocking(Db::FIRST, transfer).unwrap();
        });
        assert!(matches!(balances(&engine, accounts), [1, 1] | [2, 0]));
        script.join().unwrap();
    });
}

#[test]
fn loom_a_watched_change_is_seen_by_the_transaction_that_follows_it() {
    struct Flag(crate::sync::AtomicBool);
    impl super::Watcher for Flag {
        fn changed(&self, _: &super::Notice<'_>) {
            self.0.store(true, crate::sync::Ordering::Relaxed);
        }
    }
    model(|| {
        let (engine, _) = engine();
        let flag = Arc::new(Flag(Default::default()));
        on_keys(&engine, Intent::Read, &[KEY], |tx| {
            tx.watch(KEY, flag.clone());
            Ok(())
        });
        let writer = spawn(&engine, |engine| set(engine, KEY, b"changed"));
        let exec = |tx: &mut Tx<'_>| {
            tx.exclusive()?;
            tx.await_writers_of(KEY);
            Ok((flag.0.load(crate::sync::Ordering::Relaxed), tx.exists(KEY)?))
        };
        let (aborts, sees_change) = engine.run_blocking(Db::FIRST, exec).unwrap();
        assert_eq!(aborts, sees_change);
        writer.join().unwrap();
    });
}
