//! The commands that change the map. Each answers once this node routes by the changed one.

use std::{sync::Arc, time::Duration};

use super::{cluster, keys::valid_slot};
use crate::{
    base::{Error, slots::SlotSet},
    cluster::{Cluster, Directory, Id, Map, MoveState, Presences, Urgency},
    engine::Tx,
    replication::random_id,
    resp::Reply,
    session::{Args, CommandError, Next, Outcome, Session},
};

/// A replica that is loading takes up a change only afterwards.
const INSTALL_PATIENCE: Duration = Duration::from_secs(1);

/// It goes on even if the client leaves.
fn in_background<F>(
    session: &mut Session,
    work: impl FnOnce(Arc<Cluster>, Arc<Directory>) -> F,
) -> Outcome
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let cluster = cluster(session)?;
    let directory = cluster.directory.clone().ok_or(CommandError::err(
        "an emulated cluster has one node; start with `cluster-enabled yes` and `cluster-etcd` for more",
    ))?;
    let work = work(cluster.clone(), directory.clone());
    session.next = Some(Next::ok_after(tokio::spawn(async move {
        work.await?;
        let epoch = directory.view().map.head.epoch;
        let installed = cluster.router.until(|routing| routing.map.head.epoch >= epoch);
        let _made_all_the_same = tokio::time::timeout(INSTALL_PATIENCE, installed).await;
        Ok::<_, Error>(())
    })));
    Ok(())
}

/// `edit` is also given this node's id.
fn change(
    session: &mut Session,
    edit: impl Fn(&mut Map, &Presences, &Id) -> Result<(), String> + Send + Sync + 'static,
) -> Outcome {
    in_background(session, |cluster, directory| async move {
        directory.request(|map, presences| edit(map, presences, &cluster.id)).await
    })
}

fn node_id(args: &mut Args) -> Result<Id, CommandError> {
    let id = args.bytes()?;
    Ok(String::from_utf8_lossy(&id[..id.len().min(128)]).into())
}

pub(super) fn rebalance(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    let drained = (!args.is_empty()).then(|| node_id(&mut args)).transpose()?;
    in_background(session, |_, directory| async move { directory.rebalance(drained).await })
}

pub(super) fn replicate(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    let (primary, has_keys) = (node_id(&mut args)?, tx.counts(tx.db)?.keys > 0);
    change(session, move |map, _, own| map.replicate(own, &primary, has_keys))
}

pub(super) fn forget(session: &mut Session, _: &mut Tx, mut args: Args, _: &mut Reply) -> Outcome {
    let node = node_id(&mut args)?;
    change(session, move |map, presences, own| map.forget((own, &node), presences))
}

pub(super) fn failover(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    let urgency = args.choice(&[("force", Urgency::Force), ("takeover", Urgency::Takeover)]);
    args.end()?;
    in_background(session, |cluster, directory| async move {
        cluster.fail_over(&directory, urgency.unwrap_or(Urgency::Planned)).await
    })
}

/// The shard of a primary.
fn shard_led_by(map: &Map, node: &Id, refusal: &str) -> Result<Id, String> {
    let shard = &map.node(node)?.shard;
    if map.shards[shard].primary == *node { Ok(shard.clone()) } else { Err(refusal.into()) }
}

const ONLY_PRIMARIES: &str = "Slot migration can only be used on primary nodes.";

pub(super) fn migrate_slots(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    let mut moves = Vec::new();
    while args.eat("slotsrange") {
        let mut slots = SlotSet::default();
        while !args.eat("node") {
            let ends = valid_slot(args.int()?).zip(valid_slot(args.int()?));
            let (first, last) = ends.ok_or(CommandError::err("Invalid or out of range slot"))?;
            if first > last {
                return Err(CommandError::err(format!(
                    "Start slot number {first} is greater than end slot number {last}."
                )));
            }
            slots = slots.union(&(first..=last).collect());
        }
        if slots.is_empty() {
            return Err(CommandError::err("No slot ranges specified"));
        }
        moves.push((random_id(), slots, node_id(&mut args)?));
    }
    args.end()?;
    change(session, move |map, presences, own| {
        let from = shard_led_by(map, own, ONLY_PRIMARIES)?;
        moves.iter().try_for_each(|(id, slots, node)| {
            let to = shard_led_by(map, node, "The target node is not a primary.")?;
            if !map.shards[&to].is_up(presences) {
                return Err("The target node is down.".into());
            }
            map.start_move(id, (&from, &to), slots)
        })
    })
}

pub(super) fn cancel_moves(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    args.eat("all");
    args.end()?;
    change(session, |map, _, own| {
        let from = shard_led_by(map, own, ONLY_PRIMARIES)?;
        let ours = map.running_moves().filter(|(_, it)| it.from == from);
        let ours: Vec<_> = ours.map(|(id, _)| id.clone()).collect();
        ours.iter().for_each(|id| map.end_move(id, MoveState::Cancelled));
        Ok(())
    })
}
