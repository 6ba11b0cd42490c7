//! Decides whether a user may run a request, and logs refusals.

use super::{
    Permissions,
    log::Refusal,
    selector::{KeyUse, Selector},
};
use crate::session::{
    Access, CommandError, Flags, Outcome, Session, dispatch::Call, observe::Event, table::Spec,
};

/// Where a command comes from.
#[derive(Clone, Copy)]
pub(crate) enum Context {
    TopLevel,
    /// `EXEC` is running it.
    Multi,
    Script,
}

/// Ordered from least to most telling: of several selectors' refusals the last is reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Denial<'a> {
    Command,
    /// With how many keys before it were allowed.
    Key(usize, &'a [u8]),
    Channel(usize, &'a [u8]),
    /// `BY` or `GET`, and its pattern.
    SortOption(&'static str, &'a [u8]),
}

impl Denial<'_> {
    /// Names the key or channel, which the refused client itself is not told.
    pub(crate) fn explain(self, user: &[u8], spec: &Spec) -> String {
        let text = String::from_utf8_lossy;
        let what = match self {
            Self::Command => format!("run the '{}' command", spec.name),
            Self::Key(_, key) | Self::SortOption(_, key) => {
                format!("access the '{}' key", text(key))
            }
            Self::Channel(_, channel) => format!("access the '{}' channel", text(channel)),
        };
        format!("User {} has no permissions to {what}", text(user))
    }
}

impl Permissions {
    pub(crate) fn is_unrestricted(&self) -> bool {
        self.selectors[0].is_unrestricted()
    }

    pub(crate) fn allows_channel(&self, channel: &[u8], is_pattern: bool) -> bool {
        self.selectors.iter().any(|selector| selector.allows_channel(channel, is_pattern))
    }

    /// One selector must allow the whole request.
    pub(crate) fn denial<'a>(&self, spec: &Spec, words: &[&'a [u8]]) -> Option<Denial<'a>> {
        let denials = self.selectors.iter().map(|selector| denial(selector, spec, words));
        denials.reduce(|worst, next| worst.zip(next).map(|(worst, next)| worst.max(next)))?
    }
}

fn denial<'a>(selector: &Selector, spec: &Spec, words: &[&'a [u8]]) -> Option<Denial<'a>> {
    if !spec.row.flags.contains(Flags::NO_AUTH)
        && !selector.allows_command(spec, words.get(1).copied())
    {
        return Some(Denial::Command);
    }
    let mut keys = accesses(spec, words).enumerate();
    if let Some((at, (key, _))) =
        keys.find(|(_, (key, access))| !selector.allows_key(key, uses(*access)))
    {
        return Some(Denial::Key(at, key));
    }
    let (channels, are_patterns) = match spec.name.as_str() {
        "publish" | "spublish" => (&words[1..2], false),
        "subscribe" | "ssubscribe" => (&words[1..], false),
        "psubscribe" => (&words[1..], true),
        // Their patterns can lead to any key.
        "sort" | "sort_ro" if !selector.allows_every_key(KeyUse::READ) => {
            return words[2..].array_windows().find_map(|[word, pattern]| {
                let option = ["BY", "GET"]
                    .into_iter()
                    .find(|it| it.as_bytes().eq_ignore_ascii_case(word))?;
                pattern.contains(&b'*').then_some(Denial::SortOption(option, pattern))
            });
        }
        _ => return None,
    };
    let at = channels.iter().position(|channel| !selector.allows_channel(channel, are_patterns))?;
    Some(Denial::Channel(at, channels[at]))
}

/// Each key of a request with what is done to it, which for a few commands depends on options.
pub(crate) fn accesses<'a>(
    spec: &Spec,
    words: &[&'a [u8]],
) -> impl Iterator<Item = (&'a [u8], Access)> {
    let has = |from: usize, options: &[&str]| {
        let is_option =
            |word: &&[u8]| options.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(word));
        words.iter().skip(from).any(is_option)
    };
    let refined = match spec.name.as_str() {
        "set" if has(3, &["get", "ifeq", "ifne", "ifdeq", "ifdne"]) => Some(Access::ReadUpdate),
        "set" => Some(Access::Overwrite),
        "bitfield" if !has(2, &["set", "incrby"]) => Some(Access::Read),
        _ => None,
    };
    spec.accesses(words).map(move |(key, access)| (key, refined.unwrap_or(access)))
}

