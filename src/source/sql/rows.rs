//! One namespace's rows in a SQL source.
//!
//! A plan (the key's types and the SQL) is read from the catalogue, and kept until it ages or the feed
//! reports a change. An id is read as a tuple of those types, and the batch is asked for in one round
//! trip. Ids of a type that we cannot validate go one at a time, so that none can fail another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{
    Dialect, Fault, Plan, Purpose, SqlSource, key::Tuple, no_answer, plan::Answers, trial, within,
};
use crate::{
    base::Error,
    source::{Advice, Backend, Events, Failure, Feed, FeedEvent, Found, Loaded, Lookup},
};

const MAX_BATCH: usize = 256;
/// The queries of a batch run one after another, so a batch is as many as take about this long.
const QUERY_BATCH_TIME: Duration = Duration::from_millis(50);
const MAX_QUERY_BATCH: usize = 64;
/// How long an `ALTER TABLE` can go unnoticed where there is no change feed.
const PLAN_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Rows<D: Dialect> {
    source: Arc<SqlSource<D>>,
    lookup: Lookup,
    planned: Arc<Mutex<Planned<D>>>,
    /// Lets one of many concurrent loads read the catalogue for all.
    planning: tokio::sync::Mutex<()>,
    query_batch: AtomicUsize,
}

struct Planned<D: Dialect> {
    plan: Option<Arc<Plan<D>>>,
    /// When the plan was begun, or was last dropped. One that was begun earlier is out of date.
    at: Instant,
}

impl<D: Dialect> Planned<D> {
    fn none() -> Self {
        Self { plan: None, at: Instant::now() }
    }
}

impl<D: Dialect> Rows<D> {
    pub fn new(source: Arc<SqlSource<D>>, lookup: Lookup) -> Self {
        let planned = Arc::new(Mutex::new(Planned::none()));
        Self { source, lookup, planned, planning: Default::default(), query_batch: 8.into() }
    }

    fn current_plan(&self) -> Option<Arc<Plan<D>>> {
        let planned = self.planned.lock();
        planned.plan.clone().filter(|_| planned.at.elapsed() < PLAN_LIFETIME)
    }

    async fn plan(&self, connection: &mut D::Connection) -> Result<Arc<Plan<D>>, Fault> {
        let _turn = self.planning.lock().await;
        if let Some(plan) = self.current_plan() {
            return Ok(plan);
        }
        let at = Instant::now();
        let plan = Arc::new(Plan::new(connection, &self.lookup).await?);
        let mut planned = self.planned.lock();
        if planned.at <= at {
            *planned = Planned { plan: Some(plan.clone()), at };
        }
        Ok(plan)
    }

    /// Without ids, it learns whether the server would let us ask.
    async fn ask(&self, ids: &[Bytes]) -> Result<Vec<Loaded>, Fault> {
        let is_connected = AtomicBool::new(false);
        let attempts = async {
            let (mut may_replan, mut may_reconnect) = (self.current_plan().is_some(), true);
            loop {
                let result = async {
                    let mut lease = self.source.lease(Purpose::Lookups).await?;
                    is_connected.store(true, Relaxed);
                    let result = self.ask_on(lease.connection(), ids).await;
                    lease.finish(result)
                };
                match result.await {
                    Err(Fault::Lost(_)) if std::mem::take(&mut may_reconnect) => {
                        self.source.reconnect()
                    }
                    // The table may have been altered since it was planned for.
                    Err(Fault::Mistake(_)) if std::mem::take(&mut may_replan) => {
                        *self.planned.lock() = Planned::none();
                    }
                    result => return result,
                }
                is_connected.store(false, Relaxed);
            }
        };
        let limit = self.source.timeout;
        tokio::time::timeout(limit, attempts).await.unwrap_or_else(|_| {
            self.query_batch.store(1, Relaxed);
            // A slow query is its table's fault. If the server is gone, the next connection shows it.
            Err(if is_connected.load(Relaxed) { Fault::Failed } else { Fault::Lost }(no_answer(
                limit,
            )))
        })
    }

