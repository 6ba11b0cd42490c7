//! Spaces out the reloads of a copy whose reloads keep failing.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::{base::Millis, keyspace::Freshness};

/// When a reload may start after failures that asked for no pause.
pub(super) const AT_ONCE: Millis = 0;
const FIRST_PAUSE: Millis = 100;
const MAX_PAUSE: Millis = 5000;
/// At the bound all are forgotten, which costs each one early attempt.
const MAX_COPIES: usize = 16 * 1024;

/// By the key's hash and the copy's logical deadline, so that a new copy starts afresh.
#[derive(Default)]
pub(super) struct Backoffs(Mutex<HashMap<(u64, Millis), Backoff>>);

struct Backoff {
    pause: Millis,
    retry_at: Millis,
}

impl Backoffs {
    /// When the next reload may start, if one has failed.
    pub(super) fn retry_at(&self, hash: u64, copy: &Freshness) -> Option<Millis> {
        self.0.lock().get(&(hash, copy.until)).map(|backoff| backoff.retry_at)
    }

    /// Without `pauses`, the next reload may start at once.
    pub(super) fn note_failure(&self, hash: u64, copy: &Freshness, now: Millis, pauses: bool) {
        let mut all = self.0.lock();
        if all.len() >= MAX_COPIES {
            all.clear();
        }
        let backoff =
            all.entry((hash, copy.until)).or_insert(Backoff { pause: 0, retry_at: AT_ONCE });
        if pauses {
            backoff.pause = (backoff.pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
            backoff.retry_at = now + backoff.pause;
        }
    }
}
