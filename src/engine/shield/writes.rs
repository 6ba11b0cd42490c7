//! What becomes of a client's write to a key in a namespace.

use bytes::Bytes;

use super::{
    ActiveNamespace, Shielded, copy_meta,
    policy::{self, Filler, Write, WriteDecision},
};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::{
        Event,
        storage::cold_reads::jittered,
        tx::{TxError, lookup::Place},
    },
    keyspace::{Body, Freshness, Meta, Provenance, Slot},
    source::{Row, Shape},
    value::{Hash, Patch},
};

/// No namespace has this definition, so a copy that does is void from the start.
const VOID_DEFINITION: u64 = 2;

pub(super) fn body_of(row: &Row) -> Body<'_> {
    match row {
        Row::Value(bytes) => Body::Text(bytes),
        Row::Fields(fields) => hash_of(fields),
    }
}

fn hash_of(fields: &[(Bytes, Bytes)]) -> Body<'static> {
    let mut hash = Hash::default();
    fields.iter().for_each(|(name, value)| _ = hash.set(name, value, &mut Patch::discarding()));
    Body::Object(hash.into())
}

impl ActiveNamespace {
    /// With `by_source`, also an id that the source is known to have no row for.
    #[inline]
    pub(super) fn rule_broken_by(&self, key: &[u8], by_source: bool) -> Option<&'static str> {
        let id = self.id(key);
        self.policy.ids.broken_by(id).or_else(|| {
            let source =
                self.policy.source.as_ref().filter(|_| by_source && self.load_queue.is_some())?;
            (!source.backend.may_name_a_row(id)).then_some("the source's type of key")
        })
    }

    #[cold]
    fn refuse(&self, reason: std::fmt::Arguments<'_>) -> TxError {
        Error::new(ErrorKind::Refused, format!("namespace {:?} {reason}", self.policy.name()))
            .into()
    }

    #[cold]
    pub(in crate::engine) fn refuse_change(&self) -> TxError {
        self.refuse(format_args!(
            "holds copies from an outside source, so its keys can be read, SET outright or deleted, \
             but not changed or moved: change the source instead"
        ))
    }

    pub(super) fn check_writable(&self, key: &[u8]) -> Result<(), TxError> {
        match self.rule_broken_by(key, false) {
            Some(rule) => {
                Err(self.refuse(format_args!("cannot hold this key: its id breaks `{rule}`")))
            }
            None => Ok(()),
        }
    }
}

impl Shielded<'_, '_> {
    pub(in crate::engine) fn apply_pin(&mut self, key: &[u8], place: Place, slot: Slot) {
        let pinned = self.namespace(place).is_some_and(|namespace| namespace.pins(key));
        self.db_shard(place.lock).set_pinned(slot, pinned);
    }

