//! Counts kept in each shard, under its lock, and summed only when someone asks.

use std::ops::{AddAssign, Index};

use super::Shards;

macro_rules! counters {
    ($($(#[doc = $help:literal])+ $variant:ident => $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Counter {
            $($(#[doc = $help])+ $variant,)+
        }

        impl Counter {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)+];

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub(crate) fn help(self) -> &'static str {
                match self { $(Self::$variant => concat!($($help),+).trim_start(),)+ }
            }
        }
    };
}

counters! {
    /// Reads that found their key.
    Hits => "hits",
    /// Reads that did not find their key.
    Misses => "misses",
    /// Changes to keys.
    Changes => "changes",
    /// Reads answered "absent" by a filter.
    FilterRejects => "filter_rejects",
    /// Absent keys that a filter let through.
    FilterFalsePositives => "filter_false_positives",
    /// Reads answered by a null entry.
    NullHits => "null_hits",
    /// Point reads that reached sled.
    StoreReads => "store_reads",
    /// Keys asked of an outside source or a loader.
    SourceLoads => "source_loads",
    /// Loads from an outside source or a loader that failed.
    SourceErrors => "source_errors",
    /// Loads from an outside source or a loader that found nothing.
    SourceAbsences => "source_absences",
    /// Loads from an outside source of a key that had a copy.
    SourceReloads => "source_reloads",
    /// Reads that ended in an error because a source could not answer.
    UnavailableReads => "unavailable_reads",
    /// Reads that waited for a load that another had started.
    CoalescedWaits => "coalesced_waits",
    /// Reads answered with a value past its logical expiry.
    StaleServed => "stale_served",
    /// Background reloads started.
    Refreshes => "refreshes",
    /// Reads of an id that failed validation.
    ValidationRejects => "validation_rejects",
    /// Loads refused to spare a source.
    LimiterSheds => "limiter_sheds",
    /// Reads answered with a namespace's fallback value.
    FallbacksServed => "fallbacks_served",
    /// Answers that were checked against their source.
    AuditChecks => "audit_checks",
    /// Checks that found a change which the feed had not reported.
    AuditMismatches => "audit_mismatches",
    /// Keys removed at the end of their TTL.
    Expired => "expired_keys",
    /// Keys dropped to make room.
    Evicted => "evicted_keys",
    /// Keys that left memory and stay on disk.
    Spilled => "spilled_keys",
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters([u64; Counter::ALL.len()]);

impl Counters {
    #[inline(always)]
    pub(in crate::engine) fn add(&mut self, counter: Counter) {
        self.0[counter as usize] += 1;
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl FromIterator<(Counter, u64)> for Counters {
    fn from_iter<I: IntoIterator<Item = (Counter, u64)>>(counts: I) -> Self {
        let mut counters = Self::default();
        counts.into_iter().for_each(|(counter, count)| counters.0[counter as usize] += count);
        counters
    }
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Statistics {
    pub(crate) counters: Counters,
    /// The part of `counters` that is of no namespace.
    pub(crate) outside_namespaces: Counters,
    pub(crate) resident_keys: u64,
    /// Exact, where the totals lag behind each shard.
    pub(crate) memory_bytes: u64,
    pub(crate) null_entries: u64,
    pub(crate) null_bytes: u64,
    /// Of the built-in store's filter.
    pub(crate) filter_keys: u64,
    pub(crate) filter_capacity: u64,
    pub(crate) filter_bytes: u64,
    /// Some keys on disk are not yet behind the filter.
    pub(crate) filter_warming: bool,
}

impl Shards {
    /// Takes each shard's lock in turn, so the caller must hold none.
    pub(crate) fn statistics(&self) -> Statistics {
        let mut sum = Statistics::default();
        for shard in &self.locks {
            let shard = shard.lock();
            sum.counters += &shard.counters;
            sum.outside_namespaces += &shard.counters;
            shard.namespaces.iter().for_each(|held| sum.counters += &held.counters);
            for db_shard in shard.db_shards.iter() {
                sum.resident_keys += db_shard.resident();
                sum.memory_bytes += db_shard.bytes();
                for (_, entries, bytes) in db_shard.nulls().usage() {
                    sum.null_entries += entries as u64;
                    sum.null_bytes += bytes as u64;
                }
                match db_shard.filter() {
                    Some(filter) => {
                        sum.filter_keys += filter.len();
                        sum.filter_capacity += filter.capacity();
                        sum.filter_bytes += filter.bytes() as u64;
                    }
                    None => sum.filter_warming |= db_shard.has_cold_keys(),
                }
            }
        }
        sum
    }

    #[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
    pub(crate) fn assert_sums(&self) {
        for shard in &self.locks {
            shard.lock().db_shards.iter().for_each(|db_shard| db_shard.assert_sums());
        }
    }

    pub(crate) fn reset_statistics(&self) {
        for shard in &self.locks {
            let mut shard = shard.lock();
            shard.counters = Counters::default();
            shard.namespaces.iter_mut().for_each(|held| held.counters = Counters::default());
        }
    }
}
