//! Chooses what leaves memory: S3-FIFO, with the main queue replaced by a clock over the table.
//!
//! A newcomer waits in a queue and leaves at its end unless it was used meanwhile, so a scan
//! passes through without disturbing the rest. One that comes back is recognised by its ghost,
//! which counts as a use. A used newcomer still has to find an idle resident within a few steps of
//! the hand, so a loop that is longer than the cache keeps the part that fits.
//!
//! Ghosts also set the queue's length. It settles where a key that leaves the queue is as likely to
//! be back soon as one that the hand takes. That is next to no queue where popularity is steady,
//! and nearly LRU where recency counts. Until the first eviction none of this costs anything.

use std::{collections::VecDeque, ops::ControlFlow};

use super::{Entry, Meta, Slot, State, table::Table};
use crate::base::prefetch;

/// The shares of the table that the queue of newcomers stays within. It starts at the first.
const PROBATION_SHARES: [f64; 2] = [0.002, 0.9];
/// A ghost's age is in periods, in each of which so small a part of the table leaves.
const PERIODS_PER_TURNOVER: usize = 32;
/// A key that is back within fewer periods would have stayed, had its way out been a bit longer.
const NEAR_MISS_PERIODS: u8 = 3;
const REPRIEVE_PERIODS: u8 = 6;
/// One time in this many, a ghost keeps its place from a newer one. The keys of a loop would
/// otherwise displace each other's in every round, and never be recognised. If it were always left
/// to chance, all of them would be, and each would push another out.
const GHOST_STAYS_ONE_IN: u8 = 5;
/// With the queue longer than it should be by more than this, the residents have room to spare.
const PROBATION_SLACK: f64 = 2.0;
/// A near miss moves the queue's length by this share of the table, up to so many entries.
const NEAR_MISS_STEP: (f64, f64) = (0.001, 4.0);
/// The rarer a way out, the more a near miss by it weighs, up to this.
const MAX_NEAR_MISS_WEIGHT: f64 = 256.0;
/// For each of its uses, a newcomer may take one off so many residents in search of an idle one.
const CHALLENGES_PER_USE: usize = 3;
const CHALLENGE_BUCKETS: usize = 4;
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
    departures: usize,
    /// The share of recent departures that the hand chose.
    clock_share: f64,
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

    fn period(&self) -> u8 {
        (self.departures * PERIODS_PER_TURNOVER / self.ghosts.len()) as u8
    }

    /// How many periods ago the key left, if it has a ghost.
    fn ghost_age(&mut self, hash: u64) -> Option<u8> {
        let ghost = *self.ghost(hash);
        (ghost.fingerprint == fingerprint(hash)).then(|| self.period().wrapping_sub(ghost.period))
    }

    /// Whether the key is among the latest to have left. It is said once for each time that it has.
    pub(super) fn take_reprieve(&mut self, hash: u64) -> bool {
        let has_one =
            !self.ghosts.is_empty() && self.ghost_age(hash).is_some_and(|it| it < REPRIEVE_PERIODS);
        if has_one {
            self.ghost(hash).period = self.period().wrapping_sub(REPRIEVE_PERIODS);
        }
        has_one
    }

    fn leave_ghost(&mut self, hash: u64, exit: Exit) {
        self.departures += 1;
        let is_clock = f64::from(matches!(exit, Exit::Clock));
        self.clock_share += (is_clock - self.clock_share) * 2.0 / self.ghosts.len() as f64;
        // Left to fade for ever it would become subnormal, and slow to work with.
        self.clock_share = self.clock_share.max(f64::EPSILON);
        if self.ghost(hash).fingerprint == 0 || fastrand::u8(..GHOST_STAYS_ONE_IN) > 0 {
            let period = self.period();
            *self.ghost(hash) = Ghost { fingerprint: fingerprint(hash), exit, period };
        }
    }

    /// Gives more room to the way out by which a key left too early.
    fn note_return(&mut self, exit: Exit, age: u8, entries: usize) {
        let step = (entries as f64 * NEAR_MISS_STEP.0).min(NEAR_MISS_STEP.1);
        // A late return counts only while the hand finds many idle residents, which a longer queue
        // could replace at no loss.
        let step =
            if age < NEAR_MISS_PERIODS { step } else { step * 2.0 * self.clock_share.powi(2) };
        let weighted = |share: f64| step / share.max(1.0 / MAX_NEAR_MISS_WEIGHT);
        self.probation_length += match exit {
            Exit::Probation => weighted(1.0 - self.clock_share),
            Exit::Clock => -weighted(self.clock_share),
        };
    }

    #[inline]
    pub(super) fn admit(&mut self, hash: u64, entry: &mut Entry, table: &mut Table) {
        if self.ghosts.is_empty() {
            return;
        }
        if let Some(age) = self.ghost_age(hash) {
            let exit = std::mem::take(self.ghost(hash)).exit;
            self.note_return(exit, age, table.len());
            entry.set_uses(1);
        }
        // With memory to spare nothing drains the queue, so its oldest just stay.
        if self.probation.len() > table.len()
            && let Some((_, slot)) = self.oldest_newcomer(table)
        {
            table.get_mut(slot).state_mut().remove(State::PROBATION);
        }
        self.probation.push_back(hash);
        entry.state_mut().insert(State::PROBATION);
    }

    /// Takes the oldest newcomer off the queue, and returns it if it is still in the table.
    fn oldest_newcomer(&mut self, table: &Table) -> Option<(u64, Slot)> {
        let hash = self.probation.pop_front()?;
        // Several leave in a row, and those of a long queue have left the processor's cache.
        self.probation.get(2).inspect(|&&later| table.prefetch_bucket(later));
        if let Some((_, next)) = self.probation.front().and_then(|&it| table.find(it, |_| true)) {
            prefetch(next.address());
        }
        let (slot, _) =
            table.find(hash, |entry| entry.is(State::PROBATION) && table.hash_of(entry) == hash)?;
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
            self.probation_length = 0.0;
            self.clock_share = 0.5;
        }
        let [shortest, longest] = PROBATION_SHARES.map(|share| table.len() as f64 * share);
        self.probation_length = self.probation_length.clamp(shortest, longest).max(1.0);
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
        let (slot, exit) = self
            .shorten_queue(table, first_uses, &allowed)
            .or_else(|| Some((self.sweep(table, &allowed)?, Exit::Clock)))?;
        self.leave_ghost(table.hash_of(table.get(slot)), exit);
        Some(slot)
    }

    /// While the queue is too long: an unused newcomer, or the resident that a used one replaces.
    fn shorten_queue(
        &mut self,
        table: &mut Table,
        first_uses: u8,
        allowed: &impl Fn(&Entry) -> bool,
    ) -> Option<(Slot, Exit)> {
        while self.probation.len() as f64 > self.probation_length {
            let Some((hash, slot)) = self.oldest_newcomer(table) else { continue };
            let uses = table.get(slot).uses();
            let victim = if !allowed(table.get(slot)) {
                None
            } else if uses <= first_uses {
                Some((slot, Exit::Probation))
            } else if self.probation.len() as f64 > self.probation_length + PROBATION_SLACK {
                None
            } else {
                let challenges = CHALLENGES_PER_USE * usize::from(uses - first_uses);
                let Some(idle) = self.idle_resident(table, allowed, challenges) else {
                    table.get_mut(slot).set_uses(uses - 1);
                    self.probation.push_back(hash);
                    continue;
                };
                Some((idle, Exit::Clock))
            };
            let entry = table.get_mut(slot);
            entry.state_mut().remove(State::PROBATION);
            // Uses in quick succession say little, but the hand may be about to pass.
            entry.set_uses(uses.min(1));
            if victim.is_some() {
                return victim;
            }
        }
        None
    }

    /// Like [`sweep`](Self::sweep), but it gives up rather than take more than `uses` off, or pass
    /// many buckets.
    fn idle_resident(
        &mut self,
        table: &mut Table,
        allowed: &impl Fn(&Entry) -> bool,
        mut uses: usize,
    ) -> Option<Slot> {
        for _ in 0..CHALLENGE_BUCKETS {
            if let ControlFlow::Break(found) =
                self.pass_bucket(table, allowed, &mut uses, &mut None)
            {
                return found;
            }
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
            let mut uses = usize::MAX;
            if let ControlFlow::Break(found) =
                self.pass_bucket(table, allowed, &mut uses, &mut newcomer)
            {
                return found;
            }
            idle_steps = if uses < usize::MAX { 1 } else { idle_steps + 1 };
        }
        newcomer
    }

    /// Moves the hand through the rest of its bucket. It stops at an idle resident, or when it has
    /// no more `uses` to take.
    fn pass_bucket(
        &mut self,
        table: &mut Table,
        allowed: &impl Fn(&Entry) -> bool,
        uses: &mut usize,
        newcomer: &mut Option<Slot>,
    ) -> ControlFlow<Option<Slot>> {
        let at = self.hand % table.bucket_count();
        for (passed, slot) in table.slots_in(at).enumerate().skip(self.skip) {
            let entry = table.get_mut(slot);
            if !allowed(entry) {
                continue;
            }
            if entry.is(State::PROBATION) {
                *newcomer = Some(slot);
            } else if entry.uses() > 0 && *uses > 0 {
                entry.set_uses(entry.uses() - 1);
                *uses -= 1;
            } else {
                self.skip = passed;
                return ControlFlow::Break((entry.uses() == 0).then_some(slot));
            }
        }
        (self.hand, self.skip) = ((at + HAND_STRIDE) % table.bucket_count(), 0);
        table.prefetch_entries_in(self.hand);
        ControlFlow::Continue(())
    }
}
