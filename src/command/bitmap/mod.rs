//! Strings as arrays of bits. Bit 0 is the highest bit of the first byte.

mod field;

use std::ops::{ControlFlow, Range};

use field::{bitfield, bitfield_ro};

use super::string::MAX_STRING_BYTES;
use crate::{
    base::number::parse_int,
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome, args},
    value::Text,
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("bitmap", Acl::BITMAP, &[
    Command::new("setbit", Exactly(4), setbit).key(Access::ReadUpdate).grows()
        .docs("2.2.0", "O(1)", "key offset value", "Sets or clears a bit, and gives what it was."),
    Command::new("getbit", Exactly(3), getbit).key(Access::Read).reads().fast()
        .docs("2.2.0", "O(1)", "key offset", "Reads a bit."),
    Command::new("bitcount", AtLeast(2), bitcount).key(Access::Read).reads()
        .docs("2.6.0", "O(range)", "key [start end [BYTE|BIT]]", "Counts the bits that are set."),
    Command::new("bitpos", AtLeast(3), bitpos).key(Access::Read).reads()
        .docs("2.8.7", "O(range)", "key bit [start [end [BYTE|BIT]]]", "Finds the first bit that is set, or clear."),
    Command::new("bitop", AtLeast(4), bitop).keys(Keys::At(2), Access::Overwrite).keys(Keys::all_from(3), Access::Read).grows()
        .docs("2.6.0", "O(all bytes)", "<AND|OR|XOR|NOT|DIFF|DIFF1|ANDOR|ONE> destkey key [key ...]", "Combines strings bit by bit, and stores the result."),
    Command::new("bitfield", AtLeast(2), bitfield).key(Access::ReadUpdate).grows()
        .docs("3.2.0", "O(operations)", "key [GET encoding offset|[OVERFLOW <WRAP|SAT|FAIL>] <SET encoding offset value|INCRBY encoding offset increment> ...]", "Reads, writes and adds to integers of any width at any bit."),
    Command::new("bitfield_ro", AtLeast(2), bitfield_ro).key(Access::Read).reads().fast()
        .docs("6.0.0", "O(operations)", "key [GET encoding offset [GET encoding offset ...]]", "BITFIELD that only reads."),
]);

const SETBIT: Event = EventClass::String.event("setbit");

/// The offset of a bit, stated in units of `unit_bits`.
fn bit_offset(text: &[u8], unit_bits: usize) -> Result<usize, CommandError> {
    let offset =
        parse_int(text).and_then(|units| usize::try_from(units).ok()?.checked_mul(unit_bits));
    let offset = offset.filter(|offset| offset / 8 < MAX_STRING_BYTES);
    offset.ok_or(CommandError::err("bit offset is not an integer or out of range"))
}

fn mask(offset: usize) -> u8 {
    0x80 >> (offset % 8)
}

fn bit_at(text: &[u8], offset: usize) -> bool {
    text.get(offset / 8).is_some_and(|byte| byte & mask(offset) != 0)
}

fn setbit(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, offset) = (args.key()?, bit_offset(args.bytes()?, 1)?);
    let set = args.int_in(0..=1, "bit is not an integer or out of range")? == 1;
    let stored = tx.text(key)?.and_then(|text| text.byte(offset / 8));
    let old = stored.unwrap_or(0);
    let new = if set { old | mask(offset) } else { old & !mask(offset) };
    if stored != Some(new) {
        tx.write_string_at(key, offset / 8, &[new], SETBIT)?;
    }
    reply.flag(old & mask(offset) != 0);
    Ok(())
}

fn getbit(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, offset) = (args.key()?, bit_offset(args.bytes()?, 1)?);
    let stored = tx.text(key)?.and_then(|text| text.byte(offset / 8));
    reply.flag(stored.is_some_and(|byte| byte & mask(offset) != 0));
    Ok(())
}

/// The `start end unit` of `BITCOUNT` and `BITPOS`.
struct Span {
    start: i64,
    end: i64,
    unit_bits: i64,
}

impl Span {
    const WHOLE: Self = Self { start: 0, end: -1, unit_bits: 8 };

    fn unit(args: &mut Args) -> Result<i64, CommandError> {
        let unit_bits = args.choice(&[("byte", 8), ("bit", 1)]).unwrap_or(8);
        args.end().map(|()| unit_bits)
    }

