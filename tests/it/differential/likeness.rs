//! How alike two servers' replies must be.

use std::mem::discriminant;

use crate::support::Value;

#[derive(Clone, Copy)]
pub enum Likeness {
    Equal,
    Sorted,
    SortedPairs,
    /// Numbers, in strings too, may differ by this much.
    Within(f64),
    /// The same types and lengths, for random picks.
    Shape,
    /// Both errors, and then the same one, or neither.
    Outcome,
}

impl Likeness {
    pub fn parse(text: &str) -> Self {
        match text {
            "equal" => Self::Equal,
            "sorted" => Self::Sorted,
            "sorted-pairs" => Self::SortedPairs,
            "shape" => Self::Shape,
            "outcome" => Self::Outcome,
            _ => match text.strip_prefix("within ").map(str::parse) {
                Some(Ok(margin)) => Self::Within(margin),
                _ => panic!("unknown comparison: {text}"),
            },
        }
    }

    pub fn holds(self, ours: &Value, theirs: &Value) -> bool {
        if ours == theirs || ours.is_error("") || theirs.is_error("") {
            return ours == theirs;
        }
        match self {
            Self::Equal => false,
            Self::Sorted => ours.clone().sorted() == theirs.clone().sorted(),
            Self::SortedPairs => ours.clone().sorted_pairs() == theirs.clone().sorted_pairs(),
            Self::Within(_) | Self::Shape => self.holds_throughout(ours, theirs),
            Self::Outcome => true,
        }
    }

    fn holds_throughout(self, ours: &Value, theirs: &Value) -> bool {
        if discriminant(ours) != discriminant(theirs) {
            return false;
        }
        if let (Some(ours), Some(theirs)) = (children(ours), children(theirs)) {
            return ours.len() == theirs.len()
                && ours.iter().zip(theirs).all(|(ours, theirs)| self.holds(ours, theirs));
        }
        match (self, number(ours), number(theirs)) {
            (Self::Within(margin), Some(ours), Some(theirs)) => {
                // -1 and -2 are not small lifetimes: they say that there is none.
                let both_codes = matches!((ours, theirs), (-1.0, -2.0) | (-2.0, -1.0));
                (ours - theirs).abs() <= margin && !both_codes
            }
            _ => matches!(self, Self::Shape),
        }
    }
}

fn children(value: &Value) -> Option<Vec<&Value>> {
    match value {
        Value::Array(items) | Value::Set(items) => Some(items.iter().collect()),
        Value::Map(pairs) => Some(pairs.iter().flat_map(|(key, value)| [key, value]).collect()),
        _ => None,
    }
}

fn number(value: &Value) -> Option<f64> {
    match value {
        Value::Int(number) => Some(*number as f64),
        Value::Bulk(_) | Value::Double(_) => str::from_utf8(value.bytes()).ok()?.parse().ok(),
        _ => None,
    }
}
