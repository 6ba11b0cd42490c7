//! Commands on whole databases.

use crate::{
    engine::Tx,
    keyspace::Db,
    resp::Reply,
    session::{Acl, Args, Arity::*, Command, CommandError, Family, Outcome},
};

const INT_RANGE: std::ops::RangeInclusive<i64> = i32::MIN as i64..=i32::MAX as i64;

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("server", Acl::KEYSPACE, &[
    Command::new("dbsize", Exactly(1), dbsize).reads().fast()
        .docs("1.0.0", "O(1)", "", "Counts the keys of the database, in memory and on disk."),
    Command::new("flushall", AtLeast(1), flushall).writes().acl(Acl::DANGEROUS)
        .docs("1.0.0", "O(1)", "[ASYNC|SYNC]", "Empties every database."),
    Command::new("flushdb", AtLeast(1), flushdb).writes().acl(Acl::DANGEROUS)
        .docs("1.0.0", "O(1)", "[ASYNC|SYNC]", "Empties the database."),
    Command::new("swapdb", Exactly(3), swapdb).writes().fast().acl(Acl::DANGEROUS)
        .docs("4.0.0", "O(1)", "index1 index2", "Exchanges the contents of two databases."),
]);

pub(super) fn db_argument(tx: &Tx, args: &mut Args) -> Result<Db, CommandError> {
    match args.int()? {
        number if INT_RANGE.contains(&number) => {
            let db = tx.engine().db(number).filter(|_| number == 0 || !tx.engine().is_clustered());
            db.ok_or(CommandError::NoSuchDb)
        }
        _ => Err(CommandError::err(
            "value is out of range, value must between -2147483648 and 2147483647",
        )),
    }
}

fn dbsize(tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    tx.let_reservations_end()?;
    reply.count(tx.counts(tx.db)?.keys as usize);
    Ok(())
}

fn flushall(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    flush(tx, &tx.engine().databases().collect::<Vec<_>>(), args, reply)
}

fn flushdb(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    flush(tx, &[tx.db], args, reply)
}

fn flush(tx: &mut Tx, databases: &[Db], mut args: Args, reply: &mut Reply) -> Outcome {
    args.choice(&[("async", ()), ("sync", ())]);
    args.end()?;
    tx.flush(databases)?;
    reply.ok();
    Ok(())
}

fn swapdb(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    super::cluster::refuse(tx, "SWAPDB is not allowed in cluster mode")?;
    let first = args.int_in(INT_RANGE, "invalid first DB index")?;
    let second = args.int_in(INT_RANGE, "invalid second DB index")?;
    let db = |number| tx.engine().db(number).ok_or(CommandError::NoSuchDb);
    tx.swap(db(first)?, db(second)?)?;
    reply.ok();
    Ok(())
}
