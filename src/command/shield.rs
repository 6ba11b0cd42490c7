//! Our own commands: leases for applications, and the shield for operators.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture, join},
};

use crate::{
    base::{Error, Millis},
    engine::{
        Counter, Engine, Fill, FillOptions, Intent, LEASE_MILLIS, Lease, Leased, NamespaceReport,
        Tx, Verified,
    },
    flight,
    keyspace::Tag,
    resp::{Protocol, Reply},
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Next, Outcome, Session,
    },
    source::Row,
};

const MAX_MILLIS: i64 = 100 * 365 * 86_400_000;
const SYNC_TIMEOUT_MILLIS: Millis = 10_000;
const MAX_TAGS: i64 = 10_000;
const OPERATOR: &[Flags] = &[Flags::ADMIN, Flags::NOSCRIPT, Flags::NO_MULTI];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("shield", Acl::empty(), &[
    Command::session("sw.get", AtLeast(2), get).key(Access::Read).reads().fast().flags(&[Flags::BLOCKING]).acl(Acl::STRING)
        .docs("0.1.0", "O(1)", "key [WAIT milliseconds] [LEASE milliseconds]", "Reads a value, and gives one caller a token to fill it if it is absent or stale."),
    Command::new("sw.fill", AtLeast(4), fill).key(Access::Overwrite).grows().fast().acl(Acl::STRING)
        .docs("0.1.0", "O(1)", "key token <VALUE value|ABSENT|FAILED> [FRESH milliseconds] [STALE milliseconds] [TAGS count tag [tag ...]]", "Ends a lease with what its holder found."),
    Command::session("sw.purge", AtLeast(2), purge).writes().fast().acl(Acl::KEYSPACE)
        .docs("0.2.0", "O(tags)", "tag [tag ...]", "Voids all values with any of these tags, and fills whose lease began earlier."),
    Command::session("sw.sync", AtLeast(1), sync).flags(&[Flags::NOSCRIPT, Flags::NO_MULTI]).acl(Acl::CONNECTION.union(Acl::READ))
        .docs("0.2.0", "O(namespaces)", "[TIMEOUT milliseconds]", "Waits until all that the sources have committed shows in later replies."),
    Command::session("sw.verify", Exactly(2), verify).key(Access::Read).flags(OPERATOR)
        .docs("0.2.0", "O(1)", "key", "Asks the source, and says whether the cached answer agrees."),
    Command::session("sw.explain", Exactly(2), explain).key(Access::Inspect).reads().flags(&[Flags::NOSCRIPT])
        .docs("0.1.0", "O(1)", "key", "Tells what each layer would say of a key, with no side effect."),
    Command::session("sw.namespaces", Exactly(1), namespaces).flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::STALE])
        .docs("0.1.0", "O(namespaces)", "", "Describes each namespace, its source and its counts."),
    Command::session("sw.warm", AtLeast(2), warm).flags(OPERATOR)
        .docs("0.1.0", "O(ids)", "prefix [id [id ...]]", "Loads ids, or a namespace's warm list, within the source's bounds."),
    Command::session("sw.invalidate", Exactly(2), invalidate).flags(OPERATOR)
        .docs("0.1.0", "O(all keys)", "prefix", "Voids every copy, null entry and load of a namespace."),
    Command::session("sw.rebuild", AtLeast(1), rebuild).flags(OPERATOR)
        .docs("0.1.0", "O(1)", "[prefix]", "Has a namespace's filter, or every filter, rebuilt in the background."),
    Command::session("sw.reload", Exactly(1), reload).flags(OPERATOR)
        .docs("0.1.0", "O(all keys)", "", "Reads the namespaces file again; a bad one changes nothing."),
]);

fn millis(args: &mut Args) -> Result<u64, CommandError> {
    args.int_in(0..=MAX_MILLIS, "milliseconds must be an integer from 0 to 100 years")
        .map(|it| it as u64)
}

