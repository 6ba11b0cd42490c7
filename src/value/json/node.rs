//! A view of one value within a document's text, which is known to be canonical.

use std::{borrow::Cow, collections::HashMap, ops::Range};

use super::{
    Number,
    outline::{Mark, Outline},
    parse::unquoted,
};

/// For more lookups than this in one object, a table of its names is made first.
const FEW_LOOKUPS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Type {
    pub(crate) fn name(self) -> &'static str {
        ["null", "boolean", "number", "string", "array", "object"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    /// The whole document.
    text: &'a [u8],
    outline: Option<&'a Outline>,
    /// Where its name starts, or with no name the same as `start`.
    head: u32,
    start: u32,
    end: u32,
    /// How many arrays and objects it lies in.
    depth: u8,
}

impl<'a> Node<'a> {
    #[inline]
    pub(super) fn root(text: &'a [u8], outline: Option<&'a Outline>) -> Self {
        Self { text, outline, head: 0, start: 0, end: text.len() as u32, depth: 0 }
    }

    #[inline]
    pub(super) fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub(super) fn span_with_name(&self) -> Range<usize> {
        self.head as usize..self.end as usize
    }

    pub(super) fn document_text(&self) -> &'a [u8] {
        self.text
    }

    pub(super) fn depth(&self) -> usize {
        self.depth.into()
    }

    /// How deep its own arrays and objects nest.
    pub(super) fn height(self) -> usize {
        self.containers().map(|it| it.depth() + 1 - self.depth()).max().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn text(&self) -> &'a [u8] {
        &self.text[self.span()]
    }

    /// The name of a member of an object, as a JSON string.
    #[inline]
    pub(crate) fn name(&self) -> &'a [u8] {
        &self.text[self.head as usize..self.start as usize - 1]
    }

    pub(crate) fn unquoted_name(&self) -> Cow<'a, [u8]> {
        unquoted(self.name())
    }

    #[inline]
    pub(crate) fn kind(&self) -> Type {
        match self.text[self.start as usize] {
            b'n' => Type::Null,
            b't' | b'f' => Type::Boolean,
            b'"' => Type::String,
            b'[' => Type::Array,
            b'{' => Type::Object,
            _ => Type::Number,
        }
    }

    #[inline]
    pub(crate) fn is_container(&self) -> bool {
        matches!(self.kind(), Type::Array | Type::Object)
    }

    /// Whether it is an array or an object with nothing in it.
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self.text(), b"[]" | b"{}")
    }

    pub(crate) fn is_true(&self) -> bool {
        self.text() == b"true"
    }

    pub(crate) fn number(&self) -> Option<Number> {
        (self.kind() == Type::Number).then(|| Number::of(self.text()))
    }

    pub(crate) fn string(&self) -> Option<Cow<'a, [u8]>> {
        (self.kind() == Type::String).then(|| unquoted(self.text()))
    }

    /// The number of its elements or members.
    pub(crate) fn len(&self) -> usize {
        self.outline.map_or_else(|| self.children().count(), Outline::len)
    }

    /// Its elements or members. Other values have none.
    #[inline]
    pub(crate) fn children(self) -> Children<'a> {
        let head = if self.is_container() { self.start + 1 } else { self.end };
        Children { parent: self, head, marks: self.outline.map_or(&[], Outline::marks) }
    }

    pub(crate) fn children_from(self, position: usize) -> impl Iterator<Item = Self> {
        let mut children = self.children();
        let passed = children.marks.partition_point(|mark| mark.position as usize <= position);
        let Some(nearest) = passed.checked_sub(1) else { return children.skip(position) };
        children.marks = &children.marks[nearest..];
        children.head = self.start + children.marks[0].head;
        let rest = position - children.marks[0].position as usize;
        children.skip(rest)
    }

    pub(super) fn child(self, position: usize) -> Option<Self> {
        self.children_from(position).next()
    }

    /// `name` is a canonical JSON string.
    #[inline]
    pub(super) fn member(self, name: &[u8]) -> Option<Self> {
        let is_named = |member: &Self| member.name() == name;
        match (self.kind(), self.outline) {
            (Type::Object, None) => self.children().find(is_named),
            (Type::Object, Some(outline)) => {
                outline.candidates(name).filter_map(|at| self.child(at)).find(is_named)
            }
            _ => None,
        }
    }

    /// [`member`](Self::member), for as many names as `lookups`.
    pub(super) fn members(self, lookups: usize) -> impl Fn(&[u8]) -> Option<Self> {
        let table: Option<HashMap<_, _>> =
            (lookups > FEW_LOOKUPS).then(|| self.children().map(|it| (it.name(), it)).collect());
        move |name| table.as_ref().map_or_else(|| self.member(name), |it| it.get(name).copied())
    }

    /// About how many bytes are read to find one of its children.
    pub(crate) fn search_bytes(&self) -> usize {
        self.outline.map_or(self.span().len(), Outline::search_bytes)
    }

    /// The arrays and objects among itself and all within it, in the order of the text.
    pub(super) fn containers(self) -> impl Iterator<Item = Self> {
        let (mut first, mut open) = (self.is_container().then_some(self), Vec::<Children>::new());
        std::iter::from_fn(move || {
            let found = loop {
                match first.take().or_else(|| open.last_mut()?.find(Self::is_container)) {
                    Some(found) => break found,
                    None => open.pop()?,
                };
            };
            open.push(found.children());
            Some(found)
        })
    }

    /// Whether two values are the same but for the order of members, given when numbers are.
    pub(crate) fn equals(self, other: Node<'_>, numbers: fn(Number, Number) -> bool) -> bool {
        if self.text() == other.text() {
            return true;
        }
        match (self.kind(), other.kind()) {
            (Type::Number, Type::Number) => {
                numbers(Number::of(self.text()), Number::of(other.text()))
            }
            (Type::Array, Type::Array) if self.len() == other.len() => {
                self.children().zip(other.children()).all(|(a, b)| a.equals(b, numbers))
            }
            (Type::Object, Type::Object) if self.len() == other.len() => {
                let member = other.members(self.len());
                self.children().all(|a| member(a.name()).is_some_and(|b| a.equals(b, numbers)))
            }
            _ => false,
        }
    }
}

