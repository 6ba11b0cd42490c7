//! Serves pages from a cache: `cargo run --example axum_service`.

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use seawall::{BoxError, Bytes, Cache};

/// Stands for a slow query. `None` means that there is no such page.
async fn render(name: String) -> Result<Option<Bytes>, BoxError> {
    Ok((name != "missing").then(|| format!("Hello, {name}\n").into()))
}

async fn page(State(cache): State<Cache>, Path(name): Path<String>) -> Result<Bytes, StatusCode> {
    let page = cache.get_or_load(format!("page:{name}"), || render(name)).await;
    page.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?.ok_or(StatusCode::NOT_FOUND)
}

pub fn app(cache: Cache) -> Router {
    Router::new().route("/pages/{name}", get(page)).with_state(cache)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cache = Cache::builder().max_memory(64 << 20).open().await?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    let stop = async { _ = tokio::signal::ctrl_c().await };
    axum::serve(listener, app(cache.clone())).with_graceful_shutdown(stop).await?;
    Ok(cache.close().await?)
}
