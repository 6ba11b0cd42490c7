//! Finds the row for a request.

use std::{ops::Deref, sync::OnceLock};

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Access, Acl, Command, CommandError, Family, Flags, Keys, row::Handler};
use crate::{
    engine::{Intent, Wanted},
    keyspace::Need,
};

const MAX_NAME_BYTES: usize = 128;

/// A command or subcommand, with all that follows from its row and its family.
pub(crate) struct Spec {
    /// Its place in [`SPECS`].
    pub(crate) id: usize,
    /// `get`, or `config|get`.
    pub(crate) name: String,
    pub(crate) row: &'static Command,
    pub(crate) group: &'static str,
    pub(crate) acl: Acl,
    /// How many words its name takes.
    pub(crate) depth: usize,
    pub(crate) intent: Intent,
    /// Where its key is in a request of up to so many words, which then has no other.
    only_key: Option<(usize, usize)>,
    /// It reads into a value that lies outside its entry.
    pub(crate) opens_value: bool,
    /// A member that it names is its last word, and not the one after its key. For prefetching.
    pub(crate) ends_in_member: bool,
    /// See [`Aim::goes_further`](crate::value::Aim::goes_further).
    pub(crate) goes_further: bool,
    /// It is expected to take well under a microsecond.
    pub(crate) is_quick: bool,
    /// It touches no key but those that its row declares, so their shards are all that it needs.
    pub(crate) is_confined: bool,
    /// Its reply may be the only place left of what it removes.
    pub(crate) pops: bool,
}

/// Every command, each followed by its subcommands. It is the same for all servers of a process.
pub(crate) static SPECS: Specs = Specs(OnceLock::new());

pub(crate) struct Specs(OnceLock<Vec<Spec>>);

impl Specs {
    pub(crate) fn register(&self, families: &[&Family]) -> &[Spec] {
        self.0.get_or_init(|| {
            let mut specs = Vec::new();
            for family in families {
                for row in family.commands {
                    specs.push(Spec::new(specs.len(), row.name.into(), row, family));
                    for sub in row.subcommands {
                        let name = format!("{}|{}", row.name, sub.name);
                        specs.push(Spec::new(specs.len(), name, sub, family));
                    }
                }
            }
            specs
        })
    }
}

impl Deref for Specs {
    type Target = [Spec];

    fn deref(&self) -> &[Spec] {
        self.0.get().expect("a server registers its commands before anything else")
    }
}

impl Spec {
    fn new(id: usize, name: String, row: &'static Command, family: &Family) -> Self {
        let implied = [
            (Flags::WRITE, Acl::WRITE),
            (Flags::ADMIN, Acl::ADMIN | Acl::DANGEROUS),
            (Flags::PUBSUB, Acl::PUBSUB),
            (Flags::FAST, Acl::FAST),
            (Flags::BLOCKING, Acl::BLOCKING),
        ];
        let implied = implied.into_iter().filter(|(flag, _)| row.flags.contains(*flag));
        let mut acl = row.acl | implied.map(|(_, acl)| acl).collect();
        if !matches!(row.handler, Handler::Container) {
            acl |= family.acl;
        }
        acl.set(Acl::SLOW, !acl.contains(Acl::FAST));
        if row.flags.contains(Flags::READONLY) && !acl.contains(Acl::SCRIPTING) {
            acl |= Acl::READ;
        }
        let intent = match row.flags {
            flags if flags.contains(Flags::DENYOOM) => Intent::Grow,
            flags if flags.contains(Flags::WRITE) => Intent::Write,
            _ => Intent::Read,
        };
        let only_key = match row.keys {
            [Some((Keys::At(at), _)), None, None] => Some((at, usize::MAX)),
            [Some((Keys::From { first, skip_last, .. }, _)), None, None] => {
                Some((first, first + 1 + skip_last))
            }
            _ => None,
        };
        let opens_value =
            row.keys[0].is_some() && !acl.intersects(Acl::STRING | Acl::KEYSPACE | Acl::SCRIPTING);
        let depth = name.split('|').count();
        let is_quick =
            row.flags.contains(Flags::FAST) || matches!(&*name, "set" | "setex" | "psetex" | "del");
        let is_confined = match (row.handler, &*name) {
            (_, "sort" | "sort_ro") => false,
            (_, "debug" | "echo" | "ping" | "publish" | "select" | "spublish" | "time") => true,
            (handler, _) => matches!(handler, Handler::Data(_)) && row.keys[0].is_some(),
        };
        Self {
            id,
            is_confined,
            goes_further: intent != Intent::Read || matches!(&*name, "zrank" | "zrevrank"),
            name,
            is_quick,
            pops: matches!(row.keys, [Some((_, Access::Take)), ..])
                && !acl.contains(Acl::KEYSPACE)
                && row.name != "smove",
            row,
            group: family.group,
            acl,
            depth,
            intent,
            only_key,
            opens_value,
            ends_in_member: intent == Intent::Grow && acl.intersects(Acl::SORTEDSET | Acl::GEO),
        }
    }

