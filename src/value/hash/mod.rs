//! Hashes, whose fields may have deadlines. The engine removes expired fields before a command
//! sees the hash, so nothing here reads the clock.
//!
//! A large hash has its deadlines in an order; a small one keeps fields with deadlines first,
//! soonest first.
//!
//! Stored: flags (1 to be put in a table, 2 has deadlines), a varint count, then each field's
//! counted name and counted value, and with flag 2 a varint deadline or 0. Or the flag 4 and a
//! table, and with flag 2 the soonest deadline or 0, and their order.

mod large;
mod small;

use super::{
    Blob, Element, Object, Operand, Operands, Operation, Patch, Trees,
    packed::{Packed, Position},
    paging::{Pages, Record},
    table::Table,
};
use crate::base::{
    Millis,
    codec::{Corrupt, Reader, Write},
    prefetch_whole,
};
use large::Large;
use small::{MAX_SHORT_BYTES, Small};

const SET: u8 = 0;
const DELETE: u8 = 1;
const EXPIRE_AT: u8 = 2;
const PERSIST: u8 = 3;
const SET_KEEPING_DEADLINE: u8 = 4;

/// Flags of the stored form.
const IS_LARGE: u8 = 1;
const HAS_DEADLINES: u8 = 2;
const IS_TABLE: u8 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub(crate) name: Element<'a>,
    pub(crate) value: Element<'a>,
    pub(crate) deadline: Option<Millis>,
}

impl<'a> From<Record<'a>> for Field<'a> {
    #[inline(always)]
    fn from(Record { name, word, value }: Record<'a>) -> Self {
        Self { name: Element::Bytes(name), value: Element::Bytes(value), deadline: word }
    }
}

#[derive(Clone)]
pub(crate) struct Hash(Form);

#[derive(Clone)]
enum Form {
    Small(Small),
    Large(Box<Large>),
}

impl Default for Hash {
    fn default() -> Self {
        Self(Form::Small(Small::default()))
    }
}

impl Hash {
    #[inline]
    pub(super) fn packed(&self) -> Option<&Packed> {
        if let Form::Small(Small(packed)) = &self.0 { Some(packed) } else { None }
    }

    #[inline]
    pub(super) fn from_packed(packed: Packed) -> Self {
        Self(Form::Small(Small(packed)))
    }

