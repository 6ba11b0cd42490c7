//! The kinds of value that directives take: how each is read and shown. Error texts are Redis's.

use crate::base::number::parse_size;
use std::{marker::PhantomData, path::PathBuf};

pub(super) trait Kind {
    type Value;
    /// Whether a value is several words, which a file gives without quotes.
    const IS_LIST: bool = false;

    fn set(&self, value: &mut Self::Value, text: &str) -> Result<(), String>;
    fn show(&self, value: &Self::Value) -> String;
}

pub(super) struct Bool;

impl Kind for Bool {
    type Value = bool;

    fn set(&self, value: &mut bool, text: &str) -> Result<(), String> {
        *value = match text.to_ascii_lowercase().as_str() {
            "yes" => true,
            "no" => false,
            _ => return Err("argument must be 'yes' or 'no'".into()),
        };
        Ok(())
    }

    fn show(&self, value: &bool) -> String {
        if *value { "yes" } else { "no" }.into()
    }
}

fn within<T: PartialOrd + std::fmt::Display>(
    value: Option<T>,
    min: T,
    max: T,
) -> Result<T, String> {
    value
        .filter(|value| min <= *value && *value <= max)
        .ok_or_else(|| format!("argument must be between {min} and {max} inclusive"))
}

/// An integer between two inclusive bounds.
pub(super) struct Int<T>(pub(super) T, pub(super) T);

impl<T: Copy + PartialOrd + std::fmt::Display + TryFrom<i128>> Kind for Int<T> {
    type Value = T;

    fn set(&self, value: &mut T, text: &str) -> Result<(), String> {
        let number: i128 = text.parse().or(Err("argument couldn't be parsed into an integer"))?;
        *value = within(number.try_into().ok(), self.0, self.1)?;
        Ok(())
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }
}

/// A number of bytes, with its least value.
pub(super) struct Size(pub(super) u64);

impl Kind for Size {
    type Value = u64;

    fn set(&self, value: &mut u64, text: &str) -> Result<(), String> {
        let bytes = parse_size(text).ok_or("argument must be a memory value")?;
        *value = within(Some(bytes), self.0, i64::MAX as u64)?;
        Ok(())
    }

    fn show(&self, value: &u64) -> String {
        value.to_string()
    }
}

/// Permission bits.
pub(super) struct Octal;

impl Kind for Octal {
    type Value = u32;

    fn set(&self, value: &mut u32, text: &str) -> Result<(), String> {
        *value = u32::from_str_radix(text, 8)
            .ok()
            .filter(|mode| *mode <= 0o777)
            .ok_or("argument must be an octal number between 0 and 777")?;
        Ok(())
    }

    fn show(&self, value: &u32) -> String {
        format!("{value:o}")
    }
}

pub(super) struct Text;

impl Kind for Text {
    type Value = String;

    fn set(&self, value: &mut String, text: &str) -> Result<(), String> {
        text.clone_into(value);
        Ok(())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

/// The name of a file in `dir`.
pub(super) struct FileName;

impl Kind for FileName {
    type Value = String;

    fn set(&self, value: &mut String, text: &str) -> Result<(), String> {
        if matches!(text, "" | "." | "..") || text.contains(['/', '\\']) {
            return Err("argument can't be a path, just a filename".into());
        }
        Text.set(value, text)
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

pub(super) struct Path;

impl Kind for Path {
    type Value = PathBuf;

    fn set(&self, value: &mut PathBuf, text: &str) -> Result<(), String> {
        *value = text.into();
        Ok(())
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }
}

/// Another kind, where the empty text means "none".
pub(super) struct Optional<K>(pub(super) K);

impl<K: Kind<Value: Default>> Kind for Optional<K> {
    type Value = Option<K::Value>;

    fn set(&self, value: &mut Self::Value, text: &str) -> Result<(), String> {
        if text.is_empty() {
            *value = None;
            return Ok(());
        }
        self.0.set(value.get_or_insert_default(), text)
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|value| self.0.show(value)).unwrap_or_default()
    }
}

/// Any number of values of another kind.
pub(super) struct List<K>(pub(super) K);

impl<K: Kind<Value: Default>> Kind for List<K> {
    type Value = Vec<K::Value>;
    const IS_LIST: bool = true;

    fn set(&self, values: &mut Self::Value, text: &str) -> Result<(), String> {
        values.clear();
        text.split_whitespace()
            .try_for_each(|word| self.0.set(values.push_mut(Default::default()), word))
    }

    fn show(&self, values: &Self::Value) -> String {
        values.iter().map(|value| self.0.show(value)).collect::<Vec<_>>().join(" ")
    }
}

/// An enum whose variants have names in configuration.
pub(crate) trait Named: Copy + PartialEq + 'static {
    const NAMES: &[(&str, Self)];

    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, value)| *value == self).map_or("", |(name, _)| name)
    }
}

pub(super) struct Choice<T>(PhantomData<T>);

pub(super) const fn choice<T>() -> Choice<T> {
    Choice(PhantomData)
}

impl<T: Named> Kind for Choice<T> {
    type Value = T;

    fn set(&self, value: &mut T, text: &str) -> Result<(), String> {
        let Some((_, chosen)) = T::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text))
        else {
            let names: Vec<_> = T::NAMES.iter().map(|(name, _)| *name).collect();
            return Err(format!("argument(s) must be one of the following: {}", names.join(", ")));
        };
        *value = *chosen;
        Ok(())
    }

    fn show(&self, value: &T) -> String {
        value.name().into()
    }
}
