//! Reads configuration files and the command line.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use super::{Arguments, Config, Setting, arguments::split};
use crate::base::{Error, glob};

/// Deeper than this, files are taken to include each other.
const MAX_INCLUDE_DEPTH: usize = 16;

/// Starts a line that we read, and that Redis takes for a comment.
pub(super) const MARK: &str = "#@seawall ";

/// Where a directive was given.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// A plain line, so many `include`s deep.
    File(usize),
    Marked(usize),
    CommandLine,
}

/// A `user` directive.
#[derive(Clone)]
pub(crate) struct UserLine {
    /// The name, then the rules.
    pub(crate) words: Vec<String>,
    pub(super) place: Place,
}

pub(super) struct Line {
    pub(super) number: usize,
    pub(super) words: Result<Vec<String>, String>,
    pub(super) is_marked: bool,
}

impl Place {
    fn depth(self) -> usize {
        match self {
            Self::File(depth) | Self::Marked(depth) => depth,
            Self::CommandLine => 0,
        }
    }
}

fn numbered(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    (1..).zip(with_endings(text).map(<[u8]>::trim_ascii))
}

fn is_blank(line: &[u8]) -> bool {
    matches!(line, [] | [b'#', ..])
}

/// The lines of an ACL file that hold something, each with its number.
pub(crate) fn raw_lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    numbered(text).filter(|(_, line)| !is_blank(line))
}

/// Lines end in LF, CRLF or CR. Missing one would let a comment swallow the rest of the file.
pub(super) fn with_endings(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|byte, next| *byte != b'\n' && (*byte != b'\r' || *next == b'\n'))
}

pub(super) fn lines(text: &[u8]) -> impl Iterator<Item = Line> {
    numbered(text).filter_map(|(number, line)| {
        let marked = line.strip_prefix(MARK.as_bytes());
        let line = marked.or(Some(line).filter(|line| !is_blank(line)))?;
        Some(Line { number, words: split(line), is_marked: marked.is_some() })
    })
}

impl Config {
    /// Reads the file, then standard input, then the options.
    pub(crate) fn load(arguments: &Arguments) -> Result<Self, Error> {
        let mut config = Self::default();
        if let Some(file) = &arguments.file {
            config.read_file(Path::new(file), 0).map_err(Error::config)?;
            config.file = path::absolute(file).ok();
        }
        if arguments.reads_stdin {
            let text = io::read_to_string(io::stdin())
                .map_err(|cause| Error::io("cannot read standard input", cause))?;
            config.read_text(text.as_bytes(), Path::new("stdin"), 0).map_err(Error::config)?;
        }
        for (name, values) in &arguments.options {
            config
                .apply(name, values, Path::new(""), Place::CommandLine)
                .map_err(|reason| Error::config(format!("--{name}: {reason}")))?;
        }
        config.finish()
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn from_args(arguments: &[String]) -> Result<Self, Error> {
        Self::load(&Arguments::parse(arguments)?)
    }

    /// What the text of `file` says alone. It may need the command line to make a valid whole.
    pub(super) fn from_text(text: &[u8], file: &Path) -> Result<Self, Error> {
        let mut config = Self::default();
        config.read_text(text, file, 0).map_err(Error::config)?;
        config.dir = fs::canonicalize(&config.dir).unwrap_or(config.dir);
        config.resolve_paths();
        Ok(config)
    }

    /// Settings from directives alone, each a name and its value.
    pub(crate) fn from_directives(directives: &[(String, String)]) -> Result<Self, Error> {
        let mut config = Self::default();
        for (name, value) in directives {
            let is_single = Setting::find(name.as_bytes()).is_some();
            let values = if is_single { Ok(vec![value.clone()]) } else { split(value.as_bytes()) };
            values
                .and_then(|values| config.apply(name, &values, Path::new(""), Place::File(0)))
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
        for Line { number, words, is_marked } in lines(text) {
            let place = format!("{}, line {number}", file.display());
            let words = words.map_err(|reason| format!("{place}: {reason}"))?;
            let Some((name, values)) = words.split_first() else { continue };
            let origin = if is_marked { Place::Marked(depth) } else { Place::File(depth) };
            self.apply(name, values, folder, origin)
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
        place: Place,
    ) -> Result<(), String> {
        match (name.to_ascii_lowercase().as_str(), values) {
            ("include", [pattern]) => self.include(Path::new(pattern), folder, place.depth())?,
            ("user", [_, ..]) => self.declare_user(UserLine { words: values.to_vec(), place }),
            ("deluser", [name]) => self.users.retain(|user| user.words[0] != *name),
            ("rename-command", [from, to]) => {
                self.renamed_commands.push((from.to_ascii_lowercase(), to.to_ascii_lowercase()));
            }
            ("include" | "user" | "deluser" | "rename-command", _) => {
                return Err(wrong_count(values));
            }
            // JSON is built in.
            ("loadmodule", [module, ..])
                if ["rejson.so", "librejson.so"]
                    .iter()
                    .any(|it| Path::new(module).ends_with(it)) => {}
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
                let (earlier_points, text) = (self.save.clone(), values.join(" "));
                // Several words may come as one, in quotes of their own.
                let is_nested = setting.has_words() && values.len() == 1;
                self.set(
                    setting,
                    &if is_nested { split(text.as_bytes())?.join(" ") } else { text },
                )?;
                // `save` lines add up, until an empty one clears them.
                if name == "save" && !self.save.is_empty() {
                    self.save.splice(..0, earlier_points);
                }
            }
        }
        Ok(())
    }

    /// A marked line or an option replaces the user. Two plain lines are refused later, as by Redis.
    fn declare_user(&mut self, user: UserLine) {
        let replace = |users: &mut Vec<UserLine>| {
            if !matches!(user.place, Place::File(_)) {
                users.retain(|earlier| earlier.words[0] != user.words[0]);
            }
            users.push(user.clone());
        };
        replace(&mut self.users);
        if user.place.depth() > 0 {
            replace(&mut self.included_users);
        }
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
