//! Writes values into replies: as JSON text, or as the protocol's own types.

use crate::{
    resp::{Reply, TooLarge},
    session::{Args, CommandError, Outcome},
    value::json::{Node, Number, Type},
};

/// How JSON text is laid out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Layout<'a> {
    pub(super) indent: &'a [u8],
    pub(super) newline: &'a [u8],
    pub(super) space: &'a [u8],
}

/// JSON text for one bulk string.
pub(super) struct Text<'a> {
    bytes: Vec<u8>,
    layout: Layout<'a>,
    depth: usize,
    limit_bytes: usize,
}

impl<'a> Text<'a> {
    /// Replies with what `write` writes.
    pub(super) fn reply(
        reply: &mut Reply,
        layout: Layout<'a>,
        write: impl FnOnce(&mut Self) -> Result<(), TooLarge>,
    ) -> Outcome {
        let limit_bytes = reply.limit_bytes().saturating_sub(reply.len());
        let mut text = Self { bytes: Vec::with_capacity(256), layout, depth: 0, limit_bytes };
        write(&mut text)?;
        reply.bulk(text.bytes);
        Ok(())
    }

    #[inline]
    pub(super) fn raw(&mut self, bytes: &[u8]) -> Result<(), TooLarge> {
        if self.bytes.len() + bytes.len() > self.limit_bytes {
            return Err(TooLarge);
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn value(&mut self, node: Node<'_>) -> Result<(), TooLarge> {
        match node.kind() {
            _ if self.layout == Layout::default() => self.raw(node.text()),
            Type::Array => self.array(node.children()),
            Type::Object => self.object(node.children().map(|it| (it.name(), it)), Self::value),
            _ => self.raw(node.text()),
        }
    }

    pub(super) fn array<'n>(
        &mut self,
        nodes: impl IntoIterator<Item = Node<'n>>,
    ) -> Result<(), TooLarge> {
        self.list(*b"[]", nodes, Self::value)
    }

    /// The names are JSON strings.
    pub(super) fn object<T>(
        &mut self,
        members: impl IntoIterator<Item = (impl AsRef<[u8]>, T)>,
        write: impl Fn(&mut Self, T) -> Result<(), TooLarge>,
    ) -> Result<(), TooLarge> {
        self.list(*b"{}", members, |text, (name, value)| {
            [name.as_ref(), b":", text.layout.space].into_iter().try_for_each(|it| text.raw(it))?;
            write(text, value)
        })
    }

    pub(super) fn list<T>(
        &mut self,
        [open, close]: [u8; 2],
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> Result<(), TooLarge>,
    ) -> Result<(), TooLarge> {
        self.raw(&[open])?;
        self.depth += 1;
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.raw(b",")?;
            }
            self.new_line()?;
            write(self, item)?;
        }
        self.depth -= 1;
        if !is_empty {
            self.new_line()?;
        }
        self.raw(&[close])
    }

    fn new_line(&mut self) -> Result<(), TooLarge> {
        self.raw(self.layout.newline)?;
        (0..self.depth).try_for_each(|_| self.raw(self.layout.indent))
    }
}

/// The forms of RESP3 that `FORMAT` can ask for in place of text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expansion {
    /// Strings, arrays and objects stay JSON text.
    Scalars,
    Whole,
}

impl Expansion {
    /// Reads the argument of `FORMAT`. `plain` is this command's word for no expansion.
    pub(super) fn parse(
        args: &mut Args<'_>,
        plain: &str,
        reply: &Reply,
    ) -> Result<Option<Self>, CommandError> {
        let forms =
            [(plain, None), ("EXPAND1", Some(Self::Scalars)), ("EXPAND", Some(Self::Whole))];
        match args.choice(&forms) {
            None => Err(CommandError::err("wrong reply format")),
            Some(expansion) if reply.is_resp3() => Ok(expansion),
            Some(_) => Err(CommandError::err("FORMAT argument is not supported on RESP2")),
        }
    }

    pub(super) fn reply(self, node: Node<'_>, layout: Layout<'_>, reply: &mut Reply) -> Outcome {
        match node.kind() {
            Type::Boolean => reply.boolean(node.is_true()),
            Type::String | Type::Array | Type::Object if self == Self::Scalars => {
                return Text::reply(reply, layout, |text| text.value(node));
            }
            Type::Array => reply.array(node.len()),
            Type::Object => reply.map(node.len()),
            _ => scalar(node, reply),
        }
        each_child(node, reply, |child, reply| self.reply(child, layout, reply))
    }
}

/// The form of `JSON.RESP`: an array or an object is a list that starts with its bracket.
pub(super) fn nested_lists(node: Node<'_>, reply: &mut Reply) -> Outcome {
    if node.is_container() {
        reply.array(1 + node.len() * if node.kind() == Type::Object { 2 } else { 1 });
    }
    match node.kind() {
        Type::Boolean => reply.status(node.text()),
        Type::Array | Type::Object => reply.status(&node.text()[..1]),
        _ => scalar(node, reply),
    }
    each_child(node, reply, nested_lists)
}

fn each_child(
    node: Node<'_>,
    reply: &mut Reply,
    write: impl Fn(Node<'_>, &mut Reply) -> Outcome,
) -> Outcome {
    node.children().try_for_each(|child| {
        if node.kind() == Type::Object {
            reply.bulk(child.unquoted_name());
        }
        write(child, reply)
    })?;
    Ok(reply.check_limit()?)
}

/// A number, a string or null.
fn scalar(node: Node<'_>, reply: &mut Reply) {
    match node.number() {
        Some(value) => number(value, reply),
        None => reply.bulk_or_null(node.string()),
    }
}

pub(super) fn number(number: Number, reply: &mut Reply) {
    match number {
        Number::Int(int) => match int.try_into() {
            Ok(int) => reply.int(int),
            Err(_) => reply.double(int as f64),
        },
        Number::Float(float) => reply.double(float),
    }
}
