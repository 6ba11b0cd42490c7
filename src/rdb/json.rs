//! RedisJSON's values. It has saved them as a tree (version 0), as text (2 and 3) and as CBOR (4).
//!
//! We write version 3, which every release since 2.0 loads, as does Valkey's module.

use super::{
    error::{ReadError, Result},
    input::Input,
    output::Output,
};
use crate::{
    base::codec::{Corrupt, Reader},
    value::json::{Document, JsonError, MAX_DEPTH, Precision},
};

/// The name `ReJSON-RL` as a module's id, with version 3.
const WRITTEN_ID: u64 = 0x45e2_5238_df91_2c03;
const VERSION_MASK: u64 = 1023;

/// What precedes each thing that a module saves.
mod field {
    pub const END: u64 = 0;
    pub const SIGNED: u64 = 1;
    pub const UNSIGNED: u64 = 2;
    pub const DOUBLE: u64 = 4;
    pub const STRING: u64 = 5;
}

const DAMAGED: Corrupt = Corrupt("a JSON document is damaged");

pub(super) fn write(out: &mut Vec<u8>, document: &Document) {
    out.number(WRITTEN_ID);
    out.number(field::STRING);
    out.string(document.text());
    out.number(field::END);
}

/// `id` has been read.
pub(super) fn read(input: &mut impl Input, id: u64) -> Result<Document> {
    let mut text = Vec::new();
    match id & VERSION_MASK {
        0 => tree(input, &mut text, 0)?,
        version @ (2 | 3) => {
            text = string(input)?;
            if version == 2 && unsigned(input)? > 0 {
                let _index_and_path = (string(input)?, string(input)?);
            }
        }
        4 => cbor(&mut Reader::new(&string(input)?), &mut text, 0)?,
        version => {
            return Err(ReadError::Unsupported(format!("version {version} of RedisJSON's type")));
        }
    }
    expect(input, field::END)?;
    Document::parse(&text).map_err(|error| match error {
        JsonError::TooLarge => ReadError::Unsupported("a JSON document of over 512 MB".into()),
        _ => DAMAGED.into(),
    })
}

fn expect<I: Input>(input: &mut I, field: u64) -> Result<&mut I> {
    if input.number()? == field { Ok(input) } else { Err(DAMAGED.into()) }
}

fn string(input: &mut impl Input) -> Result<Vec<u8>> {
    expect(input, field::STRING)?.string()
}

fn unsigned(input: &mut impl Input) -> Result<u64> {
    expect(input, field::UNSIGNED)?.number()
}

fn write_json(out: &mut Vec<u8>, value: impl serde::Serialize) -> Result<()> {
    Ok(serde_json::to_writer(out, &value).or(Err(DAMAGED))?)
}

fn write_string(out: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    write_json(out, str::from_utf8(bytes).or(Err(DAMAGED))?)
}

fn write_list(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    length: u64,
    mut item: impl FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for position in 0..length {
        out.extend((position > 0).then_some(b','));
        item(out)?;
    }
    out.push(close);
    Ok(())
}

fn tree(input: &mut impl Input, out: &mut Vec<u8>, depth: usize) -> Result<()> {
    const NULL: u64 = 1;
    const STRING: u64 = 2;
    const DOUBLE: u64 = 4;
    const INTEGER: u64 = 8;
    const BOOLEAN: u64 = 16;
    const OBJECT: u64 = 32;
    const ARRAY: u64 = 64;
    const MEMBER: u64 = 128;
    match unsigned(input)? {
        NULL => write_json(out, ()),
        STRING => write_string(out, &string(input)?),
        DOUBLE => write_json(out, f64::from_le_bytes(expect(input, field::DOUBLE)?.array()?)),
        // Redis saves a signed number under either name.
        INTEGER if matches!(input.number()?, field::SIGNED | field::UNSIGNED) => {
            write_json(out, input.number()?.cast_signed())
        }
        BOOLEAN => write_json(out, string(input)?.starts_with(b"1")),
        ARRAY if depth < MAX_DEPTH => {
            write_list(out, *b"[]", unsigned(input)?, |out| tree(input, out, depth + 1))
        }
        OBJECT if depth < MAX_DEPTH => write_list(out, *b"{}", unsigned(input)?, |out| {
            (unsigned(input)? == MEMBER).then_some(()).ok_or(DAMAGED)?;
            write_string(out, &string(input)?)?;
            out.push(b':');
            tree(input, out, depth + 1)
        }),
        _ => Err(DAMAGED.into()),
    }
}

/// The start of a CBOR item (RFC 8949): its major type, the form of its argument, and that.
fn head(input: &mut Reader<'_>) -> Result<(u8, u8, u64)> {
    let first = input.byte()?;
    let argument = match first & 31 {
        small @ ..24 => small.into(),
        form @ 24..28 => {
            input.take(1 << (form - 24))?.iter().fold(0, |high, &low| high << 8 | u64::from(low))
        }
        _ => return Err(DAMAGED.into()),
    };
    Ok((first >> 5, first & 31, argument))
}

fn cbor(input: &mut Reader<'_>, out: &mut Vec<u8>, depth: usize) -> Result<()> {
    match head(input)? {
        (0, _, int) => write_json(out, int),
        (1, _, int) => write_json(out, -1 - i128::from(int)),
        (3, _, length) => write_string(out, input.take(length as usize)?),
        (4, _, length) if depth < MAX_DEPTH => {
            write_list(out, *b"[]", length, |out| cbor(input, out, depth + 1))
        }
        (5, _, length) if depth < MAX_DEPTH => write_list(out, *b"{}", length, |out| {
            cbor(input, out, depth + 1)?;
            out.push(b':');
            cbor(input, out, depth + 1)
        }),
        (6, _, tag) => match head(input)? {
            (2, _, length) => typed_array(tag, input.take(length as usize)?, out),
            _ => Err(DAMAGED.into()),
        },
        (7, form @ (20 | 21), _) => write_json(out, form == 21),
        (7, 22, _) => write_json(out, ()),
        // A lone number is a double, saved in the shortest form that loses nothing.
        (7, 25, bits) => write_json(out, Precision::Half.exact(bits)),
        (7, 26, bits) => write_json(out, Precision::Single.exact(bits)),
        (7, 27, bits) => write_json(out, Precision::Double.exact(bits)),
        _ => Err(DAMAGED.into()),
    }
}

/// Little-endian numbers under a tag of RFC 8746, or under RedisJSON's own for bfloat16.
fn typed_array(tag: u64, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let (width, precision) = match tag {
        64 | 69..=72 | 77..=79 => (1 << (tag & 3), None),
        84 => (2, Some(Precision::Half)),
        85 => (4, Some(Precision::Single)),
        86 => (8, Some(Precision::Double)),
        0x10000 => (2, Some(Precision::BFloat)),
        _ => return Err(DAMAGED.into()),
    };
    let (mut input, spare_bits) = (Reader::new(bytes), 64 - 8 * width);
    write_list(out, *b"[]", bytes.len().div_ceil(width) as u64, |out| {
        let bits = input.take(width)?.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
        match precision {
            Some(precision) => write_json(out, precision.decimal(bits)),
            None if tag < 72 => write_json(out, bits),
            None => write_json(out, (bits << spare_bits).cast_signed() >> spare_bits),
        }
    })
}
