//! The commands of replication, and what a server's role refuses.

use std::time::Duration;

use futures_util::FutureExt;

use crate::{
    base::number::parse_int,
    engine::{Mode, Tx},
    rdb::Scope,
    replication::{Downstream, FailoverRequest, Refusal, Replication, Safety, SyncRequest},
    resp::Reply,
    session::{
        Acl, Args, Arity::*, Command, CommandError, Family, Flags, Next, Outcome, Role, Session,
        Shared, Unblock, args, dispatch::check_mode,
    },
};

const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("server", Acl::empty(), &[
    Command::session("failover", AtLeast(1), failover).flags(&[ADMIN, Flags::STALE])
        .docs("6.2.0", "O(1)", "[TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds]", "Holds writes until a replica has them all, and then changes places with it."),
    Command::session("psync", AtLeast(3), psync).flags(&[ADMIN, Flags::NO_MULTI])
        .docs("2.8.0", "O(N) in the number of keys", "replicationid offset", "Makes the connection a replica's, from where it left off if that is possible."),
    Command::session("replconf", AtLeast(1), replconf).flags(&[ADMIN, Flags::LOADING, Flags::STALE, Flags::ALLOW_BUSY])
        .docs("3.0.0", "O(1)", "", "Tells the primary about a replica."),
    Command::session("replicaof", Exactly(3), replicaof).flags(&[ADMIN, Flags::STALE])
        .docs("5.0.0", "O(1)", "<host port|NO ONE>", "Follows a primary, or becomes one."),
    Command::session("role", Exactly(1), role).flags(&[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE]).fast().acl(Acl::ADMIN.union(Acl::DANGEROUS))
        .docs("2.8.12", "O(1)", "", "Says whether this is a primary or a replica, and how far the stream has come."),
    Command::session("slaveof", Exactly(3), replicaof).flags(&[ADMIN, Flags::STALE])
        .docs("1.0.0", "O(1)", "<host port|NO ONE>", "The old name of REPLICAOF."),
    Command::session("sync", Exactly(1), sync).flags(&[ADMIN, Flags::NO_MULTI])
        .docs("1.0.0", "O(N) in the number of keys", "", "Makes the connection a replica's, starting with a snapshot."),
]);

#[rustfmt::skip]
pub(super) static WAITS: Family = Family::new("generic", Acl::CONNECTION, &[
    Command::session("wait", Exactly(3), wait).flags(&[Flags::BLOCKING])
        .docs("3.0.0", "O(1)", "numreplicas timeout", "Waits until replicas have every write so far."),
    Command::session("waitaof", Exactly(4), waitaof).flags(&[Flags::BLOCKING])
        .docs("7.2.0", "O(1)", "numlocal numreplicas timeout", "Waits until every write so far is on disk, here and on replicas."),
]);

/// There the map decides the role. An emulated cluster has no say in it.
fn refuse_in_cluster(session: &Session, message: &'static str) -> Outcome {
    let directory = session.shared.cluster.get().and_then(|cluster| cluster.directory.as_ref());
    directory.map_or(Ok(()), |_| Err(CommandError::err(message)))
}

fn replicaof(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    refuse_in_cluster(session, "REPLICAOF not allowed in cluster mode.")?;
    let (shared, host) = (&session.shared, args.bytes()?);
    let primary = if host.eq_ignore_ascii_case(b"no") && args.eat("one") {
        None
    } else {
        let host = str::from_utf8(host)
            .ok()
            .filter(|host| !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_graphic()));
        let host = host.ok_or(CommandError::err("Invalid master host"))?;
        Some((host.to_owned(), args.int_in(0..=u16::MAX.into(), "Invalid master port")? as u16))
    };
    tx.exclusive()?;
    check_mode(tx.engine().role.mode() & Mode::LOADING, Flags::empty())?;
    if shared.replication.is_failing_over() {
        return Err(CommandError::err("REPLICAOF not allowed while failing over."));
    }
    let changed = Replication::set_primary(shared.clone(), tx, primary.clone())?;
    reply.status(if changed || primary.is_none() {
        "OK"
    } else {
        "OK Already connected to specified master"
    });
    Ok(())
}

