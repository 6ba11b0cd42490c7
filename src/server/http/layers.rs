//! Which layer answered how many reads, worked out from the engine's counters.

use crate::engine::{Counter, Counters};

/// In the order of the funnel. Memory comes first, and has the reads that no other layer claims.
pub(super) const LAYERS: [&str; 8] =
    ["memory", "validation", "filter", "null_entry", "shared_load", "disk", "source", "shed"];

/// A count for each of [`LAYERS`].
pub(super) type Answers = [u64; LAYERS.len()];

pub(super) fn reads(counts: &Counters) -> u64 {
    counts[Counter::Hits] + counts[Counter::Misses] + counts[Counter::UnavailableReads]
}

/// Splits the reads of one period after another.
#[derive(Default)]
pub(super) struct Splitter {
    /// Reads that were counted when they joined a load, and had not ended with their period.
    waiting: u64,
}

impl Splitter {
    pub(super) fn split(&mut self, counts: &Counters) -> Answers {
        let mut answers = [
            0,
            counts[Counter::ValidationRejects],
            counts[Counter::FilterRejects],
            counts[Counter::NullHits],
            counts[Counter::CoalescedWaits],
            counts[Counter::StoreReads],
            counts[Counter::SourceLoads].saturating_sub(counts[Counter::SourceReloads]),
            counts[Counter::LimiterSheds],
        ];
        let claimed = answers.iter().sum::<u64>() + self.waiting;
        answers[0] = reads(counts).saturating_sub(claimed);
        // Writes and warm-up also reach the disk and the source, and no read follows those.
        self.waiting = claimed
            .saturating_sub(reads(counts))
            .min(self.waiting + counts[Counter::CoalescedWaits]);
        answers
    }
}

#[cfg(test)]
mod tests {
    use super::{Counter::*, *};

    #[test]
    fn a_read_is_counted_once_though_it_waits_across_periods() {
        let mut splitter = Splitter::default();
        let mut split = |counts: &[_]| splitter.split(&counts.iter().copied().collect());
        assert_eq!(split(&[(CoalescedWaits, 9)]), [0, 0, 0, 0, 9, 0, 0, 0]);
        assert_eq!(split(&[]), [0; 8]);
        assert_eq!(split(&[(Hits, 15), (SourceLoads, 1)]), [5, 0, 0, 0, 0, 0, 1, 0]);
        assert_eq!(split(&[(StoreReads, 50)]), [0, 0, 0, 0, 0, 50, 0, 0]);
        let refreshing = [(Hits, 7), (SourceLoads, 2), (SourceReloads, 2)];
        assert_eq!(split(&refreshing), [7, 0, 0, 0, 0, 0, 0, 0]);
    }
}
