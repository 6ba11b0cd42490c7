//! `CONFIG REWRITE`: makes the file say what the running server does, touching few lines.
//!
//! The file must go on starting Redis or Valkey, if it did. So whatever they might refuse goes into
//! a [marked](MARK) line at the end, which they take for a comment.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Write},
    path::Path,
};

use super::{
    ClusterMode, Config, MaxmemoryPolicy, Row, Setting, ShutdownFlag, Traits, UserLine,
    arguments::split,
    load::{MARK, Place, lines, with_endings},
};
use crate::base::{Error, sync_parent};

/// The ACL categories that every Redis since 7.0 and every Valkey has.
const COMMON_CATEGORIES: &str = "all keyspace read write set sortedset list hash string bitmap hyperloglog geo \
    stream pubsub admin fast slow blocking dangerous connection transaction scripting";

/// What a directive is to become.
#[derive(Default)]
struct Change {
    /// In place of its plain lines. `None` leaves them as they are.
    plain: Option<Vec<String>>,
    /// In place of its marked lines.
    marked: Vec<String>,
}

/// A line of the file that holds a directive.
struct Found {
    /// The directive's usual name.
    name: String,
    spelling: String,
    is_marked: bool,
}

/// Gives the `user` lines that describe the users of a configuration.
pub(crate) type DescribeUsers<'a> = &'a dyn Fn(&Config) -> Result<Vec<String>, String>;

impl Config {
    /// `users` are the `user` lines that describe the users in force.
    pub(crate) fn rewrite(&self, users: &[String], describe: DescribeUsers) -> Result<(), Error> {
        let file = (self.file.as_ref())
            .ok_or_else(|| Error::config("The server is running without a config file"))?;
        let failed = |cause| Error::io("Rewriting config file", cause);
        let text = fs::read(file).map_err(failed)?;
        let (saved, found) = (Self::from_text(&text, file)?, directives_in(&text));
        let has_include = found.values().any(|it| it.name == "include");

        let mut changes = BTreeMap::new();
        // In a cluster the map says whom a node follows.
        let is_own =
            |it: &Setting| it.name() != "replicaof" || self.cluster_enabled != ClusterMode::Yes;
        for setting in
            Setting::all().filter(|it| is_own(it) && self.stated(*it) != saved.stated(*it))
        {
            let plain = found.values().find(|it| it.name == setting.name() && !it.is_marked);
            let name = plain.map_or(setting.name(), |it| &it.spelling);
            // Redis knows what the file has already, or never started from it.
            let is_plain =
                self.is_portable(setting) && (plain.is_some() || !setting.is(Traits::OWN));
            let values = self.values_to_write(setting, has_include || !is_plain);
            let lines = values.iter().map(|values| format!("{name} {values}")).collect();
            let change = match is_plain {
                true => Change { plain: Some(lines), marked: Vec::new() },
                false => Change { plain: None, marked: lines },
            };
            changes.insert(setting.name(), change);
        }
        if self.aclfile.is_none() {
            changes.insert("user", self.users_change(&saved, users, describe)?);
        }
        let edited = edit(&text, &found, changes);
        describe(&Self::from_text(&edited, file)?).map_err(Error::config)?;
        replace_file(file, &edited).map_err(failed)
    }

    /// The value as the configuration gives it, where `CONFIG GET` shows what follows from it.
    fn stated(&self, setting: Setting) -> Option<String> {
        match setting.0 {
            _ if setting.name() == "save" && !self.has_save_line => None,
            Row::Active(directive) => Some((directive.show)(self)),
            Row::Inert(_) => Some(self.get(setting)),
        }
    }

    /// Whether Redis and Valkey take the value. We do not know the bounds of their own tuning.
    fn is_portable(&self, setting: Setting) -> bool {
        let are_common = |flags: &[ShutdownFlag]| {
            let has = |flag| flags.contains(&flag);
            !flags.is_empty()
                && flags.iter().all(|flag| *flag <= ShutdownFlag::Force)
                && !(has(ShutdownFlag::Save) && has(ShutdownFlag::NoSave))
        };
        match setting.name() {
            "maxmemory-policy" => !matches!(
                self.maxmemory_policy,
                MaxmemoryPolicy::AllkeysLrm | MaxmemoryPolicy::VolatileLrm
            ),
            "min-replicas-to-write" => i32::try_from(self.min_replicas_to_write).is_ok(),
            "notify-keyspace-events" => !self.get(setting).contains(|it| "aocSTIV".contains(it)),
            "save" => self.save.iter().all(|point| point.seconds > 0),
            "shutdown-on-sigint" => are_common(&self.shutdown_on_sigint),
            "shutdown-on-sigterm" => are_common(&self.shutdown_on_sigterm),
            _ => matches!(setting.0, Row::Active(_)),
        }
    }

    /// What follows the name in each line. With `must_cancel`, other lines of it may come before.
    fn values_to_write(&self, setting: Setting, must_cancel: bool) -> Vec<String> {
        let value = self.stated(setting).unwrap_or_default();
        let words: Vec<_> = value.split_whitespace().map(|word| quote(word.as_bytes())).collect();
        let groups = |size| words.chunks(size).map(|group| group.join(" "));
        match setting.name() {
            "save" if !self.has_save_line => Vec::new(),
            "save" => {
                let cancel = (must_cancel || words.is_empty()).then(|| quote(b""));
                cancel.into_iter().chain(groups(2)).collect()
            }
            "client-output-buffer-limit" => groups(4).collect(),
            "replicaof" if words.is_empty() => Vec::from_iter(must_cancel.then(|| "no one".into())),
            _ if setting.has_words() && !words.is_empty() => vec![words.join(" ")],
            _ => vec![quote(value.as_bytes())],
        }
    }

