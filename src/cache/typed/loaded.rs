use std::time::Duration;

use crate::{cache::lease::Terms, keyspace::Tag, namespace::MAX_LIFETIME};

/// What a loader found, and how it is to be kept. What it does not say is up to the key's
/// [`Namespace`](crate::Namespace).
///
/// ```
/// # use std::time::Duration;
/// let token = seawall::Loaded::new("s3cret").ttl(Duration::from_secs(300)).tag("tenant:7");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Loaded<V> {
    pub(super) value: Option<V>,
    pub(super) terms: Terms,
}

impl<V> Loaded<V> {
    /// A value.
    pub fn new(value: V) -> Self {
        Self::maybe(Some(value))
    }

    /// There is no such value. That is remembered for `null_for`, or for this one's `fresh_for`.
    pub fn absent() -> Self {
        Self::maybe(None)
    }

    /// A value, or that there is none.
    pub fn maybe(value: Option<V>) -> Self {
        Self { value, terms: Terms::USUAL }
    }

    /// How long it is served without loading it again.
    pub fn fresh_for(mut self, duration: Duration) -> Self {
        self.terms.fresh_for = Some(duration.min(MAX_LIFETIME));
        self
    }

    /// How much longer it is served while it is loaded again.
    pub fn stale_for(mut self, duration: Duration) -> Self {
        self.terms.stale_for = Some(duration.min(MAX_LIFETIME));
        self
    }

    /// It is fresh for up to `duration`, and never served stale.
    pub fn ttl(self, duration: Duration) -> Self {
        self.fresh_for(duration).stale_for(Duration::ZERO)
    }

    /// Adds a tag, by which [`Cache::invalidate_tags`](crate::Cache::invalidate_tags) voids it.
    pub fn tag(mut self, tag: impl AsRef<[u8]>) -> Self {
        self.terms.tags.push(Tag::of(tag.as_ref()));
        self
    }

    /// It goes to the callers who are waiting for it now, and the next one loads again.
    pub fn do_not_store(mut self) -> Self {
        self.terms.is_stored = false;
        self
    }
}

impl<V> From<V> for Loaded<V> {
    fn from(value: V) -> Self {
        Self::new(value)
    }
}
