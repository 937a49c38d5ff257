//! Holding a key by a lease: a record in flight, which its owner keeps rewriting.

use std::{
    future::{pending, poll_fn},
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::{Mutex, MutexGuard, PoisonError},
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep, sleep_until},
};

use super::{
    saves::{Saves, Ticket},
    writer::{Settled, Stored, WriteError, Writer},
};
use crate::{
    engine::{
        outcome::{Outcome, Stop},
        record::Data,
        telemetry,
        timing::jittered,
    },
    store::{StoreError, Written},
};

/// A step may be waiting for the write that failed, so even a long lease retries soon.
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Lease {
    /// When the last acknowledged write was sent. It is `None` before the claim, and once the record
    /// is someone else's.
    renewed_at: Mutex<Option<Instant>>,
    /// Only a resumable attempt has steps to save.
    pub(super) saves: Option<Box<Saves>>,
}

/// A write that restarts the lease if it is applied.
pub(super) struct Renewal {
    sent: Instant,
    covers: Option<Ticket>,
}

impl Lease {
    pub(super) fn new(is_resumable: bool) -> Self {
        Self { renewed_at: None.into(), saves: is_resumable.then(Box::default) }
    }

    pub(super) async fn acquire(&self, writer: &Writer) -> Result<Written, StoreError> {
        let mut stored = writer.turn().await;
        let (records, sent) = (&writer.context.records, Instant::now());
        let _pass = records.health.try_pass()?;
        // The store gives up a little before the timeout does, so that it can say "not sent".
        let claim = writer.claim().with_send_by(sent + records.timeout / 5 * 4);
        let written = records.put(&writer.id, stored.version, &claim).await?;
        if let Written::Applied = written {
            (stored.version, stored.has_claim) = (Some(writer.owner), true);
            *self.renewed_at() = Some(sent);
            if self.has_lapsed(writer) {
                let error = StoreError::unavailable("the claim took longer than the lease");
                records.health.report("insert", &error);
                return Err(error);
            }
        }
        Ok(written)
    }

    /// Runs `handler` under a lease that was live a moment ago.
    pub(super) fn supervise<F: Future>(
        &self,
        writer: &Writer,
        handler: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Stop>> {
        let mut handler = AssertUnwindSafe(handler).catch_unwind();
        // A handler that is ready at once needs no timers.
        let mut keeper = None;
        poll_fn(move |cx| {
            // This asks the clock and not a timer. After the process has been paused, the handler's
            // own timer may fire before the lease's.
            if keeper.is_some() && self.has_lapsed(writer) {
                return Poll::Ready(Err(Stop::LeaseLapsed));
            }
            if let Poll::Ready(result) = handler.poll_unpin(cx) {
                return Poll::Ready(result.map_err(|_| Stop::Panicked));
            }
            // Unconstrained, so that a busy handler cannot use up the turn that renewal needs.
            let keeper = keeper.get_or_insert_with(|| Box::pin(unconstrained(self.keep(writer))));
            keeper.as_mut().poll(cx).map(Err)
        })
    }

    pub(super) async fn checkpoint(
        &self,
        writer: &Writer,
        change: impl FnOnce(&mut Data),
    ) -> Result<(), WriteError> {
        let mut stored = writer.turn().await;
        if self.has_lapsed(writer) {
            return Err(WriteError::Lost);
        }
        writer.edit(change).ok_or(WriteError::Lost)?;
        self.renew(writer, &mut stored).await
    }

    /// Keeps the lease, and ends with the reason to stop the handler.
    async fn keep(&self, writer: &Writer) -> Stop {
        tokio::select! {
            biased;
            () = sleep(writer.context.settings.run_timeout) => Stop::RanTooLong,
            () = self.renew_until_lost(writer) => Stop::LeaseLapsed,
            () = self.lapse(writer) => Stop::LeaseLapsed,
        }
    }

    async fn renew_until_lost(&self, writer: &Writer) {
        let lease = writer.context.settings.lease;
        loop {
            let Some(renewed_at) = *self.renewed_at() else { return };
            let is_asked = async {
                match &self.saves {
                    Some(saves) => saves.until_due().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = is_asked => {}
                () = sleep_until(renewed_at + lease / 3) => {}
            }
            let mut stored = writer.turn().await;
            // Whoever had the turn may have done the work.
            if self.is_due(writer)
                && let Err(WriteError::Store(_)) = self.renew(writer, &mut stored).await
            {
                drop(stored);
                sleep(jittered(lease / 20).min(LONGEST_RETRY_PAUSE)).await;
            }
        }
    }

    /// Whether the lease is a third gone, or a step waits for a save.
    pub(super) fn is_due(&self, writer: &Writer) -> bool {
        self.saves.as_ref().is_some_and(|saves| saves.is_due())
            || self.renewed_at().is_none_or(|at| at.elapsed() >= writer.context.settings.lease / 3)
    }

    /// Rewrites the record, which restarts its lease.
    pub(super) async fn renew(
        &self,
        writer: &Writer,
        stored: &mut Stored,
    ) -> Result<(), WriteError> {
        let renewal = self.begin_renewal();
        let result = writer.write(stored, &mut writer.snapshot()).await;
        match result {
            Ok(()) => self.end_renewal(renewal),
            Err(WriteError::Lost) => *self.renewed_at() = None,
            Err(WriteError::Store(_)) => {}
        }
        result
    }

    /// Call this before the record is encoded.
    pub(super) fn begin_renewal(&self) -> Renewal {
        Renewal { sent: Instant::now(), covers: self.saves.as_ref().map(|saves| saves.ticket()) }
    }

    pub(super) fn end_renewal(&self, Renewal { sent, covers }: Renewal) {
        *self.renewed_at() = Some(sent);
        if let Some((saves, ticket)) = self.saves.as_ref().zip(covers) {
            saves.made(ticket);
        }
    }

    async fn lapse(&self, writer: &Writer) {
        while let Some(deadline) = self.deadline(writer).filter(|&at| Instant::now() < at) {
            sleep_until(deadline).await;
        }
    }

    /// When the owner must stop. Others count the lease from when the store applied the write. The
    /// owner counts from when it sent it, and leaves a tenth for clocks that run at other rates.
    fn deadline(&self, writer: &Writer) -> Option<Instant> {
        Some((*self.renewed_at())? + writer.context.settings.lease / 10 * 9)
    }

    pub(super) fn has_lapsed(&self, writer: &Writer) -> bool {
        self.deadline(writer).is_none_or(|deadline| Instant::now() >= deadline)
    }

    fn renewed_at(&self) -> MutexGuard<'_, Option<Instant>> {
        self.renewed_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Writes the outcome. The lease need not be live: the write is conditional on the version.
pub(super) async fn finish(writer: &Writer, outcome: Outcome, reply: Bytes) -> Settled {
    match outcome {
        Outcome::Unknown(doubt) => {
            tracing::warn!(id = ?writer.id, doubt = doubt.as_str(), "an attempt's effect is unknown");
        }
        Outcome::Interrupted => telemetry::interrupted(&writer.id),
        _ => {}
    }
    let change = outcome.change(reply).expect("only a transaction is rolled back");
    let closed = writer.close(change).await;
    match closed {
        Ok(unwritten) => Settled { unwritten, ..Settled::new(outcome.effect(), None) },
        Err(_) => {
            Settled { is_lost: true, ..Settled::new(outcome.effect(), Some(writer.unfinished())) }
        }
    }
}
