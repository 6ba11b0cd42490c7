//! Users and what they may do.
//!
//! A selector holds one flag for each command, derived from the table's categories. What a command
//! needs of each key follows from its row's `Access`.

mod check;
mod log;
mod ordered;
pub(crate) mod selector;
mod user;
mod visitor;

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::Acl;
use crate::{
    config,
    config::{Config, PubsubDefault},
};

pub(crate) use check::{Context, accesses, check, log_in, permits};
pub(crate) use user::Permissions;
pub(crate) use visitor::{Refusal, Visitor};

pub(crate) const DEFAULT: &[u8] = b"default";

pub(crate) struct User {
    pub(crate) name: Vec<u8>,
    pub(crate) permissions: ArcSwap<Permissions>,
}

impl User {
    fn new(name: &[u8], permissions: Permissions) -> Arc<Self> {
        Arc::new(Self { name: name.into(), permissions: ArcSwap::from_pointee(permissions) })
    }

    /// For commands that the server itself runs, such as those from a primary.
    pub(crate) fn superuser() -> Arc<Self> {
        Self::new(b"(superuser)", Permissions::all())
    }

    /// Whether new connections are logged in without `AUTH`, if this is the default user.
    pub(crate) fn is_open(&self) -> bool {
        let permissions = self.permissions.load();
        permissions.enabled && permissions.needs_no_password
    }

    pub(crate) fn needs_password(&self) -> bool {
        !self.permissions.load().needs_no_password
    }

    /// Its name and the rules that would make it again.
    pub(crate) fn describe(&self) -> Vec<u8> {
        [b"user", &self.name[..], &self.permissions.load().describe()].join(&b' ')
    }
}

/// After changing a user, call `Shared::touch` so that its sessions notice.
pub(crate) struct Users {
    pub(crate) default: Arc<User>,
    pub(crate) by_name: Mutex<BTreeMap<Vec<u8>, Arc<User>>>,
    pub(crate) log: Mutex<log::Log>,
}

impl Users {
    pub(crate) fn new(config: &Config) -> Result<Self, String> {
        let default = User::new(DEFAULT, Permissions::all());
        let by_name = Mutex::new([(DEFAULT.into(), default.clone())].into());
        let users = Self { default, by_name, log: Mutex::default() };
        let lines = config.users.iter().map(|config::UserLine { words, .. }| {
            (format!("user {}", words[0]), words.iter().map(String::as_bytes).collect())
        });
        users.replace_all(match &config.aclfile {
            Some(file) => read_file(file, config)?,
            None => declare(lines, config)?,
        });
        Ok(users)
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<Arc<User>> {
        self.by_name.lock().get(name).cloned()
    }

    pub(crate) fn require_password(&self, password: Option<&str>) {
        self.default.permissions.rcu(|permissions| with_password(permissions, password));
    }

    /// Applies all of `rules` or none, making the user if need be.
    pub(crate) fn set(&self, name: &[u8], rules: &[&[u8]], config: &Config) -> Result<(), String> {
        check_name(name)?;
        let mut by_name = self.by_name.lock();
        let all_channels = starts_with_all_channels(config);
        match by_name.get(name) {
            Some(user) => {
                user.permissions.store(user.permissions.load().with(rules, all_channels)?.into());
            }
            None => {
                let permissions = Permissions::none(all_channels).with(rules, all_channels)?;
                by_name.insert(name.into(), User::new(name, permissions));
            }
        }
        Ok(())
    }

    /// Users that stay keep their identity, so their clients stay logged in.
    pub(crate) fn replace_all(&self, declared: Declared) {
        let mut by_name = self.by_name.lock();
        let mut before = std::mem::take(&mut *by_name);
        for (name, permissions) in declared {
            let user =
                before.remove(&name).unwrap_or_else(|| User::new(&name, permissions.clone()));
            user.permissions.store(permissions.into());
            by_name.insert(name, user);
        }
        before.values().for_each(|user| retire(user));
    }

    pub(crate) fn remove(&self, name: &[u8]) -> bool {
        self.by_name.lock().remove(name).inspect(|user| retire(user)).is_some()
    }

    /// The users as lines of a configuration or ACL file.
    pub(crate) fn lines(&self) -> Vec<String> {
        let line = |user: &Arc<User>| {
            let description = user.describe();
            description.split(|byte| *byte == b' ').map(config::quote).collect::<Vec<_>>().join(" ")
        };
        self.by_name.lock().values().map(line).collect()
    }
}

/// Until a removed user's clients are disconnected, they can do nothing.
fn retire(user: &User) {
    user.permissions.store(Permissions::none(false).into());
}

fn with_password(permissions: &Permissions, password: Option<&str>) -> Permissions {
    let rule = password.map_or("nopass".into(), |password| format!(">{password}"));
    permissions.with(&["resetpass", &rule], false).expect("any text is a valid password")
}

fn starts_with_all_channels(config: &Config) -> bool {
    config.acl_pubsub_default == PubsubDefault::AllChannels
}

fn check_name(name: &[u8]) -> Result<(), String> {
    if name.is_empty() || name.iter().any(|byte| byte.is_ascii_whitespace() || *byte == 0) {
        return Err("Usernames can't contain spaces or null characters".into());
    }
    Ok(())
}

type Declared = BTreeMap<Vec<u8>, Permissions>;

pub(crate) fn read_file(file: &Path, config: &Config) -> Result<Declared, String> {
    let text = fs::read(file).map_err(|cause| {
        format!("Error loading ACLs, opening file '{}': {cause}", file.display())
    })?;
    // Unlike a configuration file, this one has no quoting: a password may hold any character.
    let lines = config::raw_lines(&text).map(|(number, line)| {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let is_user = words.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case(b"user"));
        (format!("{}:{number}", file.display()), words.filter(|_| is_user).collect())
    });
    declare(lines, config)
}

/// Each line is its place, then a name and rules. A default user that is not declared follows
/// `requirepass`, so that an ACL file never silently removes the password.
fn declare<'a>(
    lines: impl Iterator<Item = (String, Vec<&'a [u8]>)>,
    config: &Config,
) -> Result<Declared, String> {
    let all_channels = starts_with_all_channels(config);
    let mut declared = Declared::new();
    for (place, words) in lines {
        let failed = |reason: String| format!("{place}: {reason}");
        let [name, rules @ ..] = &words[..] else {
            return Err(failed("should start with user keyword followed by the username".into()));
        };
        check_name(name).map_err(failed)?;
        let permissions =
            Permissions::none(all_channels).with(rules, all_channels).map_err(failed)?;
        if declared.insert(name.to_vec(), permissions).is_some() {
            return Err(failed(format!(
                "Duplicate user '{}' found",
                String::from_utf8_lossy(name)
            )));
        }
    }
    let implied = || with_password(&Permissions::all(), config.requirepass.as_deref());
    declared.entry(DEFAULT.into()).or_insert_with(implied);
    Ok(declared)
}

/// Redis's categories for commands that Seawall lacks, so that rules naming them still load.
const EMPTY_CATEGORIES: [&str; 7] =
    ["array", "json", "search", "timeseries", "cms", "topk", "tdigest"];

/// `None` for an unknown name, and no flag for a category without commands.
pub(crate) fn category(name: &[u8]) -> Option<Acl> {
    let name = str::from_utf8(name).ok()?;
    let is_empty = EMPTY_CATEGORIES.iter().any(|known| known.eq_ignore_ascii_case(name));
    Acl::from_name(&name.to_ascii_uppercase()).or(is_empty.then_some(Acl::empty()))
}

pub(crate) fn category_names(categories: Acl) -> Vec<String> {
    categories.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect()
}
