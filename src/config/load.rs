//! Reads configuration files and the command line.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use super::{Config, Setting};
use crate::base::{Error, glob, words};

/// Deeper than this, files are taken to include each other.
const MAX_INCLUDE_DEPTH: usize = 16;

/// The lines of a configuration or ACL file that hold something, each with its number.
pub(crate) fn raw_lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    (1..)
        .zip(with_endings(text).map(<[u8]>::trim_ascii))
        .filter(|(_, line)| !matches!(line, [] | [b'#', ..]))
}

/// Lines end in LF, CRLF or CR. Missing one would let a comment swallow the rest of the file.
pub(super) fn with_endings(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|byte, next| *byte != b'\n' && (*byte != b'\r' || *next == b'\n'))
}

pub(super) fn lines(text: &[u8]) -> impl Iterator<Item = (usize, Result<Vec<String>, String>)> {
    raw_lines(text).map(|(number, line)| (number, split(line)))
}

fn split(line: &[u8]) -> Result<Vec<String>, String> {
    let words = words::split(line).or(Err("unbalanced quotes"))?;
    let words: Result<_, _> = words.into_iter().map(String::from_utf8).collect();
    words.map_err(|_| "the text is not UTF-8; save the file as UTF-8".into())
}

impl Config {
    /// Reads `[FILE.conf] [--directive value ...]`. A file named `-` is standard input.
    pub(crate) fn from_args(mut args: &[String]) -> Result<Self, Error> {
        let mut config = Self::default();
        if let [file, rest @ ..] = args
            && !file.starts_with("--")
        {
            args = rest;
            if file == "-" {
                let text = io::read_to_string(io::stdin())
                    .map_err(|cause| Error::io("cannot read standard input", cause))?;
                config.read_text(text.as_bytes(), Path::new("stdin"), 0).map_err(Error::config)?;
            } else {
                config.read_file(Path::new(file), 0).map_err(Error::config)?;
                config.file = path::absolute(file).ok();
            }
        }
        for option in args.chunk_by(|_, next| !next.starts_with("--")) {
            let Some(first) = option[0].strip_prefix("--") else {
                let message = format!("unexpected argument '{}'; try --help", option[0]);
                return Err(Error::config(message));
            };
            // `--port=1` and a quoted `--port 1` are read too.
            let (name, value) = first.split_once(['=', ' ']).unzip();
            let name = name.unwrap_or(first);
            let mut values: Vec<_> = value.map(String::from).into_iter().collect();
            values.extend_from_slice(&option[1..]);
            config
                .apply(name, &values, Path::new(""), 0)
                .map_err(|reason| Error::config(format!("--{name}: {reason}")))?;
        }
        config.finish()
    }

    /// Settings from directives alone, each a name and its value.
    pub(crate) fn from_directives(directives: &[(String, String)]) -> Result<Self, Error> {
        let mut config = Self::default();
        for (name, value) in directives {
            let is_single = Setting::find(name.as_bytes()).is_some();
            let values = if is_single { Ok(vec![value.clone()]) } else { split(value.as_bytes()) };
            values
                .and_then(|values| config.apply(name, &values, Path::new(""), 0))
                .map_err(|reason| Error::config(format!("{name}: {reason}")))?;
        }
        config.finish()
    }

    fn finish(mut self) -> Result<Self, Error> {
        self.dir = fs::canonicalize(&self.dir).map_err(|cause| {
            Error::config(format!("dir: cannot use {}: {cause}", self.dir.display()))
        })?;
        self.resolve_paths();
        if self.aclfile.is_some() && !self.users.is_empty() {
            return Err(Error::config("users come from `user` lines or from `aclfile`, not both"));
        }
        Ok(self)
    }

    fn read_file(&mut self, file: &Path, depth: usize) -> Result<(), String> {
        let text =
            fs::read(file).map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
        self.read_text(&text, file, depth)
    }

    fn read_text(&mut self, text: &[u8], file: &Path, depth: usize) -> Result<(), String> {
        let folder = file.parent().unwrap_or(file);
        for (number, words) in lines(text) {
            let place = format!("{}, line {number}", file.display());
            let words = words.map_err(|reason| format!("{place}: {reason}"))?;
            let Some((name, values)) = words.split_first() else { continue };
            self.apply(name, values, folder, depth)
                .map_err(|reason| format!("{place}: {}: {reason}", name.escape_debug()))?;
        }
        Ok(())
    }

    /// Applies one directive that was found in a file in `folder`.
    fn apply(
        &mut self,
        name: &str,
        values: &[String],
        folder: &Path,
        depth: usize,
    ) -> Result<(), String> {
        match (name.to_ascii_lowercase().as_str(), values) {
            ("include", [pattern]) => self.include(Path::new(pattern), folder, depth)?,
            ("user", [_, ..]) => self.users.push(values.to_vec()),
            ("rename-command", [from, to]) => {
                self.renamed_commands.push((from.to_ascii_lowercase(), to.to_ascii_lowercase()));
            }
            ("include" | "user" | "rename-command", _) => return Err(wrong_count(values)),
            ("loadmodule", _) => return Err("Seawall cannot load modules".into()),
            ("sentinel", _) => return Err("Seawall is no Sentinel; run redis-sentinel".into()),
            ("namespaces", [file]) if !file.is_empty() => {
                let file = path::absolute(folder.join(file)).map_err(|cause| cause.to_string())?;
                self.namespaces = Some(file);
            }
            (name, _) => {
                let setting = Setting::find(name.as_bytes()).ok_or("unknown directive")?;
                if values.len() != 1 && !setting.is_list() {
                    return Err(wrong_count(values));
                }
                let earlier_points = self.save.clone();
                self.set(setting, &values.join(" "))?;
                if name == "save" {
                    // `save` lines add up, until an empty one clears them.
                    self.saving_is_off = self.save.is_empty();
                    if !self.saving_is_off {
                        self.save.splice(..0, earlier_points);
                    }
                }
            }
        }
        Ok(())
    }

    fn include(&mut self, pattern: &Path, folder: &Path, depth: usize) -> Result<(), String> {
        if depth == MAX_INCLUDE_DEPTH {
            return Err("files include each other".into());
        }
        let as_in_redis = self.dir.join(pattern);
        let mut files = expand(&as_in_redis);
        if !files.iter().any(|file| file.exists()) {
            files = expand(&folder.join(pattern));
        }
        files.iter().try_for_each(|file| self.read_file(file, depth + 1))
    }
}

fn wrong_count(values: &[String]) -> String {
    let has_comment = values.iter().skip(1).any(|value| value.starts_with('#'));
    let hint = if has_comment { "; a comment needs a line of its own" } else { "" };
    format!("wrong number of arguments{hint}")
}

/// The paths that match a pattern with wildcards, in order; a plain path stands for itself.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        if !part.as_bytes().iter().any(|byte| b"*?[".contains(byte)) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let entries = paths.iter().flat_map(|path| fs::read_dir(Path::new(".").join(path)));
        paths = (entries.flatten().flatten())
            .filter(|entry| {
                let name = entry.file_name();
                !name.as_bytes().starts_with(b".")
                    && glob::matches(part.as_bytes(), name.as_bytes())
            })
            .map(|entry| entry.path())
            .collect();
        paths.sort();
    }
    paths
}
