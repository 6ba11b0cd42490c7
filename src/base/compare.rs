/// `first == second`, without a call into libc for the lengths that keys and command names have.
#[inline(always)]
pub(crate) fn same_bytes(first: &[u8], second: &[u8]) -> bool {
    /// Compares `N` bytes from each end, which is all of them up to twice that length.
    #[inline(always)]
    fn same_ends<const N: usize>(first: &[u8], second: &[u8]) -> bool {
        (first.first_chunk::<N>() == second.first_chunk())
            & (first.last_chunk::<N>() == second.last_chunk())
    }
    first.len() == second.len()
        && match first.len() {
            2..4 => same_ends::<2>(first, second),
            4..8 => same_ends::<4>(first, second),
            8..16 => same_ends::<8>(first, second),
            16..=32 => same_ends::<16>(first, second),
            _ => first == second,
        }
}

#[cfg(test)]
mod tests {
    use super::same_bytes;

    #[test]
    fn sees_a_difference_at_any_place_and_length() {
        for length in 0..40 {
            let zeros = vec![0; length];
            assert!(
                same_bytes(&zeros, &zeros.clone()) && !same_bytes(&zeros, &vec![0; length + 1])
            );
            for place in 0..length {
                let mut other = zeros.clone();
                other[place] = 1;
                assert!(!same_bytes(&zeros, &other), "byte {place} of {length}");
            }
        }
    }
}