fn get(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let (mut patience, mut lease_for) = (None, LEASE_MILLIS);
    while !args.is_empty() {
        match args.choice(&[("wait", true), ("lease", false)]).ok_or(CommandError::Syntax)? {
            true => patience = Some(millis(&mut args)?),
            false => {
                lease_for = args
                    .int_in(1..=MAX_MILLIS, "LEASE must be from 1 millisecond to 100 years")?
                    as u64
            }
        }
    }
    let patience = patience.unwrap_or(lease_for.max(LEASE_MILLIS));
    let (start, awaited) = (reply.mark(), session.leases.awaited.take());
    tx.begin(Intent::Read, &[key])?;
    let (leased, found) = tx
        .shield()
        .lease_get(key, lease_for, |entry| super::string::reply_string(Some(entry), reply))?;
    if found.transpose()?.is_none() || matches!(leased, Leased::Miss(_) | Leased::Pending(..)) {
        reply.rewind(start);
        super::string::reply_string(None, reply)?;
    }
    // Those who waited get this answer even if no null entry is kept.
    let was_absent = awaited
        .as_ref()
        .is_some_and(|(it, _)| matches!(it.outcome(), Some(flight::Outcome::Absent)));
    let (state, mut lease) = match leased {
        Leased::Miss(_) | Leased::Pending(..) if was_absent => ("null", None),
        Leased::Hit => ("hit", None),
        Leased::Null => ("null", None),
        Leased::Stale(lease) => ("stale", lease),
        Leased::Miss(lease) => ("miss", Some(lease)),
        Leased::Pending(flight, until) => {
            let now = tx.now();
            let gives_up = awaited.map_or(now + patience, |(_, gives_up)| gives_up);
            if now >= gives_up || tx.is_nested() {
                let namespace = tx.shield().namespace_name(key).unwrap_or("lease".into());
                return Err(CommandError::coded(format!(
                    "UNAVAILABLE {namespace}: another client is still filling this key"
                )));
            }
            session.leases.awaited = Some((flight.clone(), gives_up));
            let pause = Duration::from_millis(gives_up.min(until.saturating_add(1)) - now);
            let wait = async move { drop(tokio::time::timeout(pause, flight.completed()).await) };
            session.next = Some(Next::Await(wait.map(|()| Reply::default()).boxed()));
            return Err(CommandError::Wait);
        }
    };
    // A replica could not be filled, so it gives out no token.
    lease.take_if(|_| tx.engine().role.is_following()).inspect(Lease::pass_on);
    reply.insert_at(start, |reply| {
        reply.array(3);
        reply.bulk(state);
    });
    reply.bulk_or_null(lease.as_ref().map(|lease| lease.token.to_string()));
    lease.into_iter().for_each(|lease| session.leases.keep(lease));
    Ok(())
}

fn fill(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, token) = (args.key()?, args.bytes()?);
    let fill = match args.choice(&[
        ("value", None),
        ("absent", Some(Fill::Absent)),
        ("failed", Some(Fill::Failed)),
    ]) {
        Some(None) => Fill::Value(args.bytes()?),
        Some(Some(fill)) => fill,
        None => return Err(CommandError::Syntax),
    };
    let (mut own, mut tags) = (FillOptions::default(), Vec::new());
    while !args.is_empty() {
        if args.eat("tags") {
            let count = args.int_in(0..=MAX_TAGS, "the count of tags must be from 0 to 10000")?;
            tags.extend(args.take(count as usize)?.iter().map(Tag::of));
            continue;
        }
        let is_fresh =
            args.choice(&[("fresh", true), ("stale", false)]).ok_or(CommandError::Syntax)?;
        *(if is_fresh { &mut own.fresh_for } else { &mut own.stale_for }) =
            Some(Duration::from_millis(millis(&mut args)?));
    }
    let token = str::from_utf8(token).ok().and_then(|token| token.parse().ok());
    reply.flag(token.map_or(Ok(false), |token| {
        tx.shield().fill(key, token, fill, FillOptions { tags: &tags, ..own })
    })?);
    Ok(())
}

fn purge(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (elsewhere, tags) = (on_other_shards(session, args), args.rest());
    if let Some(cluster) = session.shared.cluster.get().filter(|_| tx.is_nested()) {
        cluster.purge_soon(tags)?;
    }
    tx.shield().purge(&tags.iter().map(Tag::of).collect::<Vec<_>>())?;
    match elsewhere.filter(|_| !tx.is_nested()) {
        Some(elsewhere) => session.next = Some(Next::ok_after(tokio::spawn(elsewhere))),
        None => reply.ok(),
    }
    Ok(())
}

/// In a cluster, has the other primaries run the same command.
fn on_other_shards(
    session: &Session,
    mut args: Args,
) -> Option<BoxFuture<'static, Result<(), Error>>> {
    let cluster = session.shared.cluster.get().filter(|_| !session.route.is_node)?.clone();
    let words = [args.command().as_bytes()].into_iter().chain(args.rest().iter().copied());
    let words: Vec<_> = words.map(<[u8]>::to_vec).collect();
    Some(async move { cluster.broadcast(&words).await }.boxed())
}

fn sync(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let timeout = if args.eat("timeout") { millis(&mut args)? } else { SYNC_TIMEOUT_MILLIS };
    args.end()?;
    // As for `WAIT`, 0 is no limit.
    let timeout = if timeout == 0 { Duration::MAX } else { Duration::from_millis(timeout) };
    let synced = session.shared.engine.sync_sources(timeout);
    answer_with(session, reply.protocol, synced, |(), reply| reply.ok())
}

