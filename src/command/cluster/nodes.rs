//! What nodes ask of each other.

use std::time::Duration;

use futures_util::FutureExt;

use super::cluster;
use crate::{
    cluster::{MoveState, Standing},
    engine::Tx,
    replication::Purpose,
    resp::Reply,
    session::{Args, CommandError, Next, Outcome, Session},
};

/// Anything longer counts as a day.
fn period(args: &mut Args) -> Result<Duration, CommandError> {
    let millis = args.int_in(0.., "milliseconds must not be negative")?;
    Ok(Duration::from_millis(millis.min(86_400_000).cast_unsigned()))
}

pub(super) fn await_epoch(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    _: &mut Reply,
) -> Outcome {
    let (cluster, epoch) = (cluster(session)?, args.int()?.cast_unsigned());
    session.next = Some(Next::Await(Box::pin(async move {
        cluster.router.until(|routing| routing.map.head.epoch >= epoch).await;
        let mut reply = Reply::default();
        reply.ok();
        reply
    })));
    Ok(())
}

pub(super) fn borrow(session: &mut Session, _: &mut Tx, mut args: Args, _: &mut Reply) -> Outcome {
    let (cluster, source, id) = (cluster(session)?, args.bytes()?.to_vec(), args.bytes()?.to_vec());
    let times = [period(&mut args)?, period(&mut args)?];
    session.next = Some(Next::Await(Box::pin(async move {
        cluster.lender.lend(&source, &id, times).await;
        let mut reply = Reply::default();
        reply.ok();
        reply
    })));
    Ok(())
}

pub(super) fn give_back(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    cluster(session)?.lender.take_back(args.bytes()?);
    reply.ok();
    Ok(())
}

pub(super) fn hello(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    if cluster(session)?.router.current().map.head.cluster.as_bytes() != args.bytes()? {
        return Err(CommandError::coded("CLUSTERDOWN this node belongs to another cluster"));
    }
    session.route.is_node = true;
    reply.ok();
    Ok(())
}

pub(super) fn promise(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let runs = [args.bytes()?, args.bytes()?];
    let period = period(&mut args)?;
    if !cluster(session)?.promise(runs, period, args.int()?.cast_unsigned()) {
        return Err(CommandError::err("this node makes no promise to that primary"));
    }
    reply.ok();
    Ok(())
}

/// The start of `REPLCONF cluster "its-run our-run epoch" [move id]`. Another process at our
/// address, or one that is no longer the primary, must not replace a replica's data with its own.
pub(in crate::command) fn pair(session: &mut Session, args: &mut Args) -> Outcome {
    let (cluster, pairing) = (cluster(session)?, String::from_utf8_lossy(args.bytes()?));
    let [theirs, ours, epoch] = pairing.split(' ').collect::<Vec<_>>()[..] else {
        return Err(CommandError::Syntax);
    };
    let (routing, epoch) = (cluster.router.current(), epoch.parse().or(Err(CommandError::Syntax))?);
    if ours == cluster.run && routing.map.head.epoch < epoch {
        let caught_up = async move { cluster.router.until(|it| it.map.head.epoch >= epoch).await };
        session.next = Some(Next::Await(caught_up.map(|()| Reply::default()).boxed()));
        return Err(CommandError::Wait);
    } else if ours != cluster.run || routing.standing != Standing::Primary {
        return Err(CommandError::err("this node is not the primary that the map names"));
    }
    let introduction = session.introduction.get_or_insert_default();
    introduction.purpose = Purpose::Member(theirs.into());
    if args.eat("move") {
        let id = String::from_utf8_lossy(args.bytes()?).into_owned();
        let moving = routing.map.moves.get(&id).filter(|it| it.state == MoveState::Running);
        introduction.slots =
            Some(moving.ok_or(CommandError::err("that move has ended"))?.slots.clone());
        introduction.purpose = Purpose::Move(id);
    }
    Ok(())
}
