//! The keys that are read most, from the engine's samples, in bounded memory.

use std::collections::HashMap;

use crate::engine::Sample;

/// Beyond this many, the keys with the lowest rates are forgotten.
const MAX_KEYS: usize = 256;
/// Older reads weigh less, by a factor of e in this many seconds.
const MEMORY_SECONDS: f64 = 8.0;
/// A key with fewer reads a second is forgotten.
const MIN_RATE: f64 = 0.005;
/// Fewer samples of a busy shard may be chance.
const MIN_SAMPLES: u32 = 4;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) db: u16,
    pub(super) bytes: Box<[u8]>,
    pub(super) is_cut: bool,
}

#[derive(Default)]
struct Score {
    rate: f64,
    samples: u32,
    /// Some of its samples stood for more than one read.
    is_estimate: bool,
}

impl Score {
    fn is_telling(&self) -> bool {
        self.samples >= MIN_SAMPLES || !self.is_estimate
    }
}

/// Highest rate first.
#[derive(Default)]
pub(super) struct Ranking(Vec<(Key, Score)>);

impl Ranking {
    /// `samples` cover the latest `seconds`.
    pub(super) fn advance(&mut self, samples: Vec<Sample>, seconds: f64) {
        let kept = (-seconds / MEMORY_SECONDS).exp();
        let mut scores: HashMap<Key, Score> = self.0.drain(..).collect();
        scores.values_mut().for_each(|score| score.rate *= kept);
        for Sample { db, key, is_cut, reads } in samples {
            let score = scores.entry(Key { db, bytes: key, is_cut }).or_default();
            score.rate += (1.0 - kept) * reads as f64 / seconds;
            score.samples = score.samples.saturating_add(1);
            score.is_estimate |= reads > 1;
        }
        self.0.extend(scores.into_iter().filter(|(_, score)| score.rate >= MIN_RATE));
        self.0.sort_unstable_by(|(_, first), (_, second)| second.rate.total_cmp(&first.rate));
        self.0.truncate(MAX_KEYS);
    }

    /// Keys with their reads a second, then those that are only examples of the traffic.
    pub(super) fn keys(&self) -> impl Iterator<Item = (&Key, Option<f64>)> {
        let those = |telling| self.0.iter().filter(move |(_, it)| it.is_telling() == telling);
        let examples = those(false).map(|(key, _)| (key, None));
        those(true).map(|(key, score)| (key, Some(score.rate))).chain(examples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_stands_out_of_endless_others_and_fades() {
        let sample =
            |key: String| Sample { db: 0, key: key.into_bytes().into(), is_cut: false, reads: 100 };
        let mut ranking = Ranking::default();
        for second in 0..60 {
            let others = (0..1000).map(|n| format!("{second}:{n}"));
            ranking.advance(others.chain(vec!["hot".into(); 5]).map(sample).collect(), 1.0);
        }
        let keys: Vec<_> = ranking.keys().collect();
        assert_eq!((keys.len(), &*keys[0].0.bytes), (MAX_KEYS, &b"hot"[..]));
        assert_eq!((keys[0].1.map(f64::round), keys[1].1), (Some(500.0), None));
        ranking.advance(Vec::new(), 120.0);
        assert_eq!(ranking.keys().count(), 0);
    }
}
