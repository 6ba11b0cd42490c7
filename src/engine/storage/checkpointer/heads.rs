//! Saves paged values, and gives back the space of their dead nodes.
//!
//! A checkpoint clones a changed value under its lock, writes the clone's unsaved nodes with no lock
//! held, and stores only its head. The log of pages is cleaned from its start: once it is mostly
//! dead, the live nodes of its oldest files are made unsaved, and so move to its end.
//!
//! A file is deleted after a checkpoint if nothing needed it before that checkpoint began. Then
//! neither a stored head refers to it, nor one in the journal that a recovery would replay.

use std::{
    ops::ControlFlow,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::Checkpointer;
use crate::{
    base::{Error, Throttle},
    engine::{Engine, Tx, TxError, storage::pager::Pager},
    keyspace::{Db, DbId, Entry, State, Unsaved},
    store::{Folder, Holding, PageOwners, Volume},
    value::{
        Value,
        paging::{Address, Pin, Sweep, fault},
    },
};

/// The log is cleaned when it is this many times its live bytes, plus the slack.
const MAX_LOG_PER_LIVE_BYTE: f64 = 2.0;
const CLEANED_LOG_PER_LIVE_BYTE: f64 = 1.5;
/// Both, when the disk could not take the live bytes again.
const THRIFTY_LOG_PER_LIVE_BYTE: f64 = 1.25;
const LOG_SLACK_BYTES: u64 = 8 << 20;
/// A checkpoint is due when the log has grown by half of its live bytes, and by at least this.
const MIN_GROWTH_BYTES: u64 = 64 << 20;
/// The log is synced after so much, so that no sync has much to do.
const MAX_UNSYNCED_BYTES: u64 = 32 << 20;
/// So much is moved under one hold of a shard's lock.
const MOVE_STEP_BYTES: usize = 128 << 10;
const MOVE_TIME: Duration = Duration::from_millis(200);
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

type Name = (DbId, Box<[u8]>);

pub(super) struct Heads {
    pager: Arc<Pager>,
    /// `None` until they have been read, or found again.
    owners: Option<PageOwners>,
    /// The owners name a key that their file lacks.
    is_file_behind: bool,
    /// What the owners will say once sled is synced, in order.
    changes: Vec<(Name, Option<Holding>)>,
    failure: Option<Error>,
    /// What was needed when the current checkpoint began, and the log's appended bytes then.
    floor: Address,
    appended_at_opening: u64,
    /// The keys whose nodes before `horizon` are yet to move, and which tree of the last one.
    movers: Vec<Name>,
    mover_tree: usize,
    horizon: Address,
    /// The log's appended bytes at the last sync.
    appended_at_sync: u64,
    next_review: Instant,
    /// Of all keys that the store has.
    live_bytes: u64,
}

/// A changed value as of its shard's moment.
pub(super) struct Frozen {
    db_id: DbId,
    hash: u64,
    entry: Entry,
    /// Those of the original, and the log's end at that moment.
    pins: Vec<Pin>,
    end: Address,
}

impl Heads {
    pub(super) fn new(pager: Arc<Pager>) -> Self {
        Self {
            pager,
            owners: None,
            is_file_behind: false,
            changes: Vec::new(),
            failure: None,
            floor: 0,
            appended_at_opening: 0,
            movers: Vec::new(),
            mover_tree: 0,
            horizon: 0,
            appended_at_sync: 0,
            next_review: Instant::now(),
            live_bytes: 0,
        }
    }

    pub(super) fn add_to(&self, volume: &mut Volume, current: &[DbId]) {
        volume.live_bytes += self.bytes_in(current);
        volume.file_bytes += self.file_bytes();
        // The log shrinks once it is that much dead.
        volume.capacity_bytes += (self.file_bytes() as f64 / THRIFTY_LOG_PER_LIVE_BYTE) as u64;
    }

    fn bytes_in(&self, db_ids: &[DbId]) -> u64 {
        let holdings = self.owners.iter().flat_map(PageOwners::iter);
        holdings.filter(|(db_id, ..)| db_ids.contains(db_id)).map(|(.., it)| it.bytes).sum()
    }

    fn file_bytes(&self) -> u64 {
        self.pager.log.bytes()
    }

    /// What a stored key takes beyond its record.
    pub(super) fn bytes_of(&self, db_id: DbId, key: &[u8]) -> u64 {
        self.owners.as_ref().and_then(|it| it.get(db_id, key)).map_or(0, |holding| holding.bytes)
    }

    fn needed_from(&self) -> Address {
        let Some(owners) = &self.owners else { return 0 };
        owners.iter().map(|(.., holding)| holding.oldest).fold(self.pager.lowest_pin(), u64::min)
    }

    /// Sees each entry that is being saved, under its lock. One that it returns is to be saved
    /// through [`write`](Self::write) instead.
    #[inline]
    pub(super) fn freeze(
        &mut self,
        db_id: DbId,
        hash: u64,
        entry: &Entry,
        unsaved: &Unsaved<'_>,
    ) -> Option<Frozen> {
        let Some(mut clone) = entry.clone_if_paged() else {
            let was_paged = self.owners.as_ref()?.get(db_id, entry.key()).is_some();
            if was_paged && !matches!(unsaved, Unsaved::Patches(_)) {
                self.changes.push(((db_id, entry.key().into()), None));
            }
            return None;
        };
        clone.state_mut().set(State::NEW, entry.is(State::NEW));
        let pins = entry.object()?.trees().filter_map(|tree| tree.pin().cloned()).collect();
        Some(Frozen { db_id, hash, entry: clone, pins, end: self.pager.log.end() })
    }

    /// Writes the value's nodes, and shows `push` the entry whose encoding is now only a head. A
    /// failure is left for [`prepare`](Self::prepare).
    pub(super) fn write(
        &mut self,
        engine: &Engine,
        frozen: Frozen,
        push: impl FnOnce(u64, &Entry),
    ) {
        let Frozen { db_id, hash, mut entry, pins, end } = frozen;
        let value = entry.object_mut().expect("only objects are paged");
        let saved = value.trees_mut().try_for_each(|tree| tree.save());
        if let Err(error) = saved {
            if let Some(db_shard) = engine.shards.of(hash).lock().db_shard_named(db_id) {
                db_shard.mark_unsaved(hash, entry.key());
            }
            self.failure = Some(error);
            return;
        }
        value.trees_mut().for_each(|tree| tree.seal());
        let holding = holding_of(value);
        pins.iter().for_each(|pin| _ = pin.fetch_max(holding.oldest.min(end), Relaxed));
        if let Some(owners) = &mut self.owners
            && owners.get(db_id, entry.key()).is_none_or(|old| old.oldest > holding.oldest)
        {
            owners.set(db_id, entry.key().into(), Some(holding));
            self.is_file_behind = true;
        }
        self.changes.push(((db_id, entry.key().into()), Some(holding)));
        push(hash, &entry);
    }

    /// Comes before sled is given any head.
    pub(super) fn prepare(&mut self, folder: &Folder) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.sync()?;
        self.write_owners(folder)
    }

    fn sync(&mut self) -> Result<(), Error> {
        self.appended_at_sync = self.pager.log.appended_bytes();
        self.pager.log.sync()
    }

    fn write_owners(&mut self, folder: &Folder) -> Result<(), Error> {
        if let Some(owners) = self.owners.as_mut().filter(|_| self.is_file_behind) {
            owners.end = self.pager.log.end();
            owners.write(folder)?;
            self.is_file_behind = false;
        }
        Ok(())
    }

    fn dead_file_bytes(&self) -> u64 {
        let floor = self.needed_from();
        self.pager.log.files().iter().filter(|(end, _)| *end <= floor).map(|file| file.1).sum()
    }

    /// Chooses the files to empty, if the log is mostly dead.
    fn plan_moves(&mut self, is_thrifty: bool) {
        let (Some(owners), true) = (&self.owners, self.movers.is_empty()) else { return };
        let times_live = |factor: f64| (self.live_bytes as f64 * factor) as u64;
        let (most, target) = match is_thrifty {
            true => (times_live(THRIFTY_LOG_PER_LIVE_BYTE), times_live(THRIFTY_LOG_PER_LIVE_BYTE)),
            false => (times_live(MAX_LOG_PER_LIVE_BYTE), times_live(CLEANED_LOG_PER_LIVE_BYTE)),
        };
        let (mut bytes, floor) = (self.file_bytes() - self.dead_file_bytes(), self.needed_from());
        if bytes <= most + LOG_SLACK_BYTES {
            return;
        }
        for (end, file_bytes) in self.pager.log.files().into_iter().filter(|file| file.0 > floor) {
            (self.horizon, bytes) = (end, bytes.saturating_sub(file_bytes));
            if bytes <= target {
                break;
            }
        }
        let old = owners.iter().filter(|(.., holding)| holding.oldest < self.horizon);
        self.movers = old.map(|(db_id, key, _)| (db_id, key.into())).collect();
    }
}