    pub(super) fn table(&self) -> Option<&Table> {
        if let Form::Large(large) = &self.0 { Some(&large.table) } else { None }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Form::Small(small) => small.len(),
            Form::Large(large) => large.table.len(),
        }
    }

    #[inline]
    pub(crate) fn field(&self, name: &[u8]) -> Option<Field<'_>> {
        match &self.0 {
            Form::Small(small) => small.find(name).map(|at| small.field(at)),
            Form::Large(large) => large.table.get(name).map(Field::from),
        }
    }

    #[inline]
    pub(crate) fn get(&self, name: &[u8]) -> Option<Element<'_>> {
        self.field(name).map(|field| field.value)
    }

    /// The field that is visited at `index`.
    pub(crate) fn at(&self, index: usize) -> Field<'_> {
        match &self.0 {
            Form::Small(small) => small.field(small.position(index)),
            Form::Large(large) => large.table.at(index).into(),
        }
    }

    #[inline]
    pub(crate) fn for_each_field(&self, mut visit: impl FnMut(Field<'_>)) {
        match &self.0 {
            Form::Small(small) => {
                let mut at = Position::START;
                for _ in 0..small.len() {
                    visit(small.field(at));
                    at = small.after(at);
                }
            }
            Form::Large(large) => large.table.for_each(|record| visit(record.into())),
        }
    }

    /// Visits each name and value.
    #[inline]
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8])) {
        match &self.0 {
            Form::Small(small) => small.for_each(visit),
            Form::Large(large) => large.table.for_each(|record| visit(record.name, record.value)),
        }
    }

    /// One step of `HSCAN`, giving the next cursor. A small hash is visited whole.
    pub(crate) fn scan(&self, cursor: u64, count: usize, mut visit: impl FnMut(Field<'_>)) -> u64 {
        if let Form::Large(large) = &self.0 {
            return large.table.scan(cursor, count, |record| visit(record.into()));
        }
        self.for_each_field(visit);
        0
    }

    /// Writes a field and takes away its deadline, as `HSET` does. Says whether the field is new.
    #[inline]
    pub(crate) fn set(&mut self, name: &[u8], value: &[u8], patch: &mut Patch<'_>) -> bool {
        let old_deadline = self.write_value(name, value);
        if let Some(Some(_)) = old_deadline {
            self.write_deadline(name, None);
        }
        patch.record(SET, [name, value].map(Operand::Bytes));
        old_deadline.is_none()
    }

    /// Writes a field and leaves its deadline, as `HINCRBY` does.
    pub(crate) fn set_keeping_deadline(
        &mut self,
        name: &[u8],
        value: &[u8],
        patch: &mut Patch<'_>,
    ) {
        if let Some(Some(_)) = self.write_value(name, value) {
            let operands = with_field(Some(Operand::Bytes(b"KEEPTTL")), name);
            patch.record(SET_KEEPING_DEADLINE, operands.chain([Operand::Bytes(value)]));
        } else {
            patch.record(SET, [name, value].map(Operand::Bytes));
        }
    }

    /// Gives a field that exists a deadline, which is not 0, or takes it away.
    pub(crate) fn set_deadline(
        &mut self,
        name: &[u8],
        deadline: Option<Millis>,
        patch: &mut Patch<'_>,
    ) {
        self.write_deadline(name, deadline);
        let code = if deadline.is_some() { EXPIRE_AT } else { PERSIST };
        patch.record(code, with_field(deadline.map(|at| Operand::Int(at.cast_signed())), name));
    }

    /// Whether the field was there.
    pub(crate) fn remove(&mut self, name: &[u8], patch: &mut Patch<'_>) -> bool {
        let removed = match &mut self.0 {
            Form::Small(small) => small.find(name).map(|at| small.remove(at)),
            Form::Large(large) => large.remove(name).then_some(()),
        };
        removed.inspect(|()| patch.record(DELETE, [Operand::Bytes(name)])).is_some()
    }

    /// Gives the field's deadline if it was there.
    #[inline]
    fn write_value(&mut self, name: &[u8], value: &[u8]) -> Option<Option<Millis>> {
        match &mut self.0 {
            Form::Large(large) => large.set_value(name, value),
            Form::Small(small) => match small.find(name) {
                found if !small.fits(name, value, found.is_none()) => self.outgrow(name, value),
                Some(at) => {
                    small.set_value(at, value);
                    Some(small.deadline(at))
                }
                None => {
                    small.push(name, value, None);
                    None
                }
            },
        }
    }

    fn write_deadline(&mut self, name: &[u8], deadline: Option<Millis>) {
        match &mut self.0 {
            Form::Small(small) => small.set_deadline(name, deadline),
            Form::Large(large) => large.set_deadline(name, deadline),
        }
    }

    #[cold]
    fn outgrow(&mut self, name: &[u8], value: &[u8]) -> Option<Option<Millis>> {
        let mut grown = Self(Form::Large(Box::default()));
        self.for_each_field(|field| grown.append(&field.name, &field.value, field.deadline));
        *self = grown;
        self.write_value(name, value)
    }

    /// Adds a new field after the others, in the form that the hash has.
    fn append(&mut self, name: &[u8], value: &[u8], deadline: Option<Millis>) {
        match &mut self.0 {
            Form::Small(small) => small.push(name, value, deadline),
            Form::Large(large) => {
                large.set_value(name, value);
                if deadline.is_some() {
                    large.set_deadline(name, deadline);
                }
            }
        }
    }
}

/// `first`, then the `FIELDS 1 name` of the field-expiry commands.
fn with_field<'a>(first: Option<Operand<'a>>, name: &'a [u8]) -> impl Iterator<Item = Operand<'a>> {
    first.into_iter().chain([Operand::Bytes(b"FIELDS"), Operand::Int(1), Operand::Bytes(name)])
}

fn named_field<'a>(operands: &mut Operands<'a>) -> Result<&'a [u8], Corrupt> {
    operands.find(|operand| *operand == Operand::Bytes(b"FIELDS"));
    operands.int::<u8>()?;
    operands.bytes()
}