fn verify(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (engine, db, key) =
        (session.shared.engine.clone(), tx.db, Bytes::copy_from_slice(args.key()?));
    answer_with(
        session,
        reply.protocol,
        async move { engine.verify(db, key).await },
        |verified, reply| {
            let Verified { cached, source, agrees } = verified;
            let row = |row: Option<&Row>, reply: &mut Reply| match row {
                Some(Row::Fields(fields)) => {
                    reply.map(fields.len());
                    fields
                        .iter()
                        .flat_map(|(name, value)| [name, value])
                        .for_each(|it| reply.bulk(it));
                }
                Some(Row::Value(value)) => reply.bulk(value),
                None => reply.null(),
            };
            reply.map(5);
            reply.bulk("agrees");
            reply.flag(agrees);
            reply.bulk("answered_by");
            reply.bulk(cached.as_ref().map_or("source", |it| it.layer));
            reply.bulk("cached");
            row(cached.as_ref().and_then(|it| it.row.as_ref()), reply);
            reply.bulk("source");
            row(source.as_ref(), reply);
            reply.bulk("loaded_at");
            match cached.and_then(|it| it.loaded_at()) {
                Some(at) => reply.int(at as i64),
                None => reply.null(),
            }
        },
    )
}

/// Answers when `work` is done, which is given up if the client leaves.
fn answer_with<T>(
    session: &mut Session,
    protocol: Protocol,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
    write: impl FnOnce(T, &mut Reply) + Send + 'static,
) -> Outcome {
    let answer = work.map(move |outcome| {
        let mut reply = Reply::new(protocol);
        match outcome {
            Ok(done) => write(done, &mut reply),
            Err(error) => reply.error(CommandError::from(error).to_string()),
        }
        reply
    });
    session.next = Some(Next::Await(answer.boxed()));
    Ok(())
}

fn explain(_: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let layers = tx.engine().explain(tx.db, args.key()?);
    reply.map(layers.len());
    for (layer, verdict) in layers {
        reply.bulk(layer);
        reply.bulk(verdict);
    }
    Ok(())
}

fn namespaces(_: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let reports = tx.engine().namespace_reports();
    reply.array(reports.len());
    reports.iter().for_each(|report| describe(report, reply));
    Ok(())
}

fn describe(report: &NamespaceReport, reply: &mut Reply) {
    let mut texts = vec![
        ("prefix", Some(report.prefix.clone())),
        ("source", report.source.as_ref().map(|it| it.name.clone())),
    ];
    let mut numbers = vec![
        ("db", report.db.into()),
        ("memory_bytes", report.memory_bytes),
        ("null_entries", report.null_entries),
        ("null_bytes", report.null_bytes),
    ];
    if let Some(source) = &report.source {
        let filter = source.filter.unwrap_or_default();
        let role = source
            .filter
            .map_or("none", |_| if source.filter_trusted { "answering" } else { "ordering" });
        texts.extend([
            ("breaker", Some(source.breaker.name().into())),
            ("last_error", source.failure.as_ref().map(Error::to_string)),
            ("feed", Some(source.feed.into())),
            ("feed_problem", source.feed_problem.clone()),
            ("filter", Some(role.into())),
            ("filter_false_positive_rate", Some(format!("{:.6}", filter.false_positive_rate))),
        ]);
        numbers.extend([
            ("queued_loads", source.queued_loads as u64),
            ("filter_ids", filter.ids),
            ("filter_capacity", filter.capacity),
            ("filter_bytes", filter.bytes as u64),
        ]);
    }
    numbers.extend(Counter::ALL.iter().map(|&counter| (counter.name(), report.counters[counter])));
    reply.map(texts.len() + numbers.len());
    for (name, text) in texts {
        reply.bulk(name);
        reply.bulk_or_null(text);
    }
    for (name, number) in numbers {
        reply.bulk(name);
        reply.int(number as i64);
    }
}

/// Answers when `work` is done here and on the other shards. It goes on even if the client leaves.
fn everywhere<F>(session: &mut Session, args: Args, work: impl FnOnce(Arc<Engine>) -> F) -> Outcome
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let both = join(
        work(session.shared.engine.clone()),
        OptionFuture::from(on_other_shards(session, args)),
    );
    let outcome = both.map(|(here, elsewhere)| here.and(elsewhere.unwrap_or(Ok(()))));
    session.next = Some(Next::ok_after(tokio::spawn(outcome)));
    Ok(())
}

fn warm(session: &mut Session, _: &mut Tx, request: Args, _: &mut Reply) -> Outcome {
    let mut args = request;
    let prefix = args.bytes()?.to_vec();
    let ids: Vec<Bytes> = args.rest().iter().map(|id| Bytes::copy_from_slice(id)).collect();
    everywhere(session, request, async move |engine| engine.warm(&prefix, &ids).await)
}

fn invalidate(session: &mut Session, _: &mut Tx, args: Args, _: &mut Reply) -> Outcome {
    let prefix = args.peek().unwrap_or_default().to_vec();
    everywhere(session, args, async move |engine| engine.invalidate_namespace(&prefix).await)
}

fn rebuild(_: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let prefix = args.optional();
    args.end().map_err(|_| args.wrong_arity())?;
    tx.engine().rebuild_filters(prefix)?;
    reply.ok();
    Ok(())
}

fn reload(session: &mut Session, _: &mut Tx, _: Args, _: &mut Reply) -> Outcome {
    let engine = session.shared.engine.clone();
    session.next =
        Some(Next::ok_after(tokio::spawn(async move { engine.reload_namespaces().await })));
    Ok(())
}