    /// Redis refuses a user that is declared twice, so one that an included file or the command line
    /// declares can change only by a marked line. A user that follows from the rest gets no line,
    /// which would override later edits of that file or of `requirepass`.
    fn users_change(
        &self,
        saved: &Self,
        users: &[String],
        describe: DescribeUsers,
    ) -> Result<Change, Error> {
        let declared = |config: &Self, place| -> Vec<UserLine> {
            config.users.iter().filter(|user| user.place == place).cloned().collect()
        };
        let included = Self { users: saved.included_users.clone(), ..self.clone() };
        let implied: BTreeSet<_> =
            describe(&included).map_err(Error::config)?.into_iter().collect();
        let names = |lines: &[UserLine]| lines.iter().map(|it| it.words[0].clone()).collect();
        let mut gone: BTreeSet<String> = names(&included.users);
        let optional: BTreeSet<String> = names(&declared(self, Place::CommandLine));

        let (mut plain, mut marked) = (Vec::new(), Vec::new());
        for line in users {
            let words = split(line.as_bytes()).map_err(Error::config)?;
            let is_elsewhere = gone.remove(&words[1]) || optional.contains(&words[1]);
            if implied.contains(line) {
                continue;
            }
            let common = without_own_rules(line);
            if is_elsewhere || common != *line {
                marked.push(line.clone());
            }
            plain.extend((!is_elsewhere).then_some(common));
        }
        marked.extend(gone.iter().map(|name| format!("deluser {}", quote(name.as_bytes()))));
        Ok(Change { plain: Some(plain), marked })
    }
}

/// A `user` line less its rules on commands and categories that only modules give Redis.
fn without_own_rules(line: &str) -> String {
    let mut common = String::new();
    for (at, word) in line.split(' ').enumerate() {
        let subject = word.strip_prefix(['+', '-']).filter(|_| at > 1).unwrap_or_default();
        let subject = subject.trim_end_matches(')');
        let is_own = match subject.strip_prefix('@') {
            Some(category) => !COMMON_CATEGORIES.split(' ').any(|known| known == category),
            None => subject.split('|').next().is_some_and(|name| name.contains('.')),
        };
        match is_own {
            true => common += &word[1 + subject.len()..],
            false => common.extend([if at > 0 { " " } else { "" }, word]),
        }
    }
    common
}

/// A word as a configuration file must spell it.
pub(crate) fn quote(word: &[u8]) -> String {
    let escaped = word.escape_ascii().to_string();
    let is_plain = !word.is_empty() && escaped.len() == word.len() && !word.contains(&b' ');
    if is_plain { escaped } else { format!("\"{escaped}\"") }
}

/// By line number.
fn directives_in(text: &[u8]) -> BTreeMap<usize, Found> {
    let found = lines(text).filter_map(|line| {
        let spelling = line.words.ok()?.first()?.to_ascii_lowercase();
        let name = match Setting::find(spelling.as_bytes()) {
            Some(setting) => setting.name(),
            None if spelling == "deluser" => "user",
            None => &spelling,
        };
        Some((line.number, Found { name: name.into(), spelling, is_marked: line.is_marked }))
    });
    found.collect()
}

/// Puts the plain lines of each change in place of the first of its directive, or else at the end.
fn edit(text: &[u8], found: &BTreeMap<usize, Found>, changes: BTreeMap<&str, Change>) -> Vec<u8> {
    // A line above an `include` could be overridden by it.
    let last_include = found.iter().rfind(|(_, it)| it.name == "include").map_or(0, |(at, _)| *at);
    let newline = if text.ends_with(b"\r\n") { "\r\n" } else { "\n" };
    let finish = |mark: &str, lines: &[String]| {
        lines.iter().flat_map(|line| [mark, line, newline]).collect::<String>().into_bytes()
    };
    let mut unwritten: BTreeMap<_, _> =
        changes.iter().filter_map(|(name, change)| Some((*name, change.plain.as_ref()?))).collect();

    let mut edited = Vec::new();
    for (number, line) in (1..).zip(with_endings(text)) {
        let change = found.get(&number).and_then(|it| Some((it, changes.get(&*it.name)?)));
        match change {
            Some((found, _)) if found.is_marked => {}
            None | Some((_, Change { plain: None, .. })) => edited.extend_from_slice(line),
            // The path of an `include` starts from the `dir` above it.
            Some((found, _)) if number < last_include && found.name == "dir" => edited.extend(line),
            Some(_) if number < last_include => {}
            Some((found, _)) => {
                let lines = unwritten.remove(&*found.name);
                edited.extend(lines.into_iter().flat_map(|lines| finish("", lines)));
            }
        }
    }
    if edited.last().is_some_and(|byte| *byte != b'\n') {
        edited.extend_from_slice(newline.as_bytes());
    }
    edited.extend(unwritten.into_values().flat_map(|lines| finish("", lines)));
    // Users are written anew each time, so they come last, where a second rewrite leaves them.
    let users_last = changes.iter().filter(|(name, _)| **name != "user").map(|(_, change)| change);
    let users_last = users_last.chain(changes.get("user"));
    edited.extend(users_last.flat_map(|change| finish(MARK, &change.marked)));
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
