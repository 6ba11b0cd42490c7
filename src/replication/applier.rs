//! Runs a primary's commands, and sees to those that are about the link itself or carry notes.

use std::sync::Arc;

use super::{Host, translate::NOTE};
use crate::{
    base::Error,
    engine::{Engine, Intent, Tx, TxError},
    rdb::{Executor, ReadError},
    store::{Effect, effects},
};

pub(super) struct ReplicaApplier {
    commands: Box<dyn Executor>,
    pub(super) asked_to_acknowledge: bool,
}

impl ReplicaApplier {
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self { commands: host.executor(), asked_to_acknowledge: false }
    }
}

impl Executor for ReplicaApplier {
    fn fetch_ahead(&self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), TxError> {
        self.commands.fetch_ahead(tx, words)
    }

    fn confine(&self, engine: &Engine, words: &[&[u8]], hashes: &mut Vec<u64>) -> bool {
        match words {
            [name, ..] if name.eq_ignore_ascii_case(b"REPLCONF") => true,
            [name, message] if name.eq_ignore_ascii_case(b"PING") => {
                let Some(note) = message.strip_prefix(NOTE) else { return false };
                for (_, effect) in effects(note).map_while(Result::ok) {
                    if let Effect::Key { key, .. } = effect {
                        hashes.push(engine.hash(key));
                    }
                }
                true
            }
            _ => self.commands.confine(engine, words, hashes),
        }
    }

    fn key<'a>(&self, words: &[&'a [u8]]) -> Option<&'a [u8]> {
        let [b"PING", message] = words else { return self.commands.key(words) };
        match effects(message.strip_prefix(NOTE)?).next()? {
            Ok((_, Effect::Key { key, .. })) => Some(key),
            _ => None,
        }
    }

    fn execute(&mut self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), ReadError> {
        if words[0].eq_ignore_ascii_case(b"REPLCONF") {
            self.asked_to_acknowledge = true;
        } else if !words[0].eq_ignore_ascii_case(b"PING") {
            self.commands.execute(tx, words)?;
        } else if let Some(note) = words.get(1).and_then(|message| message.strip_prefix(NOTE)) {
            for effect in effects(note) {
                if let (_, Effect::Key { key, change, .. }) = effect? {
                    let outcome =
                        tx.begin(Intent::Write, &[key]).and_then(|()| tx.repeat(key, change));
                    tx.finish();
                    outcome.map_err(Error::from)?;
                }
            }
        } else if let Some(message) = words.get(1) {
            tx.shield().apply_note(message).map_err(Error::from)?;
        }
        Ok(())
    }
}