fn failover(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    refuse_in_cluster(
        session,
        "FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead.",
    )?;
    let (host, mut request) = (session.shared.clone(), FailoverRequest::default());
    if args.len() == 1 && args.eat("abort") {
        if !Replication::abort_failover(&(host as _), tx, "FAILOVER ABORT")? {
            return Err(CommandError::err("No failover in progress."));
        }
        reply.ok();
        return Ok(());
    }
    while !args.is_empty() {
        if request.timeout.is_none() && args.len() > 1 && args.eat("timeout") {
            let millis = u64::try_from(args.int()?).ok().filter(|&millis| millis > 0);
            let millis =
                millis.ok_or(CommandError::err("FAILOVER timeout must be greater than 0"))?;
            request.timeout = Some(Duration::from_millis(millis));
        } else if request.target.is_none() && args.len() > 2 && args.eat("to") {
            // No replica has port 0, or any port beyond the range.
            let name = String::from_utf8_lossy(args.bytes()?).into_owned();
            request.target = Some((name, args.int()?.try_into().unwrap_or(0)));
        } else if !request.force && args.eat("force") {
            request.force = true;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    tx.exclusive()?;
    Replication::start_failover(host, request).map_err(CommandError::err)?;
    reply.ok();
    Ok(())
}

fn role(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.shared.replication.role(reply);
    Ok(())
}

fn replconf(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if args.eat("cluster") {
        super::cluster::pair(session, &mut args)?;
    }
    let introduction = session.introduction.get_or_insert_default();
    for &[option, value] in args.pairs().map_err(|_| CommandError::Syntax)? {
        match &option.to_ascii_lowercase()[..] {
            b"listening-port" => {
                introduction.port =
                    args::int(value)?.try_into().map_err(|_| CommandError::NotInteger)?
            }
            b"ip-address" => {
                // It goes into a line of INFO that Sentinel splits at commas.
                let is_name = |name: &&str| {
                    name.len() < 256
                        && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',')
                };
                let name = str::from_utf8(value).ok().filter(is_name);
                introduction.host = Some(
                    name.ok_or(CommandError::err("REPLCONF ip-address is not a host name"))?.into(),
                );
            }
            b"capa" => match &value.to_ascii_lowercase()[..] {
                b"eof" => introduction.takes_end_mark = true,
                b"psync2" => introduction.speaks_psync2 = true,
                b"seawall" | b"rdb-channel-repl" => introduction.reads_all = true,
                _ => {}
            },
            b"version" => {
                let major = value.split(|&byte| byte == b'.').next().and_then(parse_int);
                introduction.is_valkey_9 = major >= Some(9);
            }
            b"rdb-only" if value == b"0" => introduction.only = None,
            b"rdb-only" => _ = introduction.only.get_or_insert(Scope::Backup),
            b"rdb-filter-only" if value.eq_ignore_ascii_case(b"functions") => {
                introduction.only = Some(Scope::Functions)
            }
            b"ack" | b"getack" => return Ok(()),
            _ => {
                return Err(CommandError::err(format!(
                    "Unrecognized REPLCONF option: {}",
                    option.escape_ascii()
                )));
            }
        }
    }
    reply.ok();
    Ok(())
}

fn sync(session: &mut Session, tx: &mut Tx, _: Args, _: &mut Reply) -> Outcome {
    become_replica(session, tx, SyncRequest::Whole)
}

fn psync(session: &mut Session, tx: &mut Tx, mut args: Args, _: &mut Reply) -> Outcome {
    let (id, next_byte) = (args.bytes()?, args.int()?);
    if args.eat("failover") {
        refuse_in_cluster(session, "PSYNC FAILOVER not allowed in cluster mode.")?;
        Replication::take_over(session.shared.clone(), tx, id)?.map_err(CommandError::err)?;
    }
    become_replica(session, tx, SyncRequest::From { id, next_byte })
}

fn become_replica(session: &mut Session, tx: &mut Tx, request: SyncRequest) -> Outcome {
    let mut introduction = session.introduction.as_deref().cloned().unwrap_or_default();
    introduction.host =
        introduction.host.or(session.client.peer.ip.map(|ip| ip.to_canonical().to_string()));
    // A replica takes the codes NOMASTERLINK and LOADING to mean that it should try again.
    let downstream = Downstream::accept(session.shared.clone(), tx, introduction, request)?
        .map_err(|refusal| match refusal {
            Refusal::NoPrimary => {
                CommandError::coded("NOMASTERLINK Can't SYNC while not connected with my master")
            }
            Refusal::FailingOver => {
                CommandError::coded("NOMASTERLINK Can't SYNC while failing over")
            }
            Refusal::TooManySnapshots => {
                CommandError::coded("LOADING too many snapshots are being sent; try again later")
            }
            Refusal::NoSnapshot(reason) => {
                CommandError::err(format!("no snapshot can be made for this replica: {reason}"))
            }
        })?;
    session.client.state.lock().role = Role::Replica;
    session.next = Some(Next::Replicate(Box::new(downstream)));
    Ok(())
}

/// `None` is for ever.
fn timeout(args: &mut Args) -> Result<Option<Duration>, CommandError> {
    match args.int_in(.., "timeout is not an integer or out of range")? {
        ..0 => Err(CommandError::err("timeout is negative")),
        millis => Ok((millis > 0).then(|| Duration::from_millis(millis.cast_unsigned()))),
    }
}

/// Has the client wait for `ready` or the timeout, and then get what `answer` writes.
fn block(
    session: &mut Session,
    timeout: Option<Duration>,
    ready: impl Future<Output = ()> + Send + 'static,
    answer: impl FnOnce(&Shared, &mut Reply) + Send + 'static,
) {
    let (shared, unblocked) = (session.shared.clone(), session.client.block());
    let waiting = async move {
        let mut reply = Reply::default();
        let ending = tokio::select! {
            _ = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), ready) => None,
            ending = unblocked => ending.ok(),
        };
        let ending = shared.engine.role.is_following().then_some(Unblock::Demotion).or(ending);
        match ending.and_then(Unblock::error) {
            Some(error) => reply.error(error),
            None => answer(&shared, &mut reply),
        }
        reply
    };
    session.next = Some(Next::Await(waiting.boxed()));
}

