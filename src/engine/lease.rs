//! Polls a handler for only as long as its lease holds.

use std::{future::poll_fn, panic::AssertUnwindSafe, pin::Pin, task::Poll};

use futures_util::FutureExt;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Doubt,
    claim::{Claim, WriteError},
};

impl Claim {
    /// When the owner must stop. Others count the lease from when the store applied the write; the
    /// owner counts from when it sent it, and leaves a tenth for clocks that run at other rates.
    fn deadline(&self) -> Option<Instant> {
        Some(self.progress().renewed_at? + self.engine.settings().lease / 10 * 9)
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.deadline().is_none_or(|deadline| Instant::now() >= deadline)
    }

    /// Runs `handler` under a lease that was live a moment ago. When it cannot go on, the handler
    /// is left where it stands, as in a crash.
    pub(super) fn supervise<F: Future>(
        &self,
        handler: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Doubt>> {
        let mut handler = AssertUnwindSafe(handler).catch_unwind();
        let mut keeper = None;
        poll_fn(move |cx| {
            // The clock is asked, not a timer: after a pause, the handler's own timer may fire first.
            if keeper.is_some() && self.has_lapsed() {
                return Poll::Ready(Err(Doubt::LeaseLapsed));
            }
            if let Poll::Ready(result) = handler.poll_unpin(cx) {
                return Poll::Ready(result.map_err(|_| Doubt::Panicked));
            }
            // Unconstrained, so that a busy handler cannot use up the turn that renewal needs.
            let keeper = keeper.get_or_insert_with(|| Box::pin(unconstrained(self.keep())));
            keeper.as_mut().poll(cx).map(Err)
        })
    }

    /// Keeps the lease, and ends with the reason to stop the handler.
    async fn keep(&self) -> Doubt {
        tokio::select! {
            biased;
            () = sleep(self.engine.settings().run_timeout) => Doubt::TimedOut,
            () = self.renew_until_lost() => Doubt::LeaseLapsed,
            () = self.lapse() => Doubt::LeaseLapsed,
        }
    }

    async fn renew_until_lost(&self) {
        let lease = self.engine.settings().lease;
        loop {
            let Some(renewed_at) = self.progress().renewed_at else { return };
            sleep_until(renewed_at + lease / 3).await;
            let renewed = self.renew(&mut *self.held.lock().await).await;
            if let Err(WriteError::Store(_)) = renewed {
                sleep(lease / 30).await;
            }
        }
    }

    async fn lapse(&self) {
        while let Some(deadline) = self.deadline().filter(|&deadline| Instant::now() < deadline) {
            sleep_until(deadline).await;
        }
    }
}
