//! Purges that last: they are saved in the hidden database, and told to replicas and tracking clients.

use std::sync::Arc;

use super::{
    Shielded,
    tags::{PAGE_SLOTS, Purged, Stamps},
};
use crate::{
    base::{
        Error,
        codec::{Reader, Write},
    },
    engine::{Engine, Event, Intent, Listed, Notice, Ttl, Tx, TxError},
    keyspace::{Db, Meta, Stamp, Tag},
};

/// Starts the key of each page of stamps.
const PAGE_PREFIX: &[u8] = b"shield:purged:";
/// Starts the message of a `PING` that carries a purge: its stamp, then its tags.
pub(super) const PURGE_NOTE: &[u8] = b"seawall-purge:";

impl Engine {
    /// Voids every value with one of these tags, and every fill whose lease began before now.
    pub(crate) async fn purge_tags(&self, tags: &[Tag]) -> Result<(), Error> {
        self.run(Db::SYSTEM, |tx| tx.shield().purge(tags)).await
    }

    /// Purges tags in memory only.
    pub(super) fn stamp_tags(&self, tags: &[Tag], stamp: Option<Stamp>) -> Purged {
        let all = &self.shield.tags;
        let stamp =
            || stamp.inspect(|&it| _ = all.witness(it)).unwrap_or_else(|| all.tick(self.now()));
        let purged = all.purge(tags, stamp);
        if let Some(observer) = self.observer.get() {
            for (db, key) in &purged.tracked {
                let event = Event::SILENT;
                observer.notice(&Notice { db: *db, key, event, changed: true, client: 0 });
            }
        }
        purged
    }

    /// Whether this is a copy that a purge has voided.
    pub(super) fn is_purged(&self, meta: &Meta) -> bool {
        meta.copy().is_some_and(|copy| self.shield.tags.is_purged(&copy.provenance))
    }

    /// [`is_purged`](Self::is_purged), for work that outlives a borrow of the engine.
    #[cfg(feature = "server")]
    pub(crate) fn purge_test(&self) -> impl Fn(&Meta) -> bool + Send + Sync + use<> {
        let tags = self.shield.tags.clone();
        move |meta| meta.copy().is_some_and(|copy| tags.is_purged(&copy.provenance))
    }

    /// Reads the stamps of earlier runs. It blocks.
    pub(super) fn restore_purges(self: &Arc<Self>) -> Result<(), Error> {
        let is_page = |listed: &Listed| listed.key.starts_with(PAGE_PREFIX);
        self.for_each_key(Db::SYSTEM, is_page, |key| {
            let page = Reader::new(&key[PAGE_PREFIX.len()..]).word()? as usize;
            let saved = self.read_system_key(key)?.unwrap_or_default();
            let mut input = Reader::new(&saved);
            for slot in (page * PAGE_SLOTS..).take(PAGE_SLOTS) {
                let stamp = Stamp(input.word()?);
                self.shield.tags.witness(stamp);
                self.shield.tags.stamps.set_slot(slot, stamp);
            }
            Ok(())
        })
    }
}

impl Shielded<'_, '_> {
    /// [`Engine::purge_tags`], for a transaction that holds no lock. It can be run again.
    pub(crate) fn purge(&mut self, tags: &[Tag]) -> Result<(), TxError> {
        let engine = self.engine;
        engine.admit_any_write()?;
        let all: Vec<_> =
            tags.iter().copied().chain(engine.shield.tags.take_lost_groups()).collect();
        let purged = engine.stamp_tags(&all, None);
        engine.shield.sweep_wanted.notify_one();
        let recorded = self.record_purge(&purged);
        if recorded.is_err() && purged.tags.len() > tags.len() {
            // Another attempt would not find the groups of this one.
            engine.shield.tags.lose_groups();
        }
        recorded
    }

    /// Applies the rest of a [`PURGE_NOTE`].
    pub(super) fn repeat_purge(&mut self, note: &[u8]) -> Result<(), TxError> {
        let mut input = Reader::new(note);
        let stamp = Stamp(input.word().map_err(Error::from)?);
        let tags: Vec<_> =
            std::iter::from_fn(|| input.word().ok()).map(|it| Tag(it as u32)).collect();
        let purged = self.engine.stamp_tags(&tags, Some(stamp));
        self.engine.shield.sweep_wanted.notify_one();
        self.record_purge(&purged)
    }

    fn record_purge(&mut self, purged: &Purged) -> Result<(), TxError> {
        let stamps = &self.engine.shield.tags.stamps;
        let slots = purged.tags.iter().flat_map(|&tag| Stamps::slots_of(tag));
        let pages: std::collections::BTreeSet<_> =
            slots.map(|slot| slot / PAGE_SLOTS).filter(|_| self.engine.is_durable()).collect();
        let save = |tx: &mut Tx<'_>, page: usize| {
            let (key, mut value) =
                ([PAGE_PREFIX, &(page as u64).to_le_bytes()].concat(), Vec::new());
            let saved = tx.begin(Intent::Write, &[&key]).and_then(|()| {
                // Read under the key's lock, so that the last to write it has every stamp.
                stamps.page(page).for_each(|stamp| value.word(stamp.0));
                tx.put_string(&key, &value, Ttl::Clear, Event::SILENT)
            });
            tx.finish();
            saved
        };
        self.in_db(Db::SYSTEM, |tx| pages.into_iter().try_for_each(|page| save(tx, page)))?;
        if !self.origin.is_replay() {
            let mut note = PURGE_NOTE.to_vec();
            note.word(purged.stamp.0);
            purged.tags.iter().for_each(|tag| note.word(tag.0.into()));
            self.in_db(Db::FIRST, |tx| tx.relay(&[b"PING", &note]));
        }
        Ok(())
    }
}
