//! One query to a source, for a batch of loads.

use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::{ActiveNamespace, Load, Priority, load_queue::LoadQueue};
use crate::{
    base::{Error, ErrorKind},
    engine::Engine,
    flight::Outcome,
    source::{Failure, Loaded, Scope},
};

pub(super) struct Query {
    namespace: Arc<ActiveNamespace>,
    loads: Vec<Load>,
    /// While it holds one of the source's connections.
    load_queue: Option<Arc<LoadQueue>>,
}

impl Drop for Query {
    /// If its runtime shuts down under it, its readers ask again.
    fn drop(&mut self) {
        self.load_queue.take().inspect(|it| it.release(&self.namespace, Vec::new()));
        if !std::thread::panicking() {
            self.loads.iter().for_each(|load| load.guard.flight().complete(|| Outcome::LookAgain));
        }
    }
}

impl Query {
    /// There is at least one load, and all are of one namespace.
    pub(super) fn new(load_queue: Arc<LoadQueue>, mut loads: Vec<Load>) -> Self {
        loads.sort_by_key(|load| load.queued);
        Self { namespace: loads[0].namespace.clone(), loads, load_queue: Some(load_queue) }
    }

    pub(super) async fn run(mut self, engine: Arc<Engine>) {
        let (started, namespace) = (Instant::now(), self.namespace.clone());
        let asked = (std::time::Instant::now(), engine.shield.tags.stamp(engine.now()));
        let answer = self.ask().await;
        namespace.timings.lock().query.record(started.elapsed());
        let Some(load_queue) = self.load_queue.take() else { return };
        // One bad pin must not open a breaker, since we keep asking for it when nobody else does.
        let counts = !self.loads.iter().all(|load| namespace.pins(&load.key));
        load_queue.record(&namespace, answer.as_ref().err(), counts);
        if self.loads.len() > 1 && answer.as_ref().is_err_and(|it| it.scope == Scope::Id) {
            return load_queue.release(&namespace, std::mem::take(&mut self.loads));
        }
        load_queue.release(&namespace, Vec::new());
        if let Err(failure) = &answer {
            self.loads.iter().for_each(|load| load.fail(failure.error.clone()));
        }
        engine.complete_loads(&self.loads, asked, answer.ok()).await;
    }

    /// Those who waited in the queue are told sooner than the query is given up.
    async fn ask(&self) -> Result<Vec<Loaded>, Failure> {
        let (namespace, batch) = (&self.namespace, &self.loads);
        let failed =
            |reason: String| Scope::Table.failure(Error::new(ErrorKind::Unavailable, reason));
        let Some(source) = &namespace.policy.source else {
            return Err(failed("there is no source".into()));
        };
        let (patience, started) = (namespace.timeout(), Instant::now());
        let too_slow = || failed(format!("the source did not answer within {patience:?}"));
        let ids: Vec<Bytes> =
            batch.iter().map(|load| load.key.slice(namespace.policy.prefix.len()..)).collect();
        let mut answer =
            pin!(AssertUnwindSafe(async { source.backend.load(&ids).await }).catch_unwind());
        let awaited = batch.iter().filter(|load| load.priority != Priority::Background);
        for load in awaited.map(Some).chain([None]) {
            let deadline = load.map_or(started, |load| load.queued) + patience;
            match timeout_at(deadline, &mut answer).await {
                Ok(Ok(Ok(rows))) if rows.len() != ids.len() => {
                    return Err(failed(format!(
                        "the source gave {} answers for {} ids",
                        rows.len(),
                        ids.len()
                    )));
                }
                Ok(Ok(answer)) => return answer,
                Ok(Err(_)) => return Err(failed("the source panicked".into())),
                Err(_) => load.into_iter().for_each(|load| load.fail(too_slow().error)),
            }
        }
        Err(too_slow())
    }
}
