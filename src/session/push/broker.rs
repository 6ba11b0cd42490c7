//! Who is subscribed to what. One lock covers it, so all subscribers see messages in one order.

use std::sync::Arc;

use indexmap::IndexMap;

use super::mailbox::Push;
use crate::{base::glob, resp::Reply, session::Client};

/// Each has its own names and its own subscribers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Channel,
    Pattern,
    Shard,
}

type Subscribers = IndexMap<u64, Arc<Client>, hashbrown::DefaultHashBuilder>;

#[derive(Default)]
pub(crate) struct Broker {
    topics: [IndexMap<Box<[u8]>, Subscribers>; 3],
    scratch: Reply,
    /// How many clients have any subscription.
    pub(crate) clients: usize,
}

impl Broker {
    pub(crate) fn is_idle(&self) -> bool {
        self.clients == 0
    }

    pub(crate) fn names(&self, scope: Scope) -> impl ExactSizeIterator<Item = &[u8]> {
        self.topics[scope as usize].keys().map(|name| &**name)
    }

    pub(crate) fn subscribers(&self, scope: Scope, name: &[u8]) -> usize {
        self.topics[scope as usize].get(name).map_or(0, IndexMap::len)
    }

    /// Every subscription: its subscriber, its name, and whether that is a pattern.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&Arc<Client>, &[u8], bool)> {
        self.topics.iter().enumerate().flat_map(|(scope, topics)| {
            let is_pattern = scope == Scope::Pattern as usize;
            topics.iter().flat_map(move |(name, subscribers)| {
                subscribers.values().map(move |client| (client, &**name, is_pattern))
            })
        })
    }

    /// Tells the subscribers of the shard channels that are not `ours` to leave them.
    pub(crate) fn dismiss(&self, is_ours: impl Fn(&[u8]) -> bool) {
        let moved = self.topics[Scope::Shard as usize].iter().filter(|(name, _)| !is_ours(name));
        for client in moved.flat_map(|(_, subscribers)| subscribers.values()) {
            client.push(Push::SlotsLost);
        }
    }

    pub(crate) fn add(&mut self, scope: Scope, name: &[u8], client: &Arc<Client>) {
        self.topics[scope as usize]
            .entry(name.into())
            .or_default()
            .insert(client.id, client.clone());
    }

    pub(crate) fn remove(&mut self, scope: Scope, name: &[u8], client: &Client) {
        let topics = &mut self.topics[scope as usize];
        if let Some((index, _, subscribers)) = topics.get_full_mut(name) {
            subscribers.swap_remove(&client.id);
            if subscribers.is_empty() {
                topics.swap_remove_index(index);
            }
        }
    }

    /// Gives the number of deliveries.
    pub(crate) fn publish(&mut self, scope: Scope, channel: &[u8], message: &[u8]) -> usize {
        let Self { topics, scratch, .. } = self;
        let mut send = |subscribers: &Subscribers, elements: &[&[u8]]| {
            elements.iter().for_each(|element| scratch.bulk(element));
            let push = Push::Message(elements.len() as u8, scratch.take_bytes());
            subscribers
                .values()
                .filter(|client| client.push_shared(push.clone(), subscribers.len()))
                .count()
        };
        let kind: &[u8] = if scope == Scope::Shard { b"smessage" } else { b"message" };
        let mut deliveries = topics[scope as usize]
            .get(channel)
            .map_or(0, |subscribers| send(subscribers, &[kind, channel, message]));
        if scope == Scope::Channel {
            for (pattern, subscribers) in &topics[Scope::Pattern as usize] {
                if glob::matches(pattern, channel) {
                    deliveries += send(subscribers, &[b"pmessage", pattern, channel, message]);
                }
            }
        }
        deliveries
    }
}
