//! Where background tasks run when the caller has no runtime, or when it has shut down.

use std::{panic::AssertUnwindSafe, sync::LazyLock};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

/// The runtime of caches that have no other. Its one thread starts when it is first needed.
pub(crate) fn own_runtime() -> &'static Handle {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        let built = builder.worker_threads(1).thread_name("seawall-tasks").enable_all().build();
        built.expect("a thread can be started")
    });
    RUNTIME.handle()
}

/// The caller's runtime, if it has one.
pub(crate) fn runtime() -> Handle {
    Handle::try_current().unwrap_or_else(|_| own_runtime().clone())
}

/// Runs what `start` gives, until it ends or `stop` is cancelled. If `runtime` shuts down first, as
/// a test's does under a static cache, it starts anew on [`own_runtime`].
pub(crate) fn keep_running<F: Future<Output = ()> + Send + 'static>(
    runtime: &Handle,
    stop: CancellationToken,
    start: impl Fn() -> F + Send + 'static,
) {
    Unfinished { stop, start: Some(Box::new(move || start().boxed())) }.spawn(runtime);
}

struct Unfinished {
    stop: CancellationToken,
    start: Option<Box<dyn Fn() -> BoxFuture<'static, ()> + Send>>,
}

impl Unfinished {
    fn spawn(mut self, runtime: &Handle) {
        runtime.spawn(async move {
            let Some(work) = self.start.as_ref().map(|start| start()) else { return };
            self.stop.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await;
            drop(self.start.take());
        });
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if self.start.is_some() && !self.stop.is_cancelled() {
            Self { stop: self.stop.clone(), start: self.start.take() }.spawn(own_runtime());
        }
    }
}
