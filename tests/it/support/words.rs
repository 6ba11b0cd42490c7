//! Command lines as `redis-cli` takes them.

/// Splits at spaces. `"..."` knows `\n`, `\r`, `\t`, `\xNN`, `\"` and `\\`; `'...'` is literal.
#[track_caller]
pub fn split_words(line: &str) -> Vec<Vec<u8>> {
    let mut words = Vec::new();
    let mut bytes = line.bytes();
    while let Some(first) = bytes.find(|byte| !byte.is_ascii_whitespace()) {
        let mut word = Vec::new();
        if let quote @ (b'"' | b'\'') = first {
            let mut next = || bytes.next().unwrap_or_else(|| panic!("an open quote in: {line}"));
            loop {
                word.push(match next() {
                    byte if byte == quote => break,
                    b'\\' if quote == b'"' => match next() {
                        b'n' => b'\n',
                        b'r' => b'\r',
                        b't' => b'\t',
                        b'x' => hex_digit(next()) << 4 | hex_digit(next()),
                        other => other,
                    },
                    byte => byte,
                });
            }
        } else {
            word.push(first);
            word.extend(bytes.by_ref().take_while(|byte| !byte.is_ascii_whitespace()));
        }
        words.push(word);
    }
    words
}

fn hex_digit(byte: u8) -> u8 {
    char::from(byte).to_digit(16).expect("a hex digit after \\x") as u8
}

/// The line that [`split_words`] turns into `words`.
pub fn quote(words: &[impl AsRef<[u8]>]) -> String {
    let quoted = words.iter().map(|word| {
        let text = word.as_ref().escape_ascii().to_string();
        if text.is_empty() || text.contains([' ', '\\']) { format!("\"{text}\"") } else { text }
    });
    quoted.collect::<Vec<_>>().join(" ")
}
