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

/// Prefetches the first few cache lines of `bytes`; the processor sees for itself that more follow.
#[inline]
pub(crate) fn prefetch_start(bytes: &[u8]) {
    bytes.chunks(64).take(6).for_each(|line| prefetch(line.as_ptr().addr()));
}
