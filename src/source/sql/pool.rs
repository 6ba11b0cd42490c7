//! Connections to a SQL server: pooled for lookups, and on their own for longer work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use parking_lot::Mutex;

use super::{Dialect, Fault, Purpose, servers::Servers, within};

/// Firewalls forget a quiet connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(240);

pub(super) struct Pool<D: Dialect>(managed::Pool<Dialer<D>>);

impl<D: Dialect> Pool<D> {
    pub fn new(servers: Arc<Servers<D>>, purpose: Purpose, size: usize) -> Self {
        let (outage, expired_at) = Default::default();
        let dialer = Dialer { servers, purpose, outage, expired_at };
        let pool = managed::Pool::builder(dialer).max_size(size).build();
        Self(pool.expect("only a pool with timeouts can fail to build"))
    }

    /// A connection on which a unit of work has begun.
    pub async fn lease(&self) -> Result<Pooled<D>, Fault> {
        let mut object = self.0.get().await.map_err(|error| match error {
            PoolError::Backend(fault) => fault,
            other => Fault::Lost(other.to_string()),
        })?;
        let (server, connection) = &mut *object;
        server.begin(connection, self.0.manager().purpose);
        Ok(Pooled { object: Some(object), pool: self.0.clone() })
    }

    /// No connection that is open now will be lent again.
    pub fn expire(&self) {
        *self.0.manager().expired_at.lock() = Some(Instant::now());
    }
}

/// A connection in use. Dropped, it has its work cancelled at the server and is closed.
pub(super) struct Pooled<D: Dialect> {
    object: Option<Object<Dialer<D>>>,
    pool: managed::Pool<Dialer<D>>,
}

impl<D: Dialect> Pooled<D> {
    pub fn connection(&mut self) -> &mut D::Connection {
        &mut self.object.as_mut().expect("held until the lease ends").1
    }

    /// Ends the work that had this outcome. The connection is kept if it is still of use.
    pub fn finish<T>(mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        let mut object = self.object.take().expect("held until the lease ends");
        D::end(&mut object.1);
        if matches!(outcome, Err(Fault::Lost(_))) || self.pool.manager().purpose == Purpose::Scans {
            drop(Object::take(object));
        }
        outcome
    }
}

impl<D: Dialect> Drop for Pooled<D> {
    fn drop(&mut self) {
        let (Some(object), Ok(runtime)) =
            (self.object.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let pool = self.pool.clone();
        // The slot stays taken meanwhile, so that abandoned queries count against the pool's size.
        runtime.spawn(async move {
            let ((server, connection), timeout) = (&*object, pool.manager().servers.timeout);
            if let Err(fault) = within(timeout, server.cancel(connection)).await {
                tracing::debug!("could not cancel an abandoned query: {fault}");
            }
            drop(Object::take(object));
        });
    }
}

struct Dialer<D> {
    servers: Arc<Servers<D>>,
    purpose: Purpose,
    outage: Mutex<Option<Outage>>,
    expired_at: Mutex<Option<Instant>>,
}

/// Until `retry_at`, asking for a new connection fails at once with the last fault.
struct Outage {
    fault: Fault,
    retry_at: Instant,
    backoff: Backoff,
}

impl<D: Dialect> managed::Manager for Dialer<D> {
    type Type = (Arc<D>, D::Connection);
    type Error = Fault;

    async fn create(&self) -> Result<Self::Type, Fault> {
        let started = Instant::now();
        if let Some(outage) = self.outage.lock().as_ref().filter(|it| started < it.retry_at) {
            return Err(outage.fault.clone());
        }
        let result = self.servers.connect(self.purpose).await;
        let mut outage = self.outage.lock();
        let mut backoff = outage.take().map(|outage| outage.backoff).unwrap_or_default();
        if let Err(fault) = &result {
            let retry_at = Instant::now() + backoff.next(Duration::from_millis(500));
            *outage = Some(Outage { fault: fault.clone(), retry_at, backoff });
        }
        result
    }

    async fn recycle(&self, _: &mut Self::Type, metrics: &Metrics) -> RecycleResult<Fault> {
        let is_good =
            metrics.last_used() < MAX_IDLE && Some(metrics.created) > *self.expired_at.lock();
        if is_good { Ok(()) } else { Err(RecycleError::message("too old")) }
    }
}

/// Pauses that double, shortened at random so that many caches do not return in step.
#[derive(Default)]
pub(super) struct Backoff(Duration);

impl Backoff {
    pub fn next(&mut self, longest: Duration) -> Duration {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(50), longest);
        self.0.mul_f64(1.0 - fastrand::f64() / 2.0)
    }
}
