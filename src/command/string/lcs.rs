//! The longest common subsequence of two strings.

use super::MAX_STRING_BYTES;
use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
};

/// Redis's limit, which comes of its four bytes a cell. Here it bounds the time taken.
const MAX_CELLS: usize = MAX_STRING_BYTES / 4;

/// A stretch of the subsequence that is unbroken in both strings.
struct Run {
    starts: [usize; 2],
    length: usize,
}

/// The runs of a longest common subsequence, last first. Ties are broken as in Redis.
fn runs(first: &[u8], second: &[u8]) -> Vec<Run> {
    // One bit for each pair of prefixes: whether it is better to shorten the first.
    let mut shorten_first = vec![0u64; (first.len() * second.len()).div_ceil(64)];
    let mut lengths = vec![0u32; if first.is_empty() { 0 } else { second.len() }];
    let mut cell = 0;
    for byte in first {
        let (mut diagonal, mut left) = (0, 0);
        for (other, above) in second.iter().zip(&mut lengths) {
            shorten_first[cell / 64] |= u64::from(*above > left) << (cell % 64);
            left = if byte == other { diagonal + 1 } else { left.max(*above) };
            diagonal = std::mem::replace(above, left);
            cell += 1;
        }
    }

    let mut runs: Vec<Run> = Vec::new();
    let (mut i, mut j) = (first.len(), second.len());
    while i > 0 && j > 0 {
        let cell = (i - 1) * second.len() + j - 1;
        if first[i - 1] == second[j - 1] {
            let continued = runs.pop_if(|run| run.starts == [i, j]).map_or(0, |run| run.length);
            (i, j) = (i - 1, j - 1);
            runs.push(Run { starts: [i, j], length: continued + 1 });
        } else if shorten_first[cell / 64] >> (cell % 64) & 1 == 1 {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    runs
}

pub(super) fn lcs(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let keys = [args.key()?, args.key()?];
    for key in keys {
        if tx.get(key)?.is_some_and(|entry| entry.text().is_none()) {
            return Err(CommandError::err("The specified keys must contain string values"));
        }
    }
    let (mut length_only, mut indexes, mut with_lengths, mut shortest) = (false, false, false, 0);
    while !args.is_empty() {
        if args.eat("minmatchlen") {
            shortest = args.int()?;
        } else if args.eat("len") {
            length_only = true;
        } else if args.eat("idx") {
            indexes = true;
        } else if args.eat("withmatchlen") {
            with_lengths = true;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    if length_only && indexes {
        return Err(CommandError::err(
            "If you want both the length and indexes, please just use IDX.",
        ));
    }
    let [first, second] =
        keys.map(|key| tx.found(key).and_then(|entry| entry.text()).unwrap_or_default());
    if (first.len() + 1).saturating_mul(second.len() + 1) > MAX_CELLS {
        return Err(CommandError::err(
            "Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }

    let mut runs = runs(first, second);
    let length = runs.iter().map(|run| run.length).sum();
    if length_only {
        reply.count(length);
    } else if indexes {
        runs.retain(|run| run.length as i64 >= shortest);
        reply.map(2);
        reply.bulk("matches");
        reply.array(runs.len());
        runs.iter().for_each(|run| run.reply(with_lengths, reply));
        reply.bulk("len");
        reply.count(length);
    } else {
        let parts = runs.iter().rev().map(|run| &first[run.starts[0]..][..run.length]);
        reply.bulk(parts.collect::<Vec<_>>().concat());
    }
    Ok(())
}

impl Run {
    fn reply(&self, with_length: bool, reply: &mut Reply) {
        reply.array(2 + usize::from(with_length));
        for start in self.starts {
            reply.array(2);
            reply.count(start);
            reply.count(start + self.length - 1);
        }
        if with_length {
            reply.count(self.length);
        }
    }
}
