//! A command's row: the only statement of its arity, keys, flags, categories and docs.

use smallvec::SmallVec;

use super::{Args, Outcome, Session};
use crate::{base::number::parse_int, engine::Tx, resp::Reply};

/// Commands that Redis lists under one group.
pub(crate) struct Family {
    pub(crate) group: &'static str,
    pub(crate) acl: Acl,
    pub(crate) commands: &'static [Command],
}

impl Family {
    pub(crate) const fn new(group: &'static str, acl: Acl, commands: &'static [Command]) -> Self {
        Self { group, acl, commands }
    }
}

/// How many words a request has, counting the command's name and any subcommand's.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arity {
    Exactly(usize),
    AtLeast(usize),
}

impl Arity {
    #[inline]
    pub(crate) fn allows(self, words: usize) -> bool {
        match self {
            Self::Exactly(exactly) => words == exactly,
            Self::AtLeast(least) => words >= least,
        }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u32 {
        const WRITE = 1;
        const READONLY = 1 << 1;
        /// May add data, and so is refused when there is no room.
        const DENYOOM = 1 << 2;
        const ADMIN = 1 << 3;
        const PUBSUB = 1 << 4;
        const NOSCRIPT = 1 << 5;
        const BLOCKING = 1 << 6;
        const LOADING = 1 << 7;
        const STALE = 1 << 8;
        const SKIP_MONITOR = 1 << 9;
        const SKIP_SLOWLOG = 1 << 10;
        const FAST = 1 << 11;
        const NO_AUTH = 1 << 12;
        const NO_MANDATORY_KEYS = 1 << 13;
        const NO_MULTI = 1 << 14;
        const ALLOW_BUSY = 1 << 15;
        /// Not a write in itself, but may have effects that replicas must hear of.
        const MAY_REPLICATE = 1 << 24;
        /// Runs at once even after MULTI.
        const NOT_QUEUED = 1 << 25;
        /// Answers with pushes, which CLIENT REPLY does not silence.
        const PUSHES = 1 << 26;
        /// As a rule it needs no value of its keys, so those on disk are not fetched ahead.
        const SUMMARY = 1 << 27;
    }

    /// Categories beyond those that follow from the flags.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Acl: u32 {
        const KEYSPACE = 1;
        const READ = 1 << 1;
        const WRITE = 1 << 2;
        const SET = 1 << 3;
        const SORTEDSET = 1 << 4;
        const LIST = 1 << 5;
        const HASH = 1 << 6;
        const STRING = 1 << 7;
        const BITMAP = 1 << 8;
        const HYPERLOGLOG = 1 << 9;
        const GEO = 1 << 10;
        const STREAM = 1 << 11;
        const PUBSUB = 1 << 12;
        const ADMIN = 1 << 13;
        const FAST = 1 << 14;
        const SLOW = 1 << 15;
        const BLOCKING = 1 << 16;
        const DANGEROUS = 1 << 17;
        const CONNECTION = 1 << 18;
        const TRANSACTION = 1 << 19;
        const SCRIPTING = 1 << 20;
        const BLOOM = 1 << 21;
        const CUCKOO = 1 << 22;
        const JSON = 1 << 23;
    }
}

/// Where keys are among a request's words. The command's name is word 0.
#[derive(Clone, Copy)]
pub(crate) enum Keys {
    At(usize),
    /// Every `step`th word from `first` on, leaving out the last `skip_last` words.
    From {
        first: usize,
        step: usize,
        skip_last: usize,
    },
    /// The word `at` says how many keys follow it, one in every `step` words.
    Counted {
        at: usize,
        step: usize,
    },
    /// Appends their positions. It must accept any words; the handler reports what is wrong.
    Find(fn(&[&[u8]], &mut Positions)),
}

pub(crate) type Positions = SmallVec<[usize; 8]>;

impl Keys {
    /// Every argument but the last.
    pub(crate) const BEFORE_TIMEOUT: Self = Self::From { first: 1, step: 1, skip_last: 1 };

    /// Every word from `first` on.
    pub(crate) const fn all_from(first: usize) -> Self {
        Self::From { first, step: 1, skip_last: 0 }
    }

    pub(crate) fn positions(self, words: &[&[u8]], out: &mut Positions) {
        match self {
            Self::At(at) => out.extend((at < words.len()).then_some(at)),
            Self::From { first, step, skip_last } => {
                out.extend((first..words.len().saturating_sub(skip_last)).step_by(step));
            }
            Self::Counted { at, step } => {
                let count = words.get(at).and_then(|count| parse_int(count)?.try_into().ok());
                out.extend((at + 1..words.len()).step_by(step).take(count.unwrap_or(0)));
            }
            Self::Find(find) => find(words, out),
        }
    }
}

