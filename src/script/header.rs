//! The `#!lua` line that opens a library, and may open a script.

use super::Failure;
use crate::base::words;

bitflags::bitflags! {
    /// What a script or function declares about itself.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        const NO_WRITES = 1;
        const ALLOW_OOM = 1 << 1;
        const ALLOW_STALE = 1 << 2;
        const NO_CLUSTER = 1 << 3;
        const ALLOW_CROSS_SLOT_KEYS = 1 << 4;
    }
}

const FLAG_NAMES: [(Flags, &str); 5] = [
    (Flags::NO_WRITES, "no-writes"),
    (Flags::ALLOW_OOM, "allow-oom"),
    (Flags::ALLOW_STALE, "allow-stale"),
    (Flags::NO_CLUSTER, "no-cluster"),
    (Flags::ALLOW_CROSS_SLOT_KEYS, "allow-cross-slot-keys"),
];

impl Flags {
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        FLAG_NAMES
            .iter()
            .find(|(_, known)| known.as_bytes().eq_ignore_ascii_case(name))
            .map(|(flag, _)| *flag)
    }

    pub(crate) fn declared_by(script: &[u8]) -> Option<Self> {
        of_script(script).ok()?.0
    }

    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        FLAG_NAMES.into_iter().filter(move |(flag, _)| self.contains(*flag)).map(|(_, name)| name)
    }
}

/// The words of the first line, and the code. The line break stays, so that lines keep their numbers.
fn split(source: &[u8]) -> Option<(Vec<Vec<u8>>, &[u8])> {
    let (line, code) = source.split_at(memchr::memchr(b'\n', source)?);
    Some((words::split(line).ok()?, code))
}

/// A script's flags, if it has a header, and its code.
pub(super) fn of_script(source: &[u8]) -> Result<(Option<Flags>, &[u8]), Failure> {
    if !source.starts_with(b"#!") {
        return Ok((None, source));
    }
    let (words, code) = split(source).ok_or_else(|| Failure::new("Invalid script shebang"))?;
    if words[0] != b"#!lua" {
        return Err(Failure::about("Unexpected engine in script shebang: ", &words[0]));
    }
    let mut flags = Flags::empty();
    for option in &words[1..] {
        let names = option.strip_prefix(b"flags=");
        let names = names.ok_or_else(|| Failure::about("Unknown lua shebang option: ", option))?;
        for name in names.split(|&byte| byte == b',').filter(|_| !names.is_empty()) {
            flags |= Flags::named(name)
                .ok_or_else(|| Failure::about("Unexpected flag in script shebang: ", name))?;
        }
    }
    Ok((Some(flags), code))
}

/// A library's name and code.
pub(super) fn of_library(source: &[u8]) -> Result<(String, &[u8]), Failure> {
    if !source.starts_with(b"#!") {
        return Err(Failure::new("Missing library metadata"));
    }
    let (words, code) = split(source).ok_or_else(|| Failure::new("Invalid library metadata"))?;
    let mut name = None;
    for option in &words[1..] {
        let given =
            option.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name="));
        let (_, given) =
            given.ok_or_else(|| Failure::about("Invalid metadata value given: ", option))?;
        if name.replace(given).is_some() {
            return Err(Failure::new(
                "Invalid metadata value, name argument was given multiple times",
            ));
        }
    }
    let name = name.ok_or_else(|| Failure::new("Library name was not given"))?;
    let name = checked_name(name).map_err(Failure::new)?;
    let engine = &words[0][2..];
    if !engine.eq_ignore_ascii_case(b"lua") {
        return Err(Failure::new([b"Engine '", engine, b"' not found"].concat()));
    }
    Ok((name, code))
}

/// The name of a library or function.
pub(super) fn checked_name(name: &[u8]) -> Result<String, &'static str> {
    if name.is_empty() || !name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(
            "Library names can only contain letters, numbers, or underscores(_) and must be at least one character long",
        );
    }
    Ok(String::from_utf8_lossy(name).into_owned())
}
