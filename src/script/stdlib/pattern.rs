//! Lua 5.1's patterns. Lua's own matcher recurses without limit and cannot be interrupted, so one
//! pattern could overflow the stack or outlast SCRIPT KILL. This one is bounded and asks the host.

use std::ops::Range;

use smallvec::SmallVec;

use crate::script::vm::{Context, Raise};

const MAX_CAPTURES: usize = 32;
/// Each quantifier and capture that a match has passed is one level.
const MAX_DEPTH: usize = 400;
const POLL_STEPS: usize = 1 << 16;

#[derive(Clone)]
pub(super) enum Capture {
    Open(usize),
    Text(Range<usize>),
    Position(usize),
}

pub(super) struct Matcher<'a> {
    context: &'a Context,
    pub(super) subject: &'a [u8],
    pattern: &'a [u8],
    pub(super) captures: SmallVec<[Capture; 4]>,
    steps: usize,
}

/// Where a match ends, if there is one.
type Outcome = Result<Option<usize>, Raise>;

impl<'a> Matcher<'a> {
    pub(super) fn new(context: &'a Context, subject: &'a [u8], pattern: &'a [u8]) -> Self {
        // In Lua 5.1 a pattern is a C string.
        let pattern = &pattern[..memchr::memchr(0, pattern).unwrap_or(pattern.len())];
        Self { context, subject, pattern, captures: SmallVec::new(), steps: 0 }
    }

    /// Takes a leading `^` off the pattern.
    pub(super) fn take_anchor(&mut self) -> bool {
        self.pattern.strip_prefix(b"^").map(|rest| self.pattern = rest).is_some()
    }

    /// The first match that starts within `starts`.
    pub(super) fn find(&mut self, starts: Range<usize>) -> Result<Option<Range<usize>>, Raise> {
        for start in starts {
            self.captures.clear();
            if let Some(end) = self.matches(start, self.pattern, 0)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    fn count_steps(&mut self, steps: usize) -> Result<(), Raise> {
        self.steps += steps;
        if self.steps >= POLL_STEPS {
            self.steps = 0;
            if self.context.must_stop() {
                return Err("the script was stopped".into());
            }
        }
        Ok(())
    }

    fn matches(&mut self, mut at: usize, mut pattern: &'a [u8], depth: usize) -> Outcome {
        if depth > MAX_DEPTH || self.context.check_nesting().is_err() {
            return Err("pattern too complex".into());
        }
        loop {
            self.count_steps(1)?;
            let next = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.subject.len()).then_some(at)),
                [b'(', b')', rest @ ..] => {
                    return self.open(Capture::Position(at), at, rest, depth);
                }
                [b'(', rest @ ..] => return self.open(Capture::Open(at), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => {
                    self.balanced(at, *open, *close)?.map(|end| (end, rest))
                }
                [b'%', b'b', ..] => return Err("unbalanced pattern".into()),
                [b'%', b'f', rest @ ..] => self.frontier(at, rest)?.map(|rest| (at, rest)),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => {
                    self.repeated(at, *digit)?.map(|end| (end, rest))
                }
                _ => {
                    let (class, rest) = split_class(pattern)?;
                    let here = self.subject.get(at).is_some_and(|&byte| is_in(class, byte));
                    match rest {
                        [b'?' | b'*' | b'-', rest @ ..] if !here => Some((at, rest)),
                        _ if !here => None,
                        [b'?', rest @ ..] => match self.matches(at + 1, rest, depth + 1)? {
                            None => Some((at, rest)),
                            found => return Ok(found),
                        },
                        [b'*', rest @ ..] => return self.longest(at, class, rest, depth),
                        [b'+', rest @ ..] => return self.longest(at + 1, class, rest, depth),
                        [b'-', rest @ ..] => return self.shortest(at, class, rest, depth),
                        _ => Some((at + 1, rest)),
                    }
                }
            };
            let Some(next) = next else { return Ok(None) };
            (at, pattern) = next;
        }
    }

