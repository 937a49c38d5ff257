//! Runs a clean-up in the background for as long as its subject lives.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// Something that holds state which expires.
pub(crate) trait Reclaim: Send + Sync + Sized + 'static {
    fn reclaimer(&self) -> &Reclaimer;

    /// How long to wait before the next [`Reclaim::reclaim`].
    fn pause(&self) -> Duration;

    fn reclaim(&self) -> impl Future<Output = ()> + Send;

    /// Starts the background task unless it runs.
    fn keep_reclaiming(self: &Arc<Self>) {
        self.reclaimer().keep_running(|| reclaim_while_alive(Arc::downgrade(self)));
    }
}

async fn reclaim_while_alive(subject: Weak<impl Reclaim>) {
    while let Some(pause) = subject.upgrade().map(|subject| subject.pause()) {
        tokio::time::sleep(pause).await;
        if let Some(subject) = subject.upgrade() {
            subject.reclaim().await;
        }
    }
}

/// Remembers whether a subject's task runs.
#[derive(Debug, Default)]
pub(crate) struct Reclaimer {
    running: Arc<AtomicBool>,
}

impl Reclaimer {
    /// Spawns the task unless it runs. It starts on use, because a constructor may be called
    /// outside a runtime, and again after its runtime has shut down.
    pub(crate) fn keep_running<F>(&self, task: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if self.running.load(Ordering::Relaxed) {
            return;
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.running.swap(true, Ordering::Relaxed)
        {
            let (running, task) = (Running(self.running.clone()), task());
            runtime.spawn(async move {
                let _running = running;
                task.await;
            });
        }
    }
}

struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}
