//! Spikes above `latency-monitor-threshold`.

use std::collections::{BTreeMap, VecDeque};

pub(crate) const KEPT_SPIKES: usize = 160;

#[derive(Default)]
pub(crate) struct Series {
    /// Unix seconds and milliseconds, at most one for each second, the oldest first.
    pub(crate) spikes: VecDeque<(u64, u64)>,
    pub(crate) worst_ms: u64,
}

#[derive(Default)]
pub(crate) struct Events(pub(crate) BTreeMap<&'static [u8], Series>);

impl Events {
    pub(crate) fn add(&mut self, event: &'static str, unix_seconds: u64, ms: u64) {
        let series = self.0.entry(event.as_bytes()).or_default();
        series.worst_ms = series.worst_ms.max(ms);
        match series.spikes.back_mut() {
            Some((second, worst)) if *second == unix_seconds => *worst = ms.max(*worst),
            _ => series.spikes.push_back((unix_seconds, ms)),
        }
        if series.spikes.len() > KEPT_SPIKES {
            series.spikes.pop_front();
        }
    }
}
