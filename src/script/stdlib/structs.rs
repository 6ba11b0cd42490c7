//! The `struct` library: packs values into bytes, and back, as a format string directs.

use crate::script::vm::{Flow, Native, Raise, Stack, Value};

pub(in crate::script) const FUNCTIONS: &[(&str, Native)] =
    &[("pack", pack), ("unpack", unpack), ("size", size)];

const MAX_INTEGER_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// Of a given size. With size 0: the whole string, or as long as the number read before it.
    Chars,
    ZeroTerminated,
}

struct Format<'a> {
    rest: &'a [u8],
    big_endian: bool,
    max_alignment: usize,
}

impl<'a> Format<'a> {
    fn new(rest: &'a [u8]) -> Self {
        Self { rest, big_endian: cfg!(target_endian = "big"), max_alignment: 1 }
    }

    fn number_or(&mut self, default: usize) -> Result<usize, Raise> {
        let count = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let (digits, rest) = self.rest.split_at(count);
        self.rest = rest;
        if digits.is_empty() {
            return Ok(default);
        }
        let number = String::from_utf8_lossy(digits).parse::<i32>();
        Ok(number.map_err(|_| "integral size overflow")? as usize)
    }

    /// The next field and its size. Moves `offset` to where the field starts.
    fn next(&mut self, offset: &mut usize) -> Result<Option<(Kind, usize)>, Raise> {
        while let Some(&option) = self.rest.split_off_first() {
            let integer = if option.is_ascii_lowercase() { Kind::Signed } else { Kind::Unsigned };
            let (kind, size) = match option {
                b'b' | b'B' => (integer, 1),
                b'h' | b'H' => (integer, 2),
                b'l' | b'L' | b'T' => (integer, 8),
                b'i' | b'I' => match self.number_or(4)? {
                    size @ 0..=MAX_INTEGER_BYTES => (integer, size),
                    size => {
                        let limit = MAX_INTEGER_BYTES;
                        return Err(Raise::Text(format!(
                            "integral size {size} is larger than limit of {limit}"
                        )));
                    }
                },
                b'f' => (Kind::Float, 4),
                b'd' => (Kind::Float, 8),
                b'x' => (Kind::Padding, 1),
                b'c' => (Kind::Chars, self.number_or(1)?),
                b's' => (Kind::ZeroTerminated, 0),
                _ => {
                    self.configure(option)?;
                    continue;
                }
            };
            if kind != Kind::Chars && size > 0 {
                let mask = size.min(self.max_alignment) - 1;
                *offset += (mask + 1 - (*offset & mask)) & mask;
            }
            return Ok(Some((kind, size)));
        }
        Ok(None)
    }

    fn configure(&mut self, option: u8) -> Result<(), Raise> {
        match option {
            b' ' => {}
            b'<' | b'>' => self.big_endian = option == b'>',
            b'!' => match self.number_or(8)? {
                alignment if alignment.is_power_of_two() => self.max_alignment = alignment,
                other => return Err(Raise::Text(format!("alignment {other} is not a power of 2"))),
            },
            _ => {
                return Err(Raise::Argument(
                    1,
                    format!("invalid format option '{}'", option as char),
                ));
            }
        }
        Ok(())
    }

    fn write(&self, out: &mut Vec<u8>, bits: u64, size: usize) {
        let start = out.len();
        out.extend(bits.to_le_bytes().into_iter().chain(std::iter::repeat(0)).take(size));
        if self.big_endian {
            out[start..].reverse();
        }
    }

    fn read(&self, bytes: &[u8]) -> u64 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rfold(0, append) }
    }
}

fn pack(stack: &mut Stack) -> Result<Flow, Raise> {
    let text = stack.text_arg(1)?;
    let (mut format, mut out, mut argument) = (Format::new(&text), Vec::new(), 1);
    let mut offset = 0;
    while let Some((kind, size)) = format.next(&mut offset)? {
        out.resize(offset, 0);
        argument += usize::from(kind != Kind::Padding);
        match kind {
            Kind::Padding => out.push(0),
            Kind::Signed | Kind::Unsigned | Kind::Float => {
                let number = stack.number_arg(argument)?;
                let bits = match (kind, size) {
                    (Kind::Float, 4) => (number as f32).to_bits().into(),
                    (Kind::Float, _) => number.to_bits(),
                    _ if number < 0.0 => number as i64 as u64,
                    _ => number as u64,
                };
                format.write(&mut out, bits, size);
            }
            Kind::Chars | Kind::ZeroTerminated => {
                let text = stack.text_arg(argument)?;
                let chars = if size == 0 { Some(&text[..]) } else { text.get(..size) };
                let too_short = || Raise::Argument(argument + 1, "string too short".into());
                out.extend_from_slice(chars.ok_or_else(too_short)?);
                out.extend((kind == Kind::ZeroTerminated).then_some(0));
            }
        }
        offset = out.len();
        stack.context.check_memory(offset)?;
    }
    stack.return_bytes(out)
}

fn unpack(stack: &mut Stack) -> Result<Flow, Raise> {
    let (text, data) = (stack.text_arg(1)?, stack.text_arg(2)?);
    let mut format = Format::new(&text);
    let mut offset = match stack.int_arg_or(3, 1)? {
        start @ 1.. => start as usize - 1,
        _ => return Err(Raise::Argument(3, "offset must be 1 or greater".into())),
    };
    let too_short = || Raise::Argument(2, "data string too short".into());
    while let Some((kind, mut size)) = format.next(&mut offset)? {
        stack.reserve(2)?;
        let rest = data.get(offset..).ok_or_else(too_short)?;
        if kind == Kind::ZeroTerminated {
            size = memchr::memchr(0, rest).ok_or("unfinished string in data")? + 1;
        } else if kind == Kind::Chars && size == 0 {
            size = match (stack.pushed(), stack.top()) {
                (1.., Value::Number(length)) => length as i64 as usize,
                _ => return Err("format 'c0' needs a previous size".into()),
            };
            stack.pop(1);
        }
        let field = rest.get(..size).ok_or_else(too_short)?;
        match kind {
            Kind::Padding => {}
            Kind::Chars => stack.push_bytes(field),
            Kind::ZeroTerminated => stack.push_bytes(&field[..size - 1]),
            Kind::Unsigned => stack.push_number(format.read(field) as f64),
            Kind::Signed => {
                let unused = 64 - 8 * size.clamp(1, 8);
                stack.push_number(((format.read(field) << unused) as i64 >> unused) as f64);
            }
            Kind::Float if size == 4 => {
                stack.push_number(f32::from_bits(format.read(field) as u32).into())
            }
            Kind::Float => stack.push_number(f64::from_bits(format.read(field))),
        }
        offset += size;
    }
    stack.push_number(offset as f64 + 1.0);
    stack.return_pushed()
}

fn size(stack: &mut Stack) -> Result<Flow, Raise> {
    let text = stack.text_arg(1)?;
    let (mut format, mut offset) = (Format::new(&text), 0);
    while let Some(field) = format.next(&mut offset)? {
        let unsized_option =
            |name| Raise::Argument(1, format!("option '{name}' has no fixed size"));
        match field {
            (Kind::ZeroTerminated, _) => return Err(unsized_option("s")),
            (Kind::Chars, 0) => return Err(unsized_option("c0")),
            (_, size) => offset += size,
        }
    }
    stack.return_number(offset as f64)
}