    /// Unlike in a list, an end before the start of the string stands for its first unit.
    fn bits_of(&self, text: Text<'_>) -> Range<usize> {
        let units = text.len() as i64 * 8 / self.unit_bits;
        let absolute = |index: i64| if index < 0 { (index + units).max(0) } else { index };
        let start = absolute(self.start).min(units);
        let end = absolute(self.end).saturating_add(1).clamp(start, units);
        (start * self.unit_bits) as usize..(end * self.unit_bits) as usize
    }
}

/// Splits `bits` into those before the first whole word, the words, and those after.
fn split_words(text: &[u8], bits: Range<usize>) -> (Range<usize>, &[[u8; 8]], Range<usize>) {
    let first = bits.start.next_multiple_of(8).min(bits.end);
    let words = text[first / 8..bits.end / 8].as_chunks().0;
    (bits.start..first, words, first + words.len() * 64..bits.end)
}

fn bytes_of(bits: &Range<usize>) -> Range<usize> {
    bits.start / 8..bits.end.div_ceil(8)
}

/// The part of `bits` that lies in the piece at byte `offset`, counted from the piece's start.
fn within(bits: &Range<usize>, offset: usize, piece: &[u8]) -> Range<usize> {
    bits.start.saturating_sub(offset * 8)..(bits.end - offset * 8).min(piece.len() * 8)
}

fn bitcount(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let span = match args.len() {
        0 => Span::WHOLE,
        2 | 3 => Span { start: args.int()?, end: args.int()?, unit_bits: Span::unit(&mut args)? },
        _ => return Err(CommandError::Syntax),
    };
    let text =
        tx.text(key)?.filter(|_| !(span.end < span.start && span.start < 0)).unwrap_or_default();
    let (bits, mut ones) = (span.bits_of(text), 0);
    text.for_each(bytes_of(&bits), |offset, piece| {
        let (head, words, tail) = split_words(piece, within(&bits, offset, piece));
        ones += count_ones(words) + head.chain(tail).filter(|&at| bit_at(piece, at)).count();
    });
    reply.count(ones);
    Ok(())
}

/// Harley and Seal's method, since a portable build has no instruction for it: carry-save adders
/// leave one word in eight to be counted.
fn count_ones(words: &[[u8; 8]]) -> usize {
    /// Adds two bits to each of `sum`, and gives the carries.
    fn add(sum: &mut u64, first: u64, second: u64) -> u64 {
        let (partial, both) = (first ^ second, first & second);
        let carries = both | (*sum & partial);
        *sum ^= partial;
        carries
    }
    let count = |word: u64| word.count_ones() as usize;
    let (groups, rest) = words.as_chunks::<8>();
    let (mut ones, mut twos, mut fours, mut eights) = (0, 0, 0, 0);
    for group in groups {
        let [a, b, c, d, e, f, g, h] = group.map(u64::from_ne_bytes);
        let low = add(&mut twos, add(&mut ones, a, b), add(&mut ones, c, d));
        let high = add(&mut twos, add(&mut ones, e, f), add(&mut ones, g, h));
        eights += count(add(&mut fours, low, high));
    }
    let rest: usize = rest.iter().map(|&word| count(u64::from_ne_bytes(word))).sum();
    8 * eights + 4 * count(fours) + 2 * count(twos) + count(ones) + rest
}

fn bitpos(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let wanted = match args.int()? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err(CommandError::err("The bit argument must be 1 or 0.")),
    };
    let has_end = args.len() > 1;
    let span = match args.len() {
        0 => Span::WHOLE,
        1 => Span { start: args.int()?, ..Span::WHOLE },
        2 | 3 => {
            let (start, end, unit_bits) = (args.int()?, args.bytes()?, Span::unit(&mut args)?);
            Span { start, end: args::int(end)?, unit_bits }
        }
        _ => return Err(CommandError::Syntax),
    };
    let Some(text) = tx.text(key)? else {
        reply.int(if wanted { -1 } else { 0 });
        return Ok(());
    };
    let bits = span.bits_of(text);
    let without = [if wanted { 0 } else { 0xff }; 8];
    let search = text.try_for_each(bytes_of(&bits), |offset, piece| {
        let bits = within(&bits, offset, piece);
        let (head, words, _) = split_words(piece, bits.clone());
        let skipped = words.iter().take_while(|&&word| word == without).count();
        let mut candidates = head.clone().chain(head.end + skipped * 64..bits.end);
        let found = candidates.find(|&at| bit_at(piece, at) == wanted);
        found.map_or(ControlFlow::Continue(()), |at| ControlFlow::Break(offset * 8 + at))
    });
    // With no end given, the string counts as followed by zeros.
    let beyond = (!wanted && !has_end && !bits.is_empty()).then_some(bits.end);
    let found = search.break_value().or(beyond);
    reply.int(found.map_or(-1, |offset| offset as i64));
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operator {
    And,
    Or,
    Xor,
    Not,
    /// In the first, and in none of the others.
    Diff,
    /// In any of the others, but not in the first.
    Diff1,
    /// In the first, and in any of the others.
    AndOr,
    /// In exactly one.
    One,
}

