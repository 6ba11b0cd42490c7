//! CLIENT TRACKING and its companions, for clients that keep a cache of their own.

use std::sync::Arc;

use crate::{
    engine::Tx,
    resp::Reply,
    session::{
        Args, Arity,
        Arity::*,
        Command, CommandError, Flags, Outcome, Session,
        push::{
            tracker::TrackingClient,
            tracking::{Mode, Tracking, stop},
        },
        row::SessionHandler,
    },
};

const fn row(name: &'static str, arity: Arity, handler: SessionHandler) -> Command {
    Command::session(name, arity, handler).flags(&[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE])
}

pub(in crate::command) const CACHING: Command = row("caching", Exactly(3), caching).docs(
    "6.0.0",
    "O(1)",
    "<YES|NO>",
    "Says whether the keys of the next command are tracked.",
);
pub(in crate::command) const GETREDIR: Command = row("getredir", Exactly(2), getredir).docs(
    "6.0.0",
    "O(1)",
    "",
    "Returns the id of the client that gets this one's invalidations.",
);
pub(in crate::command) const TRACKING: Command = row("tracking", AtLeast(3), tracking).docs(
    "6.0.0",
    "O(1)",
    "<ON|OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]",
    "Has the client told when keys that it may have cached change.",
);
pub(in crate::command) const TRACKINGINFO: Command = row("trackinginfo", Exactly(2), trackinginfo)
    .docs("6.2.0", "O(1)", "", "Describes this client's tracking.");

/// Every write is compared with every prefix.
const MAX_PREFIXES: usize = 1024;
const MAX_PREFIX_BYTES: usize = 1024;

fn tracking(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let turns_on = args.choice(&[("on", true), ("off", false)]).ok_or(CommandError::Syntax)?;
    let mut tracked = TrackingClient {
        client: session.client.clone(),
        redirect: None,
        is_redirect_broken: false,
        skips_own_changes: false,
        prefixes: Vec::new(),
    };
    let mut modes = Vec::new();
    while !args.is_empty() {
        if let Some(mode) = args.choice(&[
            ("bcast", Mode::Broadcast),
            ("optin", Mode::OptIn),
            ("optout", Mode::OptOut),
        ]) {
            modes.push(mode);
        } else if args.eat("noloop") {
            tracked.skips_own_changes = true;
        } else if args.eat("prefix") {
            tracked.prefixes.push(args.bytes()?.into());
        } else if args.eat("redirect") {
            if tracked.redirect.is_some() {
                return Err(CommandError::err(
                    "A client can only redirect to a single other client",
                ));
            }
            let id = args.int()? as u64;
            let target =
                session.shared.clients.get(id).ok_or(CommandError::err(
                    "The client ID you want redirect to does not exist",
                ))?;
            tracked.redirect = Some((id, Arc::downgrade(&target)));
        } else {
            return Err(CommandError::Syntax);
        }
    }
    if turns_on {
        start(session, tracked, &modes)?
    } else {
        stop(session)
    }
    reply.ok();
    Ok(())
}

fn start(session: &mut Session, mut tracked: TrackingClient, modes: &[Mode]) -> Outcome {
    let mode = modes.first().copied().unwrap_or(Mode::AllReads);
    let is_broadcast = modes.contains(&Mode::Broadcast);
    let cannot_switch = |what| {
        CommandError::err(format!(
            "You can't switch {what} before disabling tracking for this client, and then re-enabling it with a different mode."
        ))
    };
    if !is_broadcast && !tracked.prefixes.is_empty() {
        return Err(CommandError::err("PREFIX option requires BCAST mode to be enabled"));
    }
    if session.tracking.is_some_and(|old| old.is_broadcast() != is_broadcast) {
        return Err(cannot_switch("BCAST mode on/off"));
    }
    if modes.iter().any(|&other| other != mode) {
        return Err(CommandError::err(match is_broadcast {
            true => "OPTIN and OPTOUT are not compatible with BCAST",
            false => "You can't specify both OPTIN mode and OPTOUT mode",
        }));
    }
    if matches!(
        (session.tracking.map(|old| old.mode), mode),
        (Some(Mode::OptIn), Mode::OptOut) | (Some(Mode::OptOut), Mode::OptIn)
    ) {
        return Err(cannot_switch("OPTIN/OPTOUT mode"));
    }
    let (shared, redirect) = (&session.shared, tracked.redirect.as_ref().map_or(0, |(id, _)| *id));
    shared.hub.change_tracker(&shared.engine, |tracker| {
        let existing =
            tracker.tracking_clients.get(&session.client.id).map_or(&[][..], |old| &old.prefixes);
        check_prefixes(&tracked.prefixes, existing)?;
        if is_broadcast
            && tracked.prefixes.is_empty()
            && !existing.iter().any(|prefix| prefix.is_empty())
        {
            tracked.prefixes.push([].into());
        }
        tracker.follow(tracked);
        Outcome::Ok(())
    })?;
    session.tracking = Some(Tracking { mode, is_excepted: false, redirect });
    Ok(())
}

