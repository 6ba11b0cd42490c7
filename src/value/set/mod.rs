//! Sets. They change form at Redis's default sizes, since the form decides the order of members.
//!
//! Stored: the form, and then for 0 (integers), 1 (packed) and 2 (to be put in a table) a varint
//! count and each member, counted; for 3 a table.

mod integers;

use std::ops::ControlFlow;

use super::{
    Blob, Element, Object, Operand, Operation, Patch, Trees,
    packed::{Packed, Position, encode_elements},
    paging::Pages,
    table::Table,
};
use crate::base::{
    codec::{Corrupt, Reader},
    number::parse_int,
    prefetch_whole,
};
use integers::Integers;

const ADD: u8 = 0;
const REMOVE: u8 = 1;

const MAX_INTEGERS: usize = 512;
const MAX_PACKED_MEMBERS: usize = 128;
const MAX_PACKED_MEMBER_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct Set(Form);

#[derive(Clone)]
enum Form {
    Integers(Integers),
    /// In the order they were added.
    Packed(Packed),
    Table(Box<Table>),
}

impl Default for Set {
    fn default() -> Self {
        Self(Form::Integers(Integers::default()))
    }
}

impl Set {
    #[inline]
    pub(super) fn packed(&self) -> Option<&Packed> {
        if let Form::Packed(packed) = &self.0 { Some(packed) } else { None }
    }

    #[inline]
    pub(super) fn from_packed(packed: Packed) -> Self {
        Self(Form::Packed(packed))
    }

    #[inline]
    pub(super) fn integers(&self) -> Option<&[u8]> {
        if let Form::Integers(Integers(bytes)) = &self.0 { Some(bytes) } else { None }
    }

    #[inline]
    pub(super) fn from_integers(bytes: &[u8]) -> Self {
        Self(Form::Integers(Integers(bytes.into())))
    }

    pub(super) fn table(&self) -> Option<&Table> {
        if let Form::Table(table) = &self.0 { Some(table) } else { None }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Form::Integers(integers) => integers.len(),
            Form::Packed(packed) => packed.len(),
            Form::Table(table) => table.len(),
        }
    }

    #[inline]
    pub(crate) fn contains(&self, member: &[u8]) -> bool {
        match &self.0 {
            Form::Integers(integers) => {
                parse_int(member).is_some_and(|n| integers.search(n).is_ok())
            }
            Form::Packed(packed) => packed.find(member, 1).is_some(),
            Form::Table(table) => table.get(member).is_some(),
        }
    }

    /// The member that is visited at `index`.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Element<'_> {
        match &self.0 {
            Form::Integers(integers) => integers.get(index).into(),
            Form::Packed(packed) => packed.get(packed.position(index)),
            Form::Table(table) => Element::Bytes(table.at(index).name),
        }
    }

    #[inline]
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&[u8])) {
        let _ = self.try_for_each(|member| {
            visit(member);
            ControlFlow::Continue(())
        });
    }

    #[inline]
    pub(crate) fn try_for_each(
        &self,
        mut visit: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        match &self.0 {
            Form::Integers(_) => (0..self.len()).try_for_each(|index| visit(&self.at(index))),
            Form::Packed(packed) => {
                let mut at = Position::START;
                while at < packed.end() {
                    visit(&packed.get(at))?;
                    at = packed.after(at);
                }
                ControlFlow::Continue(())
            }
            Form::Table(table) => table.try_for_each(|record| visit(record.name)),
        }
    }

    /// One step of `SSCAN`, giving the next cursor. A small set is visited whole.
    pub(crate) fn scan(&self, cursor: u64, count: usize, mut visit: impl FnMut(&[u8])) -> u64 {
        if let Form::Table(table) = &self.0 {
            return table.scan(cursor, count, |record| visit(record.name));
        }
        self.for_each(visit);
        0
    }

    /// Whether `member` is new.
    #[inline]
    pub(crate) fn insert(&mut self, member: &[u8], patch: &mut Patch<'_>) -> bool {
        match &mut self.0 {
            Form::Integers(integers) => match parse_int(member).map(|n| (n, integers.search(n))) {
                Some((_, Ok(_))) => return false,
                Some((n, Err(index))) if integers.len() < MAX_INTEGERS => integers.insert(index, n),
                _ => self.outgrow(member),
            },
            Form::Packed(packed) if packed.find(member, 1).is_some() => return false,
            Form::Packed(packed) if fits_packed(packed.len(), member) => packed.push(member),
            Form::Packed(_) => self.outgrow(member),
            Form::Table(table) => {
                let added =
                    table.edit(member, |row| row.get().is_none().then(|| row.set(None, &[])));
                if added.is_none() {
                    return false;
                }
            }
        }
        patch.record(ADD, [Operand::Bytes(member)]);
        true
    }

    /// Whether `member` was there.
    pub(crate) fn remove(&mut self, member: &[u8], patch: &mut Patch<'_>) -> bool {
        let removed = match &mut self.0 {
            Form::Integers(integers) => parse_int(member)
                .and_then(|n| integers.search(n).ok())
                .map(|at| integers.remove(at)),
            Form::Packed(packed) => packed.find(member, 1).map(|at| packed.remove(at, 1)),
            Form::Table(table) => table.edit(member, |row| row.remove().then_some(())),
        };
        removed.inspect(|()| patch.record(REMOVE, [Operand::Bytes(member)])).is_some()
    }

    /// Removes and gives the member at `index`.
    pub(crate) fn take(&mut self, index: usize, patch: &mut Patch<'_>) -> Blob {
        if let Form::Table(table) = &mut self.0 {
            let member = table.take(index);
            patch.record(REMOVE, [Operand::Bytes(&member)]);
            return member;
        }
        let member = Blob::concat(&[&self.at(index)]);
        self.remove(&member, patch);
        member
    }

    /// Moves to the smallest form that also holds `member`, and adds it.
    #[cold]
    fn outgrow(&mut self, member: &[u8]) {
        let mut grown = Self(if fits_packed(self.len(), member) {
            Form::Packed(Packed::default())
        } else {
            Form::Table(Box::default())
        });
        self.for_each(|member| _ = grown.insert(member, &mut Patch::discarding()));
        grown.insert(member, &mut Patch::discarding());
        *self = grown;
    }
}

