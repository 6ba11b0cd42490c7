//! What `http-port` serves: health checks, Prometheus metrics and the read-only dashboard.
//!
//! It listens from the start, so that a long recovery shows as alive but not ready. Once the server
//! is open, two tasks run each second. One takes the engine's counts into the `history`. The other
//! notes what clients got and has the `judge` make notices; it takes no shard lock, and neither does
//! the page's overview, so both go on while a script holds one.

mod api;
mod cluster;
mod explain;
mod guard;
mod history;
mod incidents;
mod judge;
mod layers;
mod metrics;
mod notices;
mod ranking;
mod replicas;
mod service;
mod sources;
mod spelling;
mod verdict;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Extension, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    routing::get,
};
use cluster::Hindrance;
use history::{History, Reading};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use judge::Judge;
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{MissedTickBehavior, interval, timeout},
};

use super::{accepted, listener::bind_tcp, prepare};
use crate::{base::Error, config::Config, engine::Mode, session::Shared};

/// On each address. More wait to be accepted.
const MAX_CONNECTIONS: usize = 64;
/// A connection carries one request, and ends after this long in any case.
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 32 * 1024;
/// Reports that may be in the making at once. More wait.
const MAX_REPORTS: usize = 2;
const TICK: Duration = Duration::from_secs(1);

/// The path, type and text of each file of the page.
const PAGE: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/main.js", "text/javascript; charset=utf-8", include_str!("page/main.js")),
    ("/draw.js", "text/javascript; charset=utf-8", include_str!("page/draw.js")),
    ("/morph.js", "text/javascript; charset=utf-8", include_str!("page/morph.js")),
    ("/verdict.js", "text/javascript; charset=utf-8", include_str!("page/verdict.js")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

/// A status, and the reason in plain text.
type Failure = (StatusCode, String);

fn unavailable(reason: &str) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n"))
}

#[derive(Clone, Default)]
pub(super) struct Site(Arc<OnceLock<Arc<Watch>>>);

/// An open server, and what has been seen of it.
struct Watch {
    shared: Arc<Shared>,
    /// Locked before the judge.
    history: Mutex<History>,
    judge: Mutex<Judge>,
    reports: Arc<Semaphore>,
}

impl Site {
    /// `None` without `http-port`. It serves for as long as the runtime runs.
    pub(super) async fn start(config: &Config) -> Result<Option<Self>, Error> {
        let listeners = bind_tcp(&config.http_bind, config.http_port, config.tcp_backlog).await?;
        let site = (!listeners.is_empty()).then(Self::default);
        for (listener, site) in listeners.into_iter().zip(site.iter().cycle()) {
            if let Ok(address) = listener.local_addr() {
                tracing::info!("The dashboard is at http://{address}/");
            }
            tokio::spawn(serve(listener, site.routes(), config.clone()));
        }
        Ok(site)
    }

    /// Call it before any client is served.
    pub(super) fn open(&self, shared: &Arc<Shared>) {
        let watch = self.0.get_or_init(|| {
            let history = Mutex::new(History::begin(&shared.engine));
            Arc::new(Watch {
                shared: shared.clone(),
                history,
                judge: Mutex::new(Judge::begin(shared)),
                reports: Semaphore::new(MAX_REPORTS).into(),
            })
        });
        for step in [Watch::read_engine, Watch::judge] {
            tokio::spawn(
                shared.shutdown.clone().run_until_cancelled_owned(watch.clone().repeat(step)),
            );
        }
    }

    fn watch(&self) -> Result<&Arc<Watch>, Failure> {
        self.0.get().ok_or_else(|| unavailable("starting"))
    }

    fn routes(&self) -> Router {
        let page = PAGE.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
            routes.route(path, get(async move || ([(CONTENT_TYPE, kind)], text)))
        });
        page.route("/api/overview", get(api::overview))
            .route("/api/explain", get(explain::answer))
            .route("/metrics", get(metrics::scrape))
            .route_layer(middleware::from_fn_with_state(self.clone(), guard::admit))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .layer(middleware::map_response(guard::confine))
            .with_state(self.clone())
    }
}

impl Watch {
    async fn repeat(self: Arc<Self>, step: fn(&Self)) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        loop {
            ticks.tick().await;
            let watch = self.clone();
            let _only_fails_at_the_end = tokio::task::spawn_blocking(move || step(&watch)).await;
        }
    }

    fn read_engine(&self) {
        let misses = std::mem::take(&mut self.history.lock().to_recheck);
        let backup_failed = judge::has_failed_backup(&self.shared);
        let reading = Reading::take(&self.shared.engine, misses);
        let mut history = self.history.lock();
        history.advance(reading);
        history.backup_failed = backup_failed;
    }

    fn judge(&self) {
        let history = self.history.lock();
        self.judge.lock().advance(&self.shared, &history);
    }

    /// Runs `make` on a thread that may block.
    async fn report<R: Send + 'static>(
        self: &Arc<Self>,
        make: impl FnOnce(&Arc<Self>) -> R + Send + 'static,
    ) -> Result<R, Failure> {
        // The turn goes with the work, which outlives a request that is given up.
        let (watch, turn) = (self.clone(), self.reports.clone().acquire_owned().await);
        let made = self.shared.engine.off_thread(move |_| {
            let _turn = turn;
            Ok(make(&watch))
        });
        made.await.map_err(|_| unavailable("stopping"))
    }
}

async fn serve(listener: TcpListener, routes: Router, config: Config) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, address) = accepted(|| listener.accept()).await;
        let Ok(peer) = prepare(&stream, address, &config) else { continue };
        let service = TowerToHyperService::new(routes.clone().layer(Extension(peer)));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _the_peers_own_trouble = timeout(CONNECTION_LIFE, connection).await;
            drop(place);
        });
    }
}

/// A failing source, a full disk, or the loss of etcd or of another shard leaves the server ready: it
/// still answers what it can.
async fn readiness(State(site): State<Site>) -> Result<&'static str, Failure> {
    let shared = &site.watch()?.shared;
    match shared.engine.role.mode() {
        _ if shared.shutdown.is_cancelled() => Err(unavailable("stopping")),
        mode if mode.contains(Mode::LOADING) => Err(unavailable("loading")),
        mode if mode.contains(Mode::CUT_OFF) => Err(unavailable("cut off from the primary")),
        _ => match shared.cluster.get().and_then(|cluster| Hindrance::of(cluster)) {
            Some(hindrance) => Err(unavailable(hindrance.reason())),
            None => Ok("ready\n"),
        },
    }
}
