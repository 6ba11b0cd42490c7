use crate::engine::{Counter, Engine};

macro_rules! statistics {
    ($($(#[$doc:meta])+ $field:ident = $counter:ident,)+) => {
        /// Counts since the cache was opened, and sizes as they are now.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Statistics {
            $($(#[$doc])+ pub $field: u64,)+
            /// Keys in memory.
            pub resident_keys: u64,
            /// Null entries held.
            pub null_entries: u64,
            /// The memory of entries, tables, filters and null entries.
            pub memory_bytes: u64,
            /// Sources whose circuit breaker is not closed.
            pub breakers_open: u64,
        }

        impl Statistics {
            pub(super) fn of(engine: &Engine) -> Self {
                let statistics = engine.shards.statistics();
                Self {
                    $($field: statistics.counters[Counter::$counter],)+
                    resident_keys: statistics.resident_keys,
                    null_entries: statistics.null_entries,
                    memory_bytes: statistics.memory_bytes,
                    breakers_open: engine.breakers_open() as u64,
                }
            }
        }
    };
}

statistics! {
    /// Reads that found a value, also by waiting for its source.
    hits = Hits,
    /// Reads that found none.
    misses = Misses,
    /// Reads answered "absent" by a filter.
    filter_rejects = FilterRejects,
    /// Absent keys that a filter let through.
    filter_false_positives = FilterFalsePositives,
    /// Reads answered by a null entry.
    null_hits = NullHits,
    /// Point reads that reached the disk store.
    store_reads = StoreReads,
    /// Keys asked of a source or a loader.
    source_loads = SourceLoads,
    /// Those that failed.
    source_errors = SourceErrors,
    /// Reads that waited for a load that another had started.
    coalesced_waits = CoalescedWaits,
    /// Reads answered with a stale copy.
    stale_served = StaleServed,
    /// Background reloads started.
    refreshes = Refreshes,
    /// Reads of an id that failed validation.
    validation_rejects = ValidationRejects,
    /// Loads refused to spare a source.
    limiter_sheds = LimiterSheds,
    /// Keys removed at the end of their TTL.
    expired_keys = Expired,
    /// Keys dropped to make room.
    evicted_keys = Evicted,
}
