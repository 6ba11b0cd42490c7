//! Parses RedisJSON's dialect of JSONPath, and the legacy paths that it also takes.
//!
//! The dialect is older than RFC 9535, which the JSONPath crates follow. It has `=~`, lets `.[0]`
//! and `$.a-b` pass, and compares whole lists of values.

use std::ops::Deref;

use smallvec::SmallVec;

use super::{Document, JsonError, Result, parse::quoted, select::Pattern};

const MAX_BYTES: usize = 64 << 10;
const MAX_NESTING: usize = 32;

pub(crate) struct Path<'a> {
    text: &'a [u8],
    pub(super) steps: Steps,
}

pub(super) type Steps = SmallVec<[Step; 4]>;
/// A canonical JSON string.
pub(super) type Name = SmallVec<[u8; 24]>;

pub(super) enum Step {
    Name(Name),
    Index(i64),
    /// Several names, or several indices.
    Union(Vec<Step>),
    Slice {
        start: i64,
        end: i64,
        stride: usize,
    },
    Wildcard,
    /// `..`, which another step always follows.
    Descend,
    Filter(Filter),
}

/// It holds when all the tests of any one alternative do.
pub(super) struct Filter(pub(super) Vec<Vec<Test>>);

pub(super) enum Test {
    Group(Filter),
    Exists(Term),
    Compare(Term, Comparison, Term),
    Matches(Term, Term),
}

pub(super) enum Term {
    Current(Vec<Step>),
    Root(Vec<Step>),
    /// With the regular expression that it compiles to, once that has been needed.
    Constant(Document, std::cell::OnceCell<Pattern>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl<'a> Path<'a> {
    pub(crate) fn parse(text: &'a [u8]) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(JsonError::PathTooLarge);
        }
        let mut path = Self { text, steps: Steps::new() };
        if let b"$" | b"." = text {
            return Ok(path);
        }
        str::from_utf8(text).or(Err(JsonError::NotUtf8))?;
        let mut parser = Parser { text, at: usize::from(!path.is_legacy()), nesting: 0 };
        if path.is_legacy() && !text.starts_with(b".") {
            path.steps.push(parser.after_dot()?);
        }
        parser.steps(&mut path.steps)?;
        if parser.peek().is_some() { Err(parser.expected("'.', '['")) } else { Ok(path) }
    }

    pub(crate) fn text(&self) -> &'a [u8] {
        self.text
    }

    /// A legacy path stands for one value, and JSONPath for a list of them.
    pub(crate) fn is_legacy(&self) -> bool {
        !matches!(self.text, [b'$'] | [b'$', b'.' | b'[', ..])
    }

    pub(crate) fn is_root(&self) -> bool {
        self.steps.is_empty()
    }
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    nesting: usize,
}

impl<'a> Parser<'a> {
    fn expected(&self, expected: &'static str) -> JsonError {
        JsonError::PathSyntax { at: self.at, expected }
    }

