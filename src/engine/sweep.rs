//! Reconciles, in the background, the records that no retry comes back for.

use std::{collections::HashMap, num::NonZeroUsize, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::{Engine, Record, operator::State, telemetry, timing::Backoff};
use crate::{
    setting::nonzero,
    store::{Query, RecordId, StoreError, Version},
};

const PAGE: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// How many records one sweep has its reconciler examine at once.
const CONCURRENCY: usize = 4;

/// Pauses grow to this many intervals.
const MAX_BACKOFF: u32 = 64;

/// When each record that stayed unknown or unreadable is next due. A record that changes is due at
/// once, and one that is settled drops out.
type Schedule = HashMap<(RecordId, Version), (Instant, Backoff)>;

impl Engine {
    /// Looks for unknown records every `interval`, for ever. Spawn it, on one replica or on all.
    ///
    /// Each record that names this engine's reconciler is put to it once its quiet period is over,
    /// four at a time. One that stays unknown is asked about half as often each time, down to once in
    /// 64 intervals. The sweep also reports the backlog of unknown records, with or without a
    /// reconciler. It may be dropped at any point.
    ///
    /// # Panics
    ///
    /// If `interval` is zero.
    #[track_caller]
    pub fn sweep(&self, interval: Duration) -> impl Future<Output = ()> + Send + use<> {
        let (engine, interval) = (self.clone(), nonzero(interval, "sweep interval"));
        let fresh = Backoff::new(interval, interval * MAX_BACKOFF);
        async move {
            let (mut schedule, mut pauses) = (Schedule::new(), fresh);
            loop {
                if let Ok(next) = engine.sweep_once(&schedule, fresh).await {
                    (schedule, pauses) = (next, fresh);
                }
                pauses.pause().await;
            }
        }
    }

    async fn sweep_once(
        &self,
        schedule: &Schedule,
        fresh: Backoff,
    ) -> Result<Schedule, StoreError> {
        let namespace = &self.settings().namespace;
        let query = Query::new(namespace, None, PAGE).map_err(StoreError::unavailable)?;
        let mut query = query.with_unsettled_only(true);
        let (mut next_schedule, mut backlog) = (Schedule::new(), 0);
        loop {
            let page = self.call("list", self.0.store.list(&query)).await?;
            let mut due = Vec::new();
            for (id, entry) in page.entries {
                let slot = (id, entry.version());
                let mut is_due = || {
                    let now = Instant::now();
                    let (at, mut backoff) = schedule.get(&slot).copied().unwrap_or((now, fresh));
                    let next_at = if at <= now { now + backoff.next() } else { at };
                    next_schedule.insert(slot.clone(), (next_at, backoff));
                    at <= now
                };
                match Record::decode(&slot.0, entry) {
                    Ok(Some(record)) if record.state() == State::Unconfirmed => {
                        backlog += 1;
                        if self.sweeps(&record) && is_due() {
                            due.push(record);
                        }
                    }
                    Err(cause) if is_due() => telemetry::unreadable(&slot.0, cause),
                    _ => {}
                }
            }
            let asked = stream::iter(due).map(|record| self.settle_unknown(record));
            backlog -= asked
                .buffer_unordered(CONCURRENCY)
                .filter(|&settled| async move { settled })
                .count()
                .await;
            match page.next {
                Some(cursor) => query = query.with_cursor(Some(cursor)),
                None => break,
            }
        }
        telemetry::backlog(namespace, backlog.try_into().unwrap_or(u32::MAX));
        Ok(next_schedule)
    }

    fn sweeps(&self, record: &Record) -> bool {
        self.settings().reconciler.as_ref().is_some_and(|installed| {
            record.reconciler() == Some(&installed.name) && installed.quiet_left(record).is_zero()
        })
    }

    async fn settle_unknown(&self, record: Record) -> bool {
        let Some(installed) = &self.settings().reconciler else { return false };
        let Some(data) = self.ask(installed, &record).await else { return false };
        matches!(self.write_resolution(&record, &data).await, Ok(Ok(_)))
    }
}
