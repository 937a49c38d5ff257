//! Time limits and pauses.

use std::{future::poll_fn, task::Poll, time::Duration};

use futures_util::FutureExt;
use tokio::{task::coop::unconstrained, time::sleep};

/// The output of `future`, unless it takes longer than `limit`.
///
/// Most futures here are ready at once. Unlike [`tokio::time::timeout`], those never touch a clock,
/// and make no room for a timer.
pub(crate) fn within<F: Future + Unpin>(
    limit: Duration,
    mut future: F,
) -> impl Future<Output = Option<F::Output>> {
    let mut timer = None;
    poll_fn(move |cx| {
        if let Poll::Ready(output) = future.poll_unpin(cx) {
            return Poll::Ready(Some(output));
        }
        // Unconstrained, so that a busy future cannot use up the turn that the timer needs.
        let timer = timer.get_or_insert_with(|| Box::pin(unconstrained(sleep(limit))));
        timer.poll_unpin(cx).map(|()| None)
    })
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
        sleep(self.next()).await;
    }
}
