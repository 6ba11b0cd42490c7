//! Deleting and acknowledging entries by id.

use super::{REFERENCES, edit_group, event, find_group, parse_ids};
use crate::{
    engine::{Event, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{
        Patch, Stream,
        stream::{References, StreamId},
    },
};

const DELETED: Event = event("xdel");

/// What became of one id, by the number in the reply.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Unknown = -1,
    Deleted = 1,
    StillNeeded = 2,
}

pub(super) fn xdel(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let deleted = tx.update(args.key()?, DELETED, |stream: &mut Stream, patch| {
        let ids = parse_ids(args.rest());
        ids.map(|ids| ids.into_iter().filter(|id| stream.delete(*id, patch)).count())
    })?;
    reply.count(deleted.unwrap_or(Ok(0))?);
    Ok(())
}

pub(super) fn xack(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let acknowledged = edit_group(tx, (args.key()?, args.bytes()?), Event::SILENT, |edit| {
        let ids = parse_ids(args.rest());
        ids.map(|ids| ids.into_iter().filter(|id| edit.acknowledge(*id)).count())
    })?;
    reply.count(acknowledged.unwrap_or(Ok(0))?);
    Ok(())
}

pub(super) fn xdelex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let exists = tx.read::<Stream>(key)?.is_some();
    decide_each(tx, (key, exists), args, reply, delete)
}

pub(super) fn xackdel(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, group) = (args.key()?, args.bytes()?);
    let exists = find_group(tx, key, group)?.is_some();
    decide_each(tx, (key, exists), args, reply, |stream, id, references, patch| {
        if stream.edit_group(group, patch, |edit| edit.acknowledge(id)) != Some(true) {
            return Fate::Unknown;
        }
        match delete(stream, id, references, patch) {
            Fate::Unknown => Fate::Deleted,
            fate => fate,
        }
    })
}

fn delete(
    stream: &mut Stream,
    id: StreamId,
    references: References,
    patch: &mut Patch<'_>,
) -> Fate {
    match references {
        References::Respect if stream.groups().values().any(|group| group.needs(id)) => {
            return Fate::StillNeeded;
        }
        References::Delete => stream.acknowledge_everywhere(&[id], patch),
        _ => {}
    }
    if stream.delete(id, patch) { Fate::Deleted } else { Fate::Unknown }
}

fn decide_each(
    tx: &mut Tx<'_>,
    (key, exists): (&[u8], bool),
    mut args: Args<'_>,
    reply: &mut Reply,
    decide: impl Fn(&mut Stream, StreamId, References, &mut Patch<'_>) -> Fate,
) -> Outcome {
    let (mut references, mut ids) = (None, None);
    while !args.is_empty() {
        if args.len() > 1 && args.eat("ids") {
            let count = args.int_in(1.., "Number of IDs must be a positive integer")?;
            let mismatch = "The `numids` parameter must match the number of arguments";
            ids = Some(args.take(count as usize).or(Err(CommandError::err(mismatch)))?);
        } else if references.replace(args.choice(REFERENCES).ok_or(CommandError::Syntax)?).is_some()
        {
            return Err(CommandError::Syntax);
        }
    }
    let ids = ids.ok_or(CommandError::err("IDS option is required"))?;
    reply.array(ids.len());
    if !exists {
        ids.iter().for_each(|_| reply.int(Fate::Unknown as i64));
        return Ok(());
    }
    let ids = parse_ids(ids)?;
    let shrank = tx.update(key, Event::SILENT, |stream: &mut Stream, patch| {
        let before = stream.entries().len();
        for id in ids {
            reply.int(decide(stream, id, references.unwrap_or_default(), patch) as i64);
        }
        stream.entries().len() < before
    })?;
    if shrank == Some(true) {
        tx.announce(key, DELETED);
    }
    Ok(())
}
