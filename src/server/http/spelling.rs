//! Shows any key as text that names it again.

use std::fmt::Write;

use crate::base::words;

/// Whether it leaves a mark, or is a plain space. Rust's own escaping knows, if it follows a letter.
fn is_visible(letter: char) -> bool {
    letter.is_ascii_graphic() || format!("a{letter}").escape_debug().count() == 2
}

/// Scripts such as Persian and Devanagari, and emoji, are spelt with these between their letters.
fn is_joiner(letter: char) -> bool {
    matches!(letter, '\u{200c}' | '\u{200d}')
}

fn is_plain(text: &str) -> bool {
    let letters: Vec<_> = text.chars().collect();
    let joins = |at: usize| {
        let is_letter = |it: Option<&char>| it.is_some_and(|it| !it.is_ascii() && is_visible(*it));
        at > 0 && is_letter(letters.get(at - 1)) && is_letter(letters.get(at + 1))
    };
    text.starts_with(|it| it != '"' && it != ' ')
        && !text.ends_with(' ')
        && (letters.iter().enumerate())
            .all(|(at, it)| is_visible(*it) || is_joiner(*it) && joins(at))
}

/// A key as it is, or in quotes with what is invisible or not text escaped, as by redis-cli.
pub(super) fn show(key: &[u8]) -> String {
    if let Some(text) = str::from_utf8(key).ok().filter(|text| is_plain(text)) {
        return text.into();
    }
    let mut quoted = String::from('"');
    for chunk in key.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                _ if !letter.is_ascii() && is_visible(letter) => quoted.push(letter),
                _ => _ = write!(quoted, "{}", letter.to_string().as_bytes().escape_ascii()),
            }
        }
        _ = write!(quoted, "{}", chunk.invalid().escape_ascii());
    }
    quoted + "\""
}

/// The reverse of [`show`].
pub(super) fn parse(typed: &str) -> Option<Vec<u8>> {
    if !typed.starts_with('"') {
        return Some(typed.into());
    }
    let [key] = words::split(typed.as_bytes()).ok()?.try_into().ok()?;
    Some(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_shown_as_text_that_names_it_again() {
        for text in ["用户:<b>\\1", "привет мир", "東京 駅", "नमस्ते", "می\u{200c}خواهم", "é€🙂"]
        {
            assert_eq!(show(text.as_bytes()), text);
        }
        assert_eq!(show("я\u{202e}\n".as_bytes()), r#""я\xe2\x80\xae\n""#);
        assert_eq!(show("a\u{200d}b ".as_bytes()), r#""a\xe2\x80\x8db ""#);
        let pairs = (0..=u16::MAX).map(|pair| pair.to_le_bytes().to_vec());
        for key in pairs.chain([Vec::new()]) {
            assert_eq!(parse(&show(&key)), Some(key));
        }
        assert_eq!((parse("\"a"), parse("\"a\" b")), (None, None));
    }
}
