//! Where the children of a large array or object lie, so that finding one reads little text.
//!
//! Each large child has a mark, and so has one child in every [`STRIDE_BYTES`]. An object also has
//! two bytes of the hash of each name. Places count from the container's opening bracket, so a
//! splice moves only the later marks of the containers around it.

use std::{ops::Range, sync::LazyLock};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::node::{string_end, value_end};
use crate::base::allocation_size;

/// A shorter value is searched by reading it.
pub(super) const MIN_BYTES: usize = 2048;
const STRIDE_BYTES: usize = 512;
/// Tags are compared this many at a time.
const TAG_BLOCK: usize = 64;

#[derive(Clone)]
pub(super) struct Outline {
    marks: Vec<Mark>,
    tags: Vec<u16>,
    children: usize,
    /// The memory of the outlines within.
    inner_bytes: usize,
}

#[derive(Clone)]
pub(super) struct Mark {
    pub(super) position: u32,
    /// Where the child's name starts, where its value starts, and where that ends.
    pub(super) head: u32,
    pub(super) start: u32,
    pub(super) end: u32,
    pub(super) inner: Option<Box<Outline>>,
}

fn tag(name: &[u8]) -> u16 {
    // Nobody can then choose names that all have one tag.
    static SEED: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
    xxh3_64_with_seed(name, *SEED) as u16
}

fn inner_bytes(marks: &[Mark]) -> usize {
    marks.iter().filter_map(|mark| mark.inner.as_deref()).map(Outline::heap_bytes).sum()
}

impl Outline {
    /// `None` unless `text` is a large array or object.
    pub(super) fn of(text: &[u8]) -> Option<Box<Self>> {
        read_value(text, &mut Vec::new()).1
    }

    pub(super) fn len(&self) -> usize {
        self.children
    }

    pub(super) fn marks(&self) -> &[Mark] {
        &self.marks
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let marks = allocation_size(self.marks.capacity() * size_of::<Mark>());
        size_of::<Self>() + marks + allocation_size(self.tags.capacity() * 2) + self.inner_bytes
    }

    pub(super) fn search_bytes(&self) -> usize {
        STRIDE_BYTES + self.tags.len() / 16
    }

    /// The positions of the members that may have this name.
    pub(super) fn candidates(&self, name: &[u8]) -> impl Iterator<Item = usize> {
        let wanted = tag(name);
        let blocks = self.tags.chunks(TAG_BLOCK).enumerate();
        blocks.filter(move |(_, block)| block.contains(&wanted)).flat_map(move |(number, block)| {
            let positions = (number * TAG_BLOCK..).zip(block);
            positions.filter(move |(_, tag)| **tag == wanted).map(|(position, _)| position)
        })
    }

    /// Follows a splice that made `range` longer by `growth`. `text` is the new text, from this
    /// container on.
    pub(super) fn update(&mut self, text: &[u8], range: Range<usize>, growth: isize) {
        let first = self.marks.partition_point(|mark| mark.end as usize <= range.start);
        let mut later = self.marks.partition_point(|mark| (mark.head as usize) < range.end);
        let shifted = |place: u32| place.strict_add_signed(growth as i32);
        let mut added = 0;
        self.inner_bytes -= inner_bytes(&self.marks[first..later]);
        match &mut self.marks[first..later] {
            [Mark { start, end, inner: Some(inner), .. }]
                if (*start as usize) < range.start && range.end < *end as usize =>
            {
                let start = *start as usize;
                inner.update(&text[start..], range.start - start..range.end - start, growth);
                *end = shifted(*end);
            }
            _ => {
                let previous = self.marks[..first].last();
                let mut scan = previous.map_or_else(Scan::new, |mark| Scan::after(mark, text));
                let (from, mut tags) = (scan.position, Vec::new());
                let (until, to) = match self.marks.get(later) {
                    Some(next) => (shifted(next.head) as usize, next.position as usize),
                    None => (usize::MAX, self.children),
                };
                scan.read_children(text, until, &mut tags);
                if text[0] == b'{' {
                    self.tags.splice(from..to, tags);
                }
                added = scan.position as isize - to as isize;
                self.children = self.children.strict_add_signed(added);
                let replaced = first..std::mem::replace(&mut later, first + scan.marks.len());
                self.marks.splice(replaced, scan.marks);
            }
        }
        self.inner_bytes += inner_bytes(&self.marks[first..later]);
        if growth != 0 || added != 0 {
            for mark in &mut self.marks[later..] {
                mark.position = mark.position.strict_add_signed(added as i32);
                [mark.head, mark.start, mark.end] = [mark.head, mark.start, mark.end].map(shifted);
            }
        }
    }
}

/// The length and the outline of the value that starts `text`. `tags` is left as it was.
#[inline(always)]
fn read_value(text: &[u8], tags: &mut Vec<u16>) -> (usize, Option<Box<Outline>>) {
    if !matches!(text[0], b'[' | b'{') {
        return (value_end(text, 0), None);
    }
    let (mut scan, first_tag) = (Scan::new(), tags.len());
    scan.read_children(text, usize::MAX, tags);
    let Scan { head: last_byte, position: children, mut marks, .. } = scan;
    let outline = (last_byte + 1 >= MIN_BYTES).then(|| {
        marks.shrink_to_fit();
        let (inner_bytes, tags) = (inner_bytes(&marks), tags[first_tag..].to_vec());
        Box::new(Outline { marks, tags, children, inner_bytes })
    });
    tags.truncate(first_tag);
    (last_byte + 1, outline)
}

/// A pass over the children of one container.
struct Scan {
    /// Where the next child starts, or the closing bracket is.
    head: usize,
    position: usize,
    last_marked: usize,
    marks: Vec<Mark>,
}

impl Scan {
    fn new() -> Self {
        Self { head: 1, position: 0, last_marked: 0, marks: Vec::new() }
    }

    fn after(mark: &Mark, text: &[u8]) -> Self {
        let head = mark.end as usize + usize::from(text[mark.end as usize] == b',');
        let (position, last_marked) = (mark.position as usize + 1, mark.head as usize);
        Self { head, position, last_marked, marks: Vec::new() }
    }

    fn read_children(&mut self, text: &[u8], until: usize, tags: &mut Vec<u16>) {
        while self.head < until && !matches!(text[self.head], b']' | b'}') {
            let (head, mut start) = (self.head, self.head);
            if text[0] == b'{' {
                start = string_end(text, head) + 1;
                tags.push(tag(&text[head..start - 1]));
            }
            let (length, inner) = read_value(&text[start..], tags);
            let end = start + length;
            if end - head >= MIN_BYTES || head - self.last_marked >= STRIDE_BYTES {
                self.last_marked = head;
                let [position, head, start, end] =
                    [self.position, head, start, end].map(|it| it as u32);
                self.marks.push(Mark { position, head, start, end, inner });
            }
            self.position += 1;
            self.head = end + usize::from(text[end] == b',');
        }
    }
}
