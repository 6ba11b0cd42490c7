//! The images of a snapshot on their way out. What the reader has not taken yet waits in a file,
//! so neither memory nor a writer depends on how fast it is.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::{
    base::FileExt,
    keyspace::{Db, Entry},
};

/// More than this goes to the file.
const MEMORY_BYTES: usize = 2 << 20;
/// Without a file, as in a folder that cannot be written, the snapshot fails beyond this.
const MAX_MEMORY_BYTES: usize = 64 << 20;
/// The reader has enough to do with this much, and is given no more at once.
const AMPLE_BYTES: usize = 512 << 10;
/// Or with so many paged entries.
const AMPLE_PAGED: usize = 256;
/// A record's database and length.
const HEADER_BYTES: usize = 16;

/// Makes a file that is gone once it is closed.
pub(crate) type CreateFile = Box<dyn Fn() -> io::Result<File> + Send + Sync>;

pub(super) struct Spool {
    create_file: CreateFile,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    records: Records,
    /// The file has failed since the reader last came.
    is_stuck: bool,
    ending: Option<Ending>,
}

enum Ending {
    Whole,
    Failed(String),
}

/// Each is a header and then whole images. Their order does not matter.
#[derive(Default)]
pub(super) struct Records {
    memory: Vec<u8>,
    file: Option<File>,
    file_bytes: u64,
    /// Clones of paged entries, which the reader encodes as it goes.
    pub(super) paged: Vec<(Db, Entry)>,
}

impl Spool {
    pub(super) fn new(create_file: CreateFile) -> Self {
        Self { create_file, queue: Mutex::default(), changed: Condvar::new() }
    }

    pub(super) fn push(&self, db: Db, images: &[u8]) {
        if images.is_empty() {
            return;
        }
        let queue = &mut *self.queue.lock();
        if queue.ending.is_some() {
            return;
        }
        let header = [db.0.into(), images.len() as u64].map(u64::to_le_bytes);
        let (header, records) = (header.as_flattened(), &mut queue.records);
        let bytes = records.memory.len() + images.len();
        let spilled = (bytes > MEMORY_BYTES && (!queue.is_stuck || bytes > MAX_MEMORY_BYTES))
            .then(|| records.spill(&self.create_file, [header, images]));
        match spilled {
            Some(Ok(())) => {}
            // One value alone may be of any size.
            Some(Err(error)) if records.memory.len() > MAX_MEMORY_BYTES => {
                queue.ending = Some(Ending::Failed(format!("cannot spool the snapshot: {error}")));
            }
            _ => {
                queue.is_stuck |= spilled.is_some();
                records.memory.extend_from_slice(header);
                records.memory.extend_from_slice(images);
            }
        }
        if bytes >= AMPLE_BYTES / 2 {
            self.changed.notify_all();
        }
    }

    pub(super) fn push_paged(&self, db: Db, entry: Entry) {
        self.queue.lock().records.paged.push((db, entry));
        self.changed.notify_all();
    }

    /// Nothing more will come. Only the first outcome counts.
    pub(super) fn end(&self, outcome: Result<(), String>) {
        self.queue
            .lock()
            .ending
            .get_or_insert(outcome.map_or_else(Ending::Failed, |()| Ending::Whole));
        self.changed.notify_all();
    }

    /// Waits until the reader needs more, or until it is better to run ahead of it. Says whether
    /// to go on at all.
    pub(super) fn await_demand(&self, is_urgent: impl Fn() -> bool) -> bool {
        let mut queue = self.queue.lock();
        while queue.ending.is_none()
            && (queue.records.memory.len() >= AMPLE_BYTES
                || queue.records.file.is_some()
                || queue.records.paged.len() >= AMPLE_PAGED)
            && (queue.is_stuck || !is_urgent())
        {
            self.changed.wait_for(&mut queue, Duration::from_millis(10));
        }
        queue.ending.is_none()
    }

    /// Waits for some records, and says whether they are the last.
    pub(super) fn take(&self) -> io::Result<(Records, bool)> {
        let mut queue = self.queue.lock();
        while queue.ending.is_none()
            && queue.records.memory.is_empty()
            && queue.records.file.is_none()
            && queue.records.paged.is_empty()
        {
            self.changed.wait_for(&mut queue, Duration::from_millis(100));
        }
        if let Some(Ending::Failed(reason)) = &queue.ending {
            return Err(io::Error::other(reason.clone()));
        }
        queue.is_stuck = false;
        self.changed.notify_all();
        Ok((std::mem::take(&mut queue.records), queue.ending.is_some()))
    }
}

impl Records {
    /// Moves what is in memory to the file, with one more record. A failure changes nothing.
    fn spill(&mut self, create_file: &CreateFile, [header, images]: [&[u8]; 2]) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(create_file()?),
        };
        let mut end = self.file_bytes;
        for part in [&self.memory, header, images] {
            file.write_all_at(part, end)?;
            end += part.len() as u64;
        }
        self.file_bytes = end;
        self.memory.clear();
        Ok(())
    }

    /// A long record comes in several pieces, one after the other.
    pub(super) fn read(self, mut write: impl FnMut(Db, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut read_all = |input: &mut dyn io::BufRead| {
            while !input.fill_buf()?.is_empty() {
                let mut header = [0; HEADER_BYTES];
                input.read_exact(&mut header)?;
                let [db, mut left] = [0, 1].map(|at| u64::from_le_bytes(header.as_chunks().0[at]));
                while left > 0 {
                    let piece = input.fill_buf()?;
                    let length = piece.len().min(left as usize);
                    if length == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    write(Db(db as u16), &piece[..length])?;
                    input.consume(length);
                    left -= length as u64;
                }
            }
            io::Result::Ok(())
        };
        if let Some(mut file) = self.file {
            file.rewind()?;
            read_all(&mut BufReader::with_capacity(AMPLE_BYTES, file.take(self.file_bytes)))?;
        }
        read_all(&mut &self.memory[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(spool: &Spool) -> io::Result<[usize; 2]> {
        spool.end(Ok(()));
        let mut bytes = [0; 2];
        spool.take()?.0.read(|db, piece| {
            assert!(piece.iter().all(|&byte| u16::from(byte) == db.0));
            bytes[db.index()] += piece.len();
            Ok(())
        })?;
        Ok(bytes)
    }

    #[test]
    fn a_reader_that_never_comes_costs_no_memory() {
        let spool = Spool::new(Box::new(tempfile::tempfile));
        for round in 0..10 {
            spool.push(Db(round % 2), &vec![round as u8 % 2; 700_001]);
            assert!(spool.queue.lock().records.memory.len() < 2 * MEMORY_BYTES);
        }
        assert_eq!(contents(&spool).unwrap(), [3_500_005; 2]);
    }

    #[test]
    fn without_a_file_it_holds_some_and_then_fails() {
        let spools = [3, 70].map(|megabytes| {
            let spool = Spool::new(Box::new(|| Err(io::Error::other("read-only"))));
            (0..megabytes).for_each(|_| spool.push(Db(0), &vec![0; 1 << 20]));
            spool
        });
        assert_eq!(contents(&spools[0]).unwrap(), [3 << 20, 0]);
        assert!(contents(&spools[1]).unwrap_err().to_string().contains("read-only"));
    }
}
