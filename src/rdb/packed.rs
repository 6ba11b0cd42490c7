//! The compact encodings that Redis nests inside RDB strings: listpack, ziplist, intset and zipmap.

use std::borrow::Cow;

use crate::base::{
    codec::{Corrupt, Reader},
    number::{parse_float, parse_int},
};

const END: u8 = 0xff;
/// A header gives this as its count when the true one does not fit.
const UNCOUNTED: u16 = u16::MAX;
const LISTPACK_HEADER_BYTES: usize = 6;
const MALFORMED: Corrupt = Corrupt("a packed collection is malformed");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element<'a> {
    Bytes(&'a [u8]),
    Int(i64),
}

impl<'a> Element<'a> {
    pub(super) fn bytes(self) -> Cow<'a, [u8]> {
        match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Int(int) => int.to_string().into_bytes().into(),
        }
    }

    pub(super) fn int(self) -> Result<i64, Corrupt> {
        match self {
            Self::Bytes(bytes) => parse_int(bytes).ok_or(MALFORMED),
            Self::Int(int) => Ok(int),
        }
    }

    pub(super) fn score(self) -> Result<f64, Corrupt> {
        match self {
            Self::Bytes(bytes) => parse_float(bytes).ok_or(Corrupt("a score is not a number")),
            Self::Int(int) => Ok(int as f64),
        }
    }
}

pub(super) type Unpack = fn(&[u8]) -> Result<Vec<Element<'_>>, Corrupt>;

/// A little-endian signed integer of `width` bytes.
fn signed(input: &mut Reader<'_>, width: usize) -> Result<Element<'static>, Corrupt> {
    let mut bytes = [0; 8];
    bytes[8 - width..].copy_from_slice(input.take(width)?);
    Ok(Element::Int(i64::from_le_bytes(bytes) >> (64 - 8 * width)))
}

fn word(input: &mut Reader<'_>) -> Result<usize, Corrupt> {
    input.array().map(|bytes| u32::from_le_bytes(bytes) as usize)
}

/// Reads a count, then elements up to the end marker. `element` gets each one's first byte.
fn counted_elements<'a>(
    mut input: Reader<'a>,
    element: impl Fn(u8, &mut Reader<'a>) -> Result<Element<'a>, Corrupt>,
) -> Result<Vec<Element<'a>>, Corrupt> {
    let count = u16::from_le_bytes(input.array()?);
    let mut elements = Vec::new();
    loop {
        match input.byte()? {
            END => break,
            first => elements.push(element(first, &mut input)?),
        }
    }
    let count_agrees = count == UNCOUNTED || usize::from(count) == elements.len();
    if count_agrees && input.is_empty() { Ok(elements) } else { Err(MALFORMED) }
}

/// Checks the total size that `packed` starts with.
fn sized(packed: &[u8]) -> Result<Reader<'_>, Corrupt> {
    let mut input = Reader::new(packed);
    if word(&mut input)? == packed.len() { Ok(input) } else { Err(MALFORMED) }
}

pub(super) fn listpack(packed: &[u8]) -> Result<Vec<Element<'_>>, Corrupt> {
    counted_elements(sized(packed)?, |first, input| {
        let before = input.rest().len() + 1;
        let element = match first {
            0x00..0x80 => Element::Int(first.into()),
            0x80..0xc0 => Element::Bytes(input.take(usize::from(first & 0x3f))?),
            0xc0..0xe0 => {
                Element::Int((i16::from_be_bytes([first, input.byte()?]) << 3 >> 3).into())
            }
            0xe0..0xf0 => {
                let length = u16::from_be_bytes([first & 0x0f, input.byte()?]);
                Element::Bytes(input.take(length.into())?)
            }
            0xf0 => {
                let length = word(input)?;
                Element::Bytes(input.take(length)?)
            }
            0xf1..=0xf3 => signed(input, usize::from(first - 0xf1) + 2)?,
            0xf4 => signed(input, 8)?,
            _ => return Err(MALFORMED),
        };
        input.take(trailer_bytes(before - input.rest().len()))?;
        Ok(element)
    })
}

/// A listpack element ends with its own size, seven bits a byte. The bounds are Redis's, which
/// moves to the next width one short of where it has to.
fn trailer_bytes(element_bytes: usize) -> usize {
    match element_bytes {
        0..128 => 1,
        128..16_383 => 2,
        16_383..2_097_151 => 3,
        2_097_151..268_435_455 => 4,
        _ => 5,
    }
}