    /// By its own name, such as `config|get`, whatever `rename-command` says.
    pub(crate) fn by_full_name(name: &[u8]) -> Option<&'static Self> {
        SPECS.iter().find(|spec| spec.name.as_bytes().eq_ignore_ascii_case(name))
    }

    /// The request's key, if it has exactly one.
    #[inline(always)]
    pub(crate) fn only_key<'a>(&self, words: &[&'a [u8]]) -> Option<&'a [u8]> {
        let (at, _) = self.only_key.filter(|(_, most_words)| words.len() <= *most_words)?;
        words.get(at).copied()
    }

    pub(crate) fn runs_script(&self) -> bool {
        self.depth == 1 && self.acl.contains(Acl::SCRIPTING)
    }

    pub(crate) fn subcommands(&self) -> &'static [Self] {
        &SPECS[self.id + 1..][..self.row.subcommands.len()]
    }

    /// Goes down to the subcommand, if any, and checks the arity.
    #[inline(always)]
    pub(crate) fn resolve(&'static self, words: &[&[u8]]) -> Result<&'static Self, CommandError> {
        let spec = match words {
            [_, name, ..] if !self.row.subcommands.is_empty() => self.subcommand(name)?,
            _ => self,
        };
        if spec.row.arity.allows(words.len()) {
            Ok(spec)
        } else {
            Err(CommandError::Arity(&spec.name))
        }
    }

    pub(crate) fn subcommand(&self, name: &[u8]) -> Result<&'static Self, CommandError> {
        let named = |sub: &&Self| sub.row.name.as_bytes().eq_ignore_ascii_case(name);
        self.subcommands().iter().find(named).ok_or_else(|| {
            let (name, parent) = (shown(name, 128), self.name.to_uppercase());
            CommandError::err(format!("unknown subcommand '{name}'. Try {parent} HELP."))
        })
    }

    /// The keys of a request to which it may add data.
    pub(crate) fn growing_keys<'a>(&self, words: &[&'a [u8]]) -> impl Iterator<Item = &'a [u8]> {
        use Access::{Insert, Overwrite, ReadUpdate, Update};
        let grows = self.intent == Intent::Grow;
        let accesses = self.accesses(words).take(if grows { usize::MAX } else { 0 });
        let growing =
            accesses.filter(|(_, it)| matches!(it, Insert | Update | ReadUpdate | Overwrite));
        growing.map(|(key, _)| key)
    }

    /// Each key of a request, with how much of it to have in memory beforehand.
    pub(crate) fn wanted<'a>(&self, words: &[&'a [u8]]) -> SmallVec<[Wanted<'a>; 8]> {
        let is_summary = self.row.flags.contains(Flags::SUMMARY);
        let need = |access| match is_summary || matches!(access, Access::Overwrite | Access::Delete)
        {
            true => Need::Summary,
            false => Need::Value,
        };
        self.accesses(words).map(|(key, access)| (key, need(access))).collect()
    }

    /// Each key of a request, with what the command does to it.
    pub(crate) fn accesses<'a>(
        &self,
        words: &[&'a [u8]],
    ) -> impl Iterator<Item = (&'a [u8], Access)> {
        self.row.keys.iter().flatten().flat_map(move |&(keys, access)| {
            let mut positions = Default::default();
            keys.positions(words, &mut positions);
            positions.into_iter().filter_map(move |at| Some((*words.get(at)?, access)))
        })
    }
}