fn check_prefixes(given: &[Box<[u8]>], existing: &[Box<[u8]>]) -> Outcome {
    if given.len() + existing.len() > MAX_PREFIXES
        || given.iter().any(|prefix| prefix.len() > MAX_PREFIX_BYTES)
    {
        return Err(CommandError::err(format!(
            "a client may track at most {MAX_PREFIXES} prefixes, of {MAX_PREFIX_BYTES} bytes each"
        )));
    }
    for (index, prefix) in given.iter().enumerate() {
        for (others, kind) in [(existing, "an existing"), (&given[index + 1..], "another provided")]
        {
            if let Some(other) =
                others.iter().find(|other| other.starts_with(prefix) || prefix.starts_with(other))
            {
                let [prefix, other] = [prefix, other].map(|text| String::from_utf8_lossy(text));
                return Err(CommandError::err(format!(
                    "Prefix '{prefix}' overlaps with {kind} prefix '{other}'. Prefixes for a single client must not overlap."
                )));
            }
        }
    }
    Ok(())
}

fn caching(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let tracking = session.tracking.as_mut().ok_or(CommandError::err(
        "CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
    ))?;
    let choices = [("yes", (Mode::OptIn, "YES", "OPTIN")), ("no", (Mode::OptOut, "NO", "OPTOUT"))];
    let (mode, answer, mode_name) = args.choice(&choices).ok_or(CommandError::Syntax)?;
    if tracking.mode != mode {
        return Err(CommandError::err(format!(
            "CLIENT CACHING {answer} is only valid when tracking is enabled in {mode_name} mode."
        )));
    }
    tracking.is_excepted = true;
    reply.ok();
    Ok(())
}

fn redirect_id(session: &Session) -> i64 {
    session.tracking.map_or(-1, |tracking| tracking.redirect as i64)
}

fn getredir(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.int(redirect_id(session));
    Ok(())
}

fn trackinginfo(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let tracker = session.shared.hub.tracker.lock();
    let tracked = tracker.tracking_clients.get(&session.client.id);
    let mut flags = match session.tracking.map(|tracking| (tracking.mode, tracking.is_excepted)) {
        None => vec!["off"],
        Some((Mode::AllReads, _)) => vec!["on"],
        Some((Mode::Broadcast, _)) => vec!["on", "bcast"],
        Some((Mode::OptIn, false)) => vec!["on", "optin"],
        Some((Mode::OptIn, true)) => vec!["on", "optin", "caching-yes"],
        Some((Mode::OptOut, false)) => vec!["on", "optout"],
        Some((Mode::OptOut, true)) => vec!["on", "optout", "caching-no"],
    };
    flags.extend(tracked.filter(|it| it.skips_own_changes).map(|_| "noloop"));
    flags.extend(tracked.filter(|it| it.is_redirect_broken).map(|_| "broken_redirect"));
    reply.map(3);
    reply.bulk("flags");
    reply.set(flags.len());
    flags.into_iter().for_each(|flag| reply.bulk(flag));
    reply.bulk("redirect");
    reply.int(redirect_id(session));
    reply.bulk("prefixes");
    reply.bulks(tracked.map_or(&[][..], |it| &it.prefixes));
    Ok(())
}
