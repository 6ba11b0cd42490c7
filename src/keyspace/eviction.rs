//! Chooses what leaves memory: S3-FIFO, with the main queue replaced by a clock over the table.
//!
//! A newcomer waits in a queue and leaves at its end unless it was used meanwhile, so a scan
//! passes through without disturbing the rest. One that comes back is recognised by its ghost and
//! skips the queue. As in ARC, ghosts also set the queue's length: it grows when newcomers were
//! let go too early, and shrinks when residents were. Until the first eviction none of this costs
//! anything.

use std::collections::VecDeque;

use super::{Entry, Meta, Slot, State, table::Table};

/// The share of the table that the queue of newcomers starts with and stays within.
const FIRST_PROBATION_SHARE: f64 = 0.1;
const PROBATION_SHARES: [f64; 2] = [0.02, 0.9];
/// A period ends when so small a part of the table has left by one way.
const PERIODS_PER_TURNOVER: usize = 16;
/// A key that is back within this many periods would have stayed, had its way out been a bit longer.
const NEAR_MISS_PERIODS: u8 = 3;
/// How many entries such a key moves the queue's length by, and how many a later one does.
const NEAR_MISS_STEP: f64 = 1.0;
const FAR_MISS_STEP: f64 = 1.0 / 32.0;
/// A prime. The hand jumps by it, because sweeping in order would crowd one end of the table.
const HAND_STRIDE: usize = 2_147_483_647;
const DEADLINE_SAMPLES: usize = 16;
/// The hand settles for a newcomer after this many buckets with nothing better.
const PATIENCE_BUCKETS: usize = 16;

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

/// How an entry left.
#[derive(Clone, Copy, Default)]
enum Exit {
    #[default]
    Probation,
    Clock,
}

#[derive(Clone, Copy, Default)]
struct Ghost {
    /// Zero for none.
    fingerprint: u16,
    exit: Exit,
    period: u8,
}

fn fingerprint(hash: u64) -> u16 {
    ((hash >> 32) as u16 ^ hash as u16).max(1)
}

#[derive(Default)]
pub(super) struct Policy {
    probation: VecDeque<u64>,
    /// The queue is served first while it is longer than this.
    probation_length: f64,
    /// Empty until the first eviction.
    ghosts: Vec<Ghost>,
    /// By [`Exit`].
    departures: [usize; 2],
    hand: usize,
    /// How many entries of its bucket the hand has passed.
    skip: usize,
}

impl Policy {
    pub(super) fn bytes(&self) -> usize {
        self.probation.capacity() * size_of::<u64>() + size_of_val(self.ghosts.as_slice())
    }

    fn ghost(&mut self, hash: u64) -> &mut Ghost {
        let at = (((hash >> 8 & 0xff_ffff) * self.ghosts.len() as u64) >> 24) as usize;
        &mut self.ghosts[at]
    }

    fn is_near(&self, ghost: Ghost) -> bool {
        self.period(ghost.exit).wrapping_sub(ghost.period) <= NEAR_MISS_PERIODS
    }

    /// Whether the key is among the latest to have left. It is said once for each time that it has.
    pub(super) fn take_reprieve(&mut self, hash: u64) -> bool {
        if self.ghosts.is_empty() {
            return false;
        }
        let ghost = *self.ghost(hash);
        let has_one = ghost.fingerprint == fingerprint(hash) && self.is_near(ghost);
        if has_one {
            self.ghost(hash).period = ghost.period.wrapping_sub(NEAR_MISS_PERIODS + 1);
        }
        has_one
    }

    fn period(&self, exit: Exit) -> u8 {
        (self.departures[exit as usize] * PERIODS_PER_TURNOVER / self.ghosts.len()) as u8
    }

    fn leave_ghost(&mut self, hash: u64, exit: Exit) {
        self.departures[exit as usize] += 1;
        *self.ghost(hash) =
            Ghost { fingerprint: fingerprint(hash), exit, period: self.period(exit) };
    }

    #[inline]
    pub(super) fn admit(&mut self, hash: u64, entry: &mut Entry, table: &mut Table) {
        if self.ghosts.is_empty() {
            return;
        }
        if self.ghost(hash).fingerprint == fingerprint(hash) {
            let ghost = std::mem::take(self.ghost(hash));
            let step = if self.is_near(ghost) { NEAR_MISS_STEP } else { FAR_MISS_STEP };
            let way = if matches!(ghost.exit, Exit::Probation) { 1.0 } else { -1.0 };
            self.probation_length += way * step;
            return entry.set_uses(1);
        }
        // With memory to spare nothing drains the queue, so its oldest just stay.
        if self.probation.len() > table.len() {
            self.end_probation(table);
        }
        self.probation.push_back(hash);
        entry.state_mut().insert(State::PROBATION);
    }

    /// Takes the oldest newcomer off the queue, and returns it if it is still in the table.
    fn end_probation(&mut self, table: &mut Table) -> Option<(u64, Slot)> {
        let hash = self.probation.pop_front()?;
        let (slot, _) =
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
            self.ghosts = vec![Ghost::default(); table.len() + 8];
            self.probation_length = table.len() as f64 * FIRST_PROBATION_SHARE;
        }
        let [shortest, longest] = PROBATION_SHARES.map(|share| table.len() as f64 * share);
        self.probation_length = self.probation_length.clamp(shortest, longest);
        if victims == Victims::SoonestExpiring {
            let sample = || {
                let slot = self.sweep(table, &allowed)?;
                self.skip += 1;
                Some((table.get(slot).deadline(), slot))
            };
            let samples = std::iter::from_fn(sample).take(DEADLINE_SAMPLES);
            return samples.min_by_key(|(deadline, _)| *deadline).map(|(_, slot)| slot);
        }
        // The read that brought a key from the store is no sign that it will be read again.
        let first_uses = u8::from(victims == Victims::Saved);
        self.unused_newcomer(table, first_uses, &allowed).or_else(|| {
            let slot = self.sweep(table, &allowed)?;
            self.leave_ghost(table.hash_of(table.get(slot)), Exit::Clock);
            Some(slot)
        })
    }

    fn unused_newcomer(
        &mut self,
        table: &mut Table,
        first_uses: u8,
        allowed: &impl Fn(&Entry) -> bool,
    ) -> Option<Slot> {
        while self.probation.len() as f64 > self.probation_length {
            let Some((hash, slot)) = self.end_probation(table) else { continue };
            let entry = table.get_mut(slot);
            if entry.uses() <= first_uses && allowed(entry) {
                self.leave_ghost(hash, Exit::Probation);
                return Some(slot);
            }
            // Uses in quick succession say little, but the hand may be about to pass.
            entry.set_uses(entry.uses().min(1));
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
        while buckets > 0 && idle_steps <= newcomer.map_or(buckets, |_| PATIENCE_BUCKETS) {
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
