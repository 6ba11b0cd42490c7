//! loom models of the journal and of snapshots against writers. They run production code on two
//! shards and a real journal file, with none of the engine's own threads.

use std::sync::Arc;

use loom::future::block_on;
use tempfile::TempDir;

use super::{
    Engine, Event, Fsync, Intent, Limits, Options, Ttl, Tx,
    models::{model, on_keys, set, spawn, transfer, two_accounts},
    open::new_manifest,
    storage::Storage,
};
use crate::{
    base::{Clock, ErrorKind, KeyHasher},
    keyspace::{Db, Entry},
    store::{Effect, Folder, Journal, KeyChange, Manifest, Records},
};

const KEY: &[u8] = b"key";

struct Node {
    engine: Engine,
    manifest: Manifest,
    _dir: Option<TempDir>,
}

/// With `fsync` it has a journal. It never has sled, which no model reads.
fn node(fsync: Option<Fsync>) -> Arc<Node> {
    let dir = fsync.map(|_| TempDir::new().unwrap());
    let options = Options {
        folder: dir.as_ref().map(|dir| dir.path().to_owned()),
        databases: 1,
        limits: Limits { fsync: fsync.unwrap_or(Fsync::Never), ..Limits::default() },
        clock: Clock::Manual(Arc::new(1_000_000.into())),
        ..Options::default()
    };
    let mut manifest = new_manifest(1, 1).unwrap();
    manifest.hasher = KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8));
    let mut engine = Engine::empty(&options, &manifest, 1 << 30);
    engine.storage = options.folder.map(|path| {
        let folder = Arc::new(Folder::lock(&path).unwrap());
        let journal = Journal::recover(folder.clone(), &manifest, |_| Ok(())).unwrap();
        // sled is not created for a store that claims to have been opened before.
        let reopened = Manifest { openings: 1, ..manifest.clone() };
        let records = Records::open_despite_damage(folder.clone(), &reopened);
        Storage::new(folder, journal, records, 0)
    });
    // Otherwise the writers would do it, under locks that loom does not know.
    engine.review_disk();
    Arc::new(Node { engine, manifest, _dir: dir })
}

impl Node {
    /// The values that a recovery would replay if the process died now, in order.
    fn journalled(&self) -> Vec<Vec<u8>> {
        let (folder, mut values) = (&self.engine.storage.as_ref().unwrap().folder, Vec::new());
        let ending = Journal::read(folder, &self.manifest, |effects| {
            values.extend(effects.iter().filter_map(|(_, effect)| match effect {
                Effect::Key { change: KeyChange::Put { value, .. }, .. } => Some(value.to_vec()),
                _ => None,
            }));
            Ok(())
        });
        assert!(!ending.unwrap().is_torn());
        values
    }

    /// What a client's `SET` does, up to its reply.
    fn set_and_reply(&self, value: &[u8]) -> Result<(), crate::base::Error> {
        let write = |tx: &mut Tx<'_>| {
            tx.begin(Intent::Write, &[KEY])?;
            tx.put_string(KEY, value, Ttl::Clear, Event::SET)
        };
        self.engine.run_blocking(Db::FIRST, write)?;
        block_on(self.engine.await_durable())
    }

    fn get(&self) -> Option<Vec<u8>> {
        on_keys(&self.engine, Intent::Read, &[KEY], |tx| Ok(tx.string(KEY)?.map(<[u8]>::to_vec)))
    }
}

#[test]
fn loom_writers_are_answered_only_once_journalled_and_in_the_order_of_memory() {
    model(|| {
        let node = node(Some(Fsync::Never));
        let write = |node: &Node, value: &[u8]| {
            node.set_and_reply(value).unwrap();
            assert!(node.journalled().contains(&value.to_vec()));
        };
        let other = spawn(&node, move |node| write(node, b"one"));
        write(&node, b"two");
        other.join().unwrap();
        assert_eq!(node.journalled().pop(), node.get());
    });
}

#[test]
fn loom_a_reader_is_shown_nothing_that_the_journal_lacks() {
    model(|| {
        let node = node(Some(Fsync::Never));
        let writer = spawn(&node, |node| set(&node.engine, KEY, b"unanswered"));
        let seen = node.get();
        block_on(node.engine.await_durable()).unwrap();
        assert!(seen.is_none_or(|value| node.journalled() == [value]));
        writer.join().unwrap();
    });
}

#[test]
fn loom_a_write_during_close_is_synced_or_refused_and_never_left_waiting() {
    model(|| {
        let node = node(Some(Fsync::Always));
        let writer = spawn(&node, |node| node.set_and_reply(b"late"));
        node.engine.close().unwrap();
        let (outcome, journalled) = (writer.join().unwrap(), node.journalled());
        let (appended, synced) = node.engine.journal_positions().unwrap();
        assert_eq!(appended, synced);
        match outcome {
            Ok(()) => assert_eq!(journalled, [b"late"]),
            Err(error) => assert_eq!((error.kind(), journalled.len()), (ErrorKind::Closed, 0)),
        }
    });
}

/// The balances in a snapshot of two accounts that is taken and read while `change` runs.
fn snapshot_against(change: fn(&Engine, [&[u8]; 2])) -> Vec<u8> {
    let node = node(None);
    let (engine, mut balances) = (&node.engine, Vec::new());
    let accounts = two_accounts(engine);
    let writer = spawn(&node, move |node| change(&node.engine, accounts));
    let encode = |entry: &Entry, out: &mut Vec<u8>, _: &mut dyn FnMut(&mut Vec<u8>)| {
        out.extend(entry.text().unwrap());
        Ok(())
    };
    let snapshot = engine
        .run_blocking(Db::FIRST, |tx| tx.snapshot(Box::new(tempfile::tempfile), None, encode));
    let snapshot = snapshot.unwrap();
    snapshot.scan(engine);
    writer.join().unwrap();
    let gather = |_, images: &[u8]| {
        balances.extend(images);
        Ok(())
    };
    snapshot.drain(gather).unwrap();
    balances.sort_unstable();
    balances
}

#[test]
fn loom_a_snapshot_has_each_key_once_and_no_half_of_a_transaction() {
    model(|| assert!(matches!(snapshot_against(transfer)[..], [1, 1] | [0, 2])));
}

#[test]
fn loom_a_snapshot_has_all_of_a_flushed_database_or_none() {
    let flush = |engine: &Engine, _: [&[u8]; 2]| {
        engine.run_blocking(Db::FIRST, |tx| tx.flush(&[Db::FIRST])).unwrap();
    };
    model(move || assert!(matches!(snapshot_against(flush)[..], [1, 1] | [])));
}
