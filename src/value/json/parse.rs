//! Checks JSON text and makes it canonical, in one pass that copies clean stretches whole.
//!
//! `serde_json` cannot do this for us, since it does not show how a number was written.

use std::borrow::Cow;

use indexmap::IndexMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{Document, JsonError, MAX_BYTES, MAX_DEPTH, Result, node::plain_end};

/// Up to this many names are compared each with each, which is faster than sorting them.
const FEW_NAMES: usize = 16;
/// A number with no exponent and fewer digits than this is sure to fit a double.
const SAFE_DIGITS: usize = 300;

pub(super) fn canonical(text: &[u8]) -> Result<Vec<u8>> {
    if text.len() > MAX_BYTES {
        return Err(JsonError::TooLarge);
    }
    str::from_utf8(text).or(Err(JsonError::NotUtf8))?;
    let out = Vec::with_capacity(text.len());
    let mut parser = Parser { text, at: 0, copied: 0, out, names: SmallVec::new() };
    // Editors on Windows start a file with a byte order mark.
    if text.starts_with("\u{feff}".as_bytes()) {
        (parser.at, parser.copied) = (3, 3);
    }
    parser.value(0)?;
    if parser.peek().is_some() {
        return Err(parser.error("trailing characters"));
    }
    parser.copy();
    Ok(parser.out)
}

/// `text` as a canonical JSON string, with its quotes.
pub(crate) fn quoted(text: &str) -> Vec<u8> {
    serde_json::to_vec(text).expect("a string is always JSON")
}

/// What a canonical JSON string says.
pub(super) fn unquoted(string: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b'\\', string).is_none() {
        return string[1..string.len() - 1].into();
    }
    let text: String = serde_json::from_slice(string).expect("a document's strings are valid");
    text.into_bytes().into()
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    /// The text from here to `at` is canonical, and is not yet in `out`.
    copied: usize,
    out: Vec<u8>,
    /// The hashes of the names of each object that is open.
    names: SmallVec<[u64; 32]>,
}

