//! The hashes of Redis 8.10 that share their fields' names in a *template*. We make plain hashes of them.
//!
//! A file gives each template once, and its hashes name it by an id. A `DUMP` payload has the names inline.

use std::collections::HashMap;

use super::{decode::add_field, error::Result, format::tag, input::Input, packed};
use crate::{base::codec::Corrupt, value::Hash};

type Names = Vec<Vec<u8>>;

/// Those that a file has given so far.
#[derive(Default)]
pub(super) struct Templates(HashMap<u64, Names>);

fn strings(input: &mut impl Input, count: u64) -> Result<Vec<Vec<u8>>> {
    (0..count).map(|_| input.string()).collect()
}

fn listpack(input: &mut impl Input) -> Result<Vec<Vec<u8>>> {
    Ok(packed::listpack(&input.string()?)?.iter().map(|it| it.bytes().into_owned()).collect())
}

fn counted_names(input: &mut impl Input) -> Result<Names> {
    let count = input.number()?;
    strings(input, count)
}

fn inline_names(input: &mut impl Input) -> Result<Names> {
    match input.number()? {
        0 => listpack(input),
        1 => counted_names(input),
        _ => Err(Corrupt("a hash has its names in an unknown form").into()),
    }
}

/// A listpack of a template's id and then the values.
fn packed_values(input: &mut impl Input) -> Result<(u64, Vec<Vec<u8>>)> {
    let mut values = listpack(input)?.into_iter();
    let id = packed::Element::Bytes(&values.next().unwrap_or_default()).int()?;
    Ok((id.cast_unsigned(), values.collect()))
}

fn join(names: &Names, values: Vec<Vec<u8>>) -> Result<Hash> {
    if names.is_empty() || names.len() != values.len() {
        return Err(Corrupt("a hash does not fit its template").into());
    }
    let mut hash = Hash::default();
    names.iter().zip(values).try_for_each(|(name, value)| add_field(&mut hash, name, &value, 0))?;
    Ok(hash)
}

impl Templates {
    pub(super) fn read_one(&mut self, input: &mut impl Input) -> Result<()> {
        match self.0.insert(input.number()?, counted_names(input)?) {
            None => Ok(()),
            Some(_) => Err(Corrupt("two templates have the same id").into()),
        }
    }

    fn names(&self, id: u64) -> Result<&Names> {
        Ok(self.0.get(&id).ok_or(Corrupt("a hash names an unknown template"))?)
    }

    pub(super) fn read_hash(&self, input: &mut impl Input, tag: u8) -> Result<Hash> {
        match tag {
            tag::TEMPLATE_LISTPACK => join(&inline_names(input)?, packed_values(input)?.1),
            tag::TEMPLATE_LISTPACK_BY_ID => {
                let (id, values) = packed_values(input)?;
                join(self.names(id)?, values)
            }
            tag::TEMPLATE_ARRAY => {
                let names = inline_names(input)?;
                join(&names, strings(input, names.len() as u64)?)
            }
            _ => {
                let names = self.names(input.number()?)?;
                join(names, strings(input, names.len() as u64)?)
            }
        }
    }
}
