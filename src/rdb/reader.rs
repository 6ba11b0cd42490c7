//! Reads an RDB file as a stream, holding one key at a time.

use std::{
    io::{self, Read},
    sync::Arc,
};

use super::{
    decode,
    error::{ReadError, Result},
    format::{CHECKSUM, Dialect, FIRST_VERSION_WITH_CHECKSUM, aux, opcode},
    input::Input,
    template::Templates,
};
use crate::{
    base::codec::Corrupt,
    keyspace::{Entry, Freshness, Meta, Provenance},
    value::paging::Disk,
};

pub(crate) enum Item {
    /// A fact about the file, such as who wrote it.
    Aux {
        name: Vec<u8>,
        value: Vec<u8>,
    },
    /// The source code of a function library.
    Library(Vec<u8>),
    Key {
        db: usize,
        entry: Entry,
    },
}

/// Reads no byte beyond the file's end, so commands can follow it. Give it a buffered input.
pub(crate) struct FileReader<R> {
    input: Summed<R>,
    version: u16,
    dialect: Dialect,
    db: usize,
    templates: Templates,
    /// Where collections that outgrow memory put their pages.
    pub(super) overflow: Option<Arc<dyn Disk>>,
}

/// The checksum is many times faster on large pieces than on single fields.
const SUMMED_PIECE_BYTES: usize = 32 * 1024;

struct Summed<R> {
    inner: R,
    digest: crc_fast::Digest,
    unsummed: Vec<u8>,
}

impl<R> Summed<R> {
    fn catch_up(&mut self) {
        self.digest.update(&self.unsummed);
        self.unsummed.clear();
    }
}

impl<R: Read> Read for Summed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = buffer.len().min(SUMMED_PIECE_BYTES);
        let length = self.inner.read(&mut buffer[..limit])?;
        self.unsummed.extend_from_slice(&buffer[..length]);
        if self.unsummed.len() >= SUMMED_PIECE_BYTES {
            self.catch_up();
        }
        Ok(length)
    }
}

impl<R: Read> FileReader<R> {
    pub(crate) fn open(inner: R) -> Result<Self> {
        const NOT_RDB: Corrupt = Corrupt("it does not start like an RDB file");
        let digest = crc_fast::Digest::new(CHECKSUM);
        let mut input = Summed { inner, digest, unsummed: Vec::new() };
        let header: [u8; 9] = input.array()?;
        let digits = header.strip_prefix(b"REDIS").or(header.strip_prefix(b"VALKEY"));
        let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        let version = version.ok_or(NOT_RDB)?;
        let too_new = || ReadError::Unsupported(format!("version {version} of the RDB format"));
        let dialect = Dialect::of(version).ok_or_else(too_new)?;
        Ok(Self { input, version, dialect, db: 0, overflow: None, templates: Templates::default() })
    }

    /// Whether Seawall wrote this file. Call it first; it uses up an item.
    pub(crate) fn was_written_by_us(mut self) -> Result<bool> {
        Ok(matches!(self.next()?, Some(Item::Aux { name, .. }) if name == aux::WRITER))
    }