impl Parser<'_> {
    #[cold]
    fn error(&self, problem: &'static str) -> JsonError {
        let read = &self.text[..self.text.len().min(self.at + 1)];
        let problem = if self.at < self.text.len() { problem } else { "EOF while parsing a value" };
        let line_start = memchr::memrchr(b'\n', read).map_or(0, |at| at + 1);
        let line = memchr::memchr_iter(b'\n', read).count() + 1;
        JsonError::Syntax { problem, line, column: read.len() - line_start }
    }

    fn copy(&mut self) {
        self.out.extend_from_slice(&self.text[self.copied..self.at]);
        self.copied = self.at;
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        match self.text.get(self.at) {
            Some(&byte) if byte > b' ' => Some(byte),
            _ => self.drop_space(),
        }
    }

    fn drop_space(&mut self) -> Option<u8> {
        self.copy();
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.text.get(self.at) {
            self.at += 1;
        }
        self.copied = self.at;
        self.text.get(self.at).copied()
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Result<()> {
        match self.peek() {
            Some(b'"') => self.string().map(drop),
            Some(b'-' | b'0'..=b'9') => self.number(),
            Some(b'[' | b'{') if depth == MAX_DEPTH => Err(self.error("recursion limit exceeded")),
            Some(b'[') => self.array(depth + 1),
            Some(b'{') => self.object(depth + 1),
            Some(b't') => self.word(b"true"),
            Some(b'f') => self.word(b"false"),
            Some(b'n') => self.word(b"null"),
            _ => Err(self.error("expected value")),
        }
    }

    #[inline(always)]
    fn word(&mut self, word: &[u8]) -> Result<()> {
        if !self.text[self.at..].starts_with(word) {
            return Err(self.error("expected ident"));
        }
        self.at += word.len();
        Ok(())
    }

    fn array(&mut self, depth: usize) -> Result<()> {
        self.at += 1;
        if self.eat(b']') {
            return Ok(());
        }
        loop {
            self.value(depth)?;
            if !self.eat(b',') {
                return if self.eat(b']') {
                    Ok(())
                } else {
                    Err(self.error("expected `,` or `]`"))
                };
            }
        }
    }

    fn object(&mut self, depth: usize) -> Result<()> {
        let (start, first_name) = (self.out.len() + self.at - self.copied, self.names.len());
        self.at += 1;
        if self.eat(b'}') {
            return Ok(());
        }
        loop {
            if self.peek() != Some(b'"') {
                return Err(self.error("key must be a string"));
            }
            let name = xxh3_64(self.string()?);
            self.names.push(name);
            if !self.eat(b':') {
                return Err(self.error("expected `:`"));
            }
            self.value(depth)?;
            if !self.eat(b',') {
                break;
            }
        }
        if !self.eat(b'}') {
            return Err(self.error("expected `,` or `}`"));
        }
        if has_repeats(&mut self.names[first_name..]) {
            self.drop_repeats(start);
        }
        self.names.truncate(first_name);
        Ok(())
    }

    /// Rewrites the object that ends the output, so that a name keeps its first place and last value.
    #[cold]
    fn drop_repeats(&mut self, start: usize) {
        self.copy();
        let object = Document::of(self.out.split_off(start));
        let members: IndexMap<_, _> = object.root().children().map(|it| (it.name(), it)).collect();
        for (position, member) in members.values().enumerate() {
            self.out.push(if position == 0 { b'{' } else { b',' });
            self.out.extend_from_slice(&object.text()[member.span_with_name()]);
        }
        self.out.push(b'}');
    }

    /// Returns the string in its canonical form.
    #[inline(always)]
    fn string(&mut self) -> Result<&[u8]> {
        let (start, mut is_canonical) = (self.at, true);
        self.at += 1;
        loop {
            self.at = plain_end(self.text, self.at);
            match self.text[self.at..] {
                [b'"', ..] => break,
                [b'\\', escape, ..] => is_canonical &= b"\"\\bfnrt".contains(&escape),
                _ => return Err(self.error("control character found while parsing a string")),
            }
            self.at += 2;
        }
        self.at += 1;
        if is_canonical { Ok(&self.text[start..self.at]) } else { self.escape_anew(start) }
    }

    fn escape_anew(&mut self, start: usize) -> Result<&[u8]> {
        let end = std::mem::replace(&mut self.at, start);
        let text: String = serde_json::from_slice(&self.text[start..end])
            .map_err(|_| self.error("invalid escape in the string"))?;
        self.copy();
        let written = self.out.len();
        self.out.extend(quoted(&text));
        (self.at, self.copied) = (end, end);
        Ok(&self.out[written..])
    }

    fn number(&mut self) -> Result<()> {
        let start = self.at;
        self.skip(b"-");
        if !self.skip(b"0") {
            self.digits()?;
        }
        if self.skip(b".") {
            self.digits()?;
        }
        let has_exponent = self.skip(b"eE");
        if has_exponent {
            self.skip(b"+-");
            self.digits()?;
        }
        let number = &self.text[start..self.at];
        if (has_exponent || number.len() >= SAFE_DIGITS)
            && !super::Number::of(number).float().is_finite()
        {
            self.at -= 1;
            return Err(self.error("number out of range"));
        }
        Ok(())
    }

    #[inline(always)]
    fn skip(&mut self, any_of: &[u8]) -> bool {
        let found = self.text.get(self.at).is_some_and(|next| any_of.iter().any(|it| it == next));
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn digits(&mut self) -> Result<()> {
        let digits = self.text[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += digits;
        if digits > 0 { Ok(()) } else { Err(self.error("invalid number")) }
    }
}

fn has_repeats(hashes: &mut [u64]) -> bool {
    if hashes.len() <= FEW_NAMES {
        return (1..hashes.len()).any(|at| hashes[..at].contains(&hashes[at]));
    }
    hashes.sort_unstable();
    hashes.windows(2).any(|pair| pair[0] == pair[1])
}
