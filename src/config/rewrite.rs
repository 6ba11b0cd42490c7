//! `CONFIG REWRITE`: makes the file say what the running server does, touching few lines.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::Path,
};

use super::{
    Config, Setting,
    load::{lines, with_endings},
};
use crate::base::{Error, sync_parent};

impl Config {
    /// `users` are the `user` lines to keep in the file.
    pub(crate) fn rewrite(&self, users: &[String]) -> Result<(), Error> {
        let file = (self.file.as_ref())
            .ok_or_else(|| Error::config("The server is running without a config file"))?;
        let failed = |cause| Error::io("Rewriting config file", cause);
        let text = fs::read(file).map_err(failed)?;
        let saved = Self::from_args(&[file.display().to_string()])?;

        let mut changes: BTreeMap<_, _> = Setting::all()
            .filter(|setting| self.get(*setting) != saved.get(*setting))
            .map(|setting| (setting.name(), self.line(setting)))
            .collect();
        if changes.contains_key("save") || changes.contains_key("appendonly") {
            // Together these choose the mode, which the next start must find unchanged. The empty
            // `save` also cancels the points of included files.
            let mut save = String::from("save \"\"");
            for point in &self.save {
                save += &format!("\nsave {} {}", point.seconds, point.changes);
            }
            changes.insert("save", save);
            changes.extend(Setting::find(b"appendonly").map(|it| (it.name(), self.line(it))));
        }
        changes.insert("user", users.join("\n"));
        replace_file(file, &edit(&text, changes)).map_err(failed)
    }

    fn line(&self, setting: Setting) -> String {
        let value = self.get(setting);
        let words: Vec<_> =
            if setting.is_list() { value.split(' ').collect() } else { vec![&value] };
        let words: Vec<_> = words.iter().map(|word| quote(word.as_bytes())).collect();
        format!("{} {}", setting.name(), words.join(" "))
    }
}

/// A word as a configuration file must spell it.
pub(crate) fn quote(word: &[u8]) -> String {
    let escaped = word.escape_ascii().to_string();
    let is_plain = !word.is_empty() && escaped.len() == word.len() && !word.contains(&b' ');
    if is_plain { escaped } else { format!("\"{escaped}\"") }
}

/// Puts each change in place of the first line of its directive, or else at the end.
fn edit(text: &[u8], mut changes: BTreeMap<&str, String>) -> Vec<u8> {
    let names: BTreeMap<usize, String> = lines(text)
        .filter_map(|(number, words)| {
            let name = words.ok()?.first()?.to_ascii_lowercase();
            Some((number, Setting::find(name.as_bytes()).map_or(name, |it| it.name().into())))
        })
        .collect();
    // A line above an `include` could be overridden by it.
    let last_include = names.iter().rfind(|(_, name)| *name == "include").map_or(0, |(at, _)| *at);
    let changed: Vec<_> = changes.keys().copied().collect();
    let newline = if text.ends_with(b"\r\n") { "\r\n" } else { "\n" };
    let finish = |lines: String| {
        lines.lines().flat_map(|line| [line, newline]).collect::<String>().into_bytes()
    };

    let mut edited = Vec::new();
    for (number, line) in (1..).zip(with_endings(text)) {
        match names.get(&number).filter(|name| changed.contains(&name.as_str())) {
            None => edited.extend_from_slice(line),
            Some(_) if number < last_include => {}
            Some(name) => edited.extend(changes.remove(name.as_str()).into_iter().flat_map(finish)),
        }
    }
    if edited.last().is_some_and(|byte| *byte != b'\n') {
        edited.extend_from_slice(newline.as_bytes());
    }
    edited.extend(changes.into_values().flat_map(finish));
    edited
}

/// Replaces an existing file whole or not at all, and keeps its permissions.
pub(crate) fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let path = fs::canonicalize(path)?;
    let folder = path.parent().unwrap_or(&path);
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.as_file().set_permissions(fs::metadata(&path)?.permissions())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    sync_parent(&path)
}
