//! What `HOTKEYS` collects: the keys whose commands take the most time, and move the most bytes.
//!
//! While it runs every command is timed by itself, as for `MONITOR`. Otherwise it costs nothing.

use std::{
    cmp::Reverse,
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::{
    base::Millis,
    session::{dispatch::Call, vitals::ProcessUsage},
};

/// Beyond this much for its keys, a ranking forgets the lighter half of them.
const MAX_RANKING_BYTES: usize = 2 << 20;
const BYTES_PER_KEY: usize = 64;
/// A longer key is counted by its start.
const MAX_KEY_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Ranking {
    weights: HashMap<Box<[u8]>, u64>,
    bytes: usize,
}

impl Ranking {
    fn add(&mut self, key: &[u8], weight: u64) {
        let key = &key[..key.len().min(MAX_KEY_BYTES)];
        if let Some(sum) = self.weights.get_mut(key) {
            *sum += weight;
            return;
        }
        if self.bytes > MAX_RANKING_BYTES {
            let kept = self.top(self.weights.len() / 2);
            self.bytes = kept.iter().map(|(key, _)| key.len() + BYTES_PER_KEY).sum();
            self.weights = kept.into_iter().collect();
        }
        self.bytes += key.len() + BYTES_PER_KEY;
        self.weights.insert(key.into(), weight);
    }

    /// The heaviest first.
    pub(crate) fn top(&self, count: usize) -> Vec<(Box<[u8]>, u64)> {
        let mut all: Vec<_> = self.weights.iter().collect();
        all.sort_unstable_by_key(|(_, weight)| Reverse(**weight));
        all.into_iter().take(count).map(|(key, weight)| (key.clone(), *weight)).collect()
    }
}

/// One session of tracking.
pub(crate) struct Hotkeys {
    pub(crate) by_nanos: Option<Ranking>,
    pub(crate) by_bytes: Option<Ranking>,
    pub(crate) count: usize,
    /// One command in so many is ranked.
    pub(crate) sample_ratio: u32,
    pub(crate) limit: Option<Duration>,
    pub(crate) started_at: Millis,
    /// Of all commands, then of those that were ranked.
    pub(crate) nanos: u64,
    pub(crate) bytes: u64,
    pub(crate) sampled_bytes: u64,
    start: Moment,
    end: Option<Moment>,
}

#[derive(Clone, Copy)]
struct Moment {
    at: Instant,
    /// User and system.
    cpu_seconds: [f64; 2],
}

impl Moment {
    fn now() -> Self {
        let cpu_seconds = ProcessUsage::read().map(|it| [it.user_seconds, it.system_seconds]);
        Self { at: Instant::now(), cpu_seconds: cpu_seconds.unwrap_or_default() }
    }
}

/// The size of a request as clients send it.
pub(super) fn wire_bytes(words: &[&[u8]]) -> usize {
    let header = |count: usize| count.max(1).ilog10() as usize + 4;
    header(words.len())
        + words.iter().map(|word| header(word.len()) + word.len() + 2).sum::<usize>()
}

impl Hotkeys {
    /// With Redis's defaults, and no ranking yet.
    pub(crate) fn new(now: Millis) -> Self {
        Self {
            by_nanos: None,
            by_bytes: None,
            count: 10,
            sample_ratio: 1,
            limit: None,
            started_at: now,
            nanos: 0,
            bytes: 0,
            sampled_bytes: 0,
            start: Moment::now(),
            end: None,
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.end.is_none()
    }

    /// Says whether it was active. Call `Shared::touch` then.
    pub(crate) fn stop(&mut self) -> bool {
        let was_active = self.is_active();
        self.end.get_or_insert_with(Moment::now);
        was_active
    }

    pub(crate) fn is_over(&self) -> bool {
        self.limit.is_some_and(|limit| self.start.at.elapsed() >= limit)
    }

    /// How long it has run, and the process's seconds in user and system mode meanwhile.
    pub(crate) fn spent(&self) -> (Duration, [f64; 2]) {
        let end = self.end.unwrap_or_else(Moment::now);
        (end.at - self.start.at, [0, 1].map(|at| end.cpu_seconds[at] - self.start.cpu_seconds[at]))
    }

    /// A command's keys have equal shares in its cost.
    pub(super) fn record(&mut self, call: Call<'_>, nanos: u64, bytes: u64) {
        if !self.is_active() || self.is_over() {
            return;
        }
        self.nanos += nanos;
        self.bytes += bytes;
        let keys = call.spec.row.keys_in(call.words);
        if keys.is_empty() || fastrand::u32(..self.sample_ratio) > 0 {
            return;
        }
        self.sampled_bytes += bytes;
        for (ranking, cost) in [(&mut self.by_nanos, nanos), (&mut self.by_bytes, bytes)] {
            let Some(ranking) = ranking else { continue };
            keys.iter()
                .filter(|_| cost > 0)
                .for_each(|key| ranking.add(key, cost / keys.len() as u64));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heavy_keys_outlast_a_flood_of_others() {
        let mut ranking = Ranking::default();
        for number in 0..100_000_u32 {
            ranking.add(&number.to_le_bytes(), 1);
            if number % 1000 == 0 {
                ranking.add(b"heavy", 1);
            }
        }
        assert_eq!(ranking.top(1), [(b"heavy"[..].into(), 100)]);
        assert!(ranking.weights.len() * BYTES_PER_KEY <= MAX_RANKING_BYTES);
    }
}
