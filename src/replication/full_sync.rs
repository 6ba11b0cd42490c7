//! Replaces a replica's data with a primary's snapshot.
//!
//! The snapshot is checked as it arrives and goes to a file. Until all of it is there, the old data
//! is served untouched. From then on a replica with a store keeps the file until it is loaded, so
//! that after a crash it loads it again: it is always left with the old data or the new.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    path::Path,
    time::{Duration, Instant},
};

use tokio::runtime::Handle;

use super::{backlog::Offset, link::Link, upstream::PrimaryLink};
use crate::{
    base::{Error, codec::Corrupt, sync_parent},
    engine::{Engine, Mode},
    keyspace::Db,
    rdb::{self, Executor, Expired, ReadError},
};

const ARRIVING: &str = "snapshot-arriving.rdb";
const ARRIVED: &str = "snapshot-to-load.rdb";
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 256 << 10;

struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length])?;
        Ok(length)
    }
}

/// Has `read` take the RDB file that comes next on the link.
pub(super) fn read_snapshot(
    link: &mut Link,
    read: impl FnOnce(&mut dyn Read) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let header = link.line()?;
    let mark = header.strip_prefix("$EOF:");
    let length =
        header.strip_prefix('$').and_then(|length| length.parse().ok()).or(mark.map(|_| u64::MAX));
    let length =
        length.ok_or_else(|| io::Error::other(format!("it sends no snapshot, but {header}")))?;
    let mut input = link.0.by_ref().take(length);
    read(&mut input)?;
    let mut ending = vec![0; mark.map_or(0, str::len)];
    input.read_exact(&mut ending)?;
    if mark.map_or(input.limit() != 0, |mark| mark.as_bytes() != ending) {
        return Err(Corrupt("its snapshot does not end where it should").into());
    }
    Ok(())
}

fn download(engine: &Engine, link: &mut Link, file: &File) -> Result<(), ReadError> {
    read_snapshot(link, |input| {
        let mut tee = Tee(input, BufWriter::with_capacity(BUFFER_BYTES, file));
        rdb::check(engine, &mut tee)?;
        Ok(tee.1.flush()?)
    })
}

pub(super) fn receive(
    primary_link: &mut PrimaryLink,
    link: &mut Link,
    id: &str,
    offset: Offset,
) -> Result<(), ReadError> {
    let host = primary_link.host.clone();
    let (replication, engine) = (host.replication(), &host.replication().engine);
    // A follower that was replaced may still be on its way out.
    let _one_at_a_time = replication.receiving.lock();
    let names = engine.folder().map(|folder| (folder.join(ARRIVING), folder.join(ARRIVED)));
    let mut file = match &names {
        Some((arriving, _)) => {
            File::options().read(true).write(true).create(true).truncate(true).open(arriving)?
        }
        None => tempfile::tempfile_in(&host.config().dir)?,
    };
    let arrived = download(engine, link, &file).and_then(|()| {
        names.iter().try_for_each(|_| file.sync_all())?;
        primary_link.while_wanted(|tx| {
            replication.abandon(&mut replication.history.lock());
            if let Some((arriving, arrived)) = &names {
                fs::rename(arriving, arrived)
                    .map_err(|cause| Error::io("cannot keep the snapshot", cause))?;
            }
            tx.engine().role.set_mode(Mode::LOADING, true);
            Ok(())
        })
    });
    if let (Err(_), Some((arriving, _))) = (&arrived, &names) {
        let _may_be_gone = fs::remove_file(arriving);
    }
    arrived?;

    tracing::info!("Loading the primary's snapshot");
    file.rewind()?;
    let mut spoke_at = Instant::now();
    let kept = names.as_ref().map(|(_, arrived)| arrived.as_path());
    let stream_db = load(engine, &mut primary_link.executor, file, kept, || {
        if spoke_at.elapsed() >= KEEPALIVE_INTERVAL {
            spoke_at = Instant::now();
            let _found_out_by_the_next_read = link.send_raw(b"\n");
        }
        // Only a shutdown can end the load, since REPLICAOF is refused meanwhile.
        Ok(primary_link.primary.check_wanted()?)
    })?;
    let mut history = replication.history.lock();
    history.restart(id.to_owned(), offset);
    (history.recording, history.db) = (true, stream_db);
    engine.role.set_mode(Mode::LOADING, false);
    Ok(())
}

/// Returns the database that the stream goes on in.
fn load(
    engine: &Engine,
    executor: &mut dyn Executor,
    file: File,
    kept_as: Option<&Path>,
    progress: impl FnMut() -> Result<(), ReadError>,
) -> Result<i64, ReadError> {
    kept_as.map(sync_parent).transpose()?;
    let databases: Vec<_> = engine.databases().collect();
    engine.run_blocking(Db::FIRST, |tx| tx.flush(&databases)).map_err(Error::from)?;
    let loaded = rdb::load(
        engine,
        executor,
        BufReader::with_capacity(BUFFER_BYTES, file),
        Expired::Kept,
        progress,
    )?;
    if let Some(path) = kept_as {
        Handle::current().block_on(engine.sync())?;
        fs::remove_file(path).and_then(|()| sync_parent(path))?;
    }
    engine.doubt_snapshot();
    tracing::info!("Loaded {} keys", loaded.keys);
    Ok(loaded.stream_db)
}

/// Finishes, at the start, a load that a crash interrupted. This blocks.
pub(crate) fn resume_load(engine: &Engine, executor: &mut dyn Executor) -> Result<(), Error> {
    let Some(folder) = engine.folder() else { return Ok(()) };
    let _mostly_absent = fs::remove_file(folder.join(ARRIVING));
    let path = folder.join(ARRIVED);
    if !path.exists() {
        return Ok(());
    }
    tracing::info!("Loading {}, which a primary sent before the last stop", path.display());
    let outcome = File::open(&path)
        .map_err(ReadError::from)
        .and_then(|file| load(engine, executor, file, Some(&path), || Ok(())));
    outcome.map(drop).map_err(|cause| {
        Error::io(format!("cannot load {}", path.display()), io::Error::other(cause))
    })
}