impl Object for Hash {
    const TYPE_NAME: &'static str = "hash";
    const OPERATIONS: &'static [&'static str] =
        &["HSET", "HDEL", "HPEXPIREAT", "HPERSIST", "HSETEX"];

    fn encode(&self, out: &mut Vec<u8>) {
        let small = match &self.0 {
            Form::Small(small) => small,
            Form::Large(large) => {
                out.push(IS_TABLE | large.deadlines.as_ref().map_or(0, |_| HAS_DEADLINES));
                return large.encode(out);
            }
        };
        out.push(if small.0.marked { HAS_DEADLINES } else { 0 });
        out.varint(self.len() as u64);
        self.for_each_field(|field| {
            out.counted(&field.name);
            out.counted(&field.value);
            if small.0.marked {
                out.varint(field.deadline.unwrap_or(0));
            }
        });
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let flags = input.byte()?;
        let has_deadlines = flags & HAS_DEADLINES != 0;
        if flags & !HAS_DEADLINES == IS_TABLE {
            return Ok(Self(Form::Large(Box::new(Large::decode(input, has_deadlines)?))));
        }
        let count = input.count()?;
        let mut hash = Self(match flags & !HAS_DEADLINES {
            IS_LARGE => Form::Large(Box::default()),
            0 => Form::Small(Small::sized(count, input.rest().len(), has_deadlines)?),
            _ => return Err(Corrupt("a hash has an unknown form")),
        });
        for _ in 0..count {
            let (name, value) = (input.counted()?, input.counted()?);
            let deadline = if has_deadlines { input.varint()? } else { 0 };
            hash.append(name, value, Some(deadline).filter(|&deadline| deadline != 0));
        }
        Ok(hash)
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let (operands, patch) = (&mut operands, &mut Patch::discarding());
        match code {
            SET => _ = self.set(operands.bytes()?, operands.bytes()?, patch),
            DELETE => _ = self.remove(operands.bytes()?, patch),
            EXPIRE_AT => {
                let deadline = operands.int()?;
                self.write_deadline(named_field(operands)?, Some(deadline));
            }
            PERSIST => self.write_deadline(named_field(operands)?, None),
            SET_KEEPING_DEADLINE => _ = self.write_value(named_field(operands)?, operands.bytes()?),
            _ => return Err(Corrupt("a hash has an impossible patch")),
        }
        Ok(())
    }

    fn prefetch(&self) -> bool {
        match &self.0 {
            Form::Small(Small(packed)) => packed.prefetch(),
            Form::Large(large) => prefetch_whole(&large.table),
        }
        matches!(self.0, Form::Large(_))
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Small(small) => small.0.heap_bytes(),
            Form::Large(large) => large.heap_bytes(),
        }
    }

    #[inline]
    fn ends_key(&self) -> bool {
        self.len() == 0
    }

    fn encoding(&self) -> &'static str {
        match &self.0 {
            Form::Small(small) if small.0.iter().all(|one| one.len() <= MAX_SHORT_BYTES) => {
                if small.0.marked { "listpackex" } else { "listpack" }
            }
            _ => "hashtable",
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Millis> {
        match &self.0 {
            Form::Small(small) => small.deadline(Position::START),
            Form::Large(large) => large.soonest,
        }
    }

    fn expire_parts(&mut self, now: Millis, most: usize, patch: &mut Patch<'_>) {
        for _ in 0..most {
            if self.next_deadline().is_none_or(|deadline| deadline >= now) {
                break;
            }
            let name = match &self.0 {
                Form::Small(_) => Blob::concat(&[&self.at(0).name]),
                Form::Large(large) => large.soonest_name(),
            };
            self.remove(&name, patch);
        }
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        let Form::Large(large) = &self.0 else { return [None, None] };
        [Some(&large.table.tree), large.deadlines.as_ref().map(|order| &order.tree as _)]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        let Form::Large(large) = &mut self.0 else { return [None, None] };
        [Some(&mut large.table.tree), large.deadlines.as_mut().map(|order| &mut order.tree as _)]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::value::testing::{check_changes, element};

    #[test]
    fn both_forms_follow_a_model() {
        for (longest, encoding) in [(MAX_SHORT_BYTES, "listpackex"), (usize::MAX, "hashtable")] {
            let mut model = BTreeMap::<Vec<u8>, (Vec<u8>, Option<Millis>)>::new();
            let hash = check_changes(1200, |hash: &mut Hash, random, patch| {
                let [mut name, mut value] = [element(random), element(random)];
                name.truncate(longest);
                value.truncate(longest);
                let old = hash.field(&name).map(|field| (field.value.to_vec(), field.deadline));
                assert_eq!(old.as_ref(), model.get(&name));
                match (random.u8(..16), old) {
                    (0, old) => {
                        assert_eq!(hash.remove(&name, patch), old.is_some());
                        model.remove(&name);
                    }
                    (1, _) => {
                        let now = random.u64(..20);
                        hash.expire_parts(now, usize::MAX, patch);
                        model.retain(|_, (_, deadline)| deadline.is_none_or(|at| at >= now));
                    }
                    (2..10, Some((value, _))) => {
                        let deadline = Some(random.u64(..40)).filter(|at| at % 8 != 0);
                        hash.set_deadline(&name, deadline, patch);
                        model.insert(name, (value, deadline));
                    }
                    (2..13, old) => {
                        hash.set_keeping_deadline(&name, &value, patch);
                        model.insert(name, (value, old.and_then(|(_, deadline)| deadline)));
                    }
                    (_, old) => {
                        assert_eq!(hash.set(&name, &value, patch), old.is_none());
                        model.insert(name, (value, None));
                    }
                }
                assert_eq!(hash.len(), model.len());
                assert_eq!(hash.next_deadline(), model.values().filter_map(|field| field.1).min());
            });
            assert_eq!(hash.encoding(), encoding);
        }
    }

    #[test]
    fn a_small_hash_keeps_the_order_of_insertion() {
        let mut hash = Hash::default();
        for name in [b"b", b"c", b"a", b"b"] {
            hash.set(name, b"value", &mut Patch::discarding());
        }
        assert_eq!(&[0, 1, 2].map(|index| hash.at(index).name[0]), b"bca");
    }
}