/// Whether this is a command of Redis or Valkey that Seawall lacks. Files that restrict one must
/// still load. `name` is in lower case.
pub(crate) fn is_only_in_redis(name: &[u8]) -> bool {
    const NAMES: &str = "cluster|* commandlog commandlog|* module|* pfdebug \
                         pfselftest restore-asking sentinel sentinel|* trimslots";
    NAMES.split(' ').any(|pattern| crate::base::glob::matches(pattern.as_bytes(), name))
}

/// At most `bytes` of a client's word, for an error message.
fn shown(word: &[u8], bytes: usize) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&word[..word.len().min(bytes)])
}

/// The commands by the names that one server knows them under, in the two cases that clients send.
pub(crate) struct Table(HashMap<Box<[u8]>, &'static Spec>);

impl Table {
    pub(crate) fn new() -> Self {
        let mut table = Self(HashMap::new());
        SPECS
            .iter()
            .filter(|spec| spec.depth == 1)
            .for_each(|spec| _ = table.add(&spec.name, spec));
        table
    }

    /// Says whether the name was free.
    fn add(&mut self, name: &str, spec: &'static Spec) -> bool {
        let was_free = self.0.insert(name.as_bytes().into(), spec).is_none();
        self.0.insert(name.to_ascii_uppercase().as_bytes().into(), spec);
        was_free
    }

    /// Takes names in lower case. An empty `to` removes the command.
    pub(crate) fn rename(&mut self, from: &str, to: &str) -> Result<(), &'static str> {
        let Some(spec) = self.0.remove(from.as_bytes()) else {
            return if is_only_in_redis(from.as_bytes()) { Ok(()) } else { Err("no such command") };
        };
        self.0.remove(from.to_ascii_uppercase().as_bytes());
        if to.len() > MAX_NAME_BYTES {
            return Err("the new name is longer than 128 bytes");
        } else if !to.is_empty() && !self.add(to, spec) {
            return Err("the new name is taken");
        }
        Ok(())
    }

    /// The commands that go by their own names.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &'static Spec> {
        SPECS
            .iter()
            .filter(|spec| self.0.get(spec.name.as_bytes()).is_some_and(|it| it.id == spec.id))
    }

    #[inline(never)]
    pub(crate) fn named(&self, name: &[u8]) -> Option<&'static Spec> {
        let in_any_case =
            || self.0.get(&*name.get(..name.len().min(MAX_NAME_BYTES + 1))?.to_ascii_lowercase());
        self.0.get(name).or_else(in_any_case).copied()
    }

    /// The row for a request of at least one word, whose arity it checks.
    pub(crate) fn find(&self, words: &[&[u8]]) -> Result<&'static Spec, CommandError> {
        self.named(words[0]).ok_or_else(|| unknown(words))?.resolve(words)
    }
}

#[cold]
fn unknown(words: &[&[u8]]) -> CommandError {
    let mut message = format!("unknown command '{}'", shown(words[0], 128));
    let mut arguments = String::new();
    for word in &words[1..] {
        let Some(room @ 1..) = 128usize.checked_sub(arguments.len()) else { break };
        arguments += &format!("'{}' ", shown(word, room));
    }
    if words.len() > 1 {
        message += &format!(", with args beginning with: {arguments}");
    }
    CommandError::err(message)
}
