//! A SQL source's pools, and the rule that no read is older than the primary was when it began.
//!
//! Where reads may reach another server than the one whose log we follow, each first asks that
//! one how far it has got, and waits for its own to get as far. So a read from a replica has the
//! change, or the barrier, that caused it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{
    Dialect, Fault, Progress, Purpose, Standing,
    feed::Hub,
    pool::{Pool, Pooled},
    rows::Rows,
    servers::Servers,
};
use crate::{
    base::Error,
    source::{
        Backend, Endpoint, Lookup,
        connector::{Driver, Outline},
        endpoint::Role,
    },
};

/// Key scans that may run at once. They have connections of their own, beside the lookups'.
const MAX_SCANS: usize = 2;
/// How long a read waits for a replica before it goes to the primary.
const REPLICA_PATIENCE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub(in crate::source) struct SqlSource<D: Dialect> {
    reads: Pools<D>,
    /// The server whose log we follow, unless `reads` can lead to no other.
    primary: Option<Pools<D>>,
    /// Whether reads may go there. As another user, they might be shown other rows.
    may_read_primary: bool,
    /// Set while `reads` has been found to lead to the primary, which then need not be asked.
    known_primary: Mutex<Option<Progress>>,
    pub(super) feed_servers: Arc<Servers<D>>,
    pub(super) hub: Hub<D>,
    pub(super) timeout: Duration,
}

struct Pools<D: Dialect> {
    lookups: Pool<D>,
    scans: Pool<D>,
}

impl<D: Dialect> Pools<D> {
    fn new(servers: Arc<Servers<D>>, max_concurrency: usize) -> Self {
        Self {
            lookups: Pool::new(servers.clone(), Purpose::Lookups, max_concurrency),
            scans: Pool::new(servers, Purpose::Scans, MAX_SCANS),
        }
    }

    async fn lease(&self, purpose: Purpose) -> Result<Pooled<D>, Fault> {
        if purpose == Purpose::Lookups { &self.lookups } else { &self.scans }.lease().await
    }
}

impl<D: Dialect> SqlSource<D> {
    pub fn new(
        endpoint: &Endpoint,
        max_concurrency: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let servers = |route, role| Servers::new(route, role, endpoint, timeout).map(Arc::new);
        let feed_route = endpoint.feed_route.as_ref().unwrap_or(&endpoint.route);
        let has_choice = feed_route.addresses.len() > 1;
        let feed_servers = servers(feed_route, if has_choice { Role::Primary } else { Role::Any })?;
        let may_differ = has_choice || endpoint.feed_route.is_some();
        Ok(Self {
            reads: Pools::new(servers(&endpoint.route, endpoint.route.role)?, max_concurrency),
            primary: may_differ.then(|| Pools::new(feed_servers.clone(), max_concurrency)),
            may_read_primary: feed_route.addresses[0].login() == endpoint.address().login(),
            known_primary: Mutex::default(),
            hub: Hub::new(feed_servers.clone()),
            feed_servers,
            timeout,
        })
    }

    /// A connection that sees all that the primary had committed before the call.
    pub(super) async fn lease(&self, purpose: Purpose) -> Result<Pooled<D>, Fault> {
        let mut lease = self.reads.lease(purpose).await?;
        let Some(primary) = &self.primary else { return Ok(lease) };
        match self.await_primary(lease.connection(), primary).await {
            Ok(true) => Ok(lease),
            outcome => {
                lease.finish(outcome)?;
                primary.lease(purpose).await
            }
        }
    }

    /// False if the server of `connection` stays behind, and the primary is to be read.
    async fn await_primary(
        &self,
        connection: &mut D::Connection,
        primary: &Pools<D>,
    ) -> Result<bool, Fault> {
        let known = self.known_primary.lock().clone();
        if let Some(known) = known
            && D::standing(connection, &known).await? == Standing::Same
        {
            return Ok(true);
        }
        let mut asking = primary.lookups.lease().await?;
        let progress = D::progress(asking.connection()).await;
        let progress = asking.finish(progress)?;
        let patience = if self.may_read_primary { REPLICA_PATIENCE } else { self.timeout / 2 };
        let (began, mut may_flush) = (Instant::now(), true);
        loop {
            let standing = D::standing(connection, &progress).await?;
            *self.known_primary.lock() = (standing == Standing::Same).then(|| progress.clone());
            if standing != Standing::Behind {
                return Ok(true);
            }
            // Read once, or the wait could end between the two checks with nothing flushed.
            let waited = began.elapsed();
            if waited >= REPLICA_PATIENCE && std::mem::take(&mut may_flush) {
                let mut asking = primary.lookups.lease().await?;
                let flushed = D::flush(asking.connection()).await;
                asking.finish(flushed)?;
            }
            if waited >= patience {
                let behind = || Fault::Failed("the replica is behind its primary".into());
                return self.may_read_primary.then_some(false).ok_or_else(behind);
            }
            tokio::time::sleep(waited.min(LONGEST_PAUSE)).await;
        }
    }

    /// Forgets every connection, since a restart leaves them dead, and a failover on the wrong server.
    pub(super) fn reconnect(&self) {
        for pools in std::iter::once(&self.reads).chain(&self.primary) {
            pools.lookups.expire();
        }
        *self.known_primary.lock() = None;
    }

    async fn outlines(
        connection: &mut D::Connection,
        tables: &[String],
    ) -> Result<Vec<Outline>, Fault> {
        let tables = if tables.is_empty() { D::tables(connection).await? } else { tables.to_vec() };
        let mut outlines = Vec::new();
        for table in &tables {
            outlines.push(D::outline(connection, table).await?);
        }
        Ok(outlines)
    }
}

impl<D: Dialect> Driver for SqlSource<D> {
    fn backend(self: Arc<Self>, lookup: &Lookup) -> Arc<dyn Backend> {
        Arc::new(Rows::new(self, lookup.clone()))
    }

    fn outline<'a>(&'a self, tables: &'a [String]) -> BoxFuture<'a, Result<Vec<Outline>, Error>> {
        Box::pin(async move {
            let mut lease = self.lease(Purpose::Scans).await?;
            let outlines = Self::outlines(lease.connection(), tables).await;
            Ok(lease.finish(outlines)?)
        })
    }
}
