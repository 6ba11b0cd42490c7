//! Gives the layers below the command table a way to run commands that were recorded elsewhere.

use std::sync::Arc;

use super::{CommandError, Session, Shared, Unblock, dispatch, dispatch::Call, table::Table};
use crate::{
    base::ErrorKind,
    config::Config,
    engine::{Engine, Tx, TxError},
    rdb::{Executor, ReadError},
    replication::{Host, Replication},
    resp::Reply,
};

struct Replay {
    session: Session,
    /// Under the commands' real names, whatever `rename-command` says.
    table: Table,
    discarded: Reply,
}

impl Executor for Replay {
    fn fetch_ahead(&self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), TxError> {
        let Ok(spec) = self.table.find(words) else { return Ok(()) };
        tx.fetch_wanted(spec.intent, spec.wanted(words))
    }

    fn confine(&self, engine: &Engine, words: &[&[u8]], hashes: &mut Vec<u64>) -> bool {
        let Ok(spec) = self.table.find(words) else { return false };
        hashes.extend(spec.row.keys_in(words).iter().map(|key| engine.hash(key)));
        spec.is_confined
    }

    fn key<'a>(&self, words: &[&'a [u8]]) -> Option<&'a [u8]> {
        self.table.find(words).ok()?.row.keys_in(words).first().copied()
    }

    fn execute(&mut self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), ReadError> {
        self.session.refresh();
        self.session.db = tx.db;
        let spec = self.table.find(words).or_else(|_| self.session.shared.table.find(words));
        let outcome = spec.and_then(|spec| {
            let call = Call::new(tx, spec, words);
            dispatch::run_nested(&mut self.session, tx, call, &mut self.discarded)
        });
        self.session.next = None;
        self.discarded.clear(64 << 10);
        outcome.map_err(|error| match error {
            CommandError::Engine(error) if error.kind() != ErrorKind::Refused => error.into(),
            error => ReadError::Command {
                command: words[0].escape_ascii().to_string(),
                reason: error.to_string(),
            },
        })
    }
}

impl Host for Shared {
    fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    fn replication(&self) -> &Replication {
        &self.replication
    }

    fn role_changed(&self, primary: Option<(String, u16)>) {
        if primary.is_some() {
            self.clients.all().iter().for_each(|client| _ = client.unblock(Unblock::Demotion));
        }
        let _one_at_a_time = self.configuring.lock();
        let mut config = Config::clone(&self.config.load());
        config.replicaof = primary;
        self.config.store(Arc::new(config));
    }

    fn hold_writes(&self, held: bool) {
        self.change_pause(|pause| pause.for_failover = held);
    }

    fn pairing(&self) -> Option<String> {
        self.cluster.get()?.pairing()
    }

    fn executor(self: Arc<Self>) -> Box<dyn Executor> {
        let session = Session::new(self);
        Box::new(Replay { session, table: Table::new(), discarded: Reply::default() })
    }
}