fn fits_packed(members: usize, member: &[u8]) -> bool {
    members < MAX_PACKED_MEMBERS && member.len() <= MAX_PACKED_MEMBER_BYTES
}

impl Object for Set {
    const TYPE_NAME: &'static str = "set";
    const OPERATIONS: &'static [&'static str] = &["SADD", "SREM"];

    fn encode(&self, out: &mut Vec<u8>) {
        match &self.0 {
            Form::Integers(_) => {
                out.push(0);
                encode_elements(out, self.len(), (0..self.len()).map(|index| self.at(index)));
            }
            Form::Packed(packed) => {
                out.push(1);
                encode_elements(out, self.len(), packed.iter());
            }
            Form::Table(table) => {
                out.push(3);
                table.encode(out);
            }
        }
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut set = match input.byte()? {
            0 => Self::default(),
            1 => Self(Form::Packed(Packed::default())),
            2 => Self(Form::Table(Box::default())),
            3 => return Ok(Self(Form::Table(Box::new(Table::decode(input)?)))),
            _ => return Err(Corrupt("a set has an unknown form")),
        };
        for _ in 0..input.count()? {
            set.insert(input.counted()?, &mut Patch::discarding());
        }
        Ok(set)
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        match code {
            ADD => self.insert(operands.bytes()?, &mut Patch::discarding()),
            REMOVE => self.remove(operands.bytes()?, &mut Patch::discarding()),
            _ => return Err(Corrupt("a set has an impossible patch")),
        };
        Ok(())
    }

    fn prefetch(&self) -> bool {
        match &self.0 {
            Form::Integers(_) => {}
            Form::Packed(packed) => packed.prefetch(),
            Form::Table(table) => prefetch_whole(&**table),
        }
        matches!(self.0, Form::Table(_))
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Integers(integers) => integers.heap_bytes(),
            Form::Packed(packed) => packed.heap_bytes(),
            Form::Table(table) => size_of::<Table>() + table.heap_bytes(),
        }
    }

    #[inline]
    fn ends_key(&self) -> bool {
        self.len() == 0
    }

    fn encoding(&self) -> &'static str {
        match self.0 {
            Form::Integers(_) => "intset",
            Form::Packed(_) => "listpack",
            Form::Table(_) => "hashtable",
        }
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        [if let Form::Table(table) = &self.0 { Some(&table.tree) } else { None }, None]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        [if let Form::Table(table) = &mut self.0 { Some(&mut table.tree) } else { None }, None]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::value::testing::{check_changes, element};

    #[test]
    fn every_form_follows_a_model() {
        for (encoding, rounds) in [("intset", 400), ("listpack", 150), ("hashtable", 1500)] {
            let mut model = BTreeSet::new();
            let set = check_changes(rounds, |set: &mut Set, random, patch| {
                let member = match element(random) {
                    member if encoding == "intset" && parse_int(&member).is_none() => b"7".into(),
                    member if encoding == "listpack" => member[..member.len().min(64)].into(),
                    member => member,
                };
                assert_eq!(set.contains(&member), model.contains(&member));
                match random.u8(..8) {
                    0 if set.len() > 0 => {
                        assert!(model.remove(&set.take(random.usize(..set.len()), patch)[..]));
                    }
                    1 | 2 => assert_eq!(set.remove(&member, patch), model.remove(&member)),
                    _ => assert_eq!(set.insert(&member, patch), model.insert(member)),
                }
            });
            assert_eq!(set.encoding(), encoding);
            let mut members = Vec::new();
            set.for_each(|member| members.push(member.to_vec()));
            assert!(encoding != "intset" || members.is_sorted_by_key(|n| parse_int(n)));
            assert_eq!(members.into_iter().collect::<BTreeSet<_>>(), model);
        }
    }
}
