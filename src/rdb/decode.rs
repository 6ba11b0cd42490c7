//! Reads one value, in any encoding that Redis or Valkey has ever released.

use std::sync::Arc;

use super::{
    encode::is_ours_alone,
    error::{ReadError, Result},
    format::{Dialect, tag},
    input::Input,
    json,
    packed::{self, Element, Unpack},
    stream,
    template::Templates,
};
use crate::{
    base::{Millis, codec::Corrupt},
    keyspace::{Body, Entry, Meta},
    value::{
        End, Hash, Kind, List, Object, Patch, Set, SortedSet, Value,
        json::Document,
        paging::{Disk, fault},
    },
};

/// Where a collection that outgrows memory puts its pages while it is being read.
pub(super) type Overflow<'a> = Option<&'a Arc<dyn Disk>>;

/// A smaller collection is built in memory, and journalled whole.
const MIN_OVERFLOWING_BYTES: usize = 1 << 20;

#[inline]
pub(super) fn page_if_large(value: &mut impl Object, overflow: Overflow<'_>) {
    if let Some(disk) = overflow.filter(|_| value.heap_bytes() >= MIN_OVERFLOWING_BYTES) {
        value.trees_mut().into_iter().flatten().for_each(|tree| tree.bind(disk));
    }
}

const REPEATED: Corrupt = Corrupt("a collection has the same member twice");

/// `None` for an empty collection, which old versions of Redis sometimes saved.
pub(super) fn entry(
    input: &mut impl Input,
    (tag, dialect, templates): (u8, Dialect, &Templates),
    key: &[u8],
    meta: Meta,
    overflow: Overflow<'_>,
) -> Result<Option<Entry>> {
    if tag == tag::STRING {
        return Ok(Some(Entry::new(key, Body::Text(&input.string()?), meta)));
    }
    let value = fault::blocking(|| object(input, tag, dialect, templates, overflow))??;
    Ok((!value.ends_key()).then(|| Entry::new(key, Body::Object(value), meta)))
}

fn object(
    input: &mut impl Input,
    tag: u8,
    dialect: Dialect,
    templates: &Templates,
    overflow: Overflow<'_>,
) -> Result<Value> {
    use tag::*;
    Ok(match tag {
        LIST | LIST_ZIPLIST | LIST_OF_ZIPLISTS | LIST_OF_LISTPACKS => {
            list(input, tag, overflow)?.into()
        }
        SET => set(input, None, overflow)?.into(),
        SET_INTSET => set(input, Some(packed::intset), overflow)?.into(),
        SET_LISTPACK => set(input, Some(packed::listpack), overflow)?.into(),
        ZSET | ZSET_TEXT_SCORES => sorted_set(input, tag, overflow)?.into(),
        ZSET_ZIPLIST => packed_sorted_set(&packed::ziplist(&input.string()?)?)?.into(),
        ZSET_LISTPACK => packed_sorted_set(&packed::listpack(&input.string()?)?)?.into(),
        HASH => hash(input, Deadlines::None, overflow)?.into(),
        HASH_ZIPMAP => packed_hash::<2>(&packed::zipmap(&input.string()?)?)?.into(),
        HASH_ZIPLIST => packed_hash::<2>(&packed::ziplist(&input.string()?)?)?.into(),
        HASH_LISTPACK => packed_hash::<2>(&packed::listpack(&input.string()?)?)?.into(),
        STREAM_1 | STREAM_2 | STREAM_3 => stream::read(input, tag, overflow)?.into(),
        SEAWALL => match Kind::from_code(input.byte()?)? {
            kind if is_ours_alone(kind) => Value::decode(kind, &input.string()?)?,
            // Their stored forms are trusted to be in order and free of repeats.
            _ => return Err(Corrupt("a type of Redis's is in another encoding").into()),
        },
        MODULE | MODULE_PRERELEASE => match input.number()? {
            id if tag == MODULE && module_name(id) == Document::TYPE_NAME => {
                json::read(input, id)?.into()
            }
            id => {
                let name = module_name(id);
                return Err(ReadError::Unsupported(format!("a value of the module type {name}")));
            }
        },
        VALKEY_EXPIRING_HASH if dialect == Dialect::Valkey => {
            hash(input, Deadlines::After, overflow)?.into()
        }
        _ if dialect == Dialect::Valkey => return Err(unknown(tag)),
        EXPIRING_HASH_PRERELEASE => hash(input, Deadlines::Before { zero: 0 }, overflow)?.into(),
        EXPIRING_HASH => {
            let zero = input.moment()?.saturating_sub(1);
            hash(input, Deadlines::Before { zero }, overflow)?.into()
        }
        EXPIRING_HASH_LISTPACK | EXPIRING_HASH_LISTPACK_PRERELEASE => {
            if tag == EXPIRING_HASH_LISTPACK {
                let _soonest = input.moment()?;
            }
            packed_hash::<3>(&packed::listpack(&input.string()?)?)?.into()
        }
        STREAM_4 | STREAM_5 => stream::read(input, tag, overflow)?.into(),
        TEMPLATE_LISTPACK..=TEMPLATE_ARRAY_BY_ID => templates.read_hash(input, tag)?.into(),
        ARRAY => return Err(ReadError::Unsupported("an array (ARSET)".into())),
        _ => return Err(unknown(tag)),
    })
}

