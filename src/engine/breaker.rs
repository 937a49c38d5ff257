//! The circuit breaker, by which an outage of the store costs little and ends when the store is back.
//!
//! After a few failures in a row, one call at a time probes the store, and other new work is refused
//! without a call. The first call that succeeds ends the outage.
//!
//! # Failures that stay local
//!
//! A locked row or a silent shard looks like an outage to those who meet it. So a failure does not count
//! if the store calls it local, if another call succeeded meanwhile, or if its id has failed before. Ids
//! that have failed take turns among themselves, and leave the probe to the others.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::telemetry;
use crate::store::{RecordId, StoreError};

const FAILURES_UNTIL_DOWN: u32 = 5;

/// New work waits for a probe that is younger than this, since a sound store is about to answer it.
const PROBE_PATIENCE: Duration = Duration::from_millis(250);

/// How many of the ids that failed last are remembered.
const SUSPECTS: usize = 1024;

/// Failures are logged one by one up to this many in a window. The rest are counted for the next line.
const LINES_PER_WINDOW: u32 = 5;
const LOG_WINDOW: Duration = Duration::from_secs(10);

pub(super) struct CircuitBreaker {
    failures_in_a_row: AtomicU32,
    /// It wraps around, and is only compared with an earlier reading.
    successes: AtomicU32,
    probe: Semaphore,
    /// The turn of the calls for ids that have failed before.
    retry: Semaphore,
    trouble: Mutex<Trouble>,
}

#[derive(Default)]
struct Trouble {
    probed_at: Option<Instant>,
    /// Digests of ids, oldest first.
    suspects: VecDeque<u64>,
    log: Log,
}

#[derive(Default)]
struct Log {
    window_ends: Option<Instant>,
    lines: u32,
    left_out: u64,
}

/// The right to make one call, which is needed only while the store is down.
pub(super) type Pass<'a> = Option<SemaphorePermit<'a>>;

/// When a call began, in terms of the other calls.
#[derive(Clone, Copy)]
pub(super) struct Start(u32);

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self {
            failures_in_a_row: 0.into(),
            successes: 0.into(),
            probe: Semaphore::new(1),
            retry: Semaphore::new(1),
            trouble: Mutex::default(),
        }
    }
}

impl CircuitBreaker {
    /// A pass for new work, unless the store is down and being probed.
    pub(super) async fn try_pass(&self, id: &RecordId) -> Result<Pass<'_>, StoreError> {
        if !self.is_down() {
            return Ok(None);
        }
        // Boxed, to keep the future of every request small.
        let turn = Box::pin(self.turn_while_down(id)).await;
        if !self.is_down() {
            return Ok(None);
        }
        turn.map(Some)
            .ok_or_else(|| StoreError::not_sent("it is down, and another call is probing it"))
    }

    async fn turn_while_down(&self, id: &RecordId) -> Pass<'_> {
        if self.trouble().suspects.contains(&digest(id)) {
            return self.retry.try_acquire().ok();
        }
        let probe = match self.probe.try_acquire() {
            Ok(probe) => probe,
            Err(_) => {
                let patience_ends = self.trouble().probed_at? + PROBE_PATIENCE;
                timeout_at(patience_ends, self.probe.acquire()).await.ok()?.ok()?
            }
        };
        self.trouble().probed_at = Some(Instant::now());
        Some(probe)
    }

    /// Waits for a pass for a write that has failed, and must be made in the end.
    pub(super) async fn pass(&self) -> Pass<'_> {
        if !self.is_down() {
            return None;
        }
        self.retry.acquire().await.ok().filter(|_| self.is_down())
    }

    pub(super) fn start(&self) -> Start {
        Start(self.successes.load(Relaxed))
    }

    pub(super) fn succeeded(&self) {
        self.successes.fetch_add(1, Relaxed);
        if self.failures_in_a_row.load(Relaxed) > 0
            && self.failures_in_a_row.swap(0, Relaxed) >= FAILURES_UNTIL_DOWN
        {
            tracing::info!("the idempotency store answers again");
        }
    }

    pub(super) fn failed(&self, call: &'static str, id: &RecordId, at: Start, error: &StoreError) {
        if error.is_outage() && self.trouble().suspect(id) && self.start().0 == at.0 {
            let count = |failures: u32| Some(failures.saturating_add(1));
            let _ = self.failures_in_a_row.fetch_update(Relaxed, Relaxed, count);
        }
        self.report(call, error);
    }

    /// Counts a failed call, and logs it unless many have been logged lately.
    pub(super) fn report(&self, call: &'static str, error: &(dyn std::error::Error + 'static)) {
        let left_out = self.trouble().log.admit(Instant::now());
        telemetry::store_failed(call, error, left_out);
    }

    fn is_down(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_UNTIL_DOWN
    }

    fn trouble(&self) -> MutexGuard<'_, Trouble> {
        self.trouble.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Trouble {
    /// Remembers that `id` has failed, and gives whether that is news.
    fn suspect(&mut self, id: &RecordId) -> bool {
        let digest = digest(id);
        if self.suspects.contains(&digest) {
            return false;
        }
        if self.suspects.len() == SUSPECTS {
            self.suspects.pop_front();
        }
        self.suspects.push_back(digest);
        true
    }
}

fn digest(id: &RecordId) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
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
