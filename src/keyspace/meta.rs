//! The small facts that travel with a key through memory, the journal and the store.

use super::Provenance;
use crate::base::{
    Millis,
    codec::{Corrupt, Reader, Write},
};

/// A database: one that clients can `SELECT`, or the hidden one for the server's own state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Db(pub(crate) u16);

impl Db {
    pub(crate) const SYSTEM: Self = Self(0);
    pub(crate) const FIRST: Self = Self::numbered(0);

    /// The database that clients know by `number`.
    pub(crate) const fn numbered(number: u16) -> Self {
        Self(number + 1)
    }

    /// What clients call it. The hidden one has no number.
    pub(crate) fn number(self) -> Option<u16> {
        self.0.checked_sub(1)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// The name under which a database's contents are stored. Flushing a database gives it a new
/// one and swapping two exchanges theirs, so neither touches the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct DbId(pub(crate) u64);

impl DbId {
    /// A name under which nothing is ever stored.
    pub(crate) const VOID: Self = Self(u64::MAX);
}

/// Keys in memory and on disk together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) keys: u64,
    /// Those with a TTL.
    pub(crate) expiring: u64,
}

impl Counts {
    /// What one key adds, given its meta if it exists.
    #[inline]
    pub(crate) fn of(meta: Option<Meta>) -> Self {
        Self {
            keys: meta.is_some().into(),
            expiring: meta.is_some_and(|meta| meta.deadline.is_some()).into(),
        }
    }

    #[inline]
    pub(crate) fn replace(&mut self, before: Self, after: Self) {
        if before == after {
            return;
        }
        self.keys = (self.keys + after.keys).saturating_sub(before.keys);
        self.expiring = (self.expiring + after.expiring).saturating_sub(before.expiring);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Meta {
    /// The last millisecond in which the key exists.
    pub(crate) deadline: Option<Millis>,
    pub(crate) freshness: Option<Freshness>,
}

/// Logical expiry: after `until` the value is still served, but is due to be loaded again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Freshness {
    pub(crate) until: Millis,
    /// The fingerprint of the definition that a copy was made under, or [`Self::OWNED`].
    pub(crate) definition: u64,
    pub(crate) provenance: Provenance,
}

impl Freshness {
    /// The key is ours to keep, and is only re-read from the built-in store.
    pub(crate) const OWNED: u64 = 0;
    /// It is ours too, and has a time to idle. Uses move its deadline, as far as `until`.
    pub(crate) const IDLING: u64 = 3;
}

const HAS_DEADLINE: u8 = 1;
const IS_COPY: u8 = 2;
/// Copies have had one since format 4.
const HAS_PROVENANCE: u8 = 4;

impl Meta {
    /// Set if this is a copy of something held elsewhere.
    #[inline]
    pub(crate) fn copy(&self) -> Option<Freshness> {
        self.freshness.filter(|freshness| {
            !matches!(freshness.definition, Freshness::OWNED | Freshness::IDLING)
        })
    }

    /// The deadline that a TTL gave it, and no use moves.
    #[inline]
    pub(crate) fn fixed_deadline(&self) -> Option<Millis> {
        match self.freshness.filter(|freshness| freshness.definition == Freshness::IDLING) {
            Some(idling) => Some(idling.until).filter(|&until| until != Millis::MAX),
            None => self.deadline,
        }
    }

    #[inline]
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let copy = self.freshness.filter(|freshness| freshness.definition != Freshness::OWNED);
        out.push(
            self.deadline.map_or(0, |_| HAS_DEADLINE)
                | copy.map_or(0, |_| IS_COPY | HAS_PROVENANCE),
        );
        if let Some(deadline) = self.deadline {
            out.word(deadline);
        }
        if let Some(copy) = copy {
            out.word(copy.until);
            out.word(copy.definition);
            copy.provenance.encode(out);
        }
    }

    #[inline]
    pub(crate) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let present = input.byte()?;
        let mut meta = Self::default();
        if present & HAS_DEADLINE != 0 {
            meta.deadline = Some(input.word()?);
        }
        if present & IS_COPY != 0 {
            let (until, definition) = (input.word()?, input.word()?);
            let provenance = if present & HAS_PROVENANCE != 0 {
                Provenance::decode(input)?
            } else {
                Provenance::default()
            };
            meta.freshness = Some(Freshness { until, definition, provenance });
        }
        Ok(meta)
    }
}
