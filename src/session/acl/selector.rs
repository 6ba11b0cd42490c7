//! One set of permissions: commands, keys and channels. A user has one or more.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::{IndexMap, IndexSet};

use super::{category, ordered::Ordered, user::RuleError};
use crate::{
    base::glob,
    session::{
        SPECS,
        table::{Spec, is_only_in_redis},
    },
};

bitflags::bitflags! {
    /// What is done, or may be done, with a key's value.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) struct KeyUse: u8 {
        const READ = 1;
        const WRITE = 2;
    }
}

#[derive(Clone)]
pub(crate) struct Selector {
    /// By command id.
    allowed: Vec<bool>,
    /// Commands that are allowed only with a certain first argument, such as `+select|0`, by id.
    first_arguments: BTreeMap<usize, BTreeSet<Vec<u8>>>,
    /// Whether `+@all` or `-@all` came last, and then the sign of each subject named since.
    starts_with_all: bool,
    command_rules: Ordered<u8>,
    keys: IndexMap<Vec<u8>, KeyUse>,
    channels: IndexSet<Vec<u8>>,
}

impl Selector {
    pub(crate) fn new(all_channels: bool) -> Self {
        Self {
            allowed: vec![false; SPECS.len()],
            first_arguments: BTreeMap::new(),
            starts_with_all: false,
            command_rules: Ordered::default(),
            keys: IndexMap::new(),
            channels: all_channels.then(|| b"*".into()).into_iter().collect(),
        }
    }

    pub(crate) fn apply(&mut self, rule: &[u8]) -> Result<(), RuleError> {
        match (&rule.to_ascii_lowercase()[..], rule) {
            (b"allkeys" | b"~*", _) => self.keys = [(b"*".into(), KeyUse::all())].into(),
            (b"resetkeys", _) => self.keys.clear(),
            (b"allchannels" | b"&*", _) => self.channels = [b"*".into()].into(),
            (b"resetchannels", _) => self.channels.clear(),
            (b"allcommands" | b"+@all", _) => self.reset_commands(true),
            (b"nocommands" | b"-@all", _) => self.reset_commands(false),
            (_, [b'~', pattern @ ..]) => self.add_keys(KeyUse::all(), pattern)?,
            (_, [b'%', rest @ ..]) => {
                let (letters, pattern) = split_at_byte(rest, b'~').ok_or(RuleError::Syntax)?;
                let uses = letters.iter().map(|letter| match letter.to_ascii_uppercase() {
                    b'R' => Some(KeyUse::READ),
                    b'W' => Some(KeyUse::WRITE),
                    _ => None,
                });
                let uses = uses.collect::<Option<KeyUse>>().filter(|uses| !uses.is_empty());
                self.add_keys(uses.ok_or(RuleError::Syntax)?, pattern)?;
            }
            (_, [b'&', pattern @ ..]) => {
                if self.has_all_channels() {
                    return Err(RuleError::AfterAllChannels);
                }
                self.channels.insert(one_word(pattern)?.into());
            }
            (rule @ [b'+' | b'-', ..], _) => self.change_commands(rule)?,
            _ => return Err(RuleError::Syntax),
        }
        Ok(())
    }

    fn add_keys(&mut self, uses: KeyUse, pattern: &[u8]) -> Result<(), RuleError> {
        if self.has_all_keys() {
            return Err(RuleError::AfterAllKeys);
        }
        *self.keys.entry(one_word(pattern)?.into()).or_insert(uses) |= uses;
        // Otherwise the description would hold patterns after `~*`, and not load again.
        if self.has_all_keys() {
            self.keys.retain(|known, _| known == b"*");
        }
        Ok(())
    }

    fn reset_commands(&mut self, allow: bool) {
        self.allowed.fill(allow);
        self.first_arguments.clear();
        (self.starts_with_all, self.command_rules) = (allow, Ordered::default());
    }