    /// What a client's value is kept as, or `None` if it only tells that the row has changed. Where
    /// copies are hashes, a JSON object becomes one.
    pub(in crate::engine) fn body_to_keep<'b>(
        &self,
        place: Place,
        body: Body<'b>,
    ) -> Result<Option<Body<'b>>, TxError> {
        let Some(namespace) = self.namespace(place).filter(|_| !self.origin.is_replay()) else {
            return Ok(Some(body));
        };
        let shape = namespace.policy.source.as_ref().map(|source| source.shape);
        let is_collection = matches!(body, Body::Object(_));
        let body = match body {
            Body::Text(json) if shape == Some(Shape::Hash) && namespace.load_queue.is_some() => {
                Row::fields_of(json).filter(|it| !it.is_empty()).map(|it| hash_of(&it))
            }
            body => Some(body),
        };
        let needs_tags =
            namespace.policy.source.as_ref().is_some_and(|it| it.backend.tags_answers());
        let write = match is_collection {
            true => Write::SetCollection,
            false => Write::SetText { fits_shape: body.is_some() && !needs_tags },
        };
        match policy::on_write(namespace.filler, write) {
            WriteDecision::Keep => Ok(body),
            WriteDecision::Invalidate => Ok(None),
            WriteDecision::Refuse => Err(namespace.refuse_change()),
        }
    }

    /// The meta that a client's write gives a key of a namespace.
    pub(in crate::engine) fn meta_of_write(
        &mut self,
        key: &[u8],
        place: Place,
        asked: Option<Millis>,
        is_new_ttl: bool,
    ) -> Meta {
        let now = self.now();
        let Some(namespace) = self.namespace(place) else {
            return Meta { deadline: asked, freshness: None };
        };
        if self.origin.is_replay() {
            // If it is a copy, the primary says so next.
            namespace.announce(place.hash, true);
            return Meta { deadline: asked, freshness: None };
        }
        let jitter = if is_new_ttl { namespace.policy.ttl_jitter } else { 0.0 };
        let asked =
            asked.map(|at| if at > now { now + jittered(at - now, jitter).max(1) } else { at });
        if namespace.load_queue.is_none() {
            return Meta { deadline: asked, freshness: None };
        }
        namespace.filter.admit(place.hash);
        let provenance = Provenance::written(self.engine.shield.tags.stamp(now));
        let origin = (namespace.definition(), provenance);
        let meta = copy_meta(&namespace.policy.lifetimes, origin, namespace.pins(key), now);
        self.forget_own_load(place);
        Meta { deadline: meta.deadline.into_iter().chain(asked).min(), ..meta }
    }

    /// Where the application fills the namespace, makes any value of its own a copy. One that may
    /// stem from a read older than the row's last change is void from the start.
    #[inline]
    pub(in crate::engine) fn meta_of_value(
        &mut self,
        key: &[u8],
        place: Place,
        meta: Meta,
    ) -> Meta {
        let is_filled = self.namespace(place).is_some_and(|it| it.filler == Filler::Application);
        if !is_filled || self.origin.is_replay() {
            return meta;
        }
        if meta.copy().is_some() && self.is_valid_copy(key, place, &meta) {
            return meta;
        }
        let now = self.now();
        let namespace = self.namespace(place).expect("it was there a moment ago");
        let read = namespace.cache_aside.note_set(place.hash, now);
        let Some(read) = read.filter(|&read| read >= namespace.purged_at()) else {
            let freshness = Freshness { definition: VOID_DEFINITION, ..Freshness::default() };
            return Meta { deadline: Some(now), freshness: Some(freshness) };
        };
        // With no feed to delete it, the value must not outlive the namespace's own lifetime.
        let is_bounded = namespace.policy.rereads || !namespace.has_live_feed();
        let fresh_for = namespace.policy.lifetimes.fresh_for.as_millis() as Millis;
        let deadline = meta.deadline.into_iter().chain(is_bounded.then_some(now + fresh_for)).min();
        let (definition, provenance) = (namespace.definition(), Provenance::written(read));
        self.is_unpurged(key, place, &provenance);
        Meta { deadline, freshness: Some(Freshness { until: Millis::MAX, definition, provenance }) }
    }

    /// The meta of a key that had `old`, once a client has changed its TTL.
    pub(in crate::engine) fn meta_with_deadline(
        &mut self,
        key: &[u8],
        place: Place,
        old: Meta,
        asked: Option<Millis>,
    ) -> Meta {
        let deadline = self.meta_of_write(key, place, asked, true).deadline;
        let is_filled = self.namespace(place).is_some_and(|it| it.filler == Filler::Application);
        match (old.copy(), deadline) {
            (Some(_), _) if is_filled => Meta { deadline, ..old },
            // A TTL can only shorten a copy's life.
            (Some(_), Some(asked)) => {
                Meta { deadline: Some(old.deadline.map_or(asked, |own| own.min(asked))), ..old }
            }
            _ => Meta { deadline, freshness: None },
        }
    }

    /// A client deletes the key. An application does that for a row that it has just made, too.
    pub(in crate::engine) fn note_delete(&mut self, key: &[u8], place: Place) {
        let Some(namespace) = self.namespace(place) else { return };
        namespace.announce(place.hash, self.origin.is_replay());
        namespace.reload_if_pinned(key);
        namespace.note_change(self.engine, place.hash);
        self.forget_own_load(place);
    }

    /// A client's write beats what its earlier requests loaded.
    fn forget_own_load(&mut self, place: Place) {
        let db = self.db;
        self.waits.progress.iter_mut().for_each(|it| _ = it.loads.remove(&(db, place.hash)));
    }

    /// Whoever holds the key's value, or its absence, holds something out of date.
    pub(in crate::engine) fn invalidate_absent(&mut self, key: &[u8], place: Place) {
        self.db_shard(place.lock).void_loads(key);
        if self.namespace(place).is_some_and(|namespace| namespace.load_queue.is_some()) {
            self.note(place.lock, key, Event::SILENT, true);
            // A replica may hold a copy or a null entry of its own.
            self.relay(&[b"UNLINK", key]);
        }
    }

    /// Fails if a namespace of these keys is at its `max_memory`. A script or a transaction asks
    /// before it begins, since it is not stopped halfway.
    pub(crate) fn check_room_for<'k>(
        &mut self,
        keys: impl Iterator<Item = &'k [u8]>,
    ) -> Result<(), TxError> {
        if !self.engine.shield.is_in_use() || self.engine.is_durable() {
            return Ok(());
        }
        let room = self.engine.room_for(self.db, keys);
        self.heed_room(room)
    }

    #[inline]
    pub(super) fn heed_room(&mut self, room: Result<(), TxError>) -> Result<(), TxError> {
        let room = if self.can_wait() && !self.origin.is_replay() { room } else { Ok(()) };
        self.waits.quotas |= matches!(room, Err(TxError::Wait));
        room
    }

    /// Refuses the whole of a write before it has changed its first key.
    pub(in crate::engine) fn check_all_writable<'k>(
        &mut self,
        keys: impl Iterator<Item = (&'k [u8], u64)>,
    ) -> Result<(), TxError> {
        for (key, hash) in keys.take(if self.origin.is_replay() { 0 } else { usize::MAX }) {
            let lock = self.lock_of(hash);
            let shard = &self.locks[lock].1;
            if let Some(at) = shard.namespace_of(self.db, key) {
                shard.namespaces[at].active.check_writable(key)?;
            }
        }
        Ok(())
    }
}
