//! Replays a stream of commands, from an append-only file or from a primary.
//!
//! Only whole transactions are run, a few in each *step*. A step is one transaction of ours, which
//! holds only the shards of its keys, unless a command needs more.

use std::{collections::VecDeque, io::Read, ops::Range};

use super::error::{ReadError, Result};
use crate::{
    base::{codec::Corrupt, number::parse_int},
    engine::{Engine, Intent, Origin, Tx, TxError},
    keyspace::Db,
    resp::{Limits, Parser, Request},
};

const READ_BYTES: usize = 64 << 10;
/// A step ends with the transaction that brings it to this many commands.
const STEP_COMMANDS: usize = 16;
/// No transaction may be larger.
const MAX_BUFFERED_BYTES: usize = 2 << 30;
const NOT_A_COMMAND: Corrupt = Corrupt("something in it is not a command");

/// The way to the command table, which is above this layer. It works in the transaction's database.
pub(crate) trait Executor: Send {
    /// Starts loading the command's cold keys; see [`Tx::fetch_ahead`].
    fn fetch_ahead(&self, tx: &mut Tx<'_>, words: &[&[u8]]) -> std::result::Result<(), TxError>;
    /// Adds the hashes of the command's keys, and says whether it touches no others.
    fn confine(&self, engine: &Engine, words: &[&[u8]], hashes: &mut Vec<u64>) -> bool;
    /// The first key that the command names.
    fn key<'a>(&self, words: &[&'a [u8]]) -> Option<&'a [u8]>;
    /// Runs the command inside [`Tx::nest`].
    fn execute(&mut self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<()>;
}

pub(crate) struct Replayer {
    buffer: Vec<u8>,
    parser: Parser,
    parsed_bytes: usize,
    /// Places in `buffer`.
    words: Vec<Range<usize>>,
    /// Places in `words`. `SELECT`, `MULTI` and `EXEC` are already taken out.
    commands: Vec<(Selected, Range<usize>)>,
    db: Selected,
    in_transaction: bool,
    /// What has been run.
    done: Ready,
    /// Where the steps after that end, but for a last, short one.
    steps: VecDeque<Ready>,
    ready: Ready,
}

/// The number that `SELECT` was given, which may be of no database here.
type Selected = i64;

/// The part that ends with a whole transaction.
#[derive(Clone, Copy, Default)]
struct Ready {
    bytes: usize,
    words: usize,
    commands: usize,
    db: Selected,
}

impl Replayer {
    pub(crate) fn new(db: Selected) -> Self {
        let (buffer, parser, words, commands, steps) = Default::default();
        let ready = Ready { db, ..Ready::default() };
        Self {
            buffer,
            parser,
            parsed_bytes: 0,
            words,
            commands,
            db,
            in_transaction: false,
            done: ready,
            steps,
            ready,
        }
    }

    /// Reads once, and says whether anything came.
    pub(crate) fn fill(&mut self, input: &mut impl Read) -> Result<bool> {
        let filled = self.buffer.len();
        if filled > MAX_BUFFERED_BYTES {
            return Err(ReadError::Unsupported("a transaction of more than 2 GB".into()));
        }
        self.buffer.resize(filled + READ_BYTES, 0);
        let read = input.read(&mut self.buffer[filled..]);
        self.buffer.truncate(filled + *read.as_ref().unwrap_or(&0));
        self.parse()?;
        Ok(read? > 0)
    }

    fn parse(&mut self) -> Result<()> {
        let limits = Limits { max_bulk_bytes: MAX_BUFFERED_BYTES, authenticated: true };
        let mut words = Vec::new();
        loop {
            words.clear();
            let rest = &self.buffer[self.parsed_bytes..];
            self.parsed_bytes += match self.parser.parse(rest, limits, &mut words) {
                Ok(None) => return Ok(()),
                Ok(Some(Request::InPlace { wire_bytes })) => wire_bytes,
                // A timestamp of an append-only file, or a primary's sign of life.
                Ok(Some(Request::Inline { wire_bytes, .. })) if b"#\r\n".contains(&rest[0]) => {
                    wire_bytes
                }
                Ok(Some(Request::Inline { .. })) | Err(_) => return Err(NOT_A_COMMAND.into()),
            };
            match words[..] {
                [] => {}
                [name] if name.eq_ignore_ascii_case(b"MULTI") => self.in_transaction = true,
                [name] if name.eq_ignore_ascii_case(b"EXEC") => self.in_transaction = false,
                [name, db] if name.eq_ignore_ascii_case(b"SELECT") => {
                    self.db = parse_int(db).ok_or(NOT_A_COMMAND)?
                }
                _ => {
                    let (first, base) = (self.words.len(), self.buffer.as_ptr().addr());
                    let starts = words.iter().map(|word| (word.as_ptr().addr() - base, word.len()));
                    self.words.extend(starts.map(|(start, length)| start..start + length));
                    self.commands.push((self.db, first..self.words.len()));
                }
            }
            if !self.in_transaction {
                let (words, commands) = (self.words.len(), self.commands.len());
                self.ready = Ready { bytes: self.parsed_bytes, words, commands, db: self.db };
                if commands - self.steps.back().unwrap_or(&self.done).commands >= STEP_COMMANDS {
                    self.steps.push_back(self.ready);
                }
            }
        }
    }

