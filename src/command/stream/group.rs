//! `XGROUP`: making and removing groups and consumers.

use super::{
    CONSUMER_CREATED, Member, add::new_stream, check_new_name, edit_group, event, find_group,
    no_group_in, parse_edge, parse_id, subcommand_syntax,
};
use crate::{
    engine::{Event, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{
        Patch, Stream,
        stream::{History, StreamId},
    },
};

fn key_required() -> CommandError {
    CommandError::err(
        "The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use \
         the MKSTREAM option to create an empty stream automatically.",
    )
}

/// The history of a stream that must exist and have this group.
fn require(tx: &mut Tx<'_>, key: &[u8], group: &[u8]) -> Result<History, CommandError> {
    let stream = tx.read::<Stream>(key)?.ok_or_else(key_required)?;
    let has_group = stream.groups().contains_key(group);
    has_group.then(|| stream.history()).ok_or_else(|| no_group_in(key, group))
}

/// Where a group is to stand.
struct Position<'a> {
    id: &'a [u8],
    entries_read: Option<u64>,
    creates_stream: bool,
}

impl<'a> Position<'a> {
    fn parse(args: &mut Args<'a>, is_new: bool) -> Result<Self, CommandError> {
        let mut position = Self { id: args.bytes()?, entries_read: None, creates_stream: false };
        while !args.is_empty() {
            if is_new && args.eat("mkstream") {
                position.creates_stream = true;
            } else if args.len() > 1 && args.eat("entriesread") {
                let read @ -1.. = args.int()? else {
                    return Err(CommandError::err("value for ENTRIESREAD must be positive or -1"));
                };
                position.entries_read = read.try_into().ok();
            } else {
                return Err(subcommand_syntax(args));
            }
        }
        Ok(position)
    }

    fn resolve(
        &self,
        history: History,
        parse: impl FnOnce(&[u8]) -> Result<StreamId, CommandError>,
    ) -> Result<(StreamId, Option<u64>), CommandError> {
        let id = if self.id == b"$" { history.last_id } else { parse(self.id)? };
        Ok((id, self.entries_read.map(|read| read.min(history.entries_added))))
    }
}

pub(super) fn create(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    const CREATED: Event = event("xgroup-create");
    let (key, name, position) = (args.key()?, args.bytes()?, Position::parse(&mut args, true)?);
    if let Err(too_long) = check_new_name(tx, name) {
        find_group(tx, key, name)?.ok_or(too_long)?;
    }
    let create = |stream: &mut Stream, patch: &mut Patch<'_>| {
        let (id, entries_read) = position.resolve(stream.history(), parse_id)?;
        let taken = CommandError::coded("BUSYGROUP Consumer Group name already exists");
        stream.create_group(name, id, entries_read, patch).then_some(()).ok_or(taken)
    };
    match tx.update(key, CREATED, create)? {
        Some(outcome) => outcome?,
        None if position.creates_stream => {
            let mut stream = new_stream(tx);
            create(&mut stream, &mut Patch::discarding())?;
            tx.put(key, stream, Ttl::Keep, CREATED)?;
        }
        None => return Err(key_required()),
    }
    reply.ok();
    Ok(())
}

pub(super) fn setid(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, position) = (args.key()?, args.bytes()?, Position::parse(&mut args, false)?);
    let (id, entries_read) = position.resolve(require(tx, key, name)?, |id| parse_edge(id, 0))?;
    edit_group(tx, (key, name), event("xgroup-setid"), |edit| edit.set_position(id, entries_read))?;
    reply.ok();
    Ok(())
}

pub(super) fn destroy(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name) = (args.key()?, args.bytes()?);
    let destroy = |stream: &mut Stream, patch: &mut Patch<'_>| stream.destroy_group(name, patch);
    reply.flag(tx.update(key, event("xgroup-destroy"), destroy)?.ok_or_else(key_required)?);
    Ok(())
}

pub(super) fn create_consumer(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, consumer, now) = (args.key()?, args.bytes()?, args.bytes()?, tx.now());
    require(tx, key, name)?;
    Member { group: name, consumer }.check_name(tx, key)?;
    let created = edit_group(tx, (key, name), CONSUMER_CREATED, |edit| {
        !edit.group().consumers().contains_key(consumer) && edit.see(consumer, now)
    })?;
    reply.flag(created == Some(true));
    Ok(())
}

pub(super) fn delete_consumer(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, consumer) = (args.key()?, args.bytes()?, args.bytes()?);
    require(tx, key, name)?;
    let event = event("xgroup-delconsumer");
    let pending = edit_group(tx, (key, name), event, |edit| edit.remove_consumer(consumer))?;
    reply.count(pending.flatten().unwrap_or(0));
    Ok(())
}
