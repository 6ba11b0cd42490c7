//! The function libraries, which are stored as one key of a hidden database.

use super::Scripting;
use crate::{
    base::Error,
    engine::{Intent, Tx, TxError},
    keyspace::Db,
    rdb,
    script::{Libraries, OnConflict},
    session::{CommandError, Shared},
};

pub(crate) const STORAGE_KEY: &[u8] = crate::rdb::LIBRARIES_KEY;

/// Gives `work` the compiled libraries, in an exclusive transaction.
pub(crate) fn with_libraries<T>(
    shared: &Shared,
    tx: &mut Tx,
    work: impl FnOnce(&mut Libraries, &mut Tx) -> Result<T, CommandError>,
) -> Result<T, CommandError> {
    tx.exclusive()?;
    let Scripting { libraries, figures, .. } = &shared.scripting;
    let mut compiled = libraries.lock();
    let libraries = match &mut *compiled {
        Some(libraries) => libraries,
        absent => absent.insert(compile_stored(shared, tx)?),
    };
    let outcome = work(libraries, tx);
    figures.note_libraries(libraries);
    outcome
}

#[cold]
pub(crate) fn compile_stored(shared: &Shared, tx: &mut Tx) -> Result<Libraries, CommandError> {
    let stored = tx.in_db(Db::SYSTEM, |tx| {
        tx.string(STORAGE_KEY).map(|payload| payload.map(rdb::libraries::sources))
    })?;
    let stored = stored.transpose().map_err(|corrupt| TxError::from(Error::from(corrupt)))?;
    let mut libraries = Libraries::default();
    let memory_limit = shared.config.load().script_memory_limit as usize;
    libraries.install(&stored.unwrap_or_default(), OnConflict::Flush, memory_limit)?;
    Ok(libraries)
}

impl Scripting {
    /// Compiles the stored libraries, at a start. If that fails, each use of them tries again.
    pub(crate) fn warm_up(shared: &Shared) {
        let outcome = shared.engine.run_blocking(Db::SYSTEM, |tx| {
            // As a read it would count as a hit or a miss.
            tx.exclusive().and_then(|()| tx.begin(Intent::Write, &[STORAGE_KEY]))?;
            match with_libraries(shared, tx, |_, _| Ok(())) {
                Err(CommandError::Wait) => Err(TxError::Wait),
                outcome => Ok(outcome),
            }
        });
        if let Ok(Err(error)) = outcome {
            tracing::warn!("the stored function libraries do not load: {error}");
        }
    }
}
