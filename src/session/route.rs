//! In a cluster, decides whether a command runs on this node, waits, or is sent elsewhere.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout_at;

use super::{
    CommandError, Flags, Next, Outcome, Session,
    dispatch::Call,
    push::{Scope, subscriptions},
};
use crate::{
    base::slots::{HashSlot, slot_of},
    cluster::{Endpoint, Routing, Standing, node_timeout},
    config::EndpointType,
    resp::Reply,
};

const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";
const DOWN: &str = "CLUSTERDOWN The cluster is down";

#[derive(Default)]
pub(crate) struct Route {
    /// Held only while a batch of commands runs.
    pub(crate) routing: Option<Arc<Routing>>,
    has_authority: bool,
    /// It has authority as the primary, and no slot is frozen.
    is_plain: bool,
    /// `READONLY` lets a replica answer its reads.
    pub(crate) reads_replicas: bool,
    /// The client is another node, so what it asks for is not passed on.
    pub(crate) is_node: bool,
}

/// Keys of several slots.
pub(crate) struct CrossSlot;

/// Shard channels count as keys.
#[inline]
pub(crate) fn slot_of_call(
    Call { spec, words, .. }: Call<'_>,
) -> Result<Option<HashSlot>, CrossSlot> {
    if let Some(key) = spec.only_key(words) {
        return Ok(Some(slot_of(key)));
    }
    let keys = match &*spec.name {
        "spublish" => words[1..2].into(),
        "ssubscribe" => words[1..].into(),
        _ => spec.row.keys_in(words),
    };
    keys.into_iter().try_fold(None, |slot, key| same_slot(slot, Some(slot_of(key))))
}

fn same_slot(
    first: Option<HashSlot>,
    second: Option<HashSlot>,
) -> Result<Option<HashSlot>, CrossSlot> {
    if first.zip(second).is_some_and(|(first, second)| first != second) {
        Err(CrossSlot)
    } else {
        Ok(first.or(second))
    }
}

impl From<CrossSlot> for CommandError {
    fn from(_: CrossSlot) -> Self {
        Self::coded(CROSS_SLOT)
    }
}

/// What a replica may do with a command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Subscribes,
    Reads,
    Writes,
}

impl Kind {
    fn of(call: Call<'_>) -> Self {
        match &*call.spec.name {
            "ssubscribe" => Self::Subscribes,
            "spublish" => Self::Writes,
            _ if call.spec.row.flags.contains(Flags::WRITE) => Self::Writes,
            _ => Self::Reads,
        }
    }
}

impl Route {
    fn serves(&self, routing: &Routing, slot: HashSlot, kind: Kind) -> bool {
        routing.slots.contains(slot)
            && match routing.standing {
                Standing::Replica { is_readable } => {
                    kind == Kind::Subscribes
                        || (kind == Kind::Reads && is_readable && self.reads_replicas)
                }
                _ => true,
            }
    }
}

impl Session {
    /// Call it after the batch has arrived, so that the authority covers every command in it.
    #[inline]
    pub(super) fn take_routing(&mut self) {
        if let Some(cluster) = self.shared.cluster.get() {
            let routing = cluster.router.current();
            self.route.has_authority = cluster.has_authority(&routing);
            self.route.is_plain = self.route.has_authority
                && routing.standing == Standing::Primary
                && routing.frozen.is_none();
            self.route.routing = Some(routing);
        }
    }

    fn own_address(&self) -> Option<std::net::SocketAddr> {
        self.client.peer.local_address.parse().ok()
    }

    pub(crate) fn ip_of(&self, endpoint: &Endpoint) -> String {
        let used = self.own_address().filter(|_| endpoint.ip.is_empty());
        used.map_or_else(|| endpoint.ip.clone(), |address| address.ip().to_canonical().to_string())
    }

    /// What this client is to connect to. With no host it is to keep the one that it has.
    pub(crate) fn address_of(&self, endpoint: &Endpoint) -> (Option<String>, u16) {
        let config = self.shared.config.load();
        let host = match config.cluster_preferred_endpoint_type {
            EndpointType::Ip => Some(self.ip_of(endpoint)),
            EndpointType::Hostname => Some(endpoint.hostname.clone().unwrap_or("?".into())),
            EndpointType::Unknown => None,
        };
        (host, endpoint.port_for(self.own_address().is_some_and(|it| it.port() == config.tls_port)))
    }