    /// `None` at the end of the file, once its checksum has been found right.
    pub(crate) fn next(&mut self) -> Result<Option<Item>> {
        let mut meta = Meta::default();
        loop {
            let input = &mut self.input;
            let key = match input.byte()? {
                opcode::END => return self.verify().map(|()| None),
                opcode::LIBRARY => return Ok(Some(Item::Library(input.string()?))),
                opcode::AUX => match (input.string()?, input.string()?) {
                    (name, value) if name == aux::OWN_KEY => {
                        let input = &mut &value[..];
                        let (deadline, tag) = (input.moment()?, input.byte()?);
                        meta.deadline = (deadline != 0).then_some(deadline);
                        read_key(
                            input,
                            (tag, self.dialect, &self.templates),
                            self.db,
                            meta,
                            self.overflow.as_ref(),
                        )?
                    }
                    (name, value) if name == aux::COPY => {
                        let input = &mut &value[..];
                        let (until, definition) = (input.number()?, input.number()?);
                        // Version 0.1 wrote none.
                        let provenance =
                            Provenance::decode(&mut crate::base::codec::Reader::new(input))
                                .unwrap_or_default();
                        meta.freshness = Some(Freshness { until, definition, provenance });
                        continue;
                    }
                    (name, value) => return Ok(Some(Item::Aux { name, value })),
                },
                first @ (opcode::TEMPLATE | opcode::KEY_METADATA_OR_SLOT_IMPORT..) => {
                    self.read_context(first, &mut meta)?;
                    continue;
                }
                tag => read_key(
                    input,
                    (tag, self.dialect, &self.templates),
                    self.db,
                    meta,
                    self.overflow.as_ref(),
                )?,
            };
            if key.is_some() {
                return Ok(key);
            }
            meta = Meta::default();
        }
    }

    /// Reads something that only describes the keys that follow it.
    fn read_context(&mut self, opcode: u8, meta: &mut Meta) -> Result<()> {
        let input = &mut self.input;
        let unsupported = |what: &str| Err(ReadError::Unsupported(what.into()));
        match opcode {
            opcode::SELECT => self.db = input.number()?.try_into().unwrap_or(usize::MAX),
            opcode::DEADLINE_MILLIS => meta.deadline = Some(input.moment()?),
            opcode::DEADLINE_SECONDS => {
                meta.deadline = Some(u64::from(u32::from_le_bytes(input.array()?)) * 1000);
            }
            opcode::TEMPLATE => self.templates.read_one(input)?,
            opcode::IDLE_SECONDS => _ = input.number()?,
            opcode::FREQUENCY => _ = input.byte()?,
            opcode::TABLE_SIZES => _ = (input.number()?, input.number()?),
            opcode::SLOT_SIZES => _ = (input.number()?, input.number()?, input.number()?),
            opcode::MODULE_DATA => skip_empty_module_data(input)?,
            opcode::LIBRARY_PRERELEASE => return unsupported("functions of a Redis 7 prerelease"),
            _ if self.dialect == Dialect::Valkey => return unsupported("a half-imported slot"),
            _ => return unsupported("metadata that a module attached to a key"),
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<()> {
        if self.version < FIRST_VERSION_WITH_CHECKSUM {
            return Ok(());
        }
        self.input.catch_up();
        match u64::from_le_bytes(self.input.inner.array()?) {
            // Written under `rdbchecksum no`.
            0 => Ok(()),
            stated if stated == self.input.digest.finalize() => Ok(()),
            _ => Err(Corrupt("its checksum is wrong").into()),
        }
    }
}

fn read_key(
    input: &mut impl Input,
    encoding: (u8, Dialect, &Templates),
    db: usize,
    meta: Meta,
    overflow: decode::Overflow<'_>,
) -> Result<Option<Item>> {
    let key = input.string()?;
    match decode::entry(input, encoding, &key, meta, overflow) {
        Ok(entry) => Ok(entry.map(|entry| Item::Key { db, entry })),
        Err(cause) => Err(ReadError::AtKey { db, key, cause: cause.into() }),
    }
}

/// Modules that are loaded but unused, such as a search module with no index, save only zeros.
fn skip_empty_module_data(input: &mut impl Input) -> Result<()> {
    const END: u64 = 0;
    const SIGNED: u64 = 1;
    const UNSIGNED: u64 = 2;
    let name = decode::module_name(input.number()?);
    let _when_to_load = (input.number()?, input.number()?);
    loop {
        match input.number()? {
            END => return Ok(()),
            SIGNED | UNSIGNED if input.number()? == 0 => {}
            _ => return Err(ReadError::Unsupported(format!("data of the module type {name}"))),
        }
    }
}
