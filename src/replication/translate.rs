//! Turns the engine's effects into commands that Redis runs.
//!
//! What Redis has no command for travels as a *note*: `PING` with our own effect as its message,
//! which a Redis replica runs to no effect and passes on.

use std::sync::Arc;

use crate::{
    base::codec::{Corrupt, Reader},
    keyspace::{Body, Db, Entry, Meta},
    rdb::{self, Dialect, Feature},
    resp::{Mark, Reply},
    store::{Effect, KeyChange, effects},
    value::{
        Hash, Kind, Object, Operand, Value, operations,
        paging::{Disk, fault},
    },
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
    /// Where paged values are read, and the size of the largest that is sent.
    pub(super) pages: Option<(Arc<dyn Disk>, u64)>,
    out: Reply,
    /// What the commands in `out` need of a replica.
    features: Vec<Feature>,
    /// Where the current transaction starts in `out`, until it has its `MULTI`.
    start: Option<Mark>,
    /// How many commands it has so far.
    commands: usize,
    has_multi: bool,
}

impl Translator {
    /// Takes effects from `encoded` until `most` bytes of commands are waiting.
    pub(super) fn translate(&mut self, encoded: &mut &[u8], most: usize) -> Result<(), Corrupt> {
        for effect in effects(encoded) {
            let (offset, effect) = effect?;
            if self.out.len() >= most && !matches!(effect, Effect::Commit) {
                *encoded = &encoded[offset..];
                return Ok(());
            }
            self.start.get_or_insert(self.out.mark());
            self.effect(effect)?;
        }
        *encoded = &[];
        Ok(())
    }

    #[inline]
    pub(super) fn end_transaction(&mut self) {
        if self.commands > 1 {
            self.begin_multi();
        }
        if std::mem::take(&mut self.has_multi) {
            self.out.bulks(["EXEC"]);
        }
        (self.start, self.commands) = (None, 0);
    }

    fn begin_multi(&mut self) {
        if let Some(start) = self.start.filter(|_| !self.has_multi) {
            self.out.insert_at(start, |out| out.bulks(["MULTI"]));
            self.has_multi = true;
        }
    }

    /// How many bytes of commands are waiting.
    pub(super) fn len(&self) -> usize {
        self.out.len()
    }

    /// Gives `take` the commands so far, if there are any. A transaction may go on after them.
    pub(super) fn hand_over(&mut self, take: impl FnOnce(&[u8], &[Feature])) {
        if self.commands > 0 {
            self.begin_multi();
        }
        if !self.out.is_empty() {
            take(self.out.contiguous(), &self.features);
        }
        self.out.clear(1 << 20);
        self.features.clear();
        self.start = None;
    }

    fn require(&mut self, feature: Option<Feature>) {
        let new = feature.filter(|feature| !self.features.contains(feature));
        self.features.extend(new);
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
                    let payload = rdb::dump_libraries(rdb::libraries::sources(value)?);
                    self.command(&[b"FUNCTION", b"RESTORE", &payload, b"FLUSH"])
                }
                KeyChange::Patch { patch, .. } => {
                    for changes in rdb::libraries::appended(patch) {
                        match &changes?[..] {
                            [(name, None)] => self.command(&[b"FUNCTION", b"DELETE", name]),
                            loaded => {
                                let payload =
                                    rdb::dump_libraries(loaded.iter().flat_map(|it| it.1));
                                self.command(&[b"FUNCTION", b"RESTORE", &payload, b"REPLACE"])
                            }
                        }
                    }
                }
                _ => self.command(&[b"FUNCTION", b"FLUSH"]),
            },
            Effect::Key { db: Db::SYSTEM, .. }
            | Effect::Flush { db: Db::SYSTEM, .. }
            | Effect::Position(_) => {}
            Effect::Commit => self.end_transaction(),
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
            KeyChange::Put { kind, value, meta } => {
                let value = self.with_pages(Value::decode(kind, value)?)?;
                fault::blocking(|| self.whole_value(key, value, meta))
                    .map_err(|_| Corrupt("a value's pages are gone or damaged"))??;
            }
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

    /// A paged value is sent in one piece, so beyond some size a full synchronisation is better.
    fn with_pages(&self, mut value: Value) -> Result<Value, Corrupt> {
        if value.is_paged() {
            let pages = self.pages.as_ref().filter(|(_, most)| value.paged_bytes() <= *most);
            let (disk, _) = pages.ok_or(Corrupt("a value is too large to send"))?;
            value.trees_mut().for_each(|tree| tree.bind(disk));
        }
        Ok(value)
    }

    fn whole_value(&mut self, key: &[u8], value: Value, meta: Meta) -> Result<(), Corrupt> {
        if let Value::Hash(hash) = &value
            && hash.next_deadline().is_some()
        {
            return self.expiring_hash(key, hash, meta);
        }
        let entry = Entry::new(b"", Body::Object(value), meta);
        self.require(Feature::of(&entry));
        let (payload, at) = (rdb::dump(&entry, Dialect::Redis7), meta.deadline.unwrap_or(0));
        self.command(&[
            b"RESTORE",
            key,
            at.to_string().as_bytes(),
            &payload,
            b"REPLACE",
            b"ABSTTL",
        ]);
        Ok(())
    }

    fn deadline(&mut self, key: &[u8], meta: Meta) {
        match meta.deadline {
            Some(at) => self.command(&[b"PEXPIREAT", key, at.to_string().as_bytes()]),
            None => self.command(&[b"PERSIST", key]),
        }
    }

    /// Redis and Valkey share the commands for these, but no payload.
    fn expiring_hash(&mut self, key: &[u8], hash: &Hash, meta: Meta) -> Result<(), Corrupt> {
        self.require(Some(Feature::FieldExpiry));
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
            self.require(match name {
                "HPEXPIREAT" | "HPERSIST" | "HSETEX" => Some(Feature::FieldExpiry),
                "XNACK" | "XIDMPRECORD" | "XCFGSET" => Some(Feature::NewStreams),
                "XTRIM" => (first.operands.clone().any(|it| it == Operand::Bytes(b"ACKED")))
                    .then_some(Feature::NewStreams),
                _ => (kind == Kind::Json).then_some(Feature::Json),
            });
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
