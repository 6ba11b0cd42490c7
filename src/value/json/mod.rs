//! JSON documents.
//!
//! A document is its own text in a canonical form: no white space, no name twice in an object, and
//! strings escaped only where they must be. Numbers stay as they were written. So reading any part
//! is a copy, and a change is a splice. A large document also has an [`Outline`], with which a path
//! skips what it does not need.
//!
//! Stored: that text. A patch holds the commands that changed it, with their paths as given.

mod edit;
mod merge;
mod node;
mod number;
mod outline;
mod parse;
mod path;
mod select;
mod splice;
#[cfg(test)]
mod tests;

pub(crate) use edit::{Condition, Edit, Edited, Outcomes, nearest};
pub(crate) use node::{Node, Type};
pub(crate) use number::{Number, Operator, Precision};
use outline::Outline;
pub(crate) use parse::quoted;
pub(crate) use path::Path;
pub(crate) use select::{Budget, Nodes};
use splice::{Splice, spliced};

use super::{Object, Operation};
use crate::base::{
    allocation_size,
    codec::{Corrupt, Reader},
    prefetch_start,
};

/// The most arrays and objects that may lie within one another, as in RedisJSON.
pub(crate) const MAX_DEPTH: usize = 127;
/// The longest text of a document.
pub(crate) const MAX_BYTES: usize = 512 << 20;
/// With more splices than this, writing the text anew is faster than moving its tail for each.
const MAX_SPLICES_IN_PLACE: usize = 32;

/// The texts are whole error replies, and RedisJSON's where it has the same error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("ERR {problem} at line {line} column {column}")]
    Syntax { problem: &'static str, line: usize, column: usize },
    #[error("ERR Couldn't parse as UTF-8 string")]
    NotUtf8,
    #[error(
        "ERR Error occurred at position {at} of the path, expected one of the following: {expected}"
    )]
    PathSyntax { at: usize, expected: &'static str },
    #[error("ERR the path is longer than 64 KB, or its filters nest more than 32 deep")]
    PathTooLarge,
    #[error("ERR the path takes too much work on this document")]
    TooMuchWork,
    #[error("ERR recursion limit exceeded")]
    TooDeep,
    #[error("ERR the document would be larger than 512 MB")]
    TooLarge,
    #[error("ERR wrong static path")]
    NotStatic,
    #[error("ERR array index out of range")]
    NoSuchElement,
    #[error("ERR index out of bounds")]
    OutOfBounds,
    #[error("ERR numeric overflow")]
    Overflow,
    #[error("ERR result is not a number")]
    NotFinite,
    #[error("ERR bad input number")]
    NotANumber,
    #[error("ERR value out of range for the FPHA type")]
    BeyondPrecision,
    #[error("WRONGTYPE wrong type of path value - expected {0}")]
    Expected(&'static str),
}

type Result<T> = std::result::Result<T, JsonError>;

#[derive(Clone)]
pub(crate) struct Document(Form);

#[derive(Clone)]
enum Form {
    Small(Box<[u8]>),
    Large(Box<Large>),
}

#[derive(Clone)]
struct Large {
    text: Vec<u8>,
    /// `None` for a long string.
    outline: Option<Box<Outline>>,
}

impl Document {
    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        parse::canonical(text).map(Self::of)
    }

    /// `text` is canonical.
    fn of(mut text: Vec<u8>) -> Self {
        if text.len() < outline::MIN_BYTES {
            return Self(Form::Small(text.into()));
        }
        text.shrink_to_fit();
        Self(Form::Large(Box::new(Large { outline: Outline::of(&text), text })))
    }

    #[inline]
    pub(crate) fn text(&self) -> &[u8] {
        match &self.0 {
            Form::Small(text) => text,
            Form::Large(large) => &large.text,
        }
    }

    #[inline]
    pub(crate) fn root(&self) -> Node<'_> {
        match &self.0 {
            Form::Small(text) => Node::root(text, None),
            Form::Large(large) => Node::root(&large.text, large.outline.as_deref()),
        }
    }

    /// The document with the numbers that start each of its arrays rounded to `precision`.
    pub(crate) fn rounded(&self, precision: Precision) -> Result<Self> {
        let mut splices = Vec::new();
        for array in self.root().containers().filter(|node| node.kind() == Type::Array) {
            for (node, number) in array.children().map_while(|it| Some((it, it.number()?))) {
                let rounded = precision.round(number.float()).ok_or(JsonError::BeyondPrecision)?;
                splices.push(Splice::new(node.span(), Number::Float(rounded).text()));
            }
        }
        splices.sort_unstable_by_key(|splice| splice.range.start);
        Self::parse(&spliced(self.text(), 0..self.text().len(), splices.iter()))
    }

    /// `splices` run from the end of the text to its start, and each alone leaves it canonical.
    fn splice(&mut self, splices: &[Splice<'_>]) {
        match (&mut self.0, splices) {
            (Form::Small(text), [only]) if only.growth() == 0 => {
                text[only.range.clone()].copy_from_slice(&only.text);
            }
            (Form::Large(large), [.., first])
                if splices.len() <= MAX_SPLICES_IN_PLACE && first.range.start > 0 =>
            {
                for splice in splices {
                    splice.apply(&mut large.text);
                    if let Some(outline) = &mut large.outline {
                        outline.update(&large.text, splice.range.clone(), splice.growth());
                    }
                }
                if large.text.len() < large.text.capacity() / 4 * 3 {
                    *self = Self::of(std::mem::take(&mut large.text));
                }
            }
            _ => *self = Self::of(spliced(self.text(), 0..self.text().len(), splices.iter().rev())),
        }
    }
}

impl Object for Document {
    const TYPE_NAME: &'static str = "ReJSON-RL";
    const OPERATIONS: &'static [&'static str] = edit::OPERATIONS;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.text());
    }

    fn decode(input: &mut Reader<'_>) -> std::result::Result<Self, Corrupt> {
        Self::parse(input.rest()).or(Err(Corrupt("a JSON document is damaged")))
    }

    fn replay(&mut self, operation: Operation<'_>) -> std::result::Result<(), Corrupt> {
        edit::replay(self, operation).ok_or(Corrupt("a JSON document has an impossible patch"))
    }

    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Small(text) => allocation_size(text.len()),
            Form::Large(large) => {
                let outline = large.outline.as_deref().map_or(0, Outline::heap_bytes);
                size_of::<Large>() + allocation_size(large.text.capacity()) + outline
            }
        }
    }

    fn prefetch(&self) -> bool {
        if let Form::Small(text) = &self.0 {
            prefetch_start(text);
        }
        false
    }

    fn ends_key(&self) -> bool {
        false
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }
}
