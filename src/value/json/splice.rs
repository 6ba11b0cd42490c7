//! Changes to a document's text.

use std::{borrow::Cow, ops::Range};

/// Puts `text` in the place of `range`.
pub(super) struct Splice<'a> {
    pub(super) range: Range<usize>,
    pub(super) text: Cow<'a, [u8]>,
}

impl<'a> Splice<'a> {
    pub(super) fn new(range: Range<usize>, text: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { range, text: text.into() }
    }

    /// Removes a run of neighbouring children from `text`, with one of the commas beside it.
    pub(super) fn removal(text: &[u8], mut run: Range<usize>) -> Self {
        if text[run.end] == b',' {
            run.end += 1;
        } else if text[run.start - 1] == b',' {
            run.start -= 1;
        }
        Self::new(run, b"")
    }

    /// Removes children, which come in the order of the text and do not overlap.
    pub(super) fn removals(text: &[u8], children: impl Iterator<Item = Range<usize>>) -> Vec<Self> {
        let mut runs = Vec::<Range<usize>>::new();
        for child in children {
            match runs.last_mut() {
                Some(run) if run.end + 1 == child.start => run.end = child.end,
                _ => runs.push(child),
            }
        }
        runs.into_iter().map(|run| Self::removal(text, run)).collect()
    }

    pub(super) fn growth(&self) -> isize {
        self.text.len() as isize - self.range.len() as isize
    }

    /// Grows `text` by an eighth at a time, so that little of it is ever spare.
    pub(super) fn apply(&self, text: &mut Vec<u8>) {
        let (old, new) = (text.len(), text.len().strict_add_signed(self.growth()));
        let end = self.range.start + self.text.len();
        if new > text.capacity() {
            text.reserve_exact(new - old + old / 8);
        }
        if new != old {
            text.resize(old.max(new), 0);
            text.copy_within(self.range.end..old, end);
            text.truncate(new);
        }
        text[self.range.start..end].copy_from_slice(&self.text);
    }
}

/// What `span` of `text` becomes by `splices`, which lie within it in order.
pub(super) fn spliced<'a>(
    text: &[u8],
    span: Range<usize>,
    splices: impl Iterator<Item = &'a Splice<'a>> + Clone,
) -> Vec<u8> {
    let growth = splices.clone().map(Splice::growth).sum();
    let mut out = Vec::with_capacity(span.len().strict_add_signed(growth));
    let mut copied = span.start;
    for splice in splices {
        out.extend_from_slice(&text[copied..splice.range.start]);
        out.extend_from_slice(&splice.text);
        copied = splice.range.end;
    }
    out.extend_from_slice(&text[copied..span.end]);
    out
}
