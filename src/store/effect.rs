//! What a command did, as the journal and replicas learn it.
//!
//! An effect states an outcome, so doing it again needs neither the clock nor randomness.

use crate::{
    base::codec::{Corrupt, Reader, Write},
    keyspace::{Counts, Db, DbId, Entry, Meta},
    value::Kind,
};

const PUT: u8 = 1;
const DELETE: u8 = 2;
const SET_META: u8 = 3;
const PATCH: u8 = 4;
const FLUSH: u8 = 5;
const SWAP: u8 = 6;
const RELAY: u8 = 7;
const COMMIT: u8 = 8;
const POSITION: u8 = 9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effect<'a> {
    /// `before` and `after` are what the key added to its database's counts, so that recovery
    /// gets `DBSIZE` right without reading the store.
    Key {
        db: Db,
        key: &'a [u8],
        before: Counts,
        after: Counts,
        change: KeyChange<'a>,
    },
    /// The database starts afresh under a new stored name.
    Flush {
        db: Db,
        db_id: DbId,
    },
    Swap(Db, Db),
    /// A command for replicas alone, as counted words.
    Relay {
        db: Db,
        words: &'a [u8],
    },
    /// Ends a transaction. It is written only while the log is read for replicas.
    Commit,
    /// How far a replica has applied its primary's stream, or nothing if that is unknown.
    Position(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeyChange<'a> {
    /// `value` is in the stored format of its `kind`.
    Put {
        meta: Meta,
        kind: Kind,
        value: &'a [u8],
    },
    Delete,
    SetMeta(Meta),
    Patch {
        kind: Kind,
        patch: &'a [u8],
    },
}

impl Effect<'_> {
    #[inline]
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Key { db, key, before, after, change } => {
                let code = match change {
                    KeyChange::Put { .. } => PUT,
                    KeyChange::Delete => DELETE,
                    KeyChange::SetMeta(_) => SET_META,
                    KeyChange::Patch { .. } => PATCH,
                };
                let bits = |counts: Counts| (counts.keys | counts.expiring << 1) as u8;
                out.push(code | bits(before) << 4 | bits(after) << 6);
                out.varint(db.0.into());
                out.counted(key);
                if let KeyChange::Put { meta, .. } | KeyChange::SetMeta(meta) = change {
                    meta.encode(out);
                }
                if let KeyChange::Put { kind, value: bytes, .. }
                | KeyChange::Patch { kind, patch: bytes } = change
                {
                    out.push(kind as u8);
                    out.counted(bytes);
                }
            }
            Self::Flush { db, db_id } => {
                out.push(FLUSH);
                out.varint(db.0.into());
                out.varint(db_id.0);
            }
            Self::Relay { db, words } => {
                out.push(RELAY);
                out.varint(db.0.into());
                out.counted(words);
            }
            Self::Commit => out.push(COMMIT),
            Self::Position(position) => {
                out.push(POSITION);
                out.counted(position);
            }
            Self::Swap(first, second) => {
                out.push(SWAP);
                out.varint(first.0.into());
                out.varint(second.0.into());
            }
        }
    }

    /// Encodes the effect that puts `entry`.
    #[inline]
    pub(crate) fn encode_put(db: Db, entry: &Entry, before: Counts, out: &mut Vec<u8>) {
        let mut encoded = Vec::new();
        let value = entry.text().unwrap_or_else(|| {
            entry.encode_value(&mut encoded);
            &encoded
        });
        let meta = entry.meta();
        let change = KeyChange::Put { meta, kind: entry.kind(), value };
        let after = Counts::of(Some(meta));
        Effect::Key { db, key: entry.key(), before, after, change }.encode(out);
    }
}

fn decode<'a>(input: &mut Reader<'a>) -> Result<Effect<'a>, Corrupt> {
    let tag = match input.byte()? {
        COMMIT => return Ok(Effect::Commit),
        POSITION => return Ok(Effect::Position(input.counted()?)),
        tag => tag,
    };
    let db = Db(input.narrow()?);
    match tag {
        FLUSH => return Ok(Effect::Flush { db, db_id: DbId(input.varint()?) }),
        RELAY => return Ok(Effect::Relay { db, words: input.counted()? }),
        SWAP => return Ok(Effect::Swap(db, Db(input.narrow()?))),
        _ => {}
    }
    let key = input.counted()?;
    let change = match tag & 15 {
        PUT => KeyChange::Put {
            meta: Meta::decode(input)?,
            kind: Kind::from_code(input.byte()?)?,
            value: input.counted()?,
        },
        DELETE => KeyChange::Delete,
        SET_META => KeyChange::SetMeta(Meta::decode(input)?),
        PATCH => {
            KeyChange::Patch { kind: Kind::from_code(input.byte()?)?, patch: input.counted()? }
        }
        _ => return Err(Corrupt("the journal has an unknown effect")),
    };
    let counts = |bits: u8| Counts { keys: (bits & 1).into(), expiring: (bits >> 1 & 1).into() };
    Ok(Effect::Key { db, key, before: counts(tag >> 4), after: counts(tag >> 6), change })
}

/// The effects in `encoded`, each with its offset there.
pub(crate) fn effects(
    encoded: &[u8],
) -> impl Iterator<Item = Result<(usize, Effect<'_>), Corrupt>> {
    let mut input = Reader::new(encoded);
    std::iter::from_fn(move || {
        let offset = encoded.len() - input.rest().len();
        (!input.is_empty()).then(|| Ok((offset, decode(&mut input)?)))
    })
}

/// How many bytes at the start of `encoded` are whole effects.
pub(super) fn whole_effects(encoded: &[u8]) -> usize {
    let (mut input, mut whole) = (Reader::new(encoded), 0);
    while decode(&mut input).is_ok() {
        whole = encoded.len() - input.rest().len();
    }
    whole
}
