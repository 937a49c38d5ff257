//! Whether the store is down, so that an outage costs little and ends when the store is back.
//!
//! After a few failures in a row, one call at a time probes the store. New work that finds a probe
//! under way is refused without a call, and retried writes queue to be the next probe. The first
//! call that succeeds ends the outage.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

use super::telemetry;
use crate::store::StoreError;

const FAILURES_UNTIL_DOWN: u32 = 5;

/// Failures are logged one by one up to this many in a window. The rest are counted for the next line.
const LINES_PER_WINDOW: u32 = 5;
const LOG_WINDOW: Duration = Duration::from_secs(10);

pub(super) struct Health {
    failures_in_a_row: AtomicU32,
    probe: Semaphore,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    window_ends: Option<Instant>,
    lines: u32,
    left_out: u64,
}

/// The right to make one call. While the store is down, only one exists at a time.
pub(super) type Pass<'a> = Option<SemaphorePermit<'a>>;

impl Default for Health {
    fn default() -> Self {
        Self { failures_in_a_row: 0.into(), probe: Semaphore::new(1), log: Mutex::default() }
    }
}

impl Health {
    /// A pass for new work, unless the store is down and being probed.
    pub(super) fn try_pass(&self) -> Result<Pass<'_>, StoreError> {
        if !self.is_down() {
            return Ok(None);
        }
        let probe = self.probe.try_acquire();
        probe
            .map(Some)
            .map_err(|_| StoreError::not_sent("it is down, and another call is probing it"))
    }

    /// Waits for a pass for a write that must be made in the end.
    pub(super) async fn pass(&self) -> Pass<'_> {
        if !self.is_down() {
            return None;
        }
        self.probe.acquire().await.ok().filter(|_| self.is_down())
    }

    pub(super) fn succeeded(&self) {
        if self.failures_in_a_row.load(Relaxed) > 0
            && self.failures_in_a_row.swap(0, Relaxed) >= FAILURES_UNTIL_DOWN
        {
            tracing::info!("the idempotency store answers again");
        }
    }

    pub(super) fn failed(&self, call: &'static str, error: &StoreError) {
        // A store that is full has answered, and still replays.
        if !error.is_full() {
            let count = |failures: u32| Some(failures.saturating_add(1));
            let _ = self.failures_in_a_row.fetch_update(Relaxed, Relaxed, count);
        }
        self.report(call, error);
    }

    /// Counts a failed call, and logs it unless many have been logged lately.
    pub(super) fn report(&self, call: &'static str, error: &(dyn std::error::Error + 'static)) {
        let left_out =
            self.log.lock().unwrap_or_else(PoisonError::into_inner).admit(Instant::now());
        telemetry::store_failed(call, error, left_out);
    }

    fn is_down(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_UNTIL_DOWN
    }
}

impl Log {
    /// If this failure gets a line, how many have gone without since the last line.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.window_ends.is_none_or(|end| now >= end) {
            // An outage that goes on gets one line in each window.
            self.lines = if self.left_out > 0 { LINES_PER_WINDOW - 1 } else { 0 };
            self.window_ends = Some(now + LOG_WINDOW);
        }
        if self.lines == LINES_PER_WINDOW {
            self.left_out += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.left_out))
    }
}
