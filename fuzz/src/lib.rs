//! Joins the targets of `seawall::fuzzing` to libFuzzer.

use seawall::fuzzing::Target;

/// Mostly libFuzzer's own mutation. Otherwise a generated input takes the place of the old one, or
/// follows it.
pub fn mutate(target: &Target, data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let kept = match seed % 32 {
        0 => 0,
        1 => size.min(max_size),
        _ => return libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    };
    let input = target.input(seed.into());
    let added = input.len().min(max_size - kept);
    data[kept..][..added].copy_from_slice(&input[..added]);
    kept + added
}

#[macro_export]
macro_rules! fuzz {
    ($target:ident) => {
        use seawall::fuzzing::$target;

        libfuzzer_sys::fuzz_target!(|data: &[u8]| ($target.check)(data));
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            $crate::mutate(&$target, data, size, max_size, seed)
        });
    };
}