    async fn ask_on(
        &self,
        connection: &mut D::Connection,
        ids: &[Bytes],
    ) -> Result<Vec<Loaded>, Fault> {
        let plan = self.plan(connection).await?;
        let Some(selection) = &plan.selection else {
            let unloadable =
                || Fault::Mistake("there is no `table` or `query` to load from".into());
            return ids.is_empty().then(Vec::new).ok_or_else(unloadable);
        };
        let readings = ids.iter().map(|id| selection.key.read(id)).collect::<Result<Vec<_>, _>>();
        let readings = readings.map_err(|ambiguous| Fault::BadRow(ambiguous.to_string()))?;
        let mut tuples: Vec<Tuple<'_>> = readings.iter().flatten().cloned().collect();
        tuples.sort_unstable();
        tuples.dedup();
        let (mut answers, began) = (Answers::new(self.lookup.shape), Instant::now());
        if !tuples.is_empty() || ids.is_empty() {
            D::fetch(connection, selection, &tuples, &mut |record| answers.add(record)).await?;
            let each = began.elapsed().as_micros() as usize / tuples.len().max(1);
            let fitting = QUERY_BATCH_TIME.as_micros() as usize / each.max(1);
            self.query_batch.store(fitting.clamp(1, MAX_QUERY_BATCH), Relaxed);
        }
        let loaded = ids.iter().zip(&readings).map(|(id, tuple)| match tuple {
            Some(tuple) => plan.loaded(&self.lookup, id, tuple, &answers),
            None => Ok(Loaded::default()),
        });
        loaded.collect()
    }

    async fn scan(&self, query: Option<&str>, found: Found<'_>) -> Result<(), Fault> {
        let mut lease = self.source.lease(Purpose::Scans).await?;
        let result = self.scan_on(lease.connection(), query, found).await;
        lease.finish(result)
    }

    async fn scan_on(
        &self,
        connection: &mut D::Connection,
        warm_query: Option<&str>,
        found: Found<'_>,
    ) -> Result<(), Fault> {
        let plan = within(self.source.timeout, self.plan(connection)).await?;
        let unlisted = || Fault::Mistake("listing the ids needs `keys`".into());
        let selection = plan.selection.as_ref().ok_or_else(unlisted)?;
        let query = warm_query.or(self.lookup.keys.as_deref()).or(selection.scan.as_deref());
        let key = &selection.key;
        let mut found = |parts: Tuple<'_>| {
            let tuple = key.tuple(parts.iter().map(Some)).filter(|_| parts.len() == key.0.len());
            let Some(ids) = tuple.map(|tuple| key.ids(&tuple)) else {
                return found(&parts.join(&b':'));
            };
            // A row is warmed once, by the id that surely names it.
            let first = if warm_query.is_some() { ids.len() - 1 } else { 0 };
            ids[first..].iter().for_each(|id| found(id));
        };
        D::list(connection, query.ok_or_else(unlisted)?, &mut found).await
    }
}

impl<D: Dialect> Backend for Rows<D> {
    fn max_batch(&self) -> usize {
        let planned = self.planned.lock();
        let selection = planned.plan.as_ref().and_then(|plan| plan.selection.as_ref());
        if selection.is_some_and(|it| it.key.0.iter().any(|it| it.kind.only_server_validates())) {
            return 1;
        }
        if self.lookup.query.is_some() { self.query_batch.load(Relaxed) } else { MAX_BATCH }
    }

    fn may_name_a_row(&self, id: &[u8]) -> bool {
        let plan = self.current_plan();
        let selection = plan.as_ref().and_then(|plan| plan.selection.as_ref());
        selection.is_none_or(|selection| selection.key.read(id) != Ok(None))
    }

    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>> {
        Box::pin(async { Ok(self.ask(ids).await?) })
    }

    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(self.ask(&[]).await.map(drop)?) })
    }

    fn advise(&self) -> BoxFuture<'_, Advice> {
        Box::pin(trial::advise(&self.source, &self.lookup))
    }

    fn can_list(&self) -> bool {
        self.lookup.table.is_some() || self.lookup.keys.is_some()
    }

    fn tags_answers(&self) -> bool {
        self.lookup.query.is_some() && !self.lookup.depends_on.is_empty()
    }

    fn reports_new_ids(&self) -> bool {
        self.lookup.table.is_some()
    }

    fn list<'a>(
        &'a self,
        query: Option<&'a str>,
        found: Found<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move { Ok(self.scan(query, found).await?) })
    }

    fn has_feed(&self) -> bool {
        true
    }

    fn follow(&self, events: Events) -> Option<Box<dyn Feed>> {
        let (planned, source) = (self.planned.clone(), self.source.clone());
        let forward = move |event: FeedEvent<'_>| {
            if matches!(event, FeedEvent::Began) {
                source.reconnect();
            }
            if matches!(event, FeedEvent::Began | FeedEvent::Reset) {
                *planned.lock() = Planned::none();
            }
            events(event);
        };
        Some(self.source.hub.follow(self.lookup.clone(), Arc::new(forward)))
    }
}
