//! Turns the engine's effects into commands that Redis runs.
//!
//! What Redis has no command for travels as a *note*: `PING` with our own effect as its message,
//! which a Redis replica runs to no effect and passes on.

use crate::{
    base::codec::{Corrupt, Reader},
    keyspace::{Body, Db, Entry, Meta},
    rdb::{self, Dialect},
    resp::Reply,
    store::{Effect, KeyChange, effects},
    value::{Hash, Kind, Object, Operand, Value, operations},
};

/// Starts the message of a note, and gives the version of the rest.
pub(super) const NOTE: &[u8] = b"seawall-1:";

/// Commands whose consecutive operations can be given as one.
const VARIADIC: [&str; 9] =
    ["HSET", "HDEL", "SADD", "SREM", "ZADD", "ZREM", "LPUSH", "RPUSH", "XDEL"];

/// Repeating a long key for each of many operations must not take all memory.
const MAX_TRANSACTION_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(super) struct Translator {
    /// The database that the stream has selected, if all its readers know.
    pub(super) db: Option<i64>,
    out: Reply,
    commands: usize,
}

impl Translator {
    /// The commands for one transaction, and whether there are several.
    pub(super) fn translate(&mut self, encoded: &[u8]) -> Result<(&[u8], bool), Corrupt> {
        self.out.clear(1 << 20);
        self.commands = 0;
        for effect in effects(encoded) {
            self.effect(effect?.1)?;
        }
        Ok((self.out.contiguous(), self.commands > 1))
    }

    #[inline]
    fn command(&mut self, words: &[&[u8]]) {
        self.commands += 1;
        self.out.bulks(words);
    }

    #[inline]
    fn select(&mut self, db: Db) {
        let number = db.number().unwrap_or(0).into();
        if self.db.replace(number) != Some(number) {
            self.out.bulks(["SELECT", itoa::Buffer::new().format(number)]);
        }
    }

    fn effect(&mut self, effect: Effect<'_>) -> Result<(), Corrupt> {
        match effect {
            Effect::Key { db: Db::SYSTEM, key: rdb::LIBRARIES_KEY, change, .. } => match change {
                KeyChange::Put { value, .. } => {
                    self.command(&[b"FUNCTION", b"RESTORE", value, b"FLUSH"])
                }
                _ => self.command(&[b"FUNCTION", b"FLUSH"]),
            },
            Effect::Key { db: Db::SYSTEM, .. } | Effect::Flush { db: Db::SYSTEM, .. } => {}
            Effect::Key { db, key, change, before, after } => {
                self.select(db);
                if let Some(change) = self.key_change(key, change)? {
                    let mut note = NOTE.to_vec();
                    Effect::Key { db, key, change, before, after }.encode(&mut note);
                    self.command(&[b"PING", &note]);
                }
            }
            Effect::Flush { db, .. } => {
                self.select(db);
                self.command(&[b"FLUSHDB", b"ASYNC"]);
            }
            Effect::Swap(first, second) => {
                let [first, second] =
                    [first, second].map(|db| db.number().unwrap_or(0).to_string());
                self.command(&[b"SWAPDB", first.as_bytes(), second.as_bytes()]);
            }
            Effect::Relay { db, words } => {
                let mut input = Reader::new(words);
                self.select(db);
                self.command(&std::iter::from_fn(|| input.counted().ok()).collect::<Vec<_>>());
            }
        }
        Ok(())
    }

    /// Returns what is left for a note.
    #[inline]
    fn key_change<'a>(
        &mut self,
        key: &[u8],
        change: KeyChange<'a>,
    ) -> Result<Option<KeyChange<'a>>, Corrupt> {
        let mut digits = itoa::Buffer::new();
        match change {
            KeyChange::Put { kind: Kind::String, value, meta } => match meta.deadline {
                None => self.command(&[b"SET", key, value]),
                Some(at) => {
                    self.command(&[b"SET", key, value, b"PXAT", digits.format(at).as_bytes()])
                }
            },
            KeyChange::Put { kind, .. } if rdb::is_ours_alone(kind) => {
                self.command(&[b"UNLINK", key]);
                return Ok(Some(change));
            }
            KeyChange::Patch { kind, .. } if rdb::is_ours_alone(kind) => return Ok(Some(change)),
            KeyChange::Put { kind, value, meta } => match Value::decode(kind, value)? {
                Value::Hash(hash) if hash.next_deadline().is_some() => {
                    self.expiring_hash(key, &hash, meta)?
                }
                value => {
                    let payload =
                        rdb::dump(&Entry::new(b"", Body::Object(value), meta), Dialect::Redis);
                    let at = digits.format(meta.deadline.unwrap_or(0)).as_bytes();
                    self.command(&[b"RESTORE", key, at, &payload, b"REPLACE", b"ABSTTL"]);
                }
            },
            KeyChange::Patch { kind, patch } => self.patch(key, kind, patch)?,
            KeyChange::SetMeta(meta) => self.deadline(key, meta),
            KeyChange::Delete => self.command(&[b"UNLINK", key]),
        }
        Ok(match change {
            KeyChange::Put { meta, .. } | KeyChange::SetMeta(meta) => {
                meta.copy().map(|_| KeyChange::SetMeta(meta))
            }
            _ => None,
        })
    }

    fn deadline(&mut self, key: &[u8], meta: Meta) {
        match meta.deadline {
            Some(at) => self.command(&[b"PEXPIREAT", key, at.to_string().as_bytes()]),
            None => self.command(&[b"PERSIST", key]),
        }
    }

    /// Redis and Valkey share the commands for these, but no payload.
    fn expiring_hash(&mut self, key: &[u8], hash: &Hash, meta: Meta) -> Result<(), Corrupt> {
        self.command(&[b"UNLINK", key]);
        hash.for_each_field(|field| {
            if self.check_size().is_err() {
                return;
            }
            self.command(&[b"HSET", key, &field.name, &field.value]);
            if let Some(at) = field.deadline {
                self.command(&[
                    b"HPEXPIREAT",
                    key,
                    at.to_string().as_bytes(),
                    b"FIELDS",
                    b"1",
                    &field.name,
                ]);
            }
        });
        self.check_size()?;
        self.deadline(key, meta);
        Ok(())
    }

    fn patch(&mut self, key: &[u8], kind: Kind, patch: &[u8]) -> Result<(), Corrupt> {
        let mut operations = operations(patch).peekable();
        while let Some(first) = operations.next().transpose()? {
            let (code, start) = (first.code, self.out.mark());
            let name = *kind
                .operations()
                .get(usize::from(code))
                .ok_or(Corrupt("a patch has an unknown operation"))?;
            let mut words = name.split(' ').map(|word| self.out.bulk(word)).count() + 1;
            self.out.bulk(key);
            let joins = VARIADIC.contains(&name);
            let same = std::iter::from_fn(|| {
                operations
                    .next_if(|next| joins && next.as_ref().is_ok_and(|next| next.code == code))?
                    .ok()
            });
            for operand in [first].into_iter().chain(same).flat_map(|operation| operation.operands)
            {
                words += 1;
                match operand {
                    Operand::Bytes(bytes) => self.out.bulk(bytes),
                    Operand::Int(int) => self.out.bulk(itoa::Buffer::new().format(int)),
                    Operand::Float(float) => self.out.double(float),
                }
            }
            self.out.insert_at(start, |out| out.array(words));
            self.commands += 1;
            self.check_size()?;
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), Corrupt> {
        if self.out.len() <= MAX_TRANSACTION_BYTES {
            Ok(())
        } else {
            Err(Corrupt("a transaction takes more than 1 GB of commands"))
        }
    }
}