pub(super) fn ziplist(packed: &[u8]) -> Result<Vec<Element<'_>>, Corrupt> {
    const LONG_PREVIOUS_SIZE: u8 = 0xfe;
    let mut input = sized(packed)?;
    let _last_offset = word(&mut input)?;
    counted_elements(input, |previous_size, input| {
        if previous_size == LONG_PREVIOUS_SIZE {
            word(input)?;
        }
        let length = match input.byte()? {
            short @ 0x00..0x40 => short.into(),
            high @ 0x40..0x80 => u16::from_be_bytes([high & 0x3f, input.byte()?]).into(),
            0x80..0xc0 => u32::from_be_bytes(input.array()?) as usize,
            0xc0 => return signed(input, 2),
            0xd0 => return signed(input, 4),
            0xe0 => return signed(input, 8),
            0xf0 => return signed(input, 3),
            0xfe => return signed(input, 1),
            small @ 0xf1..=0xfd => return Ok(Element::Int((small - 0xf1).into())),
            _ => return Err(MALFORMED),
        };
        input.take(length).map(Element::Bytes)
    })
}

pub(super) fn intset(packed: &[u8]) -> Result<Vec<Element<'_>>, Corrupt> {
    let input = &mut Reader::new(packed);
    let (width, count) = (word(input)?, word(input)?);
    if !matches!(width, 2 | 4 | 8) || count.checked_mul(width) != Some(input.rest().len()) {
        return Err(MALFORMED);
    }
    (0..count).map(|_| signed(input, width)).collect()
}

/// Fields and values in turn.
pub(super) fn zipmap(packed: &[u8]) -> Result<Vec<Element<'_>>, Corrupt> {
    const LONG_LENGTH: u8 = 0xfe;
    let input = &mut Reader::new(packed);
    let _count = input.byte()?;
    let mut elements = Vec::new();
    loop {
        let length = match input.byte()? {
            END => return Ok(elements),
            LONG_LENGTH => word(input)?,
            short => short.into(),
        };
        let is_value = elements.len() % 2 == 1;
        let padding = if is_value { input.byte()? } else { 0 };
        elements.push(Element::Bytes(input.take(length)?));
        input.take(padding.into())?;
    }
}

/// The elements in groups of `N`, such as a field with its value.
pub(super) fn grouped<'e, 'a, const N: usize>(
    elements: &'e [Element<'a>],
) -> Result<&'e [[Element<'a>; N]], Corrupt> {
    let (groups, rest) = elements.as_chunks();
    if rest.is_empty() { Ok(groups) } else { Err(MALFORMED) }
}

pub(super) fn to_listpack(elements: &[Element<'_>]) -> Vec<u8> {
    let mut packed = vec![0; LISTPACK_HEADER_BYTES];
    for element in elements {
        let start = packed.len();
        match *element {
            Element::Int(small @ 0..128) => packed.push(small as u8),
            Element::Int(int) => match i16::try_from(int) {
                Ok(short) => packed.extend([0xf1].into_iter().chain(short.to_le_bytes())),
                Err(_) => packed.extend([0xf4].into_iter().chain(int.to_le_bytes())),
            },
            Element::Bytes(bytes) => {
                match bytes.len() {
                    length @ 0..64 => packed.push(0x80 | length as u8),
                    length @ 64..4096 => packed.extend((0xe000 | length as u16).to_be_bytes()),
                    length => {
                        packed.extend([0xf0].into_iter().chain((length as u32).to_le_bytes()))
                    }
                }
                packed.extend_from_slice(bytes);
            }
        }
        let size = packed.len() - start;
        let width = trailer_bytes(size);
        packed.extend((0..width).map(|index| {
            let continues = if index == 0 { 0 } else { 0x80 };
            (size >> (7 * (width - 1 - index))) as u8 & 0x7f | continues
        }));
    }
    packed.push(END);
    let (size, count) = (packed.len() as u32, u16::try_from(elements.len()).unwrap_or(UNCOUNTED));
    packed[..4].copy_from_slice(&size.to_le_bytes());
    packed[4..LISTPACK_HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
    packed
}

#[cfg(test)]
mod tests {
    use super::{Element::*, *};

    #[test]
    fn a_listpack_round_trips_at_every_width() {
        let text = vec![b'x'; 20_000];
        let strings = [0, 63, 64, 125, 126, 4095, 4096, 16_377, 16_378, 20_000];
        let ints = [0, 127, 128, -1, 40_000, i64::MIN].map(Int);
        let elements = [&strings.map(|length| Bytes(&text[..length]))[..], &ints].concat();
        assert_eq!(listpack(&to_listpack(&elements)), Ok(elements));
    }

    #[test]
    fn encodings_of_old_versions() {
        let zipped = b"\x19\0\0\0\x15\0\0\0\x04\0\0\x02ab\x04\xf3\x02\xf0\0\0\x80\x05\xfe\xff\xff";
        assert_eq!(ziplist(zipped), Ok(vec![Bytes(b"ab"), Int(2), Int(-8_388_608), Int(-1)]));
        assert_eq!(zipmap(b"\x01\x01f\x02\x01vv?\xff"), Ok(vec![Bytes(b"f"), Bytes(b"vv")]));
        assert_eq!(intset(b"\x02\0\0\0\x02\0\0\0\xfe\xff\x07\0"), Ok(vec![Int(-2), Int(7)]));
    }
}
