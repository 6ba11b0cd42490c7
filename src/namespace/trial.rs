//! Tries a namespace against its source without serving it, for `--check-config`.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::timeout};

use super::{FilterSync, Namespace};
use crate::source::{Backend, FeedEvent};

/// Longer than a feed takes to say that it is waiting for open transactions.
const FEED_PATIENCE: Duration = Duration::from_secs(15);

/// What works, or else what would keep the namespace from loading.
pub(crate) async fn run(namespace: &Namespace) -> Result<String, String> {
    let Some(source) = &namespace.source else { return Ok("ok".into()) };
    timeout(source.server.bounds.timeout, source.backend.probe())
        .await
        .or(Err("the source did not answer in time"))?
        .map_err(|error| error.to_string())?;
    match try_feed(&*source.backend).await {
        None => Ok("ok".into()),
        Some(Ok(())) => Ok("ok, with a change feed".into()),
        Some(Err(reason)) if namespace.filter_sync == FilterSync::Feed => Err(reason),
        Some(Err(reason)) => Ok(format!("ok, but with no change feed: {reason}")),
    }
}

/// `None` if this kind of lookup has no feed.
async fn try_feed(backend: &dyn Backend) -> Option<Result<(), String>> {
    let (sender, mut verdicts) = mpsc::channel(1);
    let _until_dropped = backend.follow(Arc::new(move |event| {
        let _only_the_first_counts = match event {
            FeedEvent::Began => sender.try_send(Ok(())),
            FeedEvent::Broken(reason) | FeedEvent::Missing(reason) => {
                sender.try_send(Err(reason.to_owned()))
            }
            _ => Ok(()),
        };
    }))?;
    let verdict = timeout(FEED_PATIENCE, verdicts.recv()).await.ok().flatten();
    Some(verdict.unwrap_or_else(|| Err("the change feed did not start in time".into())))
}
