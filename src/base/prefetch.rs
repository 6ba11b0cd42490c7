#![allow(unsafe_code)]

/// Asks the processor to start loading the cache line at `address`. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch is a hint that never faults, and every x86-64 processor has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: a prefetch is a hint that never faults and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

/// The same for a line that is about to be written, which another core may hold.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it never faults and changes no register. Processors that lack it skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    prefetch(address);
}

pub(crate) const LINE_BYTES: usize = 64;

/// The line at `address`, and the next.
#[inline(always)]
pub(crate) fn prefetch_pair(address: usize) {
    prefetch(address);
    prefetch(address + LINE_BYTES);
}

/// Every line of `value`.
#[inline(always)]
pub(crate) fn prefetch_whole<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).addr();
    (start & !(LINE_BYTES - 1)..start + size_of_val(value)).step_by(LINE_BYTES).for_each(prefetch);
}

/// Prefetches the first kilobyte of `bytes`; the processor sees for itself that more follows.
#[inline(always)]
pub(crate) fn prefetch_start(bytes: &[u8]) {
    prefetch_whole(&bytes[..bytes.len().min(1024)]);
}
