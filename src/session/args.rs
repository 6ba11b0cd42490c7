//! A cursor over a command's arguments.

use super::{CommandError, table::Spec};
use crate::base::number::{parse_float, parse_int};

/// A pattern's length multiplies the time that each byte of a name may take.
const MAX_PATTERN_BYTES: usize = 8 << 10;

/// A glob pattern that is to be matched against names.
pub(crate) fn pattern(text: &[u8]) -> Result<&[u8], CommandError> {
    let fits = text.len() <= MAX_PATTERN_BYTES;
    fits.then_some(text).ok_or(CommandError::err("the pattern is longer than 8 KB"))
}

/// The arguments that follow the command's name and are not yet read. Reading past the end is a
/// syntax error.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a> {
    rest: &'a [&'a [u8]],
    spec: &'static Spec,
}

impl<'a> Args<'a> {
    #[inline]
    pub(crate) fn new(spec: &'static Spec, words: &'a [&'a [u8]]) -> Self {
        Self { rest: &words[spec.depth..], spec }
    }

    /// The command's name in lower case, for messages.
    pub(crate) fn command(&self) -> &'static str {
        &self.spec.name
    }

    pub(crate) fn spec(&self) -> &'static Spec {
        self.spec
    }

    /// What some subcommands say when they are given too many arguments.
    pub(crate) fn unknown_subcommand(&self) -> CommandError {
        CommandError::misused_subcommand(self.command())
    }

    pub(crate) fn wrong_arity(&self) -> CommandError {
        CommandError::Arity(self.command())
    }

    pub(crate) fn len(&self) -> usize {
        self.rest.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub(crate) fn peek(&self) -> Option<&'a [u8]> {
        self.rest.first().copied()
    }

    #[inline]
    pub(crate) fn optional(&mut self) -> Option<&'a [u8]> {
        self.rest.split_off_first().copied()
    }

    #[inline]
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8], CommandError> {
        match self.optional() {
            Some(bytes) => Ok(bytes),
            None => Err(CommandError::Syntax),
        }
    }

    #[inline]
    pub(crate) fn key(&mut self) -> Result<&'a [u8], CommandError> {
        self.bytes()
    }

    #[inline]
    pub(crate) fn int(&mut self) -> Result<i64, CommandError> {
        int(self.bytes()?)
    }

    /// An integer within `range`. Anything else is `ERR message`.
    pub(crate) fn int_in(
        &mut self,
        range: impl std::ops::RangeBounds<i64>,
        message: &'static str,
    ) -> Result<i64, CommandError> {
        parse_int(self.bytes()?).filter(|int| range.contains(int)).ok_or(CommandError::err(message))
    }

    pub(crate) fn float(&mut self) -> Result<f64, CommandError> {
        parse_float(self.bytes()?).ok_or(CommandError::NotFloat)
    }

    /// Takes the next argument if it is `word`, in any case.
    #[inline]
    pub(crate) fn eat(&mut self, word: &str) -> bool {
        let found = self.peek().is_some_and(|next| next.eq_ignore_ascii_case(word.as_bytes()));
        self.rest = &self.rest[found.into()..];
        found
    }

    /// Takes the next argument if it is one of the words, and returns what that stands for.
    pub(crate) fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(word, _)| self.eat(word)).map(|(_, meaning)| *meaning)
    }

    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [&'a [u8]], CommandError> {
        self.rest.split_off(..count).ok_or(CommandError::Syntax)
    }

    pub(crate) fn rest(&mut self) -> &'a [&'a [u8]] {
        std::mem::take(&mut self.rest)
    }

    /// All the rest, two by two. An odd one out is a wrong number of arguments.
    pub(crate) fn pairs(&mut self) -> Result<&'a [[&'a [u8]; 2]], CommandError> {
        match self.rest().as_chunks() {
            (pairs, []) => Ok(pairs),
            _ => Err(self.wrong_arity()),
        }
    }

    /// Insists that nothing is left.
    pub(crate) fn end(&self) -> Result<(), CommandError> {
        if self.is_empty() { Ok(()) } else { Err(CommandError::Syntax) }
    }
}

#[inline]
pub(crate) fn int(text: &[u8]) -> Result<i64, CommandError> {
    match parse_int(text) {
        Some(int) => Ok(int),
        None => Err(CommandError::NotInteger),
    }
}
