//! What the journal's effects say the keys are, and what must hold for any value.

use std::collections::BTreeMap;

use crate::{
    base::codec::Corrupt,
    keyspace::{Body, Db, Entry, Meta},
    rdb::{self, Dialect},
    store::{Effect, KeyChange, effects},
    value::{Kind, Operand, Value, operations},
};

/// A larger value is not worth the fuzzer's time.
const MAX_VALUE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Model(pub(super) BTreeMap<(Db, Vec<u8>), (Meta, Value)>);

impl Model {
    pub(super) fn apply(&mut self, encoded: &[u8]) -> Result<(), Corrupt> {
        const ABSENT: Corrupt = Corrupt("an effect changes a key that is not there");
        for effect in effects(encoded) {
            match effect?.1 {
                Effect::Key { db, key, change, before, .. } => {
                    let name = (db, key.to_vec());
                    match change {
                        KeyChange::Put { meta, kind, value } => {
                            self.0.insert(name, (meta, Value::decode(kind, value)?));
                        }
                        // A long transaction has made the key and deleted it.
                        KeyChange::Delete if before.keys == 0 => {}
                        KeyChange::Delete => _ = self.0.remove(&name).ok_or(ABSENT)?,
                        KeyChange::SetMeta(meta) => self.0.get_mut(&name).ok_or(ABSENT)?.0 = meta,
                        KeyChange::Patch { patch, .. } => {
                            let (_, value) = self.0.get_mut(&name).ok_or(ABSENT)?;
                            Self::check_size(value.kind(), patch)?;
                            value.replay(patch)?;
                        }
                    }
                }
                Effect::Flush { db, .. } => self.0.retain(|(own, _), _| *own != db),
                Effect::Swap(a, b) => {
                    let other = |db| {
                        if db == a {
                            b
                        } else if db == b {
                            a
                        } else {
                            db
                        }
                    };
                    let keys = std::mem::take(&mut self.0).into_iter();
                    self.0 = keys.map(|((db, key), held)| ((other(db), key), held)).collect();
                }
                Effect::Relay { .. } | Effect::Commit | Effect::Position(_) => {}
            }
        }
        Ok(())
    }

    /// A patch may rightly make a string of 4 GB.
    fn check_size(kind: Kind, patch: &[u8]) -> Result<(), Corrupt> {
        let mut operands = operations(patch).map_while(Result::ok).flat_map(|it| it.operands);
        let is_far = |operand| matches!(operand, Operand::Int(at) if at > MAX_VALUE_BYTES as i64);
        if kind == Kind::String && operands.any(is_far) { Err(Corrupt("too long")) } else { Ok(()) }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry> {
        let small = self.0.iter().filter(|(_, (_, value))| value.heap_bytes() <= MAX_VALUE_BYTES);
        small.map(|((_, key), (meta, value))| Entry::new(key, Body::Object(value.clone()), *meta))
    }
}

pub(super) fn encoded(entry: &Entry) -> Vec<u8> {
    let mut bytes = Vec::new();
    entry.encode_value(&mut bytes);
    bytes
}

/// A value that a client could make survives the store, and `DUMP` and `RESTORE`.
pub(super) fn check_value(entry: &Entry) {
    let stored = encoded(entry);
    let loaded = Value::decode(entry.kind(), &stored).unwrap();
    let loaded = Entry::new(entry.key(), Body::Object(loaded), entry.meta());
    assert!(encoded(&loaded) == stored, "a trip to the store changes the value");
    assert_eq!(loaded.next_expiry(), entry.next_expiry());

    // A restored collection may take another form, and with it another order.
    let dump = |entry: &Entry| {
        let payload = rdb::dump(entry, Dialect::Redis);
        let mut bytes = payload[..payload.len() - size_of::<u64>()].to_vec();
        bytes.sort_unstable();
        (rdb::restore(&payload, b"", Meta::default()).unwrap(), bytes)
    };
    let (restored, first) = dump(entry);
    if let (Some(Value::SortedSet(a)), Some(Value::SortedSet(b))) =
        (entry.value().as_deref(), restored.value().as_deref())
    {
        // As in Redis, the small form turns a score of -0 into 0.
        assert_eq!(a.len(), b.len());
        a.for_each(0..a.len(), false, |member, score| assert_eq!(b.score(member), Some(score)));
    } else {
        assert!(dump(&restored).1 == first, "DUMP and RESTORE change the value");
    }
}
