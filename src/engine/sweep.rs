//! Reconciles, in the background, the records that no retry comes back for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::{
    context::Context,
    reconciling::{Reconciled, reconcile},
    record::{Record, State},
    telemetry,
    timing::Backoff,
};
use crate::store::{RecordId, StoreError, Version};

/// How many records one sweep has its reconciler examine at once.
const CONCURRENCY: usize = 4;

/// Pauses grow to this many intervals.
const MAX_BACKOFF: u32 = 64;

/// When each record that stayed unknown or unreadable is next due. A record that changes is due at
/// once, and one that is settled drops out.
type Schedule = HashMap<(RecordId, Version), (Instant, Backoff)>;

pub(super) struct Sweep {
    context: Arc<Context>,
    /// The pauses between passes that fail, and between questions about one record.
    backoff: Backoff,
}

impl Sweep {
    pub(super) fn new(context: Arc<Context>, interval: Duration) -> Self {
        Self { context, backoff: Backoff::new(interval, interval * MAX_BACKOFF) }
    }

    pub(super) async fn run(self) {
        let (mut schedule, mut pauses) = (Schedule::new(), self.backoff);
        loop {
            if let Ok(next) = self.pass(&schedule).await {
                (schedule, pauses) = (next, self.backoff);
            }
            pauses.pause().await;
        }
    }

    /// Goes through the unsettled records once, and gives the schedule for the next pass.
    async fn pass(&self, schedule: &Schedule) -> Result<Schedule, StoreError> {
        let namespace = &self.context.settings.namespace;
        let mut pages = self.context.records.unsettled(namespace)?;
        let (mut next_schedule, mut backlog, mut interrupted) = (Schedule::new(), 0, 0);
        while let Some(page) = pages.next().await? {
            let mut due = Vec::new();
            for (id, entry) in page {
                let slot = (id, entry.version());
                let mut is_due = || {
                    let now = Instant::now();
                    let (at, mut backoff) =
                        schedule.get(&slot).copied().unwrap_or((now, self.backoff));
                    let next_at = if at <= now { now + backoff.next() } else { at };
                    next_schedule.insert(slot.clone(), (next_at, backoff));
                    at <= now
                };
                match self.context.records.decode(&slot.0, entry) {
                    Ok(Some(record)) if record.state() == State::Unconfirmed => {
                        backlog += 1;
                        if self.takes(&record) && is_due() {
                            due.push(record);
                        }
                    }
                    Ok(Some(record)) if record.state() == State::Interrupted => interrupted += 1,
                    Err(cause) if is_due() => telemetry::unreadable(&slot.0, cause),
                    _ => {}
                }
            }
            let asked = stream::iter(due).map(|record| self.settle(record));
            backlog -= asked
                .buffer_unordered(CONCURRENCY)
                .filter(|&settled| async move { settled })
                .count()
                .await;
        }
        telemetry::backlog(namespace, backlog, interrupted);
        Ok(next_schedule)
    }

    fn takes(&self, record: &Record) -> bool {
        let reconciler = self.context.settings.reconciler_for(record);
        // A record without a name may be any route's, and only a retry shows that it is this engine's.
        record.reconciler().is_some()
            && reconciler.is_some_and(|it| it.quiet_left(record).is_zero())
    }

    /// Whether this sweep settled `record`.
    async fn settle(&self, record: Record) -> bool {
        matches!(reconcile(&self.context, &record).await, Ok(Reconciled::Settled(_)))
    }
}
