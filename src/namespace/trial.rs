//! Tries namespaces against their sources without serving them, for `--check-config`.

use std::{collections::BTreeMap, fmt::Write, sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::timeout};

use super::{FilterSync, Namespace};
use crate::source::{Backend, FeedEvent, Script};

/// Longer than a feed takes to say that it is waiting for open transactions.
const FEED_PATIENCE: Duration = Duration::from_secs(15);

/// Gathers what each source needs, so that it is said once.
#[derive(Default)]
pub(crate) struct Trial {
    scripts: BTreeMap<String, Script>,
    pub failures: usize,
}

impl Trial {
    /// The lines that say what works, or else what would keep the namespace from loading.
    pub(crate) async fn run(&mut self, namespace: &Namespace) -> String {
        let outcome = self.try_source(namespace).await;
        self.failures += usize::from(outcome.is_err());
        let finding = outcome.unwrap_or_else(|reason| format!("failed: {reason}"));
        format!("namespace {:?}: {finding}\n", namespace.name())
    }

    /// For each source that needs one, a script that can be run as it is.
    pub(crate) fn scripts(&self) -> String {
        let mut text = String::new();
        for (source, script) in self.scripts.iter().filter(|(_, script)| !script.is_empty()) {
            let heading = format!(
                "-- For the source {source:?}, run this in its database as an administrator:"
            );
            let _ = writeln!(text, "\n{heading}\n{}\n", script.lines().join("\n"));
        }
        text
    }

    async fn try_source(&mut self, namespace: &Namespace) -> Result<String, String> {
        let Some(source) = &namespace.source else { return Ok("ok".into()) };
        timeout(source.server.bounds.timeout, source.backend.probe())
            .await
            .or(Err("the source did not answer in time"))?
            .map_err(|error| error.to_string())?;
        let (feed, advice) = (try_feed(&*source.backend).await, source.backend.advise().await);
        let has_script = !advice.script.is_empty();
        self.scripts.entry(source.server.name.to_string()).or_default().merge(advice.script);
        let notes: String = advice.notes.iter().map(|note| format!("\n  note: {note}")).collect();
        // The reason has this namespace's share of the statements, which are not to be run alone.
        let shortened = |reason: String| match reason.split_once("needs: ") {
            Some(_) if has_script => "it needs the script below".into(),
            _ => reason,
        };
        match feed.map(|outcome| outcome.map_err(shortened)) {
            None => Ok("ok".into()),
            Some(Ok(())) => Ok(format!("ok, with a change feed{notes}")),
            Some(Err(reason)) if namespace.filter_sync == FilterSync::Feed => {
                Err(format!("it has no change feed: {reason}{notes}"))
            }
            Some(Err(reason)) => Ok(format!("ok, but with no change feed: {reason}{notes}")),
        }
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
