//! What the commands of several collections share.

use std::ops::Range;

use crate::{
    resp::Reply,
    session::{Args, CommandError, Outcome},
};

/// A sample with repeats has no other bound than the count that the client chose.
const MAX_SAMPLE_BYTES: usize = 128 << 20;
/// The reply for an empty string.
const MIN_ELEMENT_BYTES: usize = 6;

/// The indexes from `start` to `stop` inclusive, where negative ones count from the end.
pub(super) fn index_range(start: i64, stop: i64, length: usize) -> Range<usize> {
    let length = length as i64;
    let absolute = |index: i64| if index < 0 { index + length } else { index };
    let start = absolute(start).clamp(0, length);
    start as usize..absolute(stop).saturating_add(1).clamp(start, length) as usize
}

/// An integer whose sign is a direction, and whose magnitude therefore has to fit too.
pub(super) fn signed_count(args: &mut Args) -> Result<i64, CommandError> {
    const RANGE: &str =
        "value is out of range, value must between -9223372036854775807 and 9223372036854775807";
    Some(args.int()?).filter(|&count| count != i64::MIN).ok_or(CommandError::err(RANGE))
}

/// The count of `LPOP` and `SPOP`, if one is given.
pub(super) fn pop_count(args: &mut Args) -> Result<Option<usize>, CommandError> {
    let count = |_| args.clone().int_in(0.., "value is out of range, must be positive");
    Ok(args.peek().map(count).transpose()?.map(|count| count as usize))
}

/// The keys, the end and the count of `LMPOP` and `ZMPOP`.
pub(super) fn multi_pop_arguments<'a, End: Copy>(
    args: &mut Args<'a>,
    ends: &[(&str, End)],
) -> Result<(&'a [&'a [u8]], End, usize), CommandError> {
    let keys = args.int_in(1.., "numkeys should be greater than 0")?;
    let (keys, end) = (args.take(keys as usize)?, args.choice(ends).ok_or(CommandError::Syntax)?);
    let count =
        if args.eat("count") { args.int_in(1.., "count should be greater than 0")? } else { 1 };
    args.end()?;
    Ok((keys, end, count as usize))
}

/// Random indexes into a collection: distinct ones for a positive count, any for a negative one.
pub(super) struct Sample {
    count: usize,
    repeats: bool,
}

impl Sample {
    pub(super) fn of(count: i64) -> Self {
        Self { count: count.unsigned_abs() as usize, repeats: count < 0 }
    }

    /// Writes an array in which `write` gives `width` replies for each index below `length`.
    pub(super) fn write(
        &self,
        length: usize,
        width: usize,
        reply: &mut Reply,
        mut write: impl FnMut(usize, &mut Reply),
    ) -> Outcome {
        let mut random = fastrand::Rng::new();
        if self.repeats && length > 0 {
            let limit = reply.len() + MAX_SAMPLE_BYTES;
            let too_large =
                || CommandError::err("the reply would exceed 128 MB; ask for fewer elements");
            if self.count > MAX_SAMPLE_BYTES / MIN_ELEMENT_BYTES {
                return Err(too_large());
            }
            reply.array(self.count * width);
            return (0..self.count).try_for_each(|_| {
                write(random.usize(..length), reply);
                if reply.len() > limit { Err(too_large()) } else { Ok(reply.check_limit()?) }
            });
        }
        let count = self.count.min(length);
        reply.array(count * width);
        if count > length / 8 {
            // Knuth's selection sampling, which keeps the collection's order.
            let mut wanted = count;
            for index in 0..length {
                if random.usize(..length - index) < wanted {
                    wanted -= 1;
                    write(index, reply);
                }
            }
        } else {
            let mut taken = hashbrown::HashSet::with_capacity(count);
            let picks = std::iter::repeat_with(|| random.usize(..length));
            picks
                .filter(|&index| taken.insert(index))
                .take(count)
                .for_each(|index| write(index, reply));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_fair_and_repeat_only_when_asked() {
        for count in [2, 20, -20] {
            let mut hits = [0usize; 40];
            for _ in 0..40_000 / i64::abs(count) {
                let mut picked = Vec::new();
                Sample::of(count)
                    .write(40, 1, &mut Reply::default(), |index, _| picked.push(index))
                    .unwrap();
                picked.iter().for_each(|&index| hits[index] += 1);
                picked.sort_unstable();
                assert!(count < 0 || picked.is_sorted_by(|a, b| a < b));
            }
            // Eight standard deviations.
            assert!(hits.iter().all(|hits| hits.abs_diff(1000) < 250), "{count}: {hits:?}");
        }
    }
}
