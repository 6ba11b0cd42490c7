//! Cuts SQL into tokens, so that what is in a string or a comment is not taken for anything else.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::Regex;

pub(super) struct Token<'a> {
    pub text: &'a str,
    pub span: Range<usize>,
}

impl<'a> Token<'a> {
    pub fn is(&self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word)
    }

    /// What it would mean as a name. Double quotes make one under `ANSI_QUOTES`.
    pub fn name(&self) -> Option<Cow<'a, str>> {
        match self.text.chars().next()? {
            mark @ ('`' | '"') => {
                let inner = self.text.get(1..self.text.len() - 1)?;
                Some(inner.replace(&format!("{mark}{mark}"), &mark.to_string()).into())
            }
            first => (first.is_ascii_alphanumeric() || !first.is_ascii() || "_$".contains(first))
                .then(|| self.text.into()),
        }
    }
}

/// Leaves out comments, but not the inside of those like `/*!40000 ALTER ... */`, which the server runs.
pub(super) fn tokens(sql: &str) -> impl Iterator<Item = Token<'_>> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let skipped = r"/\*M?![0-9]*|/\*.*?\*/|(?:--[ \t\r]|#)[^\n]*|--\n";
        let quoted = r#"'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.|"")*"|`(?:[^`]|``)*`"#;
        let word = r"[0-9A-Za-z_$[:^ascii:]]+";
        Regex::new(&format!(r"(?s){skipped}|({quoted}|{word}|[[:graph:]])"))
            .expect("a valid pattern")
    });
    let found = TOKEN.captures_iter(sql).filter_map(|found| found.get(1));
    found.map(|token| Token { text: token.as_str(), span: token.range() })
}