fn uses(access: Access) -> KeyUse {
    match access {
        Access::Inspect => KeyUse::empty(),
        Access::Read => KeyUse::READ,
        Access::ReadUpdate | Access::Take => KeyUse::all(),
        Access::Insert | Access::Update | Access::Remove | Access::Overwrite | Access::Delete => {
            KeyUse::WRITE
        }
    }
}

/// Like [`check`], but leaves no trace.
pub(crate) fn permits(session: &Session, call: Call<'_>) -> bool {
    session.authenticated && session.view.permissions.denial(call.spec, call.words).is_none()
}

/// Whether the session's user may run the command. A refusal is logged and counted.
#[inline(always)]
pub(crate) fn check(session: &mut Session, call: Call<'_>, context: Context) -> Outcome {
    session.refresh();
    if session.view.is_unrestricted { Ok(()) } else { check_restricted(session, call, context) }
}

#[inline(never)]
fn check_restricted(session: &mut Session, call: Call<'_>, context: Context) -> Outcome {
    match session.view.permissions.denial(call.spec, call.words) {
        None => Ok(()),
        Some(denial) => {
            if matches!(context, Context::TopLevel) {
                session.trace.latest = Some(call.spec);
            }
            Err(session.reject(Some(call.spec), refuse(session, call.spec, denial, context)))
        }
    }
}

#[cold]
fn refuse(session: &Session, spec: &Spec, denial: Denial<'_>, context: Context) -> CommandError {
    let user = &session.user.name;
    let (event, reason, object, action) = match denial {
        Denial::Command => (
            Event::DeniedCommand,
            "command",
            spec.name.as_bytes(),
            "execute the command or subcommand",
        ),
        Denial::Key(_, key) | Denial::SortOption(_, key) => {
            (Event::DeniedKey, "key", key, "touch the specified keys")
        }
        Denial::Channel(_, channel) => (
            Event::DeniedChannel,
            "channel",
            channel,
            "access one of the channels used as arguments",
        ),
    };
    let brief = match denial {
        Denial::Command => denial.explain(user, spec),
        _ => format!("No permissions to access a {reason}"),
    };
    let (context, message) = match context {
        Context::TopLevel => (
            if session.transaction.is_open() { "multi" } else { "toplevel" },
            format!("NOPERM {brief}"),
        ),
        Context::Script => ("lua", format!("ERR ACL failure in script: {brief}")),
        Context::Multi => (
            "multi",
            format!(
                "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC call. \
                 This command is no longer allowed for the following reason: no permission to {action}"
            ),
        ),
    };
    record(session, event, Refusal { reason, context, object: object.into(), user: user.clone() });
    match denial {
        Denial::SortOption(option, _) => CommandError::err(format!(
            "{option} option of SORT denied due to insufficient ACL permissions."
        )),
        _ => CommandError::coded(message),
    }
}

fn record(session: &Session, event: Event, refusal: Refusal) {
    let shared = &session.shared;
    shared.observed.statistics.count(event, 1);
    let (client, limit) = (session.describe(), shared.config.load().acllog_max_len);
    shared.users.log.lock().add(refusal, client, shared.engine.now(), limit);
}

pub(crate) fn log_in(session: &mut Session, name: &[u8], password: &[u8]) -> Outcome {
    let user =
        session.shared.users.get(name).filter(|user| user.permissions.load().accepts(password));
    let Some(user) = user else {
        let refusal = Refusal {
            reason: "auth",
            context: "toplevel",
            object: b"AUTH".into(),
            user: name.into(),
        };
        record(session, Event::DeniedAuth, refusal);
        return Err(CommandError::coded(
            "WRONGPASS invalid username-password pair or user is disabled.",
        ));
    };
    session.become_user(user, true);
    Ok(())
}
