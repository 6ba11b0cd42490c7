//! The targets of the fuzzers in `fuzz/`, which need the crate's insides.

mod commands;
mod configuration;
mod formats;
mod glob;
mod journal;
mod json;
mod lua;
mod model;
mod namespaces;
mod requests;
mod resp;

pub use commands::COMMANDS;
pub use configuration::CONFIGURATION;
use fastrand::Rng;
pub use formats::{BINLOG, PAGES, PGOUTPUT, RDB};
pub use glob::GLOB;
pub use journal::JOURNAL;
pub use json::JSON;
pub use lua::{CJSON, CMSGPACK, LUA_PATTERNS};
pub use namespaces::NAMESPACES;
pub use resp::RESP;

/// Something that reads untrusted bytes.
pub struct Target {
    /// Panics on a fault.
    pub check: fn(&[u8]),
    /// Makes a likely input, which takes the place of a corpus and a dictionary.
    generate: fn(&mut Rng) -> Vec<u8>,
}

impl Target {
    /// The likely input that `seed` stands for.
    pub fn input(&self, seed: u64) -> Vec<u8> {
        (self.generate)(&mut Rng::with_seed(seed))
    }
}

/// For a target that reads its input as a series of choices.
fn noise(random: &mut Rng) -> Vec<u8> {
    (0..random.usize(..400)).map(|_| random.u8(..)).collect()
}

/// One of the words that spaces divide `pool` into.
fn pick(random: &mut Rng, pool: &'static str) -> &'static str {
    random.choice(pool.split(' ').collect::<Vec<_>>()).expect("a split is never empty")
}

/// What comes before and after the first `separator`.
fn halves(data: &[u8], separator: u8) -> (&[u8], &[u8]) {
    memchr::memchr(separator, data).map_or((data, &[]), |at| (&data[..at], &data[at + 1..]))
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    /// Checks generated inputs as they are, cut short, and with a few bytes changed.
    fn sample(target: &Target, inputs: usize, variants: usize) {
        let random = &mut crate::value::testing::seeded();
        for _ in 0..inputs {
            let whole = target.input(random.u64(..));
            for variant in 0..=variants {
                let mut input = whole.clone();
                for _ in 0..variant.min(random.usize(1..4)).min(input.len()) {
                    let byte = [0, 0x81, 0xff, b'9', random.u8(..30), random.u8(..)];
                    input[random.usize(..whole.len())] = random.choice(byte).unwrap();
                }
                if variant % 4 == 3 {
                    input.truncate(random.usize(..=whole.len()));
                }
                let outcome = catch_unwind(|| (target.check)(&input));
                assert!(outcome.is_ok(), "the input was b\"{}\"", input.escape_ascii());
            }
        }
    }

    macro_rules! samples {
        ($($name:ident: $target:ident, $inputs:literal, $variants:literal;)+) => {$(
            #[test]
            fn $name() {
                sample(&$target, $inputs, $variants);
            }
        )+};
    }

    samples! {
        binlog: BINLOG, 300, 0;
        cjson: CJSON, 300, 4;
        cmsgpack: CMSGPACK, 300, 4;
        commands: COMMANDS, 300, 1;
        configuration: CONFIGURATION, 20, 2;
        glob: GLOB, 2000, 1;
        journal: JOURNAL, 10, 0;
        json: JSON, 300, 3;
        lua_patterns: LUA_PATTERNS, 500, 2;
        namespaces: NAMESPACES, 30, 2;
        pages: PAGES, 60, 12;
        pgoutput: PGOUTPUT, 300, 8;
        rdb: RDB, 150, 20;
        resp: RESP, 500, 4;
    }
}