    fn take_while(&mut self, accepts: impl Fn(&u8) -> bool) -> &'a [u8] {
        let start = self.at;
        self.at += self.text[start..].iter().take_while(|byte| accepts(byte)).count();
        &self.text[start..self.at]
    }

    /// The next byte that is not a space.
    fn peek(&mut self) -> Option<u8> {
        self.take_while(|byte| *byte == b' ');
        self.text.get(self.at).copied()
    }

    #[inline(always)]
    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek().is_some() && self.text[self.at..].starts_with(token.as_bytes());
        self.at += if found { token.len() } else { 0 };
        found
    }

    /// One or more items with `separator` between them.
    fn list<T>(
        &mut self,
        separator: &str,
        item: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn steps(&mut self, steps: &mut Steps) -> Result<()> {
        while let Some(next @ (b'.' | b'[')) = self.peek() {
            self.at += usize::from(next == b'.');
            if self.text.get(self.at) == Some(&b'.') {
                self.at += 1;
                steps.push(Step::Descend);
            }
            steps.push(self.after_dot()?);
        }
        Ok(())
    }

    fn after_dot(&mut self) -> Result<Step> {
        if self.eat("[") {
            let step = self.in_brackets()?;
            return if self.eat("]") { Ok(step) } else { Err(self.expected("']'")) };
        }
        self.bare_step().ok_or_else(|| self.expected("a name, '*', '['"))
    }

    fn bare_step(&mut self) -> Option<Step> {
        if self.eat("*") {
            return Some(Step::Wildcard);
        }
        let bare = self.take_while(|it| it.is_ascii_alphanumeric() || b"-_`~+#%$^/:".contains(it));
        let mut name = Name::from_slice(b"\"");
        name.extend_from_slice(bare);
        name.push(b'"');
        (!bare.is_empty()).then_some(Step::Name(name))
    }

    fn in_brackets(&mut self) -> Result<Step> {
        if self.eat("*") {
            return Ok(Step::Wildcard);
        }
        if self.eat("?") {
            return self.filter().map(Step::Filter);
        }
        let start = self.integer();
        if self.eat(":") {
            return self.slice(start);
        }
        let name = |parser: &mut Self| Ok(Step::Name(parser.string()?.deref().into()));
        let index = |it: &mut Self| it.integer().map(Step::Index).ok_or(it.expected("an index"));
        let first = start.map_or_else(|| name(self), |index| Ok(Step::Index(index)))?;
        if !self.eat(",") {
            return Ok(first);
        }
        let mut union = if start.is_some() { self.list(",", index) } else { self.list(",", name) }?;
        union.insert(0, first);
        Ok(Step::Union(union))
    }

    fn slice(&mut self, start: Option<i64>) -> Result<Step> {
        let end = self.integer().unwrap_or(i64::MAX);
        match self.eat(":").then(|| self.integer()).flatten().unwrap_or(1) {
            ..1 => Err(self.expected("a positive step")),
            stride => Ok(Step::Slice { start: start.unwrap_or(0), end, stride: stride as usize }),
        }
    }

    /// One that is too large to hold is as good as the largest.
    fn integer(&mut self) -> Option<i64> {
        self.peek();
        let (sign, digits) = match self.text[self.at..] {
            [b'-', b'0'..=b'9', ..] => (-1, self.at + 1),
            [b'0'..=b'9', ..] => (1, self.at),
            _ => return None,
        };
        self.at = digits;
        if self.eat("0") {
            return Some(0);
        }
        let append = |int: i64, it: &u8| int.saturating_mul(10).saturating_add((it - b'0').into());
        Some(sign * self.take_while(u8::is_ascii_digit).iter().fold(0, append))
    }

    /// A string in either quotes, as JSON. A backslash escapes only itself and the quote.
    fn string(&mut self) -> Result<Vec<u8>> {
        let Some(quote @ (b'"' | b'\'')) = self.peek() else {
            return Err(self.expected("a number, a string, '*', '?'"));
        };
        self.at += 1;
        let mut string = Vec::new();
        loop {
            string.extend(self.take_while(|byte| ![quote, b'\\'].contains(byte)));
            match self.text[self.at..] {
                [b'\\', next, ..] if [quote, b'\\'].contains(&next) => string.push(next),
                [last, ..] if last == quote => break,
                _ => return Err(self.expected("a closing quote, an escaped quote or backslash")),
            }
            self.at += 2;
        }
        self.at += 1;
        Ok(quoted(str::from_utf8(&string).or(Err(JsonError::NotUtf8))?))
    }

    fn filter(&mut self) -> Result<Filter> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(JsonError::PathTooLarge);
        }
        let alternatives = self.list("||", |parser| parser.list("&&", Self::test))?;
        self.nesting -= 1;
        Ok(Filter(alternatives))
    }

    fn test(&mut self) -> Result<Test> {
        use Comparison::*;
        const COMPARISONS: [(&str, Comparison); 6] = [
            ("==", Equal),
            ("!=", NotEqual),
            ("<=", LessOrEqual),
            (">=", GreaterOrEqual),
            ("<", Less),
            (">", Greater),
        ];
        if self.eat("(") {
            let group = self.filter()?;
            return if self.eat(")") { Ok(Test::Group(group)) } else { Err(self.expected("')'")) };
        }
        let left = self.term()?;
        if self.eat("=~") {
            return Ok(Test::Matches(left, self.term()?));
        }
        Ok(match COMPARISONS.iter().find(|(token, _)| self.eat(token)) {
            Some((_, comparison)) => Test::Compare(left, *comparison, self.term()?),
            None => Test::Exists(left),
        })
    }

    fn term(&mut self) -> Result<Term> {
        let constant = match self.peek() {
            Some(origin @ (b'@' | b'$')) => {
                self.at += 1;
                let mut steps = self.bare_step().into_iter().collect();
                self.steps(&mut steps)?;
                let term = if origin == b'@' { Term::Current } else { Term::Root };
                return Ok(term(steps.into_vec()));
            }
            Some(b'"' | b'\'') => Document::parse(&self.string()?),
            Some(b'-' | b'0'..=b'9') => {
                Document::parse(self.take_while(|it| matches!(it, b'-' | b'.' | b'0'..=b'9')))
            }
            _ => Document::parse(self.take_while(u8::is_ascii_lowercase)),
        };
        let expected = self.expected("'@', '$', a number, a string, true, false, null");
        Ok(Term::Constant(constant.or(Err(expected))?, Default::default()))
    }
}
