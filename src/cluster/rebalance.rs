//! `SW.REBALANCE` and `SW.DRAIN`: asks for moves until the slots are spread as they should be.
//!
//! The primaries carry the moves out, so those that have begun go on if this node stops.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use tokio::time::timeout;

use super::{
    Directory, View,
    map::{Id, Map, MoveState, Presences, Refusal},
};
use crate::{
    base::{
        Error, ErrorKind,
        slots::{SLOTS, SlotSet},
    },
    replication::random_id,
};

/// So many are asked for at once, which keeps a change within etcd's bound on a transaction.
const MOVES_PER_ROUND: usize = 16;
const WATCH_PATIENCE: Duration = Duration::from_secs(5);

/// Some slots, their shard if they have one, and the shard that is to have them.
type Transfer = (SlotSet, Option<Id>, Id);

/// The fewest slots to move, so that all shards that are up have equal parts. To drain one, only
/// its slots move, and to shards that have some unless there are none.
fn plan(map: &Map, presences: &Presences, drained: Option<&Id>) -> Result<Vec<Transfer>, Refusal> {
    let mut up = Vec::new();
    for (id, shard) in &map.shards {
        if shard.is_up(presences) {
            up.extend((Some(id) != drained).then_some((id, &shard.slots)));
        } else if !shard.slots.is_empty() {
            return Err(format!("the primary {} is down", shard.primary));
        }
    }
    if drained.is_some() && up.iter().any(|(_, slots)| !slots.is_empty()) {
        up.retain(|(_, slots)| !slots.is_empty());
    }
    if up.is_empty() {
        return Err("there is no other primary to take the slots".into());
    }
    up.sort_by_key(|(_, slots)| Reverse(slots.len()));
    let due = |place: usize| SLOTS / up.len() + usize::from(place < SLOTS % up.len());
    let mut spare: Vec<(Option<&Id>, SlotSet)> = match drained {
        Some(id) => Vec::from_iter(map.shards.get(id).map(|it| (Some(id), it.slots.clone()))),
        None => {
            let excess = up
                .iter()
                .enumerate()
                .map(|(place, &(id, slots))| (Some(id), slots.iter().skip(due(place)).collect()));
            excess.chain([(None, map.unassigned())]).collect()
        }
    };
    let mut transfers = Vec::new();
    for (place, (to, slots)) in up.iter().enumerate().rev() {
        let mut lacking = due(place).saturating_sub(slots.len());
        for (from, offered) in &mut spare {
            let taken: SlotSet = offered.iter().take(lacking).collect();
            if !taken.is_empty() {
                (lacking, *offered) = (lacking - taken.len(), offered.without(&taken));
                transfers.push((taken, from.cloned(), (*to).clone()));
            }
        }
    }
    Ok(transfers)
}

impl Directory {
    /// Spreads the slots evenly, or with a primary's id takes all of its slots away. It ends when
    /// the old owners have dropped the keys too.
    pub(crate) async fn rebalance(&self, drained: Option<Id>) -> Result<(), Error> {
        let refused = |reason: String| Error::new(ErrorKind::Refused, reason);
        let (mut views, mut asked) = (self.subscribe(), BTreeSet::new());
        // A node that has just joined must get its part, though the watch has not told of it yet.
        let present = self.refresh().await?;
        let has_heard = |view: &View| present.keys().all(|id| view.presences.contains_key(id));
        let _or_one_has_left = timeout(WATCH_PATIENCE, views.wait_for(has_heard)).await.map(drop);
        loop {
            let view = views.borrow_and_update().clone();
            let (map, presences) = (&view.map, &view.presences);
            asked.iter().filter_map(|id| map.moves.get(id)).try_for_each(|it| match &it.state {
                MoveState::Failed(reason) => {
                    Err(refused(format!("slots {} did not move: {reason}", it.slots)))
                }
                MoveState::Cancelled => {
                    Err(refused(format!("the move of slots {} was cancelled", it.slots)))
                }
                MoveState::Running | MoveState::Done => Ok(()),
            })?;
            let shard = drained.as_ref().map(|node| match map.node(node)? {
                it if map.shards[&it.shard].primary == *node => Ok(&it.shard),
                _ => Err("That node is a replica, and has no slots of its own".to_owned()),
            });
            let shard = shard.transpose().map_err(refused)?;
            let transfers = plan(map, presences, shard).map_err(refused)?;
            if map.running_moves().next().is_none() {
                if transfers.is_empty() {
                    break;
                }
                let ids = [(); MOVES_PER_ROUND].map(|()| random_id());
                asked.extend(ids.iter().take(transfers.len()).cloned());
                let start = |next: &mut Map, _: &Presences| {
                    // On any other map the plan is made anew.
                    let planned =
                        transfers.iter().zip(&ids).filter(|_| map.head.epoch == next.head.epoch);
                    for ((slots, from, to), id) in planned.collect::<Vec<_>>() {
                        match from {
                            Some(from) => next.start_move(id, (from, to), slots)?,
                            None => next.assign(to, slots),
                        }
                    }
                    Ok(())
                };
                self.request(start).await?;
            }
            let _the_sender_is_ours = views.changed().await;
        }
        let is_tidy = |view: &View| {
            view.map.shards.values().all(|it| it.strays.is_empty() || !it.is_up(&view.presences))
        };
        let _the_sender_is_ours = views.wait_for(is_tidy).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::map::Presence;

    #[test]
    fn shards_end_with_equal_parts_and_only_the_excess_moves() {
        let (mut map, mut presences) = (Map::default(), Presences::new());
        let settle = |map: &mut Map, presences: &Presences, drained: Option<&Id>| {
            let mut moved = 0;
            for (slots, from, to) in plan(map, presences, drained).unwrap() {
                let id = random_id();
                map.start_move(&id, (&from.unwrap(), &to), &slots).unwrap();
                map.end_move(&id, MoveState::Done);
                moved += slots.len();
            }
            let sizes = map.shards.values().map(|it| it.slots.len()).filter(|&size| size > 0);
            let sizes: Vec<_> = sizes.collect();
            assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1, "{sizes:?}");
            assert_eq!(sizes.iter().sum::<usize>(), SLOTS);
            moved
        };
        let ids: Vec<Id> = (1..=40).map(|number| number.to_string()).collect();
        for (before, id) in ids.iter().enumerate() {
            let presence = Presence { run: id.clone(), ..Presence::default() };
            map.join((id, &presence), false, id).unwrap();
            presences.insert(id.clone(), presence);
            let expected = if before == 0 { 0 } else { SLOTS / (before + 1) };
            assert_eq!(settle(&mut map, &presences, None), expected);
        }
        for id in &ids[1..] {
            let own = map.shards[id].slots.len();
            assert_eq!(settle(&mut map, &presences, Some(id)), own);
            assert!(map.shards[id].slots.is_empty());
        }
        presences.remove(&ids[0]);
        assert!(plan(&map, &presences, None).unwrap_err().contains("is down"));
    }
}