    fn change_commands(&mut self, rule: &[u8]) -> Result<(), RuleError> {
        let (allow, subject) = (rule[0] == b'+', one_word(&rule[1..])?);
        if let Some(name) = subject.strip_prefix(b"@") {
            let category = category(name).ok_or(RuleError::UnknownCommand)?;
            let members = SPECS.iter().filter(|command| command.acl.intersects(category));
            members.for_each(|command| self.set_allowed(command, allow));
        } else if let Some(command) = Spec::by_full_name(subject) {
            self.set_allowed(command, allow);
            command.subcommands().iter().for_each(|subcommand| self.set_allowed(subcommand, allow));
        } else if !is_only_in_redis(subject) {
            let (name, first) = split_at_byte(subject, b'|').ok_or(RuleError::UnknownCommand)?;
            let command = Spec::by_full_name(name).ok_or(RuleError::UnknownCommand)?;
            if !command.subcommands().is_empty() && allow && first.contains(&b'|') {
                return Err(RuleError::FirstArgumentOfSubcommand);
            } else if !command.subcommands().is_empty() || !allow || first.contains(&b'|') {
                return Err(RuleError::UnknownCommand);
            } else if first.is_empty() {
                return Err(RuleError::Syntax);
            }
            self.first_arguments.entry(command.id).or_default().insert(first.into());
        }
        // This rule overrides every earlier one about the same subject or its subcommands.
        self.command_rules.remove(subject);
        self.command_rules.remove_starting_with(&[subject, b"|"].concat());
        self.command_rules.add(subject.into(), rule[0]);
        Ok(())
    }

    fn set_allowed(&mut self, command: &Spec, allow: bool) {
        self.allowed[command.id] = allow;
        self.first_arguments.remove(&command.id);
    }

    fn has_all_keys(&self) -> bool {
        self.allows_every_key(KeyUse::all())
    }

    fn has_all_channels(&self) -> bool {
        self.channels.len() == 1 && self.channels[0] == b"*"
    }

    pub(crate) fn is_unrestricted(&self) -> bool {
        self.has_all_keys() && self.has_all_channels() && !self.allowed.contains(&false)
    }

    pub(crate) fn allows_command(&self, command: &Spec, first: Option<&[u8]>) -> bool {
        self.allowed[command.id]
            || self
                .first_arguments
                .get(&command.id)
                .zip(first)
                .is_some_and(|(allowed, first)| allowed.contains(&first.to_ascii_lowercase()))
    }

    pub(crate) fn allows_key(&self, key: &[u8], needed: KeyUse) -> bool {
        (self.keys.iter())
            .any(|(pattern, uses)| uses.contains(needed) && glob::matches(pattern, key))
    }

    pub(crate) fn allows_every_key(&self, needed: KeyUse) -> bool {
        self.keys.get(&b"*"[..]).is_some_and(|uses| uses.contains(needed))
    }

    /// A pattern subscription must be one of the allowed patterns, letter for letter.
    pub(crate) fn allows_channel(&self, channel: &[u8], is_pattern: bool) -> bool {
        self.has_all_channels()
            || (self.channels.iter()).any(|allowed| {
                if is_pattern { allowed == channel } else { glob::matches(allowed, channel) }
            })
    }

    pub(crate) fn command_rules(&self) -> Vec<u8> {
        let mut rules = if self.starts_with_all { b"+@all" } else { b"-@all" }.to_vec();
        for (subject, sign) in self.command_rules.in_order() {
            rules.extend([b' ', *sign].iter().chain(subject));
        }
        rules
    }

    pub(crate) fn key_rules(&self) -> Vec<u8> {
        let rules = self.keys.iter().map(|(pattern, uses)| {
            let prefix: &[u8] = match *uses {
                KeyUse::READ => b"%R~",
                KeyUse::WRITE => b"%W~",
                _ => b"~",
            };
            [prefix, pattern].concat()
        });
        rules.collect::<Vec<_>>().join(&b' ')
    }

    pub(crate) fn channel_rules(&self) -> Vec<u8> {
        let rules = self.channels.iter().map(|pattern| [b"&", &pattern[..]].concat());
        rules.collect::<Vec<_>>().join(&b' ')
    }

    /// Rules that would make this selector again.
    pub(crate) fn describe(&self) -> Vec<u8> {
        let reset = if self.has_all_channels() { Vec::new() } else { b"resetchannels".into() };
        let mut parts = vec![self.key_rules(), reset, self.channel_rules(), self.command_rules()];
        parts.retain(|part| !part.is_empty());
        parts.join(&b' ')
    }
}

fn split_at_byte(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(separator, text).map(|at| (&text[..at], &text[at + 1..]))
}

fn one_word(text: &[u8]) -> Result<&[u8], RuleError> {
    let breaks_word = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0;
    if text.iter().any(breaks_word) { Err(RuleError::Syntax) } else { Ok(text) }
}
