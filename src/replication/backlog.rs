//! The recent part of the replication stream, which all replicas read from.

use std::collections::VecDeque;

const BLOCK_BYTES: usize = 64 << 10;

/// A position in the stream: how many bytes came before it.
pub(crate) type Offset = u64;

#[derive(Default)]
pub(super) struct Backlog {
    /// All but the last are full.
    blocks: VecDeque<Vec<u8>>,
    start: Offset,
    end: Offset,
}

impl Backlog {
    pub(super) fn starting_at(offset: Offset) -> Self {
        Self { blocks: VecDeque::new(), start: offset, end: offset }
    }

    pub(super) fn start(&self) -> Offset {
        self.start
    }

    pub(super) fn end(&self) -> Offset {
        self.end
    }

    /// Says whether it took more memory.
    #[inline]
    pub(super) fn append(&mut self, mut bytes: &[u8]) -> bool {
        self.end += bytes.len() as u64;
        let blocks_before = self.blocks.len();
        while !bytes.is_empty() {
            match self.blocks.back_mut().filter(|block| block.len() < BLOCK_BYTES) {
                Some(block) => {
                    let (fitting, rest) =
                        bytes.split_at(bytes.len().min(BLOCK_BYTES - block.len()));
                    block.extend_from_slice(fitting);
                    bytes = rest;
                }
                None => self.blocks.push_back(Vec::with_capacity(BLOCK_BYTES)),
            }
        }
        self.blocks.len() > blocks_before
    }

    /// Frees the blocks that hold nothing from `offset` on.
    pub(super) fn discard_before(&mut self, offset: Offset) {
        while self.start + BLOCK_BYTES as u64 <= offset.min(self.end) {
            self.blocks.pop_front();
            self.start += BLOCK_BYTES as u64;
        }
    }

    /// The stream from `offset` on, which lies between the start and the end, in pieces.
    pub(super) fn since(&self, offset: Offset) -> impl Iterator<Item = &[u8]> {
        let skipped = (offset - self.start) as usize;
        let mut within = skipped % BLOCK_BYTES;
        self.blocks
            .range(skipped / BLOCK_BYTES..)
            .map(move |block| &block[std::mem::take(&mut within)..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_back_any_suffix_that_it_was_asked_to_keep() {
        let (mut backlog, mut model) = (Backlog::starting_at(7), vec![0; 7]);
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..40 {
            let length = [BLOCK_BYTES - model[7..].len() % BLOCK_BYTES, random.usize(..150_000)];
            let bytes: Vec<_> = (0..length[round % 2]).map(|_| random.u8(..)).collect();
            backlog.append(&bytes);
            model.extend(bytes);
            let kept = random.u64(backlog.start()..=backlog.end());
            backlog.discard_before(kept);
            assert!(kept - backlog.start() < BLOCK_BYTES as u64);
            for offset in [kept, backlog.end()] {
                assert!(backlog.since(offset).flatten().eq(&model[offset as usize..]));
            }
        }
    }
}
