//! Time limits and pauses.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

/// The output of `future`, unless it takes longer than `limit`.
///
/// Most futures here are ready at once. Unlike [`tokio::time::timeout`], those never touch a clock.
pub(crate) async fn within<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => Box::pin(tokio::time::timeout(limit, future)).await.ok(),
    }
}

/// Pauses that double up to a ceiling.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub(super) fn new(first: Duration, ceiling: Duration) -> Self {
        Self { next: first.min(ceiling), ceiling }
    }

    pub(super) fn next(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.ceiling);
        pause
    }

    pub(super) async fn pause(&mut self) {
        tokio::time::sleep(self.next()).await;
    }
}
