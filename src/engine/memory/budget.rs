//! How much of `maxmemory` is left for entries.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::base::{Error, ErrorKind};

/// From this `maxmemory` up, the whole process stays within it.
const WHOLE_PROCESS_BYTES: u64 = 256 << 20;
/// Below that it may take this much more, as Redis does, so that a small cache has room for keys.
const ALLOWANCE_BYTES: u64 = 24 << 20;
/// One part in this many is left for what grows between two measurements.
const MARGIN_SHARE: u64 = 16;
const LEAST_MARGIN_SHARE: u64 = 20;
/// The measured overhead forgets one part in this many of its peak with each tick.
const DECAY_SHARE: u64 = 32;

/// The bytes for entries under `limit`, in a process that holds `overhead` beside them.
fn for_entries(limit: u64, overhead: u64) -> u64 {
    let resident = limit.saturating_add(ALLOWANCE_BYTES).min(WHOLE_PROCESS_BYTES).max(limit);
    let leaving = |share| resident.saturating_sub(overhead + limit / share);
    let three_quarters = limit - limit / 4;
    // Where the bound may be a container's, keys give way before the process is killed.
    let least = match limit >= WHOLE_PROCESS_BYTES {
        true => leaving(LEAST_MARGIN_SHARE).clamp(limit / 2, three_quarters),
        false => three_quarters,
    };
    leaving(MARGIN_SHARE).clamp(least, limit)
}

/// All that the budget depends on.
#[derive(Default)]
pub(super) struct Inputs {
    /// `maxmemory`, or its default.
    pub(super) limit: u64,
    /// What the program and the store are known to take. `None` if entries are to get the whole limit.
    pub(super) expected_overhead: Option<u64>,
    /// The recent peak of what the process holds beside entries, where it is ours alone.
    pub(super) measured_overhead: u64,
    pub(super) shield_bytes: u64,
}

impl Inputs {
    pub(super) fn budget(&self) -> u64 {
        let measured = self.measured_overhead.saturating_sub(self.shield_bytes);
        let budget = self
            .expected_overhead
            .map_or(self.limit, |expected| for_entries(self.limit, expected.max(measured)));
        budget.saturating_sub(self.shield_bytes).max(budget / 2)
    }

    pub(super) fn tick(&mut self) {
        self.measured_overhead -= self.measured_overhead.div_ceil(DECAY_SHARE);
    }
}

/// Half of the memory of the machine, or of the process's own cgroup if that is less.
pub(in crate::engine) fn default_limit() -> Result<u64, Error> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(ram)
        .map_err(|cause| Error::caused(ErrorKind::Io, "cannot read the memory size", cause))?;
    let pid = sysinfo::Pid::from_u32(std::process::id());
    let only_that = ProcessRefreshKind::nothing().without_tasks();
    let _else_it_has_no_cgroup =
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_that);
    let cgroups = [system.process(pid).and_then(|it| it.cgroup_limits()), system.cgroup_limits()];
    let limits = cgroups.into_iter().flatten().map(|limits| limits.total_memory);
    Ok(limits.fold(system.total_memory(), u64::min) / 2)
}

#[test]
fn entries_get_what_the_process_leaves_and_as_a_rule_three_quarters() {
    for (limit, overhead, expected) in [
        (16, 12, 16),
        (16, 100, 12),
        (96, 16, 96),
        (96, 30, 84),
        (240, 20, 221),
        (256, 20, 220),
        (256, 50, 192),
        (256, 100, 143),
        (256, 300, 128),
        (1024, 40, 920),
    ] {
        assert_eq!(for_entries(limit << 20, overhead << 20) >> 20, expected, "{limit}, {overhead}");
    }
    assert!(for_entries(u64::MAX, 0) > u64::MAX / 2);
}
