//! Redis Cluster's hash slots, and sets of them.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};

pub(crate) const SLOTS: usize = 16_384;

/// Less than [`SLOTS`].
pub(crate) type HashSlot = u16;

/// CRC-16/XMODEM of a byte that is followed by 0 to 3 zeros, so that four bytes take one step.
static CRC: [[u16; 256]; 4] = {
    let (mut tables, mut at) = ([[0; 256]; 4], 0);
    while at < 4 * 256 {
        let (mut crc, mut bits) = (((at % 256) as u16) << 8, 8 * (at / 256 + 1));
        while bits > 0 {
            (crc, bits) = ((crc << 1) ^ ((crc >> 15) * 0x1021), bits - 1);
        }
        tables[at / 256][at % 256] = crc;
        at += 1;
    }
    tables
};

/// The text between the first `{` and the next `}`, unless that is empty.
#[inline]
pub(crate) fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
}

#[inline]
pub(crate) fn slot_of(key: &[u8]) -> HashSlot {
    let (fours, rest) = hash_tag(key).unwrap_or(key).as_chunks();
    let step = |zeros: usize, byte: u8| CRC[zeros][usize::from(byte)];
    let crc = fours.iter().fold(0, |crc: u16, &[a, b, c, d]| {
        step(3, a ^ (crc >> 8) as u8) ^ step(2, b ^ crc as u8) ^ step(1, c) ^ step(0, d)
    });
    rest.iter().fold(crc, |crc, &byte| (crc << 8) ^ step(0, byte ^ (crc >> 8) as u8)) % SLOTS as u16
}

/// Written as Redis writes it: `0-99 200 300-399`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct SlotSet(Box<[u64; SLOTS / 64]>);

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl SlotSet {
    pub(crate) fn all() -> Self {
        Self(Box::new([u64::MAX; _]))
    }

    #[inline]
    pub(crate) fn contains(&self, slot: HashSlot) -> bool {
        self.0[usize::from(slot) % SLOTS / 64] >> (slot % 64) & 1 == 1
    }

    #[inline]
    pub(crate) fn has_key(&self, key: &[u8]) -> bool {
        self.contains(slot_of(key))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    fn combine(&self, other: &Self, words: impl Fn(u64, u64) -> u64) -> Self {
        Self(Box::new(std::array::from_fn(|at| words(self.0[at], other.0[at]))))
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(&*other.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = HashSlot> {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        let slots = words.flat_map(|(at, _)| at as u16 * 64..(at as u16 + 1) * 64);
        slots.filter(|&slot| self.contains(slot))
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = RangeInclusive<HashSlot>> {
        let mut slots = self.iter().peekable();
        std::iter::from_fn(move || {
            let first = slots.next()?;
            let following = (first + 1..).map_while(|next| slots.next_if_eq(&next));
            Some(first..=following.last().unwrap_or(first))
        })
    }
}

impl FromIterator<HashSlot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = HashSlot>>(slots: I) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| set.0[usize::from(slot / 64)] |= 1 << (slot % 64));
        set
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranges().enumerate().try_for_each(|(at, range)| {
            let space = if at == 0 { "" } else { " " };
            match range.into_inner() {
                (first, last) if first == last => write!(out, "{space}{first}"),
                (first, last) => write!(out, "{space}{first}-{last}"),
            }
        })
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "[{self}]")
    }
}

impl FromStr for SlotSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let slot = |text: &str| text.parse().ok().filter(|&slot| usize::from(slot) < SLOTS);
        let range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            let ends = slot(first).zip(slot(last));
            ends.map(|(first, last)| first..=last).ok_or(format!("{word:?} is no range of slots"))
        };
        let ranges: Result<Vec<_>, _> = text.split_whitespace().map(range).collect();
        Ok(ranges?.into_iter().flatten().collect())
    }
}

impl TryFrom<String> for SlotSet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<SlotSet> for String {
    fn from(set: SlotSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_survives_its_text() {
        for text in ["", "0", "0-16383", "1 3-64 127-128 16383"] {
            assert_eq!(text.parse::<SlotSet>().unwrap().to_string(), text);
        }
        for wrong in ["16384", "1-", "a", "0-70000"] {
            assert!(wrong.parse::<SlotSet>().is_err(), "{wrong}");
        }
    }
}
