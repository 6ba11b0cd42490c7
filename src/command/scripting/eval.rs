//! EVAL, EVALSHA and SCRIPT.

use super::{is_flush_mode, memory_limit, run::Run};
use crate::{
    engine::Tx,
    resp::Reply,
    script::{Retention, ScriptCache, Sha},
    session::{Args, CommandError, Event, Outcome, Session, scripting::busy::Kind},
};

fn no_script() -> CommandError {
    CommandError::coded("NOSCRIPT No matching script. Please use EVAL.")
}

fn with_cache<T>(
    session: &mut Session,
    tx: &mut Tx,
    work: impl FnOnce(&mut ScriptCache, &mut Session, &mut Tx) -> Result<T, CommandError>,
) -> Result<T, CommandError> {
    tx.exclusive()?;
    let shared = session.shared.clone();
    let mut cache = shared.scripting.cache.lock();
    let outcome = work(&mut cache, session, tx);
    shared.scripting.figures.note_cache(&cache);
    outcome
}

fn add(
    cache: &mut ScriptCache,
    session: &Session,
    source: &[u8],
    retention: Retention,
) -> Result<Sha, CommandError> {
    let (sha, dropped) = cache.add(source, retention, memory_limit(session))?;
    if dropped > 0 {
        session.shared.observed.statistics.count(Event::EvictedScript, dropped);
    }
    Ok(sha)
}

pub(super) fn eval(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let run = Run::prepare(Kind::Script, session, tx, args)?;
    with_cache(session, tx, |cache, session, tx| {
        let sha = add(cache, session, run.subject, Retention::WhileUsed)?;
        run.execute(cache.find(&sha).ok_or_else(no_script)?, session, tx, reply)
    })
}

pub(super) fn evalsha(
    session: &mut Session,
    tx: &mut Tx,
    args: Args,
    reply: &mut Reply,
) -> Outcome {
    let sha = args.peek().and_then(Sha::parse).ok_or_else(no_script)?;
    let run = Run::prepare(Kind::Script, session, tx, args)?;
    with_cache(session, tx, |cache, session, tx| {
        run.execute(cache.find(&sha).ok_or_else(no_script)?, session, tx, reply)
    })
}

pub(super) fn load(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let source = args.bytes()?;
    reply.bulk(with_cache(session, tx, |cache, session, _| {
        add(cache, session, source, Retention::UntilFlush)
    })?);
    Ok(())
}

pub(super) fn exists(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    with_cache(session, tx, |cache, _, _| {
        reply.array(args.len());
        for sha in args.rest() {
            reply.flag(Sha::parse(sha).is_some_and(|sha| cache.contains(&sha)));
        }
        Ok(())
    })
}

pub(super) fn show(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let sha = Sha::parse(args.bytes()?).ok_or_else(no_script)?;
    reply.bulk(with_cache(session, tx, |cache, _, _| cache.source(&sha).ok_or_else(no_script))?);
    Ok(())
}

pub(super) fn flush(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    if !is_flush_mode(args) {
        return Err(CommandError::err("SCRIPT FLUSH only support SYNC|ASYNC option"));
    }
    let _closed_once_others_can_go_on =
        with_cache(session, tx, |cache, _, _| Ok(std::mem::take(cache)))?;
    tx.finish();
    reply.ok();
    Ok(())
}

pub(super) fn debug(_: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    match args.choice(&[("no", false), ("yes", true), ("sync", true)]) {
        Some(false) => reply.ok(),
        Some(true) => return Err(CommandError::err("Seawall has no Lua debugger; use redis.log")),
        None => return Err(CommandError::err("Use SCRIPT DEBUG YES/SYNC/NO")),
    }
    Ok(())
}
