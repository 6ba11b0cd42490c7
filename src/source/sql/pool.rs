//! Connections to a SQL server: pooled for lookups, and on their own for longer work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use parking_lot::Mutex;

use super::{Dialect, Fault, Purpose, within};

/// Firewalls forget a quiet connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(240);

pub(super) struct Pool<D: Dialect>(managed::Pool<Dialer<D>>);

impl<D: Dialect> Pool<D> {
    pub fn new(dialect: Arc<D>, purpose: Purpose, size: usize, timeout: Duration) -> Self {
        let dialer = Dialer { dialect, purpose, timeout, outage: Mutex::default() };
        let pool = managed::Pool::builder(dialer).max_size(size).build();
        Self(pool.expect("only a pool with timeouts can fail to build"))
    }

    pub async fn lease(&self) -> Result<Pooled<D>, Fault> {
        match self.0.get().await {
            Ok(object) => Ok(Pooled { object: Some(object), pool: self.0.clone() }),
            Err(PoolError::Backend(fault)) => Err(fault),
            Err(other) => Err(Fault::Lost(other.to_string())),
        }
    }
}

/// A connection in use. Dropped, it has its work cancelled at the server and is closed.
pub(super) struct Pooled<D: Dialect> {
    object: Option<Object<Dialer<D>>>,
    pool: managed::Pool<Dialer<D>>,
}

impl<D: Dialect> Pooled<D> {
    pub fn connection(&mut self) -> &mut D::Connection {
        self.object.as_mut().expect("held until the lease ends")
    }

    pub fn is_reused(&self) -> bool {
        self.object.as_ref().is_some_and(|object| Object::metrics(object).recycle_count > 0)
    }

    /// Gives back a connection on which nothing is running.
    pub fn release(mut self) {
        self.object = None;
    }

    /// Closes a connection on which nothing is running.
    pub fn close(mut self) {
        drop(self.object.take().map(Object::take));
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
            let Dialer { dialect, timeout, .. } = pool.manager();
            if let Err(fault) = within(*timeout, dialect.cancel(&object)).await {
                tracing::debug!("could not cancel an abandoned query: {fault}");
            }
            drop(Object::take(object));
        });
    }
}

struct Dialer<D> {
    dialect: Arc<D>,
    purpose: Purpose,
    timeout: Duration,
    outage: Mutex<Option<Outage>>,
}

/// Until `retry_at`, asking for a new connection fails at once with the last fault.
struct Outage {
    fault: Fault,
    retry_at: Instant,
    backoff: Backoff,
}

impl<D: Dialect> managed::Manager for Dialer<D> {
    type Type = D::Connection;
    type Error = Fault;

    async fn create(&self) -> Result<D::Connection, Fault> {
        let started = Instant::now();
        if let Some(outage) = self.outage.lock().as_ref().filter(|it| started < it.retry_at) {
            return Err(outage.fault.clone());
        }
        let result = within(self.timeout, self.dialect.connect(self.purpose)).await;
        let mut outage = self.outage.lock();
        let mut backoff = outage.take().map(|outage| outage.backoff).unwrap_or_default();
        if let Err(fault) = &result {
            let retry_at = Instant::now() + backoff.next(Duration::from_millis(500));
            *outage = Some(Outage { fault: fault.clone(), retry_at, backoff });
        }
        result
    }

    async fn recycle(&self, _: &mut D::Connection, metrics: &Metrics) -> RecycleResult<Fault> {
        if metrics.last_used() < MAX_IDLE { Ok(()) } else { Err(RecycleError::message("idle")) }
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
