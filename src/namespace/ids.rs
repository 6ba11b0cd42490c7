//! Which ids a namespace can have at all.

use std::{collections::BTreeSet, fmt, ops::RangeInclusive};

use bytes::Bytes;
use regex_automata::{meta::Regex, util::syntax};

use crate::base::number::parse_int;

#[derive(Clone, Debug, Default)]
pub(crate) struct IdRules {
    pub(super) pattern: Option<Pattern>,
    pub(super) range: Option<RangeInclusive<i64>>,
    pub(super) max_len: Option<usize>,
    pub(super) denied: BTreeSet<Bytes>,
}

#[derive(Clone)]
pub(super) struct Pattern {
    text: String,
    whole: Regex,
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl IdRules {
    pub(super) fn compile(pattern: &str) -> Result<Pattern, String> {
        let of_bytes = syntax::Config::new().utf8(false);
        // Checked alone first, so that an unbalanced `)` cannot escape the anchors.
        syntax::parse_with(pattern, &of_bytes).map_err(|error| error.to_string())?;
        let whole = Regex::builder()
            .configure(Regex::config().utf8_empty(false))
            .syntax(of_bytes)
            .build(&format!(r"\A(?:{pattern})\z"));
        Ok(Pattern { text: pattern.into(), whole: whole.map_err(|error| error.to_string())? })
    }

    pub(crate) fn any(&self) -> bool {
        self.pattern.is_some()
            || self.range.is_some()
            || self.max_len.is_some()
            || !self.denied.is_empty()
    }

    /// The name of the first rule that `id` breaks.
    #[inline]
    pub(crate) fn broken_by(&self, id: &[u8]) -> Option<&'static str> {
        let outside =
            |range: &RangeInclusive<i64>| parse_int(id).is_none_or(|id| !range.contains(&id));
        if self.max_len.is_some_and(|max| id.len() > max) {
            Some("id_max_len")
        } else if self.range.as_ref().is_some_and(outside) {
            Some("id_range")
        } else if self.pattern.as_ref().is_some_and(|pattern| !pattern.whole.is_match(id)) {
            Some("id_pattern")
        } else {
            self.denied.contains(id).then_some("deny")
        }
    }
}