fn unknown(tag: u8) -> ReadError {
    ReadError::Unsupported(format!("a value of the unknown type {tag}"))
}

/// A module type's id is its name, as nine characters of six bits, and then a version.
pub(super) fn module_name(id: u64) -> String {
    const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    (1..=9).map(|place| char::from(ALPHABET[(id >> (64 - 6 * place) & 63) as usize])).collect()
}

/// Reads one string, and visits it or the elements that are packed in it.
fn members(
    input: &mut impl Input,
    unpack: Option<Unpack>,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let string = input.string()?;
    match unpack {
        Some(unpack) => unpack(&string)?.iter().try_for_each(|element| visit(&element.bytes())),
        None => visit(&string),
    }
}

fn list(input: &mut impl Input, tag: u8, overflow: Overflow<'_>) -> Result<List> {
    const PLAIN_NODE: u64 = 1;
    const PACKED_NODE: u64 = 2;
    let mut list = List::default();
    let nodes = if tag == tag::LIST_ZIPLIST { 1 } else { input.number()? };
    for _ in 0..nodes {
        let unpack: Option<Unpack> = match tag {
            tag::LIST => None,
            tag::LIST_OF_LISTPACKS => match input.number()? {
                PLAIN_NODE => None,
                PACKED_NODE => Some(packed::listpack),
                _ => return Err(Corrupt("a list has an unknown kind of node").into()),
            },
            _ => Some(packed::ziplist),
        };
        members(input, unpack, |element| {
            list.push(End::Right, element, &mut Patch::discarding());
            Ok(())
        })?;
        page_if_large(&mut list, overflow);
    }
    Ok(list)
}

fn once(is_new: bool) -> Result<()> {
    if is_new { Ok(()) } else { Err(REPEATED.into()) }
}

fn set(input: &mut impl Input, unpack: Option<Unpack>, overflow: Overflow<'_>) -> Result<Set> {
    let mut set = Set::default();
    let strings = if unpack.is_some() { 1 } else { input.number()? };
    for _ in 0..strings {
        members(input, unpack, |member| once(set.insert(member, &mut Patch::discarding())))?;
        page_if_large(&mut set, overflow);
    }
    Ok(set)
}

fn add_scored(set: &mut SortedSet, member: &[u8], score: f64) -> Result<()> {
    if score.is_nan() {
        return Err(Corrupt("a score is not a number").into());
    }
    let before = set.len();
    set.insert(member, score, &mut Patch::discarding());
    once(set.len() > before)
}

fn sorted_set(input: &mut impl Input, tag: u8, overflow: Overflow<'_>) -> Result<SortedSet> {
    let members = input.number()?;
    let mut set = SortedSet::in_form_for(members);
    for _ in 0..members {
        let member = input.string()?;
        let score = match tag {
            tag::ZSET => f64::from_le_bytes(input.array()?),
            _ => match input.byte()? {
                253 => f64::NAN,
                254 => f64::INFINITY,
                255 => f64::NEG_INFINITY,
                length => Element::Bytes(&input.exactly(length.into())?).score()?,
            },
        };
        add_scored(&mut set, &member, score)?;
        page_if_large(&mut set, overflow);
    }
    Ok(set)
}

fn packed_sorted_set(elements: &[Element<'_>]) -> Result<SortedSet> {
    let mut set = SortedSet::default();
    for [member, score] in packed::grouped(elements)? {
        add_scored(&mut set, &member.bytes(), score.score()?)?;
    }
    Ok(set)
}

/// Where a hash has each field's deadline.
#[derive(Clone, Copy)]
enum Deadlines {
    None,
    /// Redis: as an offset from `zero`, or 0 for none.
    Before {
        zero: Millis,
    },
    /// Valkey.
    After,
}

/// A `deadline` of 0 is none.
pub(super) fn add_field(
    hash: &mut Hash,
    name: &[u8],
    value: &[u8],
    deadline: Millis,
) -> Result<()> {
    if i64::try_from(deadline).is_err() {
        return Err(Corrupt("a field's deadline is out of range").into());
    }
    let patch = &mut Patch::discarding();
    once(hash.set(name, value, patch))?;
    if deadline != 0 {
        hash.set_deadline(name, Some(deadline), patch);
    }
    Ok(())
}

fn hash(input: &mut impl Input, deadlines: Deadlines, overflow: Overflow<'_>) -> Result<Hash> {
    let mut hash = Hash::default();
    for _ in 0..input.number()? {
        let mut deadline = 0;
        if let Deadlines::Before { zero } = deadlines
            && let offset @ 1.. = input.number()?
        {
            deadline = zero.saturating_add(offset);
        }
        let (name, value) = (input.string()?, input.string()?);
        if let Deadlines::After = deadlines {
            deadline = input.moment()?;
        }
        add_field(&mut hash, &name, &value, deadline)?;
        page_if_large(&mut hash, overflow);
    }
    Ok(hash)
}

/// Each field takes `WIDTH` elements: its name, its value and perhaps its deadline.
fn packed_hash<const WIDTH: usize>(elements: &[Element<'_>]) -> Result<Hash> {
    let mut hash = Hash::default();
    for field in packed::grouped::<WIDTH>(elements)? {
        let deadline = field.get(2).map_or(Ok(0), |deadline| deadline.int())?;
        add_field(&mut hash, &field[0].bytes(), &field[1].bytes(), deadline.cast_unsigned())?;
    }
    Ok(hash)
}
