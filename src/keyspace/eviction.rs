//! Chooses what leaves memory: S3-FIFO, with the main queue replaced by a clock over the table.
//!
//! A newcomer waits in a short queue and leaves at its end unless it was used meanwhile, so a
//! scan passes through without disturbing the rest. One that comes back soon after is recognised
//! by its ghost and skips the queue. Until the first eviction none of this costs anything.

use std::collections::VecDeque;

use super::{Entry, Meta, Slot, State, table::Table};

/// The queue of newcomers is served first while it holds more than one entry in this many.
const PROBATION_SHARE: usize = 10;
/// A prime. The hand jumps by it, because sweeping in order would crowd one end of the table.
const HAND_STRIDE: usize = 2_147_483_647;
const DEADLINE_SAMPLES: usize = 16;

/// Which entries may be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Victims {
    /// Those that the store has, so that nothing is lost.
    Saved,
    Any,
    Expiring,
    SoonestExpiring,
    Copies,
}

impl Victims {
    pub(crate) fn include(self, entry: &Entry) -> bool {
        !entry.is(State::PINNED | State::TOMBSTONE)
            && match self {
                Self::Saved => !entry.is(State::DIRTY),
                _ => self.include_meta(entry.meta()),
            }
    }

    /// [`include`](Self::include) for a key that is only on disk.
    pub(crate) fn include_meta(self, meta: Meta) -> bool {
        match self {
            Self::Saved | Self::Any => true,
            Self::Expiring | Self::SoonestExpiring => meta.deadline.is_some(),
            Self::Copies => meta.copy().is_some(),
        }
    }
}

#[derive(Default)]
pub(super) struct Policy {
    probation: VecDeque<u64>,
    /// Fingerprints of keys that left probation unused. Empty until the first eviction.
    ghosts: Vec<u16>,
    hand: usize,
    /// How many entries of its bucket the hand has passed.
    skip: usize,
}

impl Policy {
    pub(super) fn bytes(&self) -> usize {
        self.probation.capacity() * size_of::<u64>() + size_of_val(self.ghosts.as_slice())
    }

    fn ghost(&mut self, hash: u64) -> (&mut u16, u16) {
        let at = (((hash >> 8 & 0xff_ffff) * self.ghosts.len() as u64) >> 24) as usize;
        (&mut self.ghosts[at], ((hash >> 32) as u16 ^ hash as u16).max(1))
    }

    #[inline]
    pub(super) fn admit(&mut self, hash: u64, entry: &mut Entry, table: &mut Table) {
        if self.ghosts.is_empty() {
            return;
        }
        let (ghost, fingerprint) = self.ghost(hash);
        if *ghost == fingerprint {
            *ghost = 0;
            return;
        }
        // With memory to spare nothing drains the queue, so its oldest just stay.
        if self.probation.len() > table.len() / 2 + 8 {
            self.end_probation(table);
        }
        self.probation.push_back(hash);
        entry.state_mut().insert(State::PROBATION);
    }

    /// Takes the oldest newcomer off the queue, and returns it if it is still in the table.
    fn end_probation(&mut self, table: &mut Table) -> Option<(u64, Slot)> {
        let hash = self.probation.pop_front()?;
        let slot =
            table.find(hash, |entry| entry.is(State::PROBATION) && table.hash_of(entry) == hash)?;
        table.get_mut(slot).state_mut().remove(State::PROBATION);
        Some((hash, slot))
    }

    /// The next entry to leave, of those that `allowed` accepts.
    pub(super) fn victim(
        &mut self,
        table: &mut Table,
        victims: Victims,
        allowed: impl Fn(&Entry) -> bool,
    ) -> Option<Slot> {
        let allowed = |entry: &Entry| victims.include(entry) && allowed(entry);
        if !(table.len() * 2 / 3..=table.len() * 2 + 8).contains(&self.ghosts.len())
            || self.ghosts.is_empty()
        {
            self.ghosts = vec![0; table.len() + 8];
        }
        if victims == Victims::SoonestExpiring {
            let sample = || {
                let slot = self.sweep(table, &allowed)?;
                self.skip += 1;
                Some((table.get(slot).deadline(), slot))
            };
            let samples = std::iter::from_fn(sample).take(DEADLINE_SAMPLES);
            return samples.min_by_key(|(deadline, _)| *deadline).map(|(_, slot)| slot);
        }
        self.unused_newcomer(table, table.len() / PROBATION_SHARE, &allowed)
            .or_else(|| self.sweep(table, &allowed))
    }

    fn unused_newcomer(
        &mut self,
        table: &mut Table,
        keep: usize,
        allowed: &impl Fn(&Entry) -> bool,
    ) -> Option<Slot> {
        while self.probation.len() > keep {
            let Some((hash, slot)) = self.end_probation(table) else { continue };
            let entry = table.get_mut(slot);
            if entry.uses() == 0 && allowed(entry) {
                let (ghost, fingerprint) = self.ghost(hash);
                *ghost = fingerprint;
                return Some(slot);
            }
            entry.set_uses(entry.uses().saturating_sub(1));
        }
        None
    }

    /// Moves the hand, taking a use off each entry that it passes, until one has none left.
    pub(super) fn sweep(
        &mut self,
        table: &mut Table,
        allowed: &impl Fn(&Entry) -> bool,
    ) -> Option<Slot> {
        let buckets = table.bucket_count();
        let (mut newcomer, mut idle_steps) = (None, 0);
        while buckets > 0 && idle_steps <= buckets {
            let at = self.hand % buckets;
            for (passed, slot) in table.slots_in(at).enumerate().skip(self.skip) {
                let entry = table.get_mut(slot);
                if !allowed(entry) {
                    continue;
                }
                if entry.is(State::PROBATION) {
                    newcomer = Some(slot);
                } else if entry.uses() > 0 {
                    entry.set_uses(entry.uses() - 1);
                    idle_steps = 0;
                } else {
                    self.skip = passed;
                    return Some(slot);
                }
            }
            (self.hand, self.skip) = ((at + HAND_STRIDE) % buckets, 0);
            table.prefetch_entries_in(self.hand);
            idle_steps += 1;
        }
        newcomer
    }
}
