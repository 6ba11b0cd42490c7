//! `cjson.decode`. It accepts more than JSON, as scripts rely on: strings of any bytes, and
//! numbers as C reads them.

use std::borrow::Cow;

use super::{
    MAX_DEPTH,
    json::{ARRAY_MARK, Setting, expect_one_argument},
};
use crate::script::vm::{Flow, Raise, Stack};

pub(super) fn decode(stack: &mut Stack) -> Result<Flow, Raise> {
    expect_one_argument(stack)?;
    let input = stack.text_arg(1)?;
    if matches!(*input, [0, _, ..] | [_, 0, ..]) {
        return Err("JSON parser does not support UTF-16 or UTF-32".into());
    }
    let mut decoder = Decoder {
        input: &input,
        at: 0,
        token_start: 0,
        max_depth: Setting::DecodeMaxDepth.get(stack).min(MAX_DEPTH),
        lenient_numbers: Setting::DecodeInvalidNumbers.get(stack) == 1,
        marks_arrays: Setting::MarkArrays.get(stack) == 1,
    };
    let first = decoder.token();
    decoder.value(stack, first, 0)?;
    match decoder.token() {
        Token::End => Ok(Flow::Return(1)),
        other => Err(decoder.unexpected("the end", &other)),
    }
}

enum Token<'a> {
    /// A bracket, brace, colon or comma.
    Mark(u8),
    String(Cow<'a, [u8]>),
    Number(f64),
    Bool(bool),
    Null,
    End,
    Invalid(&'static str),
}

struct Decoder<'a> {
    input: &'a [u8],
    at: usize,
    /// Where the last token began, or went wrong.
    token_start: usize,
    max_depth: usize,
    lenient_numbers: bool,
    marks_arrays: bool,
}

impl<'a> Decoder<'a> {
    fn value(&mut self, stack: &mut Stack, token: Token, depth: usize) -> Result<(), Raise> {
        stack.context.check_memory(0)?;
        match token {
            Token::String(bytes) => stack.push_bytes(bytes),
            Token::Number(number) => stack.push_number(number),
            Token::Bool(value) => stack.push_bool(value),
            Token::Null => stack.push_null(),
            Token::Mark(open @ (b'[' | b'{')) => self.table(stack, open == b'[', depth + 1)?,
            other => return Err(self.unexpected("value", &other)),
        }
        Ok(())
    }

    fn table(&mut self, stack: &mut Stack, is_array: bool, depth: usize) -> Result<(), Raise> {
        if depth > self.max_depth {
            let at = self.at;
            return Err(Raise::Text(format!(
                "Found too many nested data structures ({depth}) at character {at}"
            )));
        }
        stack.reserve(4)?;
        let table = stack.push_table(0, 0);
        if is_array && self.marks_arrays {
            let metatable = stack.push_table(0, 1);
            stack.push_bool(true);
            stack.set_field(metatable, ARRAY_MARK);
            stack.set_metatable(table);
        }
        let (close, separator) =
            if is_array { (b']', "comma or array end") } else { (b'}', "comma or object end") };
        let mut token = self.token();
        if matches!(token, Token::Mark(mark) if mark == close) {
            return Ok(());
        }
        for index in 1.. {
            if is_array {
                self.value(stack, token, depth)?;
                stack.set_item(table, index);
            } else {
                let token = self.key(stack, token)?;
                self.value(stack, token, depth)?;
                stack.set_entry(table)?;
            }
            match self.token() {
                Token::Mark(b',') => token = self.token(),
                Token::Mark(mark) if mark == close => break,
                other => return Err(self.unexpected(separator, &other)),
            }
        }
        Ok(())
    }

