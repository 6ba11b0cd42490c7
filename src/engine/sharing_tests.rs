//! No transaction keeps the others out: not by haste, by bulk or by a panic.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use futures_util::FutureExt;

use super::{
    Engine, Event, Intent, LogReader, Mode, Options, Passage, Ttl, Tx, TxError, Waits,
    open::new_manifest,
};
use crate::{
    base::Clock,
    keyspace::Db,
    store::{Effect, effects},
    value::Hash,
};

/// An engine without threads, and its clock.
fn engine() -> (Engine, Arc<AtomicU64>) {
    let now = Arc::new(AtomicU64::new(1000));
    let options = Options { databases: 1, clock: Clock::Manual(now.clone()), ..Options::default() };
    (Engine::empty(&options, &new_manifest(1, 1).unwrap(), 1 << 30), now)
}

fn attempt<R>(engine: &Engine, body: impl FnOnce(&mut Tx<'_>) -> Result<R, TxError>) -> Option<R> {
    match body(&mut Tx::new(engine, Db::FIRST, &mut Waits::default())) {
        Err(TxError::Wait) => None,
        outcome => Some(outcome.unwrap()),
    }
}

fn exists(tx: &mut Tx<'_>) -> Result<bool, TxError> {
    tx.begin(Intent::Read, &[b"k"]).and_then(|()| tx.exists(b"k"))
}

#[test]
fn who_waited_at_the_gate_goes_before_the_next_exclusive_transaction() {
    let (engine, now) = engine();
    let can_close = || attempt(&engine, |tx| tx.exclusive()).is_some();
    let queued = || {
        let mut read = Box::pin(engine.run_in_background(Db::FIRST, exists));
        attempt(&engine, |tx| {
            tx.exclusive().map(|()| assert!((&mut read).now_or_never().is_none()))
        });
        assert!(!can_close());
        read
    };
    assert!(queued().now_or_never().is_some() && can_close());

    drop(queued());
    assert!(can_close(), "a cancelled wait holds nobody up");

    let never_polled_again = queued();
    now.fetch_add(1000, SeqCst);
    assert!(can_close());
    drop(never_polled_again);
}

#[test]
fn a_wait_for_one_exclusive_transaction_ends_although_another_follows() {
    let (engine, _) = engine();
    let mut settled = pin!(engine.await_durable_pushes());
    assert!(engine.shards.gate.try_close() && (&mut settled).now_or_never().is_none());
    engine.shards.gate.open();
    assert!(engine.shards.gate.try_close() && settled.now_or_never().is_some());
}

#[test]
fn a_mass_of_fields_expires_in_steps_and_none_is_seen_meanwhile() {
    let (engine, now) = engine();
    attempt(&engine, |tx| {
        tx.begin(Intent::Grow, &[b"k"])?;
        tx.upsert(b"k", Event::SILENT, |hash: &mut Hash, patch| {
            for field in 0..=10_000u32 {
                hash.set(&field.to_le_bytes(), b"v", patch);
                hash.set_deadline(
                    &field.to_le_bytes(),
                    Some(if field == 0 { 9000 } else { 2000 }),
                    patch,
                );
            }
        })
    });
    now.store(3000, SeqCst);
    let length = |tx: &mut Tx<'_>| {
        tx.begin(Intent::Read, &[b"k"]).and_then(|()| Ok(tx.read(b"k")?.map(Hash::len)))
    };
    let answers: Vec<_> = (0..10).map(|_| attempt(&engine, length)).collect();
    assert_eq!(answers, [&[None; 9][..], &[Some(Some(1))]].concat());
}

#[test]
fn a_panic_in_a_nested_command_opens_the_gate_and_logs_what_had_changed() {
    let (engine, _) = engine();
    engine.role.set_mode(Mode::FEEDING, true);
    let broken = |tx: &mut Tx<'_>| {
        tx.exclusive()?;
        tx.nest(|tx| -> Result<(), TxError> {
            tx.begin(Intent::Grow, &[b"k"])?;
            tx.put_string(b"k", b"v", Ttl::Clear, Event::SET)?;
            panic!("a bug")
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(|| attempt(&engine, broken))).is_err());
    let mut logged = 0;
    let count = |passage: Passage<'_>| {
        if let Passage::Effects(encoded) = passage {
            logged +=
                effects(encoded).filter(|it| matches!(it, Ok((_, Effect::Key { .. })))).count();
        }
        Ok(())
    };
    LogReader::new(Default::default()).read(&engine, count).unwrap();
    assert_eq!((attempt(&engine, exists), logged), (Some(true), 1));
}
