//! The tokens that producers sent with recent entries, so that a retried `XADD` adds nothing.
//!
//! A token lapses by the time in its entry's id. Readers pass the time and skip lapsed tokens, so
//! when their memory is freed never shows in a reply.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use super::StreamId;
use crate::base::{
    Millis,
    codec::{Corrupt, Reader, Write},
};

const BYTES_PER_PRODUCER: usize = 256;
const BYTES_PER_TOKEN: usize = 96;
const SWEEP_INTERVAL_MS: u64 = 1000;

/// For how long, and how many, tokens of each producer are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenLimits {
    pub(crate) seconds: u32,
    pub(crate) tokens: u32,
}

impl Default for TokenLimits {
    fn default() -> Self {
        Self { seconds: 100, tokens: 100 }
    }
}

impl TokenLimits {
    pub(crate) const MAX: Self = Self { seconds: 86_400, tokens: 10_000 };

    fn keeps(self, id: StreamId, now: Millis) -> bool {
        id.ms.saturating_add(u64::from(self.seconds) * 1000) > now
    }
}

#[derive(Clone, Default)]
pub(crate) struct Producers {
    pub(crate) limits: TokenLimits,
    /// How many tokens were ever noted.
    pub(crate) added: u64,
    /// How many entries were turned away as retries.
    pub(crate) duplicates: u64,
    by_name: BTreeMap<Box<[u8]>, Tokens>,
    swept_at: Millis,
    heap_bytes: usize,
}

#[derive(Clone, Default)]
struct Tokens {
    oldest_first: VecDeque<Arc<[u8]>>,
    ids: HashMap<Arc<[u8]>, StreamId>,
}

impl Tokens {
    /// Forgets from the oldest on, while `goes` says so of the count and the id. Returns the bytes.
    fn forget_while(&mut self, goes: impl Fn(usize, StreamId) -> bool) -> usize {
        let mut freed = 0;
        while let Some(token) =
            self.oldest_first.pop_front_if(|t| goes(self.ids.len(), self.ids[t]))
        {
            self.ids.remove(&token);
            freed += BYTES_PER_TOKEN + token.len();
        }
        freed
    }
}

impl Producers {
    /// The entry that `producer` added under `token`.
    pub(crate) fn find(&self, producer: &[u8], token: &[u8], now: Millis) -> Option<StreamId> {
        let id = *self.by_name.get(producer)?.ids.get(token)?;
        self.limits.keeps(id, now).then_some(id)
    }

    /// Each producer that has any, with its tokens at `now`, oldest first.
    pub(crate) fn tokens(
        &self,
        now: Millis,
    ) -> impl Iterator<Item = (&[u8], Vec<(&[u8], StreamId)>)> {
        self.by_name.iter().filter_map(move |(name, tokens)| {
            let all = tokens.oldest_first.iter().map(|token| (&token[..], tokens.ids[token]));
            let kept: Vec<_> = all.filter(|(_, id)| self.limits.keeps(*id, now)).collect();
            (!kept.is_empty()).then_some((&name[..], kept))
        })
    }

    pub(super) fn note(&mut self, producer: &[u8], token: &[u8], id: StreamId) {
        if !self.by_name.contains_key(producer) {
            self.by_name.insert(producer.into(), Tokens::default());
            self.heap_bytes += BYTES_PER_PRODUCER + producer.len();
        }
        let tokens = self.by_name.get_mut(producer).expect("the producer was just added");
        let token = Arc::<[u8]>::from(token);
        if tokens.ids.insert(token.clone(), id).is_some() {
            tokens.oldest_first.retain(|lapsed| *lapsed != token);
        } else {
            self.heap_bytes += BYTES_PER_TOKEN + token.len();
        }
        tokens.oldest_first.push_back(token);
        self.heap_bytes -= tokens.forget_while(|count, _| count > self.limits.tokens as usize);
        self.added = self.added.saturating_add(1);
    }

    /// Frees the tokens that have lapsed, at most once in [`SWEEP_INTERVAL_MS`].
    pub(super) fn sweep(&mut self, now: Millis) {
        if self.by_name.is_empty() || now.abs_diff(self.swept_at) < SWEEP_INTERVAL_MS {
            return;
        }
        self.swept_at = now;
        self.by_name.retain(|name, tokens| {
            self.heap_bytes -= tokens.forget_while(|_, id| !self.limits.keeps(id, now));
            if tokens.ids.is_empty() {
                self.heap_bytes -= BYTES_PER_PRODUCER + name.len();
            }
            !tokens.ids.is_empty()
        });
    }

    /// Forgets every token, as Redis does when the limits change.
    pub(super) fn reset(&mut self, limits: TokenLimits) {
        *self = Self { limits, added: self.added, duplicates: self.duplicates, ..Self::default() };
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.varint(self.limits.seconds.into());
        out.varint(self.limits.tokens.into());
        out.varint(self.tokens(0).count() as u64);
        for (producer, tokens) in self.tokens(0) {
            out.counted(producer);
            out.varint(tokens.len() as u64);
            for (token, id) in tokens {
                out.counted(token);
                id.encode(out);
            }
        }
        out.varint(self.added);
        out.varint(self.duplicates);
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let limits = TokenLimits { seconds: input.narrow()?, tokens: input.narrow()? };
        let mut producers = Self { limits, ..Self::default() };
        for _ in 0..input.count()? {
            let producer = input.counted()?;
            for _ in 0..input.count()? {
                producers.note(producer, input.counted()?, StreamId::decode(input)?);
            }
        }
        (producers.added, producers.duplicates) = (input.varint()?, input.varint()?);
        Ok(producers)
    }
}
