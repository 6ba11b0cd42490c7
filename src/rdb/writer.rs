//! Writes an RDB file as a stream.
//!
//! It says version 10, which Redis and Valkey both load, and uses plain encodings. What they lack is
//! in auxiliary fields, which they skip: `seawall-ver` (first, and how we know our own file),
//! `seawall-copy` (the next key's logical deadline and definition) and `seawall-key` (a whole filter).

use std::io::{self, Write};

use super::{
    encode,
    format::{CHECKSUM, COMMON_VERSION, Dialect, NEVER, VALKEY_VERSION, aux, opcode, tag},
    output::Output,
};
use crate::keyspace::Entry;

pub(crate) struct FileWriter<W> {
    out: W,
    digest: crc_fast::Digest,
    db: Option<u16>,
}

impl<W: Write> FileWriter<W> {
    /// A Redis file says version 10 whatever it holds, so that Valkey and Redis 7.0 load it too.
    /// They stop with an error only if they meet a feature that they lack.
    pub(crate) fn start(out: W, dialect: Dialect, facts: &[(&str, String)]) -> io::Result<Self> {
        let mut bytes = match dialect {
            Dialect::Redis | Dialect::Redis7 => format!("REDIS{COMMON_VERSION:04}").into_bytes(),
            Dialect::Valkey => format!("VALKEY{VALKEY_VERSION:03}").into_bytes(),
        };
        write_aux(&mut bytes, aux::WRITER, env!("CARGO_PKG_VERSION").as_bytes());
        for (name, value) in facts {
            write_aux(&mut bytes, name.as_bytes(), value.as_bytes());
        }
        let mut writer = Self { out, digest: crc_fast::Digest::new(CHECKSUM), db: None };
        writer.write(&bytes)?;
        Ok(writer)
    }

    pub(crate) fn library(&mut self, source: &[u8]) -> io::Result<()> {
        let mut bytes = vec![opcode::LIBRARY];
        bytes.string(source);
        self.write(&bytes)
    }

    /// Adds keys that [`encode_key`] made, or the next piece of one. Databases may come in any
    /// order, and more than once.
    pub(crate) fn keys(&mut self, db: u16, encoded: &[u8]) -> io::Result<()> {
        if self.db.replace(db) != Some(db) {
            let mut select = vec![opcode::SELECT];
            select.number(db.into());
            self.write(&select)?;
        }
        self.write(encoded)
    }

    pub(crate) fn finish(mut self) -> io::Result<W> {
        self.write(&[opcode::END])?;
        self.out.write_all(&self.digest.finalize().to_le_bytes())?;
        Ok(self.out)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.digest.update(bytes);
        self.out.write_all(bytes)
    }
}

fn write_aux(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    out.push(opcode::AUX);
    out.string(name);
    out.string(value);
}

/// Appends a key as a file holds it.
pub(crate) fn encode_key(
    out: &mut Vec<u8>,
    entry: &Entry,
    dialect: Dialect,
    drain: encode::Drain<'_>,
) {
    let (meta, tag) = (entry.meta(), encode::tag_for(entry, dialect));
    let mut key_and_value = |out: &mut Vec<u8>| {
        out.push(tag);
        out.string(entry.key());
        encode::value(out, entry, tag, drain);
    };
    let mut wrapped = Vec::new();
    if tag == tag::SEAWALL {
        wrapped.moment(meta.deadline.unwrap_or(NEVER));
        key_and_value(&mut wrapped);
        return write_aux(out, aux::OWN_KEY, &wrapped);
    }
    if let Some(copy) = meta.copy() {
        wrapped.number(copy.until);
        wrapped.number(copy.definition);
        copy.provenance.encode(&mut wrapped);
        write_aux(out, aux::COPY, &wrapped);
    }
    if let Some(deadline) = meta.deadline {
        out.push(opcode::DEADLINE_MILLIS);
        out.moment(deadline);
    }
    key_and_value(out);
}
