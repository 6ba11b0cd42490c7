//! An entry's logarithmic count of uses, for `OBJECT FREQ`. Eviction does not read it.
//!
//! It steps as Redis's does with its default settings, until six bits call for longer steps. It
//! loses a step for each minute that begins.

use std::cell::Cell;

use super::{Entry, State};

const SHIFT: u32 = State::FREQUENCY.bits().trailing_zeros();
const MAX_STEPS: u16 = State::FREQUENCY.bits() >> SHIFT;
/// From here on, each step takes a quarter more uses than the one before.
const LINEAR_STEPS: u16 = 32;
/// Where Redis's counter starts.
const NEW_KEY: u16 = 5;
/// Only about one use in so many is considered, which spares the others a random draw.
const THINNING: u32 = 16;

thread_local!(static TO_SKIP: Cell<u32> = const { Cell::new(0) });

impl Entry {
    fn steps(&self) -> u16 {
        self.state().bits() >> SHIFT
    }

    fn set_steps(&mut self, steps: u16) {
        let state = self.state_mut();
        *state = (*state - State::FREQUENCY) | State::from_bits_retain(steps << SHIFT);
    }

    fn steps_at(&self, seconds: u32) -> u16 {
        let minutes = seconds / 60 - seconds.saturating_sub(self.idle_seconds(seconds)) / 60;
        self.steps().saturating_sub(minutes.try_into().unwrap_or(MAX_STEPS))
    }

    pub(crate) fn frequency(&self, seconds: u32) -> u16 {
        NEW_KEY + self.steps_at(seconds)
    }

    /// Call it before the access clock is moved on to `seconds`.
    #[inline]
    pub(super) fn age_frequency(&mut self, seconds: u32) {
        if self.is(State::FREQUENCY) {
            self.set_steps(self.steps_at(seconds));
        }
    }

    #[inline(always)]
    pub(super) fn count_use(&mut self) {
        match TO_SKIP.get().checked_sub(1) {
            Some(left) => TO_SKIP.set(left),
            None => self.consider_step(),
        }
    }

    #[cold]
    fn consider_step(&mut self) {
        // The gaps are random, so that no rhythm in the traffic can hide a key.
        TO_SKIP.set(fastrand::u32(..2 * THINNING - 1));
        let steps = self.steps();
        let linear = f32::from(steps.min(LINEAR_STEPS) * 10 + 1);
        let uses = linear * 1.25_f32.powi(steps.saturating_sub(LINEAR_STEPS).into());
        if steps < MAX_STEPS && fastrand::f32() * uses < THINNING as f32 {
            self.set_steps(steps + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::keyspace::{Body, Entry, Meta};

    #[test]
    fn it_ranks_keys_over_five_powers_of_ten_and_fades() {
        fastrand::seed(1);
        let entries = [0, 100, 1000, 10_000, 100_000, 1_000_000].map(|uses| {
            let mut entry = Entry::new(b"k", Body::Text(b"v"), Meta::default());
            (0..=uses).for_each(|_| entry.touch(600));
            entry
        });
        let frequencies = entries.each_ref().map(|entry| entry.frequency(600));
        assert!(frequencies.is_sorted_by(|low, high| low < high), "{frequencies:?}");
        let [.., mut hottest] = entries;
        assert_eq!(hottest.frequency(600 + 180), frequencies[5] - 3);
        hottest.touch(600 + 7200);
        assert!(hottest.frequency(600 + 7200) <= 6);
    }
}