impl Operator {
    const NAMED: &[(&str, Self)] = &[
        ("AND", Self::And),
        ("OR", Self::Or),
        ("XOR", Self::Xor),
        ("NOT", Self::Not),
        ("DIFF", Self::Diff),
        ("DIFF1", Self::Diff1),
        ("ANDOR", Self::AndOr),
        ("ONE", Self::One),
    ];

    fn apply(self, sources: &[&[u8]]) -> Vec<u8> {
        let mut result = vec![0; sources.iter().map(|source| source.len()).max().unwrap_or(0)];
        let (first, others) = sources.split_at(1);
        match self {
            Self::Or => fold(&mut result, sources, |all, one| all | one),
            Self::Xor => fold(&mut result, sources, |all, one| all ^ one),
            Self::Not => fold(&mut result, sources, |_, one| !one),
            Self::And => {
                let shortest = sources.iter().map(|source| source.len()).min().unwrap_or(0);
                result[..shortest].fill(0xff);
                fold(&mut result[..shortest], sources, |all, one| all & one);
            }
            Self::Diff | Self::Diff1 | Self::AndOr => {
                fold(&mut result, others, |all, one| all | one);
                match self {
                    Self::Diff => fold(&mut result, first, |others, first| first & !others),
                    Self::Diff1 => fold(&mut result, first, |others, first| others & !first),
                    _ => fold(&mut result, first, |others, first| others & first),
                }
                if self != Self::Diff1 {
                    result[first[0].len()..].fill(0);
                }
            }
            Self::One => {
                let mut repeated = vec![0; result.len()];
                for source in sources {
                    for ((once, repeated), byte) in
                        result.iter_mut().zip(&mut repeated).zip(*source)
                    {
                        *repeated |= *once & byte;
                        *once = (*once | byte) & !*repeated;
                    }
                }
            }
        }
        result
    }
}

/// Combines each source into as much of `result` as it covers.
fn fold(result: &mut [u8], sources: &[&[u8]], combine: impl Fn(u8, u8) -> u8) {
    for source in sources {
        result.iter_mut().zip(*source).for_each(|(all, &one)| *all = combine(*all, one));
    }
}

/// After the first key, no operator can tell four mentions of one from two, or five from three.
fn without_idle_repeats<'a>(keys: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let mut others = keys[1..].to_vec();
    others.sort_unstable();
    let kept = others.chunk_by(|a, b| a == b).flat_map(|same| same.iter().take(2 + same.len() % 2));
    keys[..1].iter().chain(kept).copied().collect()
}

fn bitop(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let named = Operator::NAMED.iter().find(|(name, _)| args.eat(name));
    let (&(name, operator), destination, keys) =
        (named.ok_or(CommandError::Syntax)?, args.key()?, args.rest());
    match (operator, keys.len()) {
        (Operator::Not, 2..) => {
            return Err(CommandError::err("BITOP NOT must be called with a single source key."));
        }
        (Operator::Diff | Operator::Diff1 | Operator::AndOr, 1) => {
            return Err(CommandError::err(format!(
                "BITOP {name} must be called with at least two source keys."
            )));
        }
        _ => keys.iter().try_for_each(|key| tx.string(key).map(drop))?,
    }
    let text = |key: &&[u8]| tx.found(key).and_then(|entry| entry.text()).unwrap_or_default();
    let result = operator.apply(&without_idle_repeats(keys).iter().map(text).collect::<Vec<_>>());
    if result.is_empty() {
        tx.delete(destination, Event::DEL)?;
    } else {
        tx.put_string(destination, &result, Ttl::Clear, Event::SET)?;
    }
    reply.count(result.len());
    Ok(())
}