    /// Resolves when a command that blocks on these keys belongs to another node.
    pub(super) fn until_moved(&self, call: Call<'_>) -> Option<BoxFuture<'static, ()>> {
        let (cluster, slot) = (self.shared.cluster.get()?.clone(), slot_of_call(call).ok()??);
        Some(async move { cluster.router.until(|it| !it.slots.contains(slot)).await }.boxed())
    }

    /// Ends the subscriptions to shard channels that are no longer this shard's, and says so.
    #[cold]
    pub(super) fn leave_moved_channels(&mut self, reply: &mut Reply) {
        let names = self.subscriptions.names[Scope::Shard as usize].iter();
        for name in names.filter(|name| !self.shared.engine.owns(name)).cloned().collect::<Vec<_>>()
        {
            subscriptions::remove(self, Scope::Shard, &name);
            self.subscriptions.confirm("sunsubscribe", Scope::Shard, Some(&name), reply);
        }
    }
}

/// For a client's own command. `Wait` comes with `Session::next` set.
#[inline]
pub(super) fn admit(session: &mut Session, call: Call<'_>) -> Outcome {
    let slot = slot_of_call(call)?;
    let is_ours = |routing: &Arc<Routing>| slot.is_none_or(|slot| routing.slots.contains(slot));
    if session.route.is_plain && session.route.routing.as_ref().is_some_and(is_ours) {
        return Ok(());
    }
    decide(session, slot, Kind::of(call), call.spec.runs_script())
}

/// For the commands of a transaction together.
pub(super) fn admit_all<'a>(
    session: &mut Session,
    calls: impl Iterator<Item = Call<'a>>,
) -> Outcome {
    let (mut slot, mut kind, mut runs_script) = (None, Kind::Subscribes, false);
    for call in calls {
        slot = same_slot(slot, slot_of_call(call)?)?;
        (kind, runs_script) = (kind.max(Kind::of(call)), runs_script || call.spec.runs_script());
    }
    // A write without keys, such as a flush, concerns every slot, whatever the others name.
    decide(session, slot, kind, runs_script || kind == Kind::Writes)
}

#[cold]
fn decide(
    session: &mut Session,
    slot: Option<HashSlot>,
    kind: Kind,
    may_touch_any: bool,
) -> Outcome {
    let Some(routing) = session.route.routing.clone() else { return Ok(()) };
    // A slot that has just left is held below until its new owner knows.
    let is_frozen = |slot| routing.frozen.as_ref().is_some_and(|(frozen, _)| frozen.contains(slot));
    let is_elsewhere = |&slot: &_| !session.route.serves(&routing, slot, kind) && !is_frozen(slot);
    if let Some(slot) = slot.filter(is_elsewhere) {
        let owner =
            routing.owner(slot).ok_or(CommandError::coded("CLUSTERDOWN Hash slot not served"))?;
        let (host, port) = session.address_of(&owner.endpoint);
        return Err(CommandError::coded(format!(
            "MOVED {slot} {}:{port}",
            host.unwrap_or_default()
        )));
    }
    if !session.route.has_authority && (slot.is_some() || kind == Kind::Writes) {
        return Err(CommandError::coded(DOWN));
    }
    let Some((frozen, since)) = &routing.frozen else { return Ok(()) };
    if !may_touch_any && slot.map_or(kind != Kind::Writes, |slot| !frozen.contains(slot)) {
        return Ok(());
    }
    // It lasts that long only if etcd went away in the middle of the switch.
    let end =
        *since + node_timeout(&session.shared.config.load()).max(std::time::Duration::from_secs(6));
    let Some(cluster) =
        session.shared.cluster.get().filter(|_| std::time::Instant::now() < end).cloned()
    else {
        return Err(CommandError::coded(DOWN));
    };
    let thawed = async move {
        let _asked_again_anyway =
            timeout_at(end.into(), cluster.router.until(|it| it.frozen.is_none())).await;
        Reply::default()
    };
    session.next = Some(Next::Await(thawed.boxed()));
    Err(CommandError::Wait)
}

/// For a command that a script calls. `confined_to` is the one slot that the script may use, once
/// it has one, or `None` if it may use any of this node's.
pub(crate) fn admit_scripted(
    session: &Session,
    call: Call<'_>,
    confined_to: Option<&mut Option<HashSlot>>,
) -> Outcome {
    let (route, name) = (&session.route, &call.spec.name);
    let Some(routing) = &route.routing else { return Ok(()) };
    let slot = slot_of_call(call).map_err(|CrossSlot| {
        CommandError::err(format!(
            "Command '{name}' in script attempted to access keys that don't hash to the same slot"
        ))
    })?;
    if slot.is_some_and(|slot| !route.serves(routing, slot, Kind::of(call))) {
        return Err(CommandError::err(
            "Script attempted to access a non local key in a cluster node",
        ));
    } else if !route.has_authority && (slot.is_some() || Kind::of(call) == Kind::Writes) {
        return Err(CommandError::err(
            "Script attempted to access a key while the cluster is down",
        ));
    }
    if let Some(confined_to) = confined_to {
        *confined_to = same_slot(*confined_to, slot).or(Err(CommandError::err(
            "Script attempted to access keys that do not hash to the same slot",
        )))?;
    }
    Ok(())
}
