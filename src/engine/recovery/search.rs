//! Finds the ids that are due, and counts what is unsettled.

use std::{
    num::NonZeroUsize,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, join3};
use tokio::time::{Instant, sleep};

use super::Recovery;
use crate::{
    engine::{parts, telemetry},
    model::{
        parts::PartName,
        schedule::{self, Group, Schedule},
    },
    store::{Entry, Query, RecordId, StoreError},
    timing::Backoff,
};

const IDS_TO_A_PAGE: usize = 1024;
const ENTRIES_TO_A_PAGE: usize = 256;

/// What the repair may read in a second, in bytes and in entries.
const REPAIR_BYTES: usize = 16_000;
const REPAIR_ENTRIES: usize = 32;

/// What an entry costs on its way beside its id and its record.
const ENTRY_OVERHEAD: usize = 128;

const BETWEEN_REPAIRS: Duration = Duration::from_mins(1);

/// A gauge stops here, so that counting stays cheap.
const MAX_COUNT: usize = 1_000_000;

/// Counts are taken in every interval, or this often if that is longer.
const COUNTS_AT_LEAST_EVERY: Duration = Duration::from_secs(15);

/// A SQL store counts a group by reading its part of an index, so a large one is counted less often.
const REST_FOR_EACH_COUNTED: Duration = Duration::from_millis(5);

impl Recovery {
    pub(super) async fn search(&self) {
        let has_due_times = AtomicBool::new(false);
        join3(self.passes(&has_due_times), self.repairs(&has_due_times), self.counts()).await;
    }

    async fn passes(&self, has_due_times: &AtomicBool) {
        // After an outage, an interrupted operation has a customer waiting for it.
        let most_intervals = if self.finisher.is_some() { 4 } else { 64 };
        let fresh = Backoff::new(self.interval, self.interval * most_intervals);
        let mut pauses = fresh;
        loop {
            let began = Instant::now();
            if self.pass(has_due_times).await.is_ok() {
                self.backlog().forget_left_until(began);
                pauses = fresh;
            }
            pauses.pause().await;
        }
    }

