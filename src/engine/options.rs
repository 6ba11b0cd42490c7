use std::path::PathBuf;

use crate::{base::Clock, keyspace::Victims, value::stream::StreamSettings};

/// What a power cut may cost. The death of the process alone never loses an acknowledged write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fsync {
    /// Nothing: a write is acknowledged once it is on the disk.
    Always,
    /// About the last second.
    #[default]
    EverySecond,
    /// Whatever the kernel has not written since the last checkpoint.
    Never,
}

/// Which keys may be dropped when there is no room: at the disk bound, or at the memory bound if
/// there is no store or it cannot take keys as fast as they come. Copies of a source's data may always be dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictionPolicy {
    /// None. Writes that add data are refused instead.
    #[default]
    NoEviction,
    /// Any key, the least useful first.
    AllKeys,
    /// Keys with a TTL, the least useful first.
    Volatile,
    /// Keys with a TTL, the soonest to expire first.
    VolatileTtl,
}

impl EvictionPolicy {
    pub(super) fn victims(self) -> Victims {
        match self {
            Self::NoEviction => Victims::Copies,
            Self::AllKeys => Victims::Any,
            Self::Volatile => Victims::Expiring,
            Self::VolatileTtl => Victims::SoonestExpiring,
        }
    }
}

/// The settings that can change while running.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) max_memory: Option<u64>,
    /// A bound on the keys in memory, for callers that think in entries.
    pub(crate) max_entries: Option<u64>,
    pub(crate) max_disk: Option<u64>,
    pub(crate) eviction: EvictionPolicy,
    pub(crate) fsync: Fsync,
    pub(crate) streams: StreamSettings,
}

pub(crate) struct Options {
    /// The store's folder. Without one the cache is memory-only.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) databases: u16,
    pub(crate) limits: Limits,
    pub(crate) clock: Clock,
    /// Measures the process, if all its memory is to count against the limit.
    pub(crate) resident_bytes: Option<fn() -> u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            folder: None,
            databases: 16,
            limits: Limits::default(),
            clock: Clock::default(),
            resident_bytes: None,
        }
    }
}
