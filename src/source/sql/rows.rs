//! One namespace's rows in a SQL source.
//!
//! A plan (the key's types and the SQL) is read from the catalogue, and kept until it ages or the feed
//! reports a change. An id is split into every tuple that those types can hold, and the batch is asked
//! for through the index. Ids of a type that we cannot validate go one to a query, so that none can
//! fail another.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    Dialect, Fault, Plan, SqlSource,
    key::{KeyKind, Tuple},
    pool::Pooled,
    within,
};
use crate::{
    base::Error,
    source::{
        Backend, Failure, Feed, FeedEvent, Loaded, Lookup, Row,
        backend::{Events, Found},
    },
};

const MAX_BATCH: usize = 256;
/// How long an `ALTER TABLE` can go unnoticed where there is no change feed.
const PLAN_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Rows<D: Dialect> {
    source: Arc<SqlSource<D>>,
    lookup: Lookup,
    planned: Arc<ArcSwapOption<Planned<D>>>,
    /// Lets one of many concurrent loads read the catalogue for all.
    planning: tokio::sync::Mutex<()>,
}

struct Planned<D: Dialect> {
    plan: Plan<D>,
    at: Instant,
}

impl<D: Dialect> Rows<D> {
    pub fn new(source: Arc<SqlSource<D>>, lookup: Lookup) -> Self {
        Self { source, lookup, planned: Arc::default(), planning: Default::default() }
    }

    fn current_plan(&self) -> Option<Arc<Planned<D>>> {
        self.planned.load_full().filter(|planned| planned.at.elapsed() < PLAN_LIFETIME)
    }

    async fn plan(&self, connection: &mut D::Connection) -> Result<Arc<Planned<D>>, Fault> {
        let _turn = self.planning.lock().await;
        if let Some(planned) = self.current_plan() {
            return Ok(planned);
        }
        let at = Instant::now();
        let planned = Arc::new(Planned { plan: D::plan(connection, &self.lookup).await?, at });
        self.planned.store(Some(planned.clone()));
        Ok(planned)
    }

    /// `None` asks for no row, to learn whether the server would let us.
    async fn ask(&self, ids: Option<&[Bytes]>) -> Result<Vec<Option<Row>>, Error> {
        let attempts = async {
            let mut may_replan = self.current_plan().is_some();
            loop {
                let mut lease = self.source.lookups.lease().await?;
                let result = self.ask_on(&mut lease, ids).await;
                if matches!(result, Err(Fault::Lost(_))) {
                    // A server that restarted has left the whole pool dead.
                    let try_another = lease.is_reused();
                    lease.close();
                    if try_another {
                        continue;
                    }
                } else {
                    lease.release();
                }
                // The table may have been altered since it was planned for.
                if matches!(result, Err(Fault::Mistake(_))) && std::mem::take(&mut may_replan) {
                    self.planned.store(None);
                    continue;
                }
                return result;
            }
        };
        Ok(within(self.source.timeout, attempts).await?)
    }

    async fn ask_on(
        &self,
        lease: &mut Pooled<D>,
        ids: Option<&[Bytes]>,
    ) -> Result<Vec<Option<Row>>, Fault> {
        let plan = &self.plan(lease.connection()).await?.plan;
        let Some(ids) = ids else {
            if self.lookup.table.is_some() {
                D::fetch(lease.connection(), plan, &[], &mut |_, _| ()).await?;
            }
            return Ok(Vec::new());
        };
        let tuples: Vec<Tuple<'_>> = ids.iter().flat_map(|id| plan.key.readings(id)).collect();
        // The server's equality is looser than ours: it may ignore case, accents or padding.
        let mut rows: HashMap<&[u8], Option<Row>> = ids.iter().map(|id| (&id[..], None)).collect();
        let mut found = |id: &[u8], row| {
            if let Some(slot) = rows.get_mut(id) {
                slot.get_or_insert(row);
            }
        };
        for tuples in tuples.chunks(self.batch_size(Some(plan))) {
            D::fetch(lease.connection(), plan, tuples, &mut found).await?;
        }
        Ok(ids.iter().map(|id| rows[&id[..]].clone()).collect())
    }

    fn batch_size(&self, plan: Option<&Plan<D>>) -> usize {
        let opaque =
            plan.is_some_and(|plan| plan.key.0.iter().any(|it| it.kind == KeyKind::Opaque));
        if opaque || self.lookup.query.is_some() { 1 } else { MAX_BATCH }
    }

    async fn scan(&self, query: Option<&str>, found: Found<'_>) -> Result<(), Fault> {
        let mut lease = self.source.scans.lease().await?;
        let planned;
        let query = match query.or(self.lookup.keys.as_deref()) {
            Some(query) => query,
            None => {
                planned = within(self.source.timeout, self.plan(lease.connection())).await?;
                let unlisted = || Fault::Mistake("listing the ids needs `keys`".into());
                planned.plan.scan.as_deref().ok_or_else(unlisted)?
            }
        };
        let result = D::list(lease.connection(), query, found).await;
        lease.close();
        result
    }
}

impl<D: Dialect> Backend for Rows<D> {
    fn max_batch(&self) -> usize {
        self.batch_size(self.planned.load().as_ref().map(|planned| &planned.plan))
    }

    fn may_name_a_row(&self, id: &[u8]) -> bool {
        match self.current_plan() {
            Some(planned) => !planned.plan.key.readings(id).is_empty(),
            None => !id.is_empty(),
        }
    }

    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>> {
        Box::pin(async { Ok(self.ask(Some(ids)).await?.into_iter().map(Loaded::from).collect()) })
    }

    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { self.ask(None).await.map(drop) })
    }

    fn can_list(&self) -> bool {
        self.lookup.table.is_some() || self.lookup.keys.is_some()
    }

    fn list<'a>(
        &'a self,
        query: Option<&'a str>,
        found: Found<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move { Ok(self.scan(query, found).await?) })
    }

    fn has_feed(&self) -> bool {
        self.lookup.table.is_some()
    }

    fn follow(&self, events: Events) -> Option<Box<dyn Feed>> {
        let table = self.lookup.table.clone()?;
        let planned = self.planned.clone();
        let forward = move |event: FeedEvent<'_>| {
            if matches!(event, FeedEvent::Began | FeedEvent::Reset) {
                planned.store(None);
            }
            events(event);
        };
        Some(self.source.hub.follow(table, self.lookup.clone(), Arc::new(forward)))
    }
}