    async fn pass(&self, has_due_times: &AtomicBool) -> Result<(), StoreError> {
        let mut query = self.query(IDS_TO_A_PAGE)?;
        loop {
            let Some(page) = self.engine.records().due(&query).await? else {
                return self.read_all_unsettled(Pace::Full).await;
            };
            has_due_times.store(true, Relaxed);
            page.ids.into_iter().for_each(|id| self.enqueue(id));
            let Some(cursor) = page.next else { return Ok(()) };
            query = query.with_cursor(Some(cursor));
            // A store in memory never waits.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// A store's index of due times can fall out of step with its records: after a restore, or a write
    /// by an earlier release. The records decide.
    async fn repairs(&self, has_due_times: &AtomicBool) {
        loop {
            sleep(BETWEEN_REPAIRS).await;
            if has_due_times.load(Relaxed) {
                let _ = self.read_all_unsettled(Pace::Trickle).await;
            }
        }
    }

    /// Queues each record that says it is due, and counts them all.
    async fn read_all_unsettled(&self, pace: Pace) -> Result<(), StoreError> {
        let (mut counts, mut cursor) = (Counts::default(), None);
        let mut limit = if pace == Pace::Full { ENTRIES_TO_A_PAGE } else { 1 };
        loop {
            let query = self.query(limit)?.with_unsettled_only(true).with_cursor(cursor.clone());
            let page = match self.engine.records().list(&query).await {
                // A repair takes hours, and must not start again at every failure.
                Err(error) if pace == Pace::Trickle && !error.is_invalid_cursor() => {
                    sleep(BETWEEN_REPAIRS).await;
                    continue;
                }
                page => page?,
            };
            let size = |(id, entry): &(RecordId, Entry)| {
                id.as_str().len() + entry.bytes().len() + ENTRY_OVERHEAD
            };
            let bytes: usize = page.entries.iter().map(size).sum();
            let largest = page.entries.iter().map(size).max();
            for (id, entry) in page.entries {
                self.sort(id, entry, &mut counts);
            }
            if pace == Pace::Trickle {
                limit =
                    largest.map_or(limit, |size| (REPAIR_BYTES / size).clamp(1, REPAIR_ENTRIES));
                sleep(Duration::from_secs(bytes.div_ceil(REPAIR_BYTES).max(1) as u64)).await;
            }
            cursor = page.next;
            if cursor.is_none() {
                self.census.listed(counts);
                return Ok(());
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn sort(&self, id: RecordId, entry: Entry, counts: &mut Counts) {
        if PartName::at(&id).is_some() && parts::is_young(&self.engine, &entry) {
            return;
        }
        if id.attachment().is_some() {
            return self.enqueue(id);
        }
        match self.engine.records().decode(&id, entry) {
            Ok(Some(record)) => {
                counts[Schedule::keeping(&record).group as usize] += 1;
                if schedule::is_due(&record) {
                    self.enqueue(id);
                }
            }
            Ok(None) => {}
            Err(_) => self.enqueue(id),
        }
    }

    /// Keeps the gauges fresh, however long passes and tries take.
    async fn counts(&self) {
        let groups = [Group::Unknown, Group::Interrupted, Group::Abandoned];
        join_all(groups.map(|group| self.keep_counting(group))).await;
    }

    async fn keep_counting(&self, group: Group) {
        let Ok(query) = self.query(MAX_COUNT).map(|it| it.with_group(group.into())) else { return };
        loop {
            let began = Instant::now();
            let count = match self.engine.records().count(&query).await {
                Ok(Some(count)) => {
                    self.census.counted(group, count);
                    count
                }
                Ok(None) => return,
                Err(_) => 0,
            };
            // A store that is slow to count spends a fiftieth of its time on it, but stays in sight.
            let for_time = (began.elapsed() * 50).min(Duration::from_mins(1));
            let for_size = REST_FOR_EACH_COUNTED * count.min(MAX_COUNT as u64) as u32;
            sleep(self.interval.min(COUNTS_AT_LEAST_EVERY).max(for_time).max(for_size)).await;
        }
    }

    fn query(&self, limit: usize) -> Result<Query, StoreError> {
        let limit = NonZeroUsize::new(limit).unwrap_or(NonZeroUsize::MIN);
        Query::new(&self.engine.settings().namespace, None, limit).map_err(StoreError::unavailable)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Full,
    Trickle,
}

/// By the number of the group.
type Counts = [u64; crate::store::Group::COUNT as usize];

/// A namespace's gauges. They come from the store's counts, or else from listings.
pub(super) struct Census {
    namespace: String,
    state: Mutex<CensusState>,
}

#[derive(Default)]
struct CensusState {
    counts: Counts,
    has_counts: bool,
}

impl Census {
    pub(super) fn new(namespace: &str) -> Self {
        telemetry::register_backlog(namespace);
        Self { namespace: namespace.to_owned(), state: Mutex::default() }
    }

    /// Corrects the last listing, since the next may be a while. `None` says that the record is settled.
    pub(super) fn moved(&self, from: Group, to: Option<Group>) {
        let mut state = self.state();
        if !state.has_counts {
            state.counts[from as usize] = state.counts[from as usize].saturating_sub(1);
            to.into_iter().for_each(|to| state.counts[to as usize] += 1);
            self.publish(&state.counts);
        }
    }

    fn counted(&self, group: Group, count: u64) {
        let mut state = self.state();
        (state.counts[group as usize], state.has_counts) = (count, true);
        self.publish(&state.counts);
    }

    fn listed(&self, counts: Counts) {
        let mut state = self.state();
        if !state.has_counts {
            state.counts = counts;
            self.publish(&counts);
        }
    }

    fn publish(&self, counts: &Counts) {
        let [unknown, interrupted, abandoned] =
            [Group::Unknown, Group::Interrupted, Group::Abandoned].map(|it| counts[it as usize]);
        telemetry::backlog(&self.namespace, unknown, interrupted + abandoned, abandoned);
    }

    fn state(&self) -> MutexGuard<'_, CensusState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
