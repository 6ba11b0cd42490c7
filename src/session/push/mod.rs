//! What clients are sent without asking: messages, keyspace notifications and invalidations.
//!
//! All of it is queued in the receiver's [`Mailbox`], often under shard locks, and sent by the
//! receiver's own task. Lock order: shards, the broker or the tracker, a mailbox.
//!
//! A connection takes its pushes before it runs new requests, after each, and before it sends, so an
//! invalidation precedes the reply to any later request.

mod broker;
mod mailbox;
mod subkeys;
pub(crate) mod subscriptions;
pub(crate) mod tracker;
pub(crate) mod tracking;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use self::{broker::Broker, tracker::Tracker};
use arc_swap::ArcSwap;
pub(crate) use broker::Scope;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    config::{Config, KeyspaceEvents},
    engine::{Engine, EventClass, Notice, Observer},
    keyspace::Db,
};

pub(crate) use mailbox::{Mailbox, Push};
pub(crate) use subscriptions::Subscriptions;
pub(crate) use tracking::Tracking;

#[derive(Default)]
struct Settings {
    events: KeyspaceEvents,
    max_tracked_keys: usize,
}

#[derive(Default)]
pub(crate) struct Hub {
    settings: ArcSwap<Settings>,
    pub(crate) broker: Mutex<Broker>,
    pub(crate) tracker: Mutex<Tracker>,
    /// So that neither lock is taken while its feature is idle.
    has_trackers: AtomicBool,
    has_broadcasts: AtomicBool,
}

impl Hub {
    pub(crate) fn start(config: &Config, engine: &Engine) -> Arc<Self> {
        let hub = Arc::new(Self::default());
        engine.observer.install(Box::new(hub.clone()));
        hub.configure(config, engine);
        hub
    }

    pub(crate) fn configure(&self, config: &Config, engine: &Engine) {
        self.settings.store(Arc::new(Settings {
            events: config.notify_keyspace_events,
            max_tracked_keys: config.tracking_table_max_keys,
        }));
        self.change_tracker(engine, |tracker| tracker.trim(config.tracking_table_max_keys));
    }

    /// The clients with a subscription that their user may no longer have.
    pub(crate) fn forbidden_subscribers(&self) -> Vec<Arc<super::Client>> {
        let broker = self.broker.lock();
        let forbidden = broker.all().filter(|(client, name, is_pattern)| {
            let user = client.state.lock().user.clone();
            user.is_some_and(|user| !user.permissions.load().allows_channel(name, *is_pattern))
        });
        forbidden.map(|(client, ..)| client.clone()).collect()
    }

    /// To be called several times a second.
    pub(crate) fn sweep(&self, engine: &Engine) {
        self.tracker.lock().sweep(engine.now());
    }

    /// For INFO, by name.
    pub(crate) fn figures(&self) -> [(&'static str, usize); 6] {
        let [keys, items, prefixes] = self.tracker.lock().totals();
        let broker = self.broker.lock();
        [
            ("pubsub_channels", broker.names(Scope::Channel).len()),
            ("pubsub_patterns", broker.names(Scope::Pattern).len()),
            ("pubsubshard_channels", broker.names(Scope::Shard).len()),
            ("tracking_total_keys", keys),
            ("tracking_total_items", items),
            ("tracking_total_prefixes", prefixes),
        ]
    }

    /// The engine reports changes only while someone could care.
    pub(crate) fn change_tracker<T>(
        &self,
        engine: &Engine,
        change: impl FnOnce(&mut Tracker) -> T,
    ) -> T {
        let mut tracker = self.tracker.lock();
        let result = change(&mut tracker);
        let (events, has_trackers) = (self.settings.load().events, tracker.clients() > 0);
        self.has_trackers.store(has_trackers, Relaxed);
        engine.observer.switch(
            has_trackers || ['K', 'E'].iter().chain(&subkeys::LETTERS).any(|it| events.has(*it)),
        );
        result
    }

    /// Sends the invalidations that have been gathered by prefix. A connection calls this before
    /// it answers, so a pipeline's changes go out together, and before they are acknowledged.
    #[inline]
    pub(crate) fn broadcast(&self) {
        if self.has_broadcasts.load(Relaxed) {
            let mut tracker = self.tracker.lock();
            tracker.broadcast();
            self.has_broadcasts.store(false, Relaxed);
        }
    }

    fn invalidate(&self, notice: &Notice<'_>) {
        // The client that stumbles on an expired key did not change it.
        let is_anonymous = matches!(notice.event.class, EventClass::Expired | EventClass::Evicted);
        let author = if is_anonymous { 0 } else { notice.client };
        let mut tracker = self.tracker.lock();
        tracker.invalidate(notice.key, author);
        if tracker.gather(notice.key, author) {
            match notice.client == 0 || tracker.has_gathered_enough() {
                true => tracker.broadcast(),
                false => self.has_broadcasts.store(true, Relaxed),
            }
        }
    }

    fn notify(&self, notice: &Notice<'_>) {
        let events = self.settings.load().events;
        if !events.has(char::from(notice.event.class as u8)) {
            return;
        }
        let mut broker = self.broker.lock();
        let (key, event) = (notice.key, notice.event.name.as_bytes());
        for (letter, kind, subject, message) in
            [('K', "keyspace", key, event), ('E', "keyevent", event, key)]
        {
            if events.has(letter) && !broker.is_idle() {
                let mut channel = SmallVec::<[u8; 128]>::new();
                let mut digits = itoa::Buffer::new();
                let database = digits.format(notice.db.number().unwrap_or_default());
                for part in [b"__", kind.as_bytes(), b"@", database.as_bytes(), b"__:", subject] {
                    channel.extend_from_slice(part);
                }
                broker.publish(Scope::Channel, &channel, message);
            }
        }
    }
}

impl Observer for Arc<Hub> {
    fn notice(&self, notice: &Notice<'_>) {
        if notice.changed && self.has_trackers.load(Relaxed) {
            self.invalidate(notice);
        }
        self.notify(notice);
    }

    fn fields_changed(&self, notice: &Notice<'_>, patch: &[u8]) {
        let events = self.settings.load().events;
        if events.has('h') && subkeys::LETTERS.into_iter().any(|letter| events.has(letter)) {
            subkeys::publish(notice, patch, events, &mut self.broker.lock());
        }
    }

    fn replaced(&self, _: &[Db]) {
        self.tracker.lock().invalidate_all();
    }
}
