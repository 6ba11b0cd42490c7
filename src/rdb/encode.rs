//! Writes one value, in the plainest encoding that holds it. Redis packs it again as it loads.

use super::{
    format::{Dialect, NEVER, tag},
    json,
    output::Output,
    stream,
};
use crate::{
    keyspace::Entry,
    value::{Hash, Kind, Object, Text, Value},
};

pub(super) fn tag_for(entry: &Entry, dialect: Dialect) -> u8 {
    match entry.value().as_deref() {
        None | Some(Value::String(_) | Value::Rope(_)) => tag::STRING,
        Some(Value::List(_)) => tag::LIST,
        Some(Value::Set(_)) => tag::SET,
        Some(Value::SortedSet(_)) => tag::ZSET,
        Some(Value::Hash(hash)) if hash.next_deadline().is_none() => tag::HASH,
        Some(Value::Hash(_)) if dialect == Dialect::Valkey => tag::VALKEY_EXPIRING_HASH,
        Some(Value::Hash(_)) => tag::EXPIRING_HASH,
        Some(Value::Stream(stream)) => stream::tag_for(stream, dialect),
        Some(Value::Json(_)) => tag::MODULE,
        Some(_) => tag::SEAWALL,
    }
}

/// Takes what has been written so far out of the buffer, if it wishes.
pub(super) type Drain<'a> = &'a mut dyn FnMut(&mut Vec<u8>);

/// `tag` is from [`tag_for`]. `drain` is called between the elements of a collection.
pub(super) fn value(out: &mut Vec<u8>, entry: &Entry, tag: u8, drain: Drain<'_>) {
    match entry.value().as_deref() {
        None | Some(Value::String(_)) => out.string(entry.text().unwrap_or_default()),
        Some(Value::Rope(rope)) => {
            out.length(rope.len());
            Text::Rope(rope).for_each(0..rope.len(), |_, piece| {
                out.extend_from_slice(piece);
                drain(out);
            });
        }
        Some(Value::List(list)) => {
            out.length(list.len());
            list.for_each(0..list.len(), |element| {
                out.string(element);
                drain(out);
            });
        }
        Some(Value::Set(set)) => {
            out.length(set.len());
            set.for_each(|member| {
                out.string(member);
                drain(out);
            });
        }
        Some(Value::SortedSet(set)) => {
            out.length(set.len());
            // Redis's skip list takes them fastest from the highest down.
            set.for_each(0..set.len(), true, |member, score| {
                out.string(member);
                out.extend(score.to_le_bytes());
                drain(out);
            });
        }
        Some(Value::Hash(fields)) => hash(out, fields, tag, drain),
        Some(Value::Stream(entries)) => stream::write(out, entries, tag, drain),
        Some(Value::Json(document)) => json::write(out, document),
        Some(own) => {
            let mut encoded = Vec::new();
            own.encode(&mut encoded);
            out.push(own.kind() as u8);
            out.string(&encoded);
        }
    }
}

fn hash(out: &mut Vec<u8>, hash: &Hash, tag: u8, drain: Drain<'_>) {
    let soonest = hash.next_deadline().unwrap_or(0);
    if tag == tag::EXPIRING_HASH {
        out.moment(soonest);
    }
    out.length(hash.len());
    hash.for_each_field(|field| {
        if tag == tag::EXPIRING_HASH {
            out.number(field.deadline.map_or(0, |deadline| deadline - soonest + 1));
        }
        out.string(&field.name);
        out.string(&field.value);
        if tag == tag::VALKEY_EXPIRING_HASH {
            out.moment(field.deadline.unwrap_or(NEVER));
        }
        drain(out);
    });
}

/// Whether Redis lacks this type.
pub(crate) fn is_ours_alone(kind: Kind) -> bool {
    use Kind::*;
    !matches!(kind, String | Rope | Hash | List | Set | SortedSet | Stream | Json)
}