    /// Whether a whole transaction has come and has not been run.
    pub(crate) fn is_ready(&self) -> bool {
        self.done.bytes < self.ready.bytes
    }

    /// How much has come and has not been run.
    pub(crate) fn pending_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Visits the commands that have not been run, up to `end`.
    fn for_each(
        &self,
        end: Ready,
        tx: &mut Tx<'_>,
        mut visit: impl FnMut(&mut Tx<'_>, Option<Db>, &[&[u8]]),
    ) {
        let mut words = Vec::new();
        for (db, places) in &self.commands[self.done.commands..end.commands] {
            words.clear();
            words
                .extend(self.words[places.clone()].iter().map(|place| &self.buffer[place.clone()]));
            let db = tx.engine().db(*db);
            tx.in_db(db.unwrap_or(Db::FIRST), |tx| visit(tx, db, &words));
        }
    }

    /// Ends in `Wait` until there is room, and the keys of all steps are in memory.
    pub(crate) fn prepare(
        &self,
        tx: &mut Tx<'_>,
        executor: &dyn Executor,
    ) -> std::result::Result<(), TxError> {
        tx.origin = Origin::Replay;
        let mut fetched = Ok(());
        if tx.engine().is_durable() {
            tx.begin(Intent::Grow, &[])?;
            self.for_each(self.ready, tx, |tx, _, words| {
                if let Err(wait) = executor.fetch_ahead(tx, words) {
                    fetched = Err(wait);
                }
            });
        }
        fetched
    }

    /// Takes the locks of the next step, and says whether there is one. It may end in `Wait`.
    pub(crate) fn lock_step(
        &mut self,
        tx: &mut Tx<'_>,
        executor: &dyn Executor,
    ) -> std::result::Result<bool, TxError> {
        tx.finish();
        if !self.is_ready() {
            self.forget_done();
            return Ok(false);
        }
        let (mut hashes, mut is_confined) = (Vec::with_capacity(STEP_COMMANDS), true);
        self.for_each(*self.steps.front().unwrap_or(&self.ready), tx, |tx, _, words| {
            is_confined &= executor.confine(tx.engine(), words, &mut hashes);
        });
        let locked = if is_confined { tx.reserve(&hashes) } else { tx.exclusive() };
        locked.map(|()| true)
    }

    /// Runs the step that is locked. A failure stops nothing. Returns its bytes as they came, and
    /// the database that is selected after them.
    pub(crate) fn run_step(
        &mut self,
        tx: &mut Tx<'_>,
        executor: &mut dyn Executor,
        mut failed: impl FnMut(ReadError),
    ) -> (&[u8], Selected) {
        let end = self.steps.pop_front().unwrap_or(self.ready);
        tx.nest(|tx| {
            self.for_each(end, tx, |tx, db, words| match db {
                Some(_) => executor.execute(tx, words).unwrap_or_else(&mut failed),
                None => failed(ReadError::Command {
                    command: words[0].escape_ascii().to_string(),
                    reason: "its database is beyond `databases`".into(),
                }),
            });
        });
        let start = std::mem::replace(&mut self.done, end).bytes;
        (&self.buffer[start..end.bytes], end.db)
    }

    fn forget_done(&mut self) {
        let Ready { bytes, words, commands, db } = self.ready;
        let shift = |range: &mut Range<usize>, by| *range = range.start - by..range.end - by;
        self.buffer.drain(..bytes);
        self.buffer.shrink_to(4 * READ_BYTES.max(self.buffer.len()));
        self.words.drain(..words);
        self.words.iter_mut().for_each(|place| shift(place, bytes));
        self.commands.drain(..commands);
        self.commands.iter_mut().for_each(|(_, places)| shift(places, words));
        self.parsed_bytes -= bytes;
        self.ready = Ready { db, ..Ready::default() };
        self.done = self.ready;
    }
}