pub(crate) struct Children<'a> {
    parent: Node<'a>,
    /// Where the next one starts.
    head: u32,
    /// Those of the parent's marks that are still ahead.
    marks: &'a [Mark],
}

impl<'a> Iterator for Children<'a> {
    type Item = Node<'a>;

    #[inline]
    fn next(&mut self) -> Option<Node<'a>> {
        let (Node { text, start: base, depth, .. }, head) = (self.parent, self.head);
        if head + 1 >= self.parent.end {
            return None;
        }
        let (start, end, outline) = match self.marks {
            [mark, rest @ ..] if base + mark.head == head => {
                self.marks = rest;
                (base + mark.start, base + mark.end, mark.inner.as_deref())
            }
            _ => {
                let is_named = text[base as usize] == b'{';
                let start =
                    if is_named { string_end(text, head as usize) as u32 + 1 } else { head };
                (start, value_end(text, start as usize) as u32, None)
            }
        };
        self.head = end + 1;
        Some(Node { text, outline, head, start, end, depth: depth + 1 })
    }
}

/// The place of the next quote, backslash or control character, or else the end of the text.
#[inline(always)]
pub(super) fn plain_end(text: &[u8], mut at: usize) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // The lowest bit that this sets is the top bit of the first byte below `bound`.
    let below = |word: u64, bound: u64| word.wrapping_sub(ONES * bound) & !word & (ONES << 7);
    while let Some(word) = text[at..].first_chunk().copied().map(u64::from_le_bytes) {
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let found = equal(b'"') | equal(b'\\') | below(word, 0x20);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    at + text[at..].iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}

#[inline(always)]
pub(super) fn string_end(text: &[u8], start: usize) -> usize {
    let mut at = plain_end(text, start + 1);
    while text[at] == b'\\' {
        at = plain_end(text, at + 2);
    }
    at + 1
}

#[inline(always)]
pub(super) fn value_end(text: &[u8], start: usize) -> usize {
    match text[start] {
        b'"' => string_end(text, start),
        b'[' | b'{' => container_end(text, start),
        _ => {
            start + text[start..].iter().take_while(|it| !matches!(it, b',' | b']' | b'}')).count()
        }
    }
}

fn container_end(text: &[u8], start: usize) -> usize {
    let (mut at, mut depth) = (start + 1, 1);
    while depth > 0 {
        match text[at] {
            b'"' => at = string_end(text, at) - 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}