fn refuse_on_replica(tx: &Tx, name: &str) -> Outcome {
    if tx.engine().role.is_following() {
        return Err(CommandError::err(format!("{name} cannot be used with replica instances.")));
    }
    Ok(())
}

fn wait(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    refuse_on_replica(tx, "WAIT")?;
    let (wanted, timeout) = (args.int()?.try_into().unwrap_or(0), timeout(&mut args)?);
    let (shared, offset) = (session.shared.clone(), session.shared.replication.last_change());
    let confirmed =
        move |shared: &Shared| shared.replication.confirmations(offset, Safety::Received);
    match confirmed(&shared) {
        enough if enough >= wanted || tx.is_nested() => reply.count(enough),
        _ => {
            let ready = async move {
                shared.replication.until_confirmed(offset, Safety::Received, wanted).await
            };
            block(session, timeout, ready, move |shared, reply| reply.count(confirmed(shared)));
        }
    }
    Ok(())
}

fn waitaof(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let wants_local = match args.int()? {
        count @ (0 | 1) => count == 1,
        _ => return Err(CommandError::err("value is out of range, value must between 0 and 1")),
    };
    let wanted = args.int_in(0.., "value is out of range, must be positive")? as usize;
    let timeout = timeout(&mut args)?;
    refuse_on_replica(tx, "WAITAOF")?;
    let appended = tx.engine().journal_positions().map(|(appended, _)| appended);
    if wants_local && appended.is_none() {
        return Err(CommandError::err(
            "WAITAOF cannot be used when numlocal is set but appendonly is disabled.",
        ));
    }
    let (shared, offset) = (session.shared.clone(), session.shared.replication.last_change());
    let answer = move |shared: &Shared, reply: &mut Reply| {
        reply.array(2);
        reply.flag(
            shared.engine.journal_positions().is_some_and(|(_, synced)| Some(synced) >= appended),
        );
        reply.count(shared.replication.confirmations(offset, Safety::OnDisk));
    };
    if tx.is_nested() {
        answer(&shared, reply);
        return Ok(());
    }
    let ready = async move {
        if !wants_local || shared.engine.sync().await.is_ok() {
            shared.replication.until_confirmed(offset, Safety::OnDisk, wanted).await;
        }
    };
    block(session, timeout, ready, answer);
    Ok(())
}
