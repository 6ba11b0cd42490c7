//! What carries data beyond this process and its store: the import, backups and replication.

use std::{sync::Arc, time::Duration};

use crate::{
    base::Error,
    rdb::Import,
    replication,
    replication::{Host, Replication},
    session::Shared,
};

const TICK: Duration = Duration::from_millis(100);

/// Completes the data and takes up the configured role. No client may be served before this ends.
pub(super) async fn begin(shared: &Arc<Shared>, import: Import) -> Result<(), Error> {
    let (engine, mut executor) = (&shared.engine, shared.clone().executor());
    tokio::task::block_in_place(|| {
        import.run(engine, &mut *executor)?;
        replication::resume_load(engine, &mut *executor)
    })?;
    Replication::start(shared.clone()).await
}

/// Does the periodic work, until the shutdown.
pub(super) async fn keep_up(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(TICK).await;
        let config = shared.config();
        shared.replication.tick(&config).await;
        shared.backups.tick(&config).await;
    }
}

/// Called once no client is served any more.
pub(super) async fn end(shared: &Shared) {
    shared.replication.stop().await;
    shared.backups.stop(&shared.config(), shared.final_snapshot.get().copied()).await;
}
