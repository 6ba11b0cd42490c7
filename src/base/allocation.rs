/// What allocators hand out for `bytes`: four sizes to each doubling, and whole pages beyond.
#[inline]
pub(crate) fn allocation_size(bytes: usize) -> usize {
    const MAX_CLASSED_BYTES: usize = 512 << 10;
    let step = if bytes > MAX_CLASSED_BYTES { 4096 } else { bytes.next_power_of_two() / 8 };
    let below_step = step.max(16) - 1;
    (bytes + below_step) & !below_step
}

/// Whether so little of an allocation is unused that it is not worth moving out of.
#[inline]
pub(crate) fn fills(used_bytes: usize, allocated_bytes: usize) -> bool {
    used_bytes + used_bytes / 16 >= allocated_bytes
}
