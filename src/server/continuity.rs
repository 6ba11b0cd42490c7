//! What carries data beyond this process and its store: the import, backups, replication
//! and the cluster.

use std::{sync::Arc, time::Duration};

use crate::{
    base::Error,
    cluster::Cluster,
    config::{ClusterMode, Config},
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
    if shared.config().cluster_enabled == ClusterMode::No {
        return Replication::start(shared.clone()).await;
    }
    let joined = Cluster::join(engine, shared.config.clone()).await?;
    let cluster = shared.cluster.get_or_init(|| joined.cluster.clone());
    let mut config = Config::clone(&shared.config());
    config.replicaof = joined.primary(&config);
    shared.config.store(config.into());
    Replication::start(shared.clone()).await?;
    joined.start(shared.clone(), engine.clone()).await;
    tokio::spawn(dismiss_subscribers(shared.clone(), cluster.clone()));
    Ok(())
}

/// Ends the subscriptions to shard channels whenever their slots have left.
async fn dismiss_subscribers(shared: Arc<Shared>, cluster: Arc<Cluster>) {
    loop {
        let slots = cluster.router.current().slots.clone();
        shared.hub.broker.lock().dismiss(|channel| slots.has_key(channel));
        cluster.router.until(|routing| routing.slots != slots).await;
    }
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
    if let Some(cluster) = shared.cluster.get() {
        cluster.stop().await;
    }
    shared.replication.stop().await;
    shared.backups.stop(&shared.config(), shared.final_snapshot.get().copied()).await;
}
