//! Splits a line into words with Redis's quoting, for inline commands and configuration files.

/// A quote is not closed, or text follows it without a space.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnbalancedQuotes;

pub(crate) fn split(mut line: &[u8]) -> Result<Vec<Vec<u8>>, UnbalancedQuotes> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Ok(words);
        }
        let mut word = Vec::new();
        while let Some(&byte) = line.split_off_first() {
            match byte {
                b'"' | b'\'' => {
                    line = read_quoted(line, byte, &mut word)?;
                    break;
                }
                _ if byte.is_ascii_whitespace() => break,
                _ => word.push(byte),
            }
        }
        words.push(word);
    }
}

/// Reads up to the closing `quote`, and returns what follows it.
fn read_quoted<'a>(
    mut line: &'a [u8],
    quote: u8,
    word: &mut Vec<u8>,
) -> Result<&'a [u8], UnbalancedQuotes> {
    let hex = |digit: u8| char::from(digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, length) = match (quote, line) {
            (_, []) => return Err(UnbalancedQuotes),
            (b'"', &[b'\\', b'x', high, low, ..])
                if let (Some(high), Some(low)) = (hex(high), hex(low)) =>
            {
                (high << 4 | low, 4)
            }
            (b'"', &[b'\\', escaped, ..]) => match escaped {
                b'n' => (b'\n', 2),
                b'r' => (b'\r', 2),
                b't' => (b'\t', 2),
                b'b' => (0x08, 2),
                b'a' => (0x07, 2),
                _ => (escaped, 2),
            },
            (b'\'', [b'\\', b'\'', ..]) => (b'\'', 2),
            (_, [byte, rest @ ..]) if *byte == quote => {
                let ends_word = rest.first().is_none_or(u8::is_ascii_whitespace);
                return if ends_word { Ok(rest) } else { Err(UnbalancedQuotes) };
            }
            (_, [byte, ..]) => (*byte, 1),
        };
        word.push(byte);
        line = &line[length..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_escapes() {
        let words = split(br#" set "a\x41\n b" 'it\'s' "" "#).unwrap();
        assert_eq!(words, [&b"set"[..], b"aA\n b", b"it's", b""]);
        assert_eq!(split(br#"a "b"#), Err(UnbalancedQuotes));
        assert_eq!(split(br#""a"b"#), Err(UnbalancedQuotes));
    }
}
