//! The commands of publish and subscribe.

use super::help;
use crate::{
    base::glob,
    engine::Tx,
    resp::Reply,
    session::{
        Acl, Args, Arity,
        Arity::*,
        Command, CommandError, Family, Flags, Outcome, Session,
        args::pattern,
        push::{
            Scope,
            Scope::{Channel, Pattern, Shard},
            subscriptions::{remove, size},
        },
        row::SessionHandler,
    },
};

const fn row(name: &'static str, arity: Arity, handler: SessionHandler) -> Command {
    Command::session(name, arity, handler).flags(&[Flags::PUBSUB, Flags::LOADING, Flags::STALE])
}

const SUBSCRIBING: &[Flags] = &[Flags::NOSCRIPT, Flags::PUSHES];

#[rustfmt::skip]
pub(in crate::command) static FAMILY: Family = Family::new("pubsub", Acl::empty(), &[
    row("psubscribe", AtLeast(2), |session, _, args, reply| subscribe(Pattern, session, args, reply)).flags(SUBSCRIBING)
        .docs("2.0.0", "O(N)", "pattern [pattern ...]", "Listens to the channels that match the patterns."),
    row("publish", Exactly(3), |session, tx, args, reply| publish(Channel, session, tx, args, reply)).fast().flags(&[Flags::MAY_REPLICATE])
        .docs("2.0.0", "O(N+M) for N receivers and M patterns", "channel message", "Sends a message to a channel's listeners."),
    Command::container("pubsub", &[
        row("channels", AtLeast(2), |session, _, args, reply| channels(Channel, session, args, reply))
            .docs("2.8.0", "O(N)", "[pattern]", "Lists the channels that have subscribers."),
        help::ROW,
        row("numpat", Exactly(2), numpat)
            .docs("2.8.0", "O(1)", "", "Counts the patterns that have subscribers."),
        row("numsub", AtLeast(2), |session, _, args, reply| numsub(Channel, session, args, reply))
            .docs("2.8.0", "O(N)", "[channel [channel ...]]", "Counts the subscribers of channels."),
        row("shardchannels", AtLeast(2), |session, _, args, reply| channels(Shard, session, args, reply))
            .docs("7.0.0", "O(N)", "[pattern]", "Lists the shard channels that have subscribers."),
        row("shardnumsub", AtLeast(2), |session, _, args, reply| numsub(Shard, session, args, reply))
            .docs("7.0.0", "O(N)", "[shardchannel [shardchannel ...]]", "Counts the subscribers of shard channels."),
    ]).docs("2.8.0", "That of the subcommand", "", "Reports on subscriptions."),
    row("punsubscribe", AtLeast(1), |session, tx, args, reply| unsubscribe(Pattern, session, tx, args, reply)).flags(SUBSCRIBING)
        .docs("2.0.0", "O(N)", "[pattern [pattern ...]]", "Stops listening to these patterns, or to all."),
    row("spublish", Exactly(3), |session, tx, args, reply| publish(Shard, session, tx, args, reply)).fast().flags(&[Flags::MAY_REPLICATE])
        .docs("7.0.0", "O(N)", "shardchannel message", "Sends a message to a shard channel's listeners."),
    row("ssubscribe", AtLeast(2), |session, _, args, reply| subscribe(Shard, session, args, reply)).flags(SUBSCRIBING)
        .docs("7.0.0", "O(N)", "shardchannel [shardchannel ...]", "Listens to shard channels."),
    row("subscribe", AtLeast(2), |session, _, args, reply| subscribe(Channel, session, args, reply)).flags(SUBSCRIBING)
        .docs("2.0.0", "O(N)", "channel [channel ...]", "Listens to channels."),
    row("sunsubscribe", AtLeast(1), |session, tx, args, reply| unsubscribe(Shard, session, tx, args, reply)).flags(SUBSCRIBING)
        .docs("7.0.0", "O(N)", "[shardchannel [shardchannel ...]]", "Stops listening to these shard channels, or to all."),
    row("unsubscribe", AtLeast(1), |session, tx, args, reply| unsubscribe(Channel, session, tx, args, reply)).flags(SUBSCRIBING)
        .docs("2.0.0", "O(N)", "[channel [channel ...]]", "Stops listening to these channels, or to all."),
]);

fn subscribe(scope: Scope, session: &mut Session, mut args: Args, reply: &mut Reply) -> Outcome {
    let (names, own) = (args.rest(), &mut session.subscriptions);
    if matches!(scope, Pattern) {
        names.iter().try_for_each(|name| pattern(name).map(drop))?;
    }
    let bytes = own.bytes + names.iter().map(|name| size(name)).sum::<usize>();
    if bytes as u64 > session.shared.config.load().client_query_buffer_limit {
        return Err(CommandError::err(
            "the subscriptions are larger than client-query-buffer-limit",
        ));
    }
    let mut broker = session.shared.hub.broker.lock();
    broker.clients += usize::from(!own.any());
    for &name in names {
        if own.names[scope as usize].insert(name.into()) {
            own.bytes += size(name);
            broker.add(scope, name, &session.client);
        }
        own.confirm(args.command(), scope, Some(name), reply);
    }
    Ok(())
}

fn unsubscribe(
    scope: Scope,
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let names: Vec<Box<[u8]>> = match args.rest() {
        [] => session.subscriptions.names[scope as usize].iter().cloned().collect(),
        given => given.iter().map(|&name| name.into()).collect(),
    };
    if names.is_empty() {
        session.subscriptions.confirm(args.command(), scope, None, reply);
    }
    for name in names {
        remove(session, scope, &name);
        // A message after the confirmation would be taken for the reply to the next command.
        if !tx.is_nested() {
            session.take_pushes(reply);
        }
        session.subscriptions.confirm(args.command(), scope, Some(&name), reply);
    }
    Ok(())
}

fn publish(
    scope: Scope,
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let (hub, channel, message) = (&session.shared.hub, args.bytes()?, args.bytes()?);
    match session.shared.cluster.get().filter(|it| scope == Channel && it.directory.is_some()) {
        Some(_) if session.route.is_node => {}
        Some(cluster) => cluster.publish(&session.shared.engine, channel, message),
        None => tx.relay(&[args.command().as_bytes(), channel, message]),
    }
    reply.count(hub.broker.lock().publish(scope, channel, message));
    Ok(())
}

fn channels(scope: Scope, session: &mut Session, mut args: Args, reply: &mut Reply) -> Outcome {
    let pattern = args.optional().map(pattern).transpose()?;
    if !args.is_empty() {
        return Err(args.unknown_subcommand());
    }
    let broker = session.shared.hub.broker.lock();
    let names = broker
        .names(scope)
        .filter(|name| pattern.is_none_or(|pattern| glob::matches(pattern, name)));
    reply.bulks(names.collect::<Vec<_>>());
    Ok(())
}

fn numsub(scope: Scope, session: &mut Session, mut args: Args, reply: &mut Reply) -> Outcome {
    let broker = session.shared.hub.broker.lock();
    reply.array(2 * args.len());
    for name in args.rest() {
        reply.bulk(name);
        reply.count(broker.subscribers(scope, name));
    }
    Ok(())
}

fn numpat(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.count(session.shared.hub.broker.lock().names(Pattern).len());
    Ok(())
}
