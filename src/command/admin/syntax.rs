//! Turns a command's syntax line into the argument tree of `COMMAND DOCS`, from which redis-cli
//! builds its hints.
//!
//! `[..]` is optional, `<..>` a required group, `|` separates alternatives, a word in capitals is a
//! literal token, and `x [x ...]` repeats.

use std::iter::Peekable;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Argument {
    pub(crate) shape: Shape,
    pub(crate) optional: bool,
    pub(crate) multiple: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Shape {
    Token(&'static str),
    Value(&'static str),
    OneOf(Vec<Argument>),
    Block(Vec<Argument>),
}

impl Argument {
    fn new(shape: Shape) -> Self {
        Self { shape, optional: false, multiple: false }
    }

    pub(crate) fn name(&self) -> String {
        match &self.shape {
            Shape::Value(word) | Shape::Token(word) => word.to_ascii_lowercase(),
            Shape::OneOf(parts) | Shape::Block(parts) => {
                parts.iter().map(Self::name).collect::<Vec<_>>().join("-")
            }
        }
    }
}

pub(crate) fn parse(syntax: &'static str) -> Vec<Argument> {
    let mut words = syntax
        .split_inclusive(['[', ']', '<', '>', '|', ' '])
        .flat_map(|piece| {
            let word = piece.trim_end_matches(['[', ']', '<', '>', '|', ' ']);
            [word, piece[word.len()..].trim()]
        })
        .filter(|word| !word.is_empty())
        .peekable();
    match alternatives(&mut words) {
        Argument { shape: Shape::Block(parts), optional: false, multiple: false } => parts,
        only => vec![only],
    }
}

/// Reads up to and including the bracket that closes the group.
fn alternatives(words: &mut Peekable<impl Iterator<Item = &'static str>>) -> Argument {
    let mut choices = vec![sequence(words)];
    while words.next() == Some("|") {
        choices.push(sequence(words));
    }
    single_or(choices, Shape::OneOf)
}

fn sequence(words: &mut Peekable<impl Iterator<Item = &'static str>>) -> Argument {
    let mut parts: Vec<Argument> = Vec::new();
    let mut repeats = false;
    while let Some(word) = words.next_if(|word| !matches!(*word, "|" | "]" | ">")) {
        let part = match word {
            "..." => {
                repeats = true;
                continue;
            }
            "[" => Argument { optional: true, ..alternatives(words) },
            "<" => alternatives(words),
            _ if word.bytes().any(|byte| byte.is_ascii_lowercase()) => {
                Argument::new(Shape::Value(word))
            }
            _ => Argument::new(Shape::Token(word)),
        };
        parts.push(part);
        fold_repetition(&mut parts);
    }
    let mut argument = single_or(parts, Shape::Block);
    argument.multiple |= repeats;
    argument
}

/// `a b [a b ...]` becomes one repeating `a b`.
fn fold_repetition(parts: &mut Vec<Argument>) {
    let Some((last, earlier)) = parts.split_last() else { return };
    if !(last.optional && last.multiple) {
        return;
    }
    let once = Argument { optional: false, multiple: false, ..last.clone() };
    let unit = match &once.shape {
        Shape::Block(unit) => unit.as_slice(),
        _ => std::slice::from_ref(&once),
    };
    if earlier.ends_with(unit) {
        parts.truncate(earlier.len() - unit.len());
        parts.push(Argument { multiple: true, ..once });
    }
}

fn single_or(mut parts: Vec<Argument>, shape: fn(Vec<Argument>) -> Shape) -> Argument {
    if parts.len() == 1 { parts.remove(0) } else { Argument::new(shape(parts)) }
}

#[cfg(test)]
mod tests {
    use super::{Shape::*, *};

    #[test]
    fn groups_alternatives_and_repetition() {
        let plain = Argument::new;
        let expiry = plain(Block(vec![plain(Token("EX")), plain(Value("seconds"))]));
        assert_eq!(
            parse("key [KEEPTTL|EX seconds] field value [field value ...]"),
            [
                plain(Value("key")),
                Argument { optional: true, ..plain(OneOf(vec![plain(Token("KEEPTTL")), expiry])) },
                Argument {
                    multiple: true,
                    ..plain(Block(vec![plain(Value("field")), plain(Value("value"))]))
                },
            ]
        );
        assert_eq!(parse(""), []);
    }
}
