//! A stub stands in memory for a key whose value is on disk. Commands that need no value work on it.

use super::{Body, Entry, Meta, State};
use crate::{base::Millis, value::Kind};

/// How much of a key a lookup must have in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Summary,
    Value,
}

/// All that is known of a key without its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub(crate) kind: Kind,
    pub(crate) meta: Meta,
    /// See [`Entry::next_expiry`].
    pub(crate) next_expiry: Option<Millis>,
    /// Of a string, if the store has noted it.
    pub(crate) length: Option<u64>,
}

/// A stub's inline bytes are three words: its kind, the expiry of a part, and its length.
const WORDS: usize = 3;
const NONE: u64 = u64::MAX;

impl Entry {
    pub(crate) fn stub(key: &[u8], summary: Summary) -> Self {
        let part_expiry = summary.next_expiry.filter(|&at| Some(at) != summary.meta.deadline);
        // A later deadline could uncover the expiry of a part, so then the value must say.
        let part_expiry =
            part_expiry.or(summary.next_expiry.filter(|_| summary.kind == Kind::Hash));
        let words: [u64; WORDS] =
            [summary.kind as u64, part_expiry.unwrap_or(NONE), summary.length.unwrap_or(NONE)];
        let inline = words.map(u64::to_le_bytes);
        let mut stub = Self::new(key, Body::Text(inline.as_flattened()), summary.meta);
        stub.state_mut().insert(State::STUB);
        stub
    }

    #[inline(always)]
    pub(crate) fn is_stub(&self) -> bool {
        self.is(State::STUB)
    }

    pub(crate) fn summary(&self) -> Summary {
        let meta = self.meta();
        if !self.is_stub() {
            let length = self.text().map(|text| text.len() as u64);
            return Summary { kind: self.kind(), meta, next_expiry: self.next_expiry(), length };
        }
        let (words, _) = self.inline().as_chunks();
        let word = |at: usize| Some(u64::from_le_bytes(words[at])).filter(|&word| word != NONE);
        let kind = Kind::from_code(words[0][0]).expect("a stub is made from a kind");
        let next_expiry = word(1).into_iter().chain(meta.deadline).min();
        Summary { kind, meta, next_expiry, length: word(2) }
    }
}