    /// Pushes an object's key, and gives the token after its colon.
    fn key(&mut self, stack: &mut Stack, token: Token) -> Result<Token<'a>, Raise> {
        let Token::String(key) = token else {
            return Err(self.unexpected("object key string", &token));
        };
        stack.push_bytes(key);
        match self.token() {
            Token::Mark(b':') => Ok(self.token()),
            other => Err(self.unexpected("colon", &other)),
        }
    }

    fn unexpected(&self, expected: &str, token: &Token) -> Raise {
        let found = match token {
            Token::Mark(b'{') => "T_OBJ_BEGIN",
            Token::Mark(b'}') => "T_OBJ_END",
            Token::Mark(b'[') => "T_ARR_BEGIN",
            Token::Mark(b']') => "T_ARR_END",
            Token::Mark(b':') => "T_COLON",
            Token::Mark(_) => "T_COMMA",
            Token::String(_) => "T_STRING",
            Token::Number(_) => "T_NUMBER",
            Token::Bool(_) => "T_BOOLEAN",
            Token::Null => "T_NULL",
            Token::End => "T_END",
            Token::Invalid(reason) => reason,
        };
        Raise::Text(format!(
            "Expected {expected} but found {found} at character {}",
            self.token_start + 1
        ))
    }

    fn rest(&self) -> &'a [u8] {
        &self.input[self.at..]
    }

    fn token(&mut self) -> Token<'a> {
        self.at += self.rest().iter().take_while(|byte| b" \t\n\r".contains(byte)).count();
        self.token_start = self.at;
        let (token, length) = match self.rest() {
            [] | [0, ..] => (Token::End, 0),
            [mark @ (b'{' | b'}' | b'[' | b']' | b':' | b','), ..] => (Token::Mark(*mark), 1),
            [b't', b'r', b'u', b'e', ..] => (Token::Bool(true), 4),
            [b'f', b'a', b'l', b's', b'e', ..] => (Token::Bool(false), 5),
            [b'n', b'u', b'l', b'l', ..] => (Token::Null, 4),
            [b'"', ..] => {
                self.at += 1;
                return self.string().map(Token::String).unwrap_or_else(|reason| {
                    self.token_start = self.at;
                    Token::Invalid(reason)
                });
            }
            rest => match number(rest) {
                Some((value, length, is_json)) if is_json || self.lenient_numbers => {
                    (Token::Number(value), length)
                }
                _ if matches!(rest[0], b'-' | b'0'..=b'9') => (Token::Invalid("invalid number"), 0),
                _ => (Token::Invalid("invalid token"), 0),
            },
        };
        self.at += length;
        token
    }

    fn string(&mut self) -> Result<Cow<'a, [u8]>, &'static str> {
        let mut unescaped = Vec::new();
        loop {
            let rest = self.rest();
            let plain = &rest[..memchr::memchr3(b'"', b'\\', 0, rest).unwrap_or(rest.len())];
            self.at += plain.len();
            match self.rest().first() {
                Some(b'"') if unescaped.is_empty() => {
                    self.at += 1;
                    return Ok(plain.into());
                }
                Some(b'"') => {
                    self.at += 1;
                    unescaped.extend_from_slice(plain);
                    return Ok(unescaped.into());
                }
                Some(b'\\') => {
                    let (character, length) = escape(self.rest())?;
                    self.at += length;
                    unescaped.extend_from_slice(plain);
                    unescaped.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                _ => return Err("unexpected end of string"),
            }
        }
    }
}

/// The character that an escape stands for, and the escape's length.
fn escape(text: &[u8]) -> Result<(char, usize), &'static str> {
    let character = match text.get(1) {
        Some(&byte @ (b'"' | b'\\' | b'/')) => byte.into(),
        Some(b'b') => '\x08',
        Some(b'f') => '\x0c',
        Some(b'n') => '\n',
        Some(b'r') => '\r',
        Some(b't') => '\t',
        Some(b'u') => {
            let units = text.chunks_exact(6).map_while(|unit| {
                let mut digits = unit.strip_prefix(b"\\u")?.iter();
                digits.try_fold(0, |code, &digit| {
                    Some(code << 4 | char::from(digit).to_digit(16)? as u16)
                })
            });
            let character = char::decode_utf16(units).next().and_then(Result::ok);
            let character = character.ok_or("invalid unicode escape code")?;
            return Ok((character, 6 * character.len_utf16()));
        }
        _ => return Err("invalid escape code"),
    };
    Ok((character, 2))
}

/// The number that `text` starts with, its length, and whether JSON allows that spelling.
fn number(text: &[u8]) -> Option<(f64, usize, bool)> {
    let is_one_of = |at: usize, bytes: &[u8]| text.get(at).is_some_and(|byte| bytes.contains(byte));
    let skip = |from: usize, wanted: fn(&u8) -> bool| {
        from + text[from..].iter().take_while(|byte| wanted(byte)).count()
    };
    let start = usize::from(is_one_of(0, b"+-"));
    let starts_with = |word: &&str| {
        text[start..]
            .get(..word.len())
            .is_some_and(|found| found.eq_ignore_ascii_case(word.as_bytes()))
    };
    if starts_with(&"0x") && text.get(start + 2).is_some_and(u8::is_ascii_hexdigit) {
        let end = skip(start + 2, u8::is_ascii_hexdigit);
        let digits =
            text[start + 2..end].iter().filter_map(|&digit| char::from(digit).to_digit(16));
        let magnitude = digits.fold(0.0, |value, digit| value * 16.0 + f64::from(digit));
        return Some((if text[0] == b'-' { -magnitude } else { magnitude }, end, false));
    }
    let mut end = skip(start, u8::is_ascii_digit);
    let is_json = text[0] != b'+' && end > start && (text[start] != b'0' || end == start + 1);
    if let Some(word) = ["infinity", "inf", "nan"].into_iter().find(starts_with) {
        end += word.len();
    } else {
        if end > 0 && is_one_of(end, b".") {
            end = skip(end + 1, u8::is_ascii_digit);
        }
        let exponent = end + 1 + usize::from(is_one_of(end + 1, b"+-"));
        if is_one_of(end, b"eE") && text.get(exponent).is_some_and(u8::is_ascii_digit) {
            end = skip(exponent, u8::is_ascii_digit);
        }
    }
    Some((str::from_utf8(&text[..end]).ok()?.parse().ok()?, end, is_json))
}