/// What a command does with a key, in the terms of Redis's key specifications and ACLs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Looks only at its existence, type or size (`RO`).
    Inspect,
    /// Returns its data (`RO access`).
    Read,
    /// Adds to its data (`RW insert`).
    Insert,
    /// Changes its data without returning any (`RW update`).
    Update,
    /// Removes some of its data without returning any (`RW delete`).
    Remove,
    /// Changes and returns its data (`RW access update`).
    ReadUpdate,
    /// Removes and returns its data (`RW access delete`).
    Take,
    /// Replaces it whole (`OW update`).
    Overwrite,
    /// Deletes it (`RM delete`).
    Delete,
}

pub(crate) type DataHandler = fn(&mut Tx<'_>, Args<'_>, &mut Reply) -> Outcome;
pub(crate) type SessionHandler = fn(&mut Session, &mut Tx<'_>, Args<'_>, &mut Reply) -> Outcome;

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    /// Works on keys alone. The row's keys are locked.
    Data(DataHandler),
    /// Also sees the connection and the server. No key is locked until it calls `tx.begin`.
    Session(SessionHandler),
    /// Only its subcommands do anything.
    Container,
}

#[derive(Clone, Copy)]
pub(crate) struct Docs {
    pub(crate) since: &'static str,
    pub(crate) complexity: &'static str,
    /// The arguments, as redis.io writes them.
    pub(crate) syntax: &'static str,
    pub(crate) summary: &'static str,
}

#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) name: &'static str,
    pub(crate) arity: Arity,
    pub(crate) handler: Handler,
    pub(crate) keys: [Option<(Keys, Access)>; 3],
    pub(crate) flags: Flags,
    pub(crate) acl: Acl,
    pub(crate) docs: Docs,
    pub(crate) subcommands: &'static [Command],
}

impl Command {
    pub(crate) const fn new(name: &'static str, arity: Arity, handler: DataHandler) -> Self {
        Self::with(name, arity, Handler::Data(handler))
    }

    pub(crate) const fn session(name: &'static str, arity: Arity, handler: SessionHandler) -> Self {
        Self::with(name, arity, Handler::Session(handler))
    }

    pub(crate) const fn container(name: &'static str, subcommands: &'static [Self]) -> Self {
        Self::with(name, Arity::AtLeast(2), Handler::Container).subcommands(subcommands)
    }

    const fn with(name: &'static str, arity: Arity, handler: Handler) -> Self {
        let docs = Docs { since: "", complexity: "", syntax: "", summary: "" };
        let (flags, acl) = (Flags::empty(), Acl::empty());
        Self { name, arity, handler, keys: [None; 3], flags, acl, docs, subcommands: &[] }
    }

    pub(crate) const fn subcommands(mut self, subcommands: &'static [Self]) -> Self {
        self.subcommands = subcommands;
        self
    }

    /// Adds one of up to three groups of keys.
    pub(crate) const fn keys(mut self, keys: Keys, access: Access) -> Self {
        let mut free = 0;
        while self.keys[free].is_some() {
            free += 1;
        }
        self.keys[free] = Some((keys, access));
        self
    }

    /// The first argument is a key.
    pub(crate) const fn key(self, access: Access) -> Self {
        self.keys(Keys::At(1), access)
    }

    pub(crate) const fn flags(mut self, flags: &[Flags]) -> Self {
        let mut rest = flags;
        while let [flag, others @ ..] = rest {
            self.flags = self.flags.union(*flag);
            rest = others;
        }
        self
    }

    pub(crate) const fn reads(self) -> Self {
        self.flags(&[Flags::READONLY])
    }

    /// Writes without adding data.
    pub(crate) const fn writes(self) -> Self {
        self.flags(&[Flags::WRITE])
    }

    /// Writes, and may add data.
    pub(crate) const fn grows(self) -> Self {
        self.flags(&[Flags::WRITE, Flags::DENYOOM])
    }

    pub(crate) const fn needs_no_value(self) -> Self {
        self.flags(&[Flags::SUMMARY])
    }

    pub(crate) const fn fast(self) -> Self {
        self.flags(&[Flags::FAST])
    }

    pub(crate) const fn acl(mut self, acl: Acl) -> Self {
        self.acl = self.acl.union(acl);
        self
    }

    pub(crate) const fn docs(
        mut self,
        since: &'static str,
        complexity: &'static str,
        syntax: &'static str,
        summary: &'static str,
    ) -> Self {
        self.docs = Docs { since, complexity, syntax, summary };
        self
    }

    /// The keys among `words`.
    pub(crate) fn keys_in<'a>(&self, words: &[&'a [u8]]) -> SmallVec<[&'a [u8]; 8]> {
        let mut positions = Positions::new();
        self.keys.iter().flatten().for_each(|(keys, _)| keys.positions(words, &mut positions));
        positions.into_iter().filter_map(|at| words.get(at).copied()).collect()
    }
}