fn holding_of(value: &Value) -> Holding {
    let oldest = value.trees().map(|tree| tree.oldest()).min().unwrap_or(Address::MAX);
    Holding { oldest, bytes: value.trees().map(|tree| tree.bytes()).sum() }
}

impl Checkpointer<'_> {
    /// Comes before a checkpoint picks its moment.
    pub(super) fn open_heads(&mut self) -> Result<(), Error> {
        self.load_owners()?;
        self.heads.floor = self.heads.needed_from();
        self.heads.appended_at_opening = self.heads.pager.log.appended_bytes();
        self.heads.pager.failure.lock().take();
        Ok(())
    }

    /// Follows the checkpoint's manifest.
    pub(super) fn commit_heads(&mut self, needed: &[DbId]) -> Result<(), Error> {
        let (current, spare_bytes) = (self.current_db_ids(), self.plan().spare_bytes);
        let heads = &mut self.heads;
        let Some(owners) = &mut heads.owners else { return Ok(()) };
        let databases = owners.keys.len();
        owners.keys.retain(|db_id, _| needed.contains(db_id));
        heads.is_file_behind |= !heads.changes.is_empty() || owners.keys.len() < databases;
        for ((db_id, key), holding) in heads.changes.drain(..) {
            owners.set(db_id, key, holding);
        }
        heads.live_bytes = heads.bytes_in(&current);
        heads.write_owners(&self.storage.folder)?;
        heads.pager.checkpointed_bytes.store(heads.appended_at_opening, Relaxed);
        heads.pager.log.trim(heads.floor)?;
        heads.plan_moves(spare_bytes < heads.live_bytes);
        self.engine.tidy_clock(&heads.pager);
        Ok(())
    }

    /// Does a little for the log of pages, and says whether more is due.
    pub(super) fn tend_pages(&mut self) -> Result<bool, Error> {
        self.load_owners()?;
        let (started, mut throttle) = (Instant::now(), Throttle::new());
        let was_moving = !self.heads.movers.is_empty();
        while !self.heads.movers.is_empty() && started.elapsed() < MOVE_TIME {
            self.move_some()?;
            throttle.yield_now();
        }
        let heads = &mut self.heads;
        let appended = heads.pager.log.appended_bytes();
        if appended - heads.appended_at_sync > MAX_UNSYNCED_BYTES {
            heads.sync()?;
        }
        let growth = appended - heads.appended_at_opening;
        let mut is_due = growth > MIN_GROWTH_BYTES.max(heads.live_bytes / 2)
            || (was_moving && heads.movers.is_empty())
            || heads.pager.failure.lock().is_some();
        if started >= heads.next_review {
            heads.next_review = started + REVIEW_INTERVAL;
            is_due |= heads.dead_file_bytes() > heads.file_bytes() / 8;
        }
        if is_due {
            self.storage.request_checkpoint();
        }
        Ok(!heads.movers.is_empty())
    }

    fn move_some(&mut self) -> Result<(), Error> {
        let heads = &self.heads;
        let Some((db_id, key)) = heads.movers.last() else { return Ok(()) };
        let step = |tx: &mut Tx<'_>| {
            let shard = tx.lock_only(self.engine.shards.layout.shard(self.engine.hash(key)))?;
            let Some(db) = shard.db_named(*db_id) else { return Ok(Moved::All) };
            tx.in_db(db, |tx| tx.move_nodes(key, heads.mover_tree, heads.horizon))
        };
        let moved = self.engine.run_blocking(Db::SYSTEM, step).map_err(Error::from);
        let moved = self.tolerate_damage(moved)?;
        let heads = &mut self.heads;
        match moved {
            Some(Moved::Some) => {}
            Some(Moved::Tree) => heads.mover_tree += 1,
            _ => {
                let name = heads.movers.pop().filter(|_| moved == Some(Moved::NotPaged));
                heads.changes.extend(name.map(|name| (name, None)));
                heads.mover_tree = 0;
            }
        }
        Ok(())
    }

    fn load_owners(&mut self) -> Result<(), Error> {
        if self.heads.owners.is_some() {
            return Ok(());
        }
        let owners = match PageOwners::read(&self.storage.folder)? {
            Some(owners) => owners,
            None => {
                let owners = self.find_owners()?;
                owners.write(&self.storage.folder)?;
                owners
            }
        };
        self.heads.owners = Some(owners);
        self.heads.live_bytes = self.heads.bytes_in(&self.current_db_ids());
        self.measure()
    }

    /// Reads every record, for lack of the file.
    fn find_owners(&self) -> Result<PageOwners, Error> {
        let mut owners = PageOwners::default();
        for db_id in self.needed_db_ids().into_iter().filter(|_| self.heads.file_bytes() > 0) {
            for shard in 0..self.engine.shards.len() {
                let hashes = self.engine.shards.layout.hashes(shard);
                let scanned = self.storage.records.scan(db_id, &hashes, |record, load| {
                    let entry = load().ok().map(|loaded| loaded.entry);
                    let value = entry.as_ref().and_then(Entry::object).filter(|it| it.is_paged());
                    owners.set(db_id, record.key.into(), value.map(holding_of));
                    ControlFlow::Continue(())
                });
                self.tolerate_damage(scanned)?;
            }
        }
        Ok(owners)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Moved {
    Some,
    Tree,
    All,
    NotPaged,
}

impl Tx<'_> {
    /// Takes a step in moving the nodes before `horizon` of one of a key's trees. No reply changes
    /// by that, so only the store hears of it.
    fn move_nodes(&mut self, key: &[u8], tree: usize, horizon: Address) -> Result<Moved, TxError> {
        let Some((db_shard, slot)) = self.find_paged(key)? else { return Ok(Moved::NotPaged) };
        let sweep = &mut Sweep::over(MOVE_STEP_BYTES);
        let has_ended = db_shard.edit(slot, |value| {
            let tree = value.trees_mut().nth(tree);
            fault::blocking(|| tree.map(|tree| tree.move_old(horizon, sweep)))
        });
        db_shard.record_patch(slot, &[]);
        Ok(has_ended?.map_or(Moved::All, |it| if it { Moved::Tree } else { Moved::Some }))
    }
}