    fn longest(&mut self, at: usize, class: &[u8], rest: &'a [u8], depth: usize) -> Outcome {
        let most = self.subject[at..].iter().take_while(|&&byte| is_in(class, byte)).count();
        for end in (at..=at + most).rev() {
            if let found @ Some(_) = self.matches(end, rest, depth + 1)? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn shortest(&mut self, mut at: usize, class: &[u8], rest: &'a [u8], depth: usize) -> Outcome {
        loop {
            let found = self.matches(at, rest, depth + 1)?;
            if found.is_some() || !self.subject.get(at).is_some_and(|&byte| is_in(class, byte)) {
                return Ok(found);
            }
            at += 1;
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &'a [u8], depth: usize) -> Outcome {
        if self.captures.len() == MAX_CAPTURES {
            return Err("too many captures".into());
        }
        self.captures.push(capture);
        let found = self.matches(at, rest, depth + 1)?;
        if found.is_none() {
            self.captures.pop();
        }
        Ok(found)
    }

    fn close(&mut self, at: usize, rest: &'a [u8], depth: usize) -> Outcome {
        let innermost =
            self.captures.iter().enumerate().rev().find_map(|(index, capture)| match capture {
                Capture::Open(start) => Some((index, *start)),
                _ => None,
            });
        let (index, start) = innermost.ok_or("invalid pattern capture")?;
        self.captures[index] = Capture::Text(start..at);
        let found = self.matches(at, rest, depth + 1)?;
        if found.is_none() {
            self.captures[index] = Capture::Open(start);
        }
        Ok(found)
    }

    /// `%bxy`
    fn balanced(&mut self, at: usize, open: u8, close: u8) -> Outcome {
        let Some(inside) = self.subject[at..].strip_prefix(&[open]) else { return Ok(None) };
        let mut unclosed = 1;
        let length = inside.iter().position(|&byte| {
            unclosed += if byte == close { -1 } else { i64::from(byte == open) };
            unclosed == 0
        });
        self.count_steps(length.unwrap_or(inside.len()))?;
        Ok(length.map(|length| at + length + 2))
    }

    /// `%f[set]`. Gives the rest of the pattern if the subject enters the set here.
    fn frontier(&self, at: usize, pattern: &'a [u8]) -> Result<Option<&'a [u8]>, Raise> {
        if !pattern.starts_with(b"[") {
            return Err("missing '[' after '%f' in pattern".into());
        }
        let (set, rest) = split_class(pattern)?;
        let holds = |at: usize| is_in(set, self.subject.get(at).copied().unwrap_or(0));
        Ok((!holds(at.wrapping_sub(1)) && holds(at)).then_some(rest))
    }

    /// `%1` to `%9`
    fn repeated(&mut self, at: usize, digit: u8) -> Outcome {
        let text = match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(Capture::Text(range)) => &self.subject[range.clone()],
            Some(Capture::Position(_)) => return Ok(None),
            _ => return Err("invalid capture index".into()),
        };
        self.count_steps(text.len())?;
        Ok(self.subject[at..].starts_with(text).then_some(at + text.len()))
    }
}

/// Splits off the item that matches one byte: a literal, `.`, `%x` or a set.
fn split_class(pattern: &[u8]) -> Result<(&[u8], &[u8]), Raise> {
    let length = match pattern {
        [b'%'] => return Err("malformed pattern (ends with '%')".into()),
        [b'%', ..] => 2,
        [b'[', ..] => {
            // The first member may be `]` itself.
            let mut end = if pattern.get(1) == Some(&b'^') { 2 } else { 1 };
            loop {
                end += if pattern.get(end) == Some(&b'%') { 2 } else { 1 };
                if *pattern.get(end).ok_or("malformed pattern (missing ']')")? == b']' {
                    break end + 1;
                }
            }
        }
        _ => 1,
    };
    Ok(pattern.split_at(length))
}

#[inline]
fn is_in(class: &[u8], byte: u8) -> bool {
    match class {
        [b'.'] => true,
        [b'%', name] => is_in_named(*name, byte),
        [b'[', b'^', members @ .., b']'] => !is_in_set(members, byte),
        [b'[', members @ .., b']'] => is_in_set(members, byte),
        _ => class[0] == byte,
    }
}

fn is_in_set(mut members: &[u8], byte: u8) -> bool {
    loop {
        let (found, rest) = match members {
            [] => return false,
            [b'%', name, rest @ ..] => (is_in_named(*name, byte), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [member, rest @ ..] => (*member == byte, rest),
        };
        if found {
            return true;
        }
        members = rest;
    }
}

fn is_in_named(name: u8, byte: u8) -> bool {
    let found = match name.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return name == byte,
    };
    found != name.is_ascii_uppercase()
}
