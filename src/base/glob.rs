//! Redis's glob patterns: `*`, `?`, `[a-z]`, `[^a]` and `\x`.

/// Whether `pattern` matches all of `text`. Takes at most `pattern x text` steps and no stack.
pub(crate) fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let (mut pattern_at, mut text_at) = (0, 0);
    // Only the latest star needs retrying: whatever an earlier one could take, it can too.
    let mut latest_star = None;
    while let Some(&byte) = text.get(text_at) {
        if pattern.get(pattern_at) == Some(&b'*') {
            pattern_at += 1;
            if pattern_at == pattern.len() {
                return true;
            }
            latest_star = Some((pattern_at, text_at));
        } else if let Some(length) = match_one(&pattern[pattern_at..], byte) {
            pattern_at += length;
            text_at += 1;
        } else if let Some((after_star, taken_to)) = &mut latest_star {
            *taken_to += 1;
            (pattern_at, text_at) = (*after_star, *taken_to);
        } else {
            return false;
        }
    }
    pattern[pattern_at..].iter().all(|&byte| byte == b'*')
}

/// The length of the pattern's first element, if that matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<usize> {
    match pattern {
        [] => None,
        [b'?', ..] => Some(1),
        [b'\\', escaped, ..] => (*escaped == byte).then_some(2),
        [b'[', class @ ..] => {
            let (negated, mut rest) = match class {
                [b'^', rest @ ..] => (true, rest),
                _ => (false, class),
            };
            let mut found = false;
            loop {
                let (low, high, length) = match *rest {
                    [] => break,
                    [b'\\', escaped, ..] => (escaped, escaped, 2),
                    [b']', ..] => {
                        rest = &rest[1..];
                        break;
                    }
                    [from, b'-', to, ..] => (from.min(to), from.max(to), 3),
                    [single, ..] => (single, single, 1),
                };
                found |= (low..=high).contains(&byte);
                rest = &rest[length..];
            }
            (found != negated).then_some(pattern.len() - rest.len())
        }
        [literal, ..] => (*literal == byte).then_some(1),
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn follows_redis() {
        for (pattern, text, expected) in [
            ("h?llo", "hello", true),
            ("h*llo", "hllo", true),
            ("h[^e]llo", "hello", false),
            ("h[b-a]llo", "hallo", true),
            ("h\\*", "h*", true),
            ("h\\*", "hx", false),
            ("*a*b", "xaxbxb", true),
            ("[ab", "b", true),
            ("a\\", "a\\", true),
            ("a", "", false),
        ] {
            assert_eq!(matches(pattern.as_bytes(), text.as_bytes()), expected, "{pattern} {text}");
        }
    }

    #[test]
    fn many_stars_do_not_explode() {
        assert!(!matches(format!("{}b", "a*".repeat(500)).as_bytes(), &[b'a'; 5000]));
    }
}
