//! What a namespace knows of its change feed: whether it is live, and which copies it has watched.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tokio::time::Instant;

use super::ActiveNamespace;
use crate::{base::Millis, keyspace::Freshness, namespace::FilterSync};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum FeedState {
    /// This kind of lookup has none.
    None,
    Starting,
    /// With the moment up to which every change is applied.
    Live(Instant),
    /// For a reason that may pass by itself.
    Broken(String),
    /// Until someone sets the database up for it.
    Missing(String),
}

impl FeedState {
    pub(super) fn problem(&self) -> Option<&str> {
        if let Self::Broken(reason) | Self::Missing(reason) = self { Some(reason) } else { None }
    }
}

/// A time without a gap in the feed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    /// The first epoch whose copies were watched.
    pub(super) from_epoch: u32,
    pub(super) until: Millis,
}

pub(super) struct Watch {
    pub(super) state: FeedState,
    /// The feed has been live since the namespace came into force.
    pub(super) was_live: bool,
    pub(super) latest: Span,
    /// The span before the latest gap.
    pub(super) previous: Span,
    /// A sync has promised that no copy of an earlier epoch is served again.
    pub(super) synced_epoch: u32,
}

impl ActiveNamespace {
    /// Whether the feed is live, or can be expected to be so soon.
    #[inline]
    pub(super) fn expects_feed(&self) -> bool {
        self.expects_feed.load(Relaxed)
    }

    pub(super) fn has_live_feed(&self) -> bool {
        matches!(self.watch.lock().state, FeedState::Live(_))
    }

    /// Returns the state before.
    pub(super) fn set_feed_state(&self, state: FeedState) -> FeedState {
        let mut watch = self.watch.lock();
        self.expects_feed.store(!matches!(state, FeedState::None | FeedState::Missing(_)), SeqCst);
        watch.was_live |= matches!(state, FeedState::Live(_));
        // A feed that could not even begin may never do so, and null entries must work meanwhile.
        let never_began = !watch.was_live && state.problem().is_some();
        self.has_exact_nils.store(self.expects_feed() && !never_began, SeqCst);
        std::mem::replace(&mut watch.state, state)
    }

    /// Notes that the feed watches the copies of `epoch` and later, and none before.
    pub(super) fn note_gap(&self, epoch: u32, now: Millis) {
        let watch = &mut *self.watch.lock();
        watch.previous =
            std::mem::replace(&mut watch.latest, Span { from_epoch: epoch, until: now });
    }

    /// Notes that a sync has vouched for the copies that the feed has watched, and for no others.
    pub(super) fn note_synced(&self) {
        let watch = &mut *self.watch.lock();
        watch.synced_epoch = watch.latest.from_epoch;
    }

    pub(super) fn is_before_sync(&self, copy: &Freshness) -> bool {
        (copy.definition as u32) < self.watch.lock().synced_epoch
    }

    /// Whether a nil from memory must be true after its request arrived.
    #[inline]
    pub(super) fn proves_absence(&self) -> bool {
        let has_opted_out =
            matches!(self.policy.filter_sync, FilterSync::Rescan | FilterSync::Announced);
        self.policy.is_strong() || (self.has_exact_nils.load(Relaxed) && !has_opted_out)
    }

    /// Whether an unwatched copy is inside its stale windows, counted from when it was last known
    /// to be true. Until a feed has begun, only the copy's own lifetimes bind it.
    pub(super) fn is_soon_after_gap(&self, copy: &Freshness, now: Millis) -> bool {
        let (watch, lifetimes) = (self.watch.lock(), &self.policy.lifetimes);
        let was_watched = copy.definition as u32 >= watch.previous.from_epoch;
        let true_at = copy.provenance.began.millis();
        let true_at = if was_watched { true_at.max(watch.previous.until) } else { true_at };
        let windows = (lifetimes.stale_for + lifetimes.stale_if_error).as_millis() as Millis;
        !watch.was_live || now < true_at + windows
    }

    /// Why nothing may be loaded, for a namespace that insists on a feed and has none.
    pub(super) fn lacks_required_feed(&self) -> Option<String> {
        if self.policy.filter_sync != FilterSync::Feed {
            return None;
        }
        let watch = self.watch.lock();
        Some(format!("`filter_sync` insists on a change feed: {}", watch.state.problem()?))
    }

    pub(super) fn why_behind(&self) -> String {
        match &self.watch.lock().state {
            FeedState::Broken(reason) | FeedState::Missing(reason) => {
                format!("the change feed is broken: {reason}")
            }
            FeedState::Starting => "the change feed has not started yet".into(),
            _ => "the change feed did not catch up in time".into(),
        }
    }
}
