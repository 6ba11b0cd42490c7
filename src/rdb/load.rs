//! Puts an RDB file into the engine. This blocks.

use std::io::Read;

use super::{
    Executor, FileReader, Item, dump_libraries,
    error::{ReadError, Result},
};
use crate::{
    base::{Error, number::parse_int},
    engine::{Engine, Event, Intent, Origin, Tx, TxError},
    keyspace::{Db, Entry, Meta},
    store::KeyChange,
};

/// The auxiliary field for [`Loaded::stream_db`].
pub(crate) const STREAM_DB: &str = "repl-stream-db";
/// Keys are stored in batches of about this size.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Loaded {
    pub(crate) keys: u64,
    /// Those left out because their TTL had ended.
    pub(crate) expired: u64,
    /// The database that the commands which follow it start in.
    pub(crate) stream_db: i64,
}

/// What becomes of a key whose TTL has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Expired {
    LeftOut,
    /// Commands follow that may still extend it.
    Kept,
}

fn database(engine: &Engine, number: usize) -> Result<Db> {
    i64::try_from(number).ok().and_then(|number| engine.db(number)).ok_or_else(|| {
        let cure = format!("set `databases` to at least {}", number.saturating_add(1));
        Error::config(format!("it has keys in database {number}; {cure}")).into()
    })
}

/// Reads a whole file, to find anything that would stop [`load`].
pub(crate) fn check(engine: &Engine, input: impl Read) -> Result<()> {
    let mut reader = FileReader::open(input)?;
    reader.overflow = engine.page_disk();
    while let Some(item) = reader.next()? {
        if let Item::Key { db, .. } = item {
            database(engine, db)?;
        }
    }
    Ok(())
}

/// Adds the file's keys, and replaces the function libraries. `progress` is called often, and may
/// end the load.
pub(crate) fn load(
    engine: &Engine,
    executor: &mut dyn Executor,
    input: impl Read,
    expired: Expired,
    mut progress: impl FnMut() -> Result<()>,
) -> Result<Loaded> {
    // Like Redis, a cache without a store loads all of a file, whatever its `maxmemory`.
    let intent = if engine.is_durable() { Intent::Grow } else { Intent::Write };
    let (loaded, libraries) = read_keys(engine, input, expired, |batch| {
        store(engine, intent, batch, |tx, key, entry| tx.put_entry(key, entry, Event::SILENT))?;
        progress()
    })?;
    restore_libraries(engine, executor, &libraries, b"FLUSH")?;
    Ok(loaded)
}

/// Adds the keys of slots that another node hands over, and the libraries that are missing here.
/// `admit` is called under each key's lock, and may end the load.
pub(crate) fn load_slots(
    engine: &Engine,
    executor: &mut dyn Executor,
    input: impl Read,
    mut admit: impl FnMut() -> std::result::Result<(), Error>,
) -> Result<()> {
    let (_, libraries) = read_keys(engine, input, Expired::Kept, |batch| {
        store(engine, Intent::Grow, batch, |tx, key, entry| {
            admit()?;
            // Under the other node's epoch a copy could be void here before it is adopted.
            let meta = entry.meta();
            entry.set_meta(Meta { freshness: None, ..meta });
            tx.put_entry(key, entry, Event::SILENT)?;
            meta.copy().map_or(Ok(()), |_| tx.repeat(key, KeyChange::SetMeta(meta)))
        })
    })?;
    for library in libraries.chunks(1) {
        let _ours_stays_if_the_name_is_taken =
            restore_libraries(engine, executor, library, b"APPEND");
    }
    Ok(())
}

/// Gives `store` the file's keys in batches, which it empties. Returns the libraries too.
fn read_keys(
    engine: &Engine,
    input: impl Read,
    expired: Expired,
    mut store: impl FnMut(&mut Vec<(Db, Entry)>) -> Result<()>,
) -> Result<(Loaded, Vec<Vec<u8>>)> {
    let (mut reader, mut loaded) = (FileReader::open(input)?, Loaded::default());
    reader.overflow = engine.page_disk();
    let (mut libraries, mut batch, mut batch_bytes) = (Vec::new(), Vec::new(), 0);
    let cutoff = if expired == Expired::Kept { 0 } else { engine.now() };
    while let Some(item) = reader.next()? {
        match item {
            Item::Aux { name, value } if name == STREAM_DB.as_bytes() => {
                loaded.stream_db = parse_int(&value).unwrap_or(0).max(0)
            }
            Item::Aux { .. } => {}
            Item::Library(source) => libraries.push(source),
            Item::Key { entry, .. } if entry.deadline().is_some_and(|at| at < cutoff) => {
                loaded.expired += 1
            }
            Item::Key { db, mut entry } => {
                entry.object_mut().map(|value| engine.persist_pages(value)).transpose()?;
                loaded.keys += 1;
                batch_bytes += entry.footprint();
                batch.push((database(engine, db)?, entry));
            }
        }
        if batch_bytes >= BATCH_BYTES {
            store(&mut batch)?;
            batch_bytes = 0;
        }
    }
    store(&mut batch)?;
    Ok((loaded, libraries))
}

fn restore_libraries(
    engine: &Engine,
    executor: &mut dyn Executor,
    libraries: &[Vec<u8>],
    policy: &[u8],
) -> Result<()> {
    let command: [&[u8]; 4] = [b"FUNCTION", b"RESTORE", &dump_libraries(libraries)[..], policy];
    apply(engine, |tx| {
        tx.exclusive()?;
        Ok(tx.nest(|tx| executor.execute(tx, &command)))
    })?
}

fn apply<R>(
    engine: &Engine,
    mut body: impl FnMut(&mut Tx<'_>) -> std::result::Result<R, TxError>,
) -> Result<R> {
    let outcome = engine.run_blocking(Db::FIRST, |tx| {
        tx.origin = Origin::Replay;
        body(tx)
    });
    Ok(outcome.map_err(Error::from)?)
}

fn store(
    engine: &Engine,
    intent: Intent,
    batch: &mut Vec<(Db, Entry)>,
    mut put: impl FnMut(&mut Tx<'_>, &[u8], &mut Entry) -> std::result::Result<(), TxError>,
) -> Result<()> {
    let mut key = Vec::new();
    apply(engine, |tx| {
        while let Some((db, entry)) = batch.last_mut() {
            entry.key().clone_into(&mut key);
            tx.db = *db;
            tx.begin(intent, &[&key])?;
            put(tx, &key, entry)?;
            tx.finish();
            batch.pop();
        }
        Ok(())
    })?;
    engine.write_journal().map_err(ReadError::from)
}
