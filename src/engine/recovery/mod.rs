//! Settles and finishes the operations that no retry comes back for.
//!
//! One loop serves both the finisher and the sweep, which is a finisher without a router. A record goes
//! through it in three stages:
//!
//! 1. A pass finds the ids that are due. Beside it, a slow repair finds those that the index misses, and
//!    counts keep the gauges.
//! 2. [`Recovery::examine`] reads the record, and says what it needs of this loop.
//! 3. When its turn comes in the `backlog`, the `finisher` or the `reconciler` tries it.
//!
//! # Several loops
//!
//! Loops on one namespace may differ in their routers and reconcilers. A loop leaves due what only
//! another could do. It takes a record for itself with a conditional write that puts the due time off,
//! so replicas share the work. Safety does not depend on that: the try's own writes are conditional.

mod backlog;
pub(super) mod finisher;
pub(super) mod loops;
pub(super) mod reconciler;

use std::{
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, join3};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use self::{
    backlog::{Backlog, Finding, Ticket, Tried},
    finisher::Finisher,
    loops::Life,
};
use super::{Engine, parts, signals, telemetry};
use crate::{
    model::{
        data::Data,
        parts::PartName,
        record::Record,
        schedule::{self, Chore, Group, Schedule},
        signal::Slot,
    },
    store::{Entry, Query, RecordId, StoreError},
    timing::Backoff,
};

/// A record that the store lists as due, though its last write this long ago said otherwise, is indexed
/// wrongly. A younger one has only been written since it was listed.
const OUT_OF_STEP_AFTER: Duration = Duration::from_mins(1);

/// Runs for ever. Tries that have begun go on if this is dropped.
pub(super) async fn run(engine: Engine, finisher: Option<Finisher>, interval: Duration) {
    // The recorder may have been installed after the engine was made.
    telemetry::register_alerts();
    let settings = engine.settings();
    let recovery = Arc::new(Recovery {
        backlog: Backlog::new(settings.recovery_concurrency, interval).into(),
        census: Census::new(&settings.namespace),
        changed: Notify::new(),
        life: Life { began: Instant::now(), rest_after_drain: settings.lease },
        engine,
        finisher,
        interval,
    });
    join3(recovery.listen(), recovery.search(), recovery.dispatch()).await;
}

/// One loop.
struct Recovery {
    engine: Engine,
    finisher: Option<Finisher>,
    interval: Duration,
    life: Life,
    backlog: Mutex<Backlog>,
    /// Tells `dispatch` that the backlog may have something to start.
    changed: Notify,
    census: Census,
}

impl Recovery {
    /// Has the record under `id` looked at, unless this loop already has it in hand.
    fn enqueue(&self, id: RecordId) {
        self.backlog().add(id);
        self.changed.notify_one();
    }

    async fn listen(&self) {
        let mut wakes = self.engine.0.loops.wakes();
        loop {
            // An id that is missed here is still due, so a pass finds it.
            if let Ok(id) = wakes.recv().await
                && id.namespace() == self.engine.settings().namespace
            {
                self.backlog().add_first(id);
                self.changed.notify_one();
            }
        }
    }

    /// Starts whatever the backlog has room for.
    async fn dispatch(self: &Arc<Self>) {
        loop {
            self.engine.0.loops.until_undrained(self.life).await;
            let (ticket, refills_in) = {
                let mut backlog = self.backlog();
                (backlog.next(), backlog.refills_in())
            };
            match (ticket, refills_in) {
                (Some(ticket), _) => {
                    tokio::spawn(Task { recovery: self.clone(), ticket: Some(ticket) }.run());
                }
                (None, Some(pause)) => drop(timeout(pause, self.changed.notified()).await),
                (None, None) => self.changed.notified().await,
            }
        }
    }

    /// Reads the record under `id`, and does what needs no turn. Every kind of entry is told apart here.
    async fn examine(&self, id: &RecordId) -> Result<Finding, StoreError> {
        let records = self.engine.records();
        if let Some(name) = PartName::at(id) {
            return parts::remove_if_spent(records, id, name).await.map(|()| Finding::Nothing);
        }
        let Some(entry) = records.entry(id).await? else { return Ok(Finding::Nothing) };
        if Slot::is_at(id) {
            return signals::deliver(&self.engine, id, &entry).await.map(|()| Finding::Nothing);
        }
        let record = match records.decode(id, entry) {
            Ok(Some(record)) if record.data.phase.is_unsettled() => record,
            Ok(_) => return Ok(Finding::Nothing),
            Err(cause) => {
                telemetry::unreadable(id, cause);
                return Ok(Finding::NotOurs);
            }
        };
        let kept = Schedule::keeping(&record);
        if !schedule::is_due(&record) {
            if record.schedule.is_some() && record.entry.age() > OUT_OF_STEP_AFTER {
                records.rewrite(&record, &record.data, kept).await?;
            }
            return Ok(Finding::Nothing);
        }

        let chore = schedule::chore(&record);
        let wait = chore.and_then(|chore| self.wait_for(chore, &record));
        // For a shorter wait the next pass comes soon enough, and a read is cheaper than a write.
        let later = wait.filter(|&wait| wait > self.interval).map(|wait| kept.put_off(wait));
        // A record without a schedule is not in its group yet.
        let record = match later.or(record.schedule.is_none().then_some(kept)) {
            Some(schedule) => records.rewrite(&record, &record.data, schedule).await?,
            None => Some(record),
        };
        Ok(match (record, chore, wait) {
            (Some(record), Some(chore), Some(Duration::ZERO)) => {
                Finding::Ready(chore, record.into())
            }
            (Some(_), Some(_), None) => Finding::NotOurs,
            _ => Finding::Nothing,
        })
    }

    /// How long `chore` must still wait, or `None` if this loop cannot do it.
    fn wait_for(&self, chore: Chore, record: &Record) -> Option<Duration> {
        match chore {
            Chore::Reconcile => {
                self.engine.settings().reconciler_for(record).map(|it| it.quiet_left(record))
            }
            Chore::Resume => self.finisher.as_ref().map(|it| it.pause_left(record, self.interval)),
        }
    }

    /// Reads the record afresh, since it may have waited long for its turn, and tries it.
    async fn try_now(&self, id: &RecordId) -> Result<Tried, StoreError> {
        let Finding::Ready(chore, record) = self.examine(id).await? else {
            return Ok(Tried::NotAtAll);
        };
        match (chore, &self.finisher) {
            (Chore::Reconcile, _) => reconciler::for_recovery(self, *record).await,
            (Chore::Resume, Some(finisher)) => finisher.resume(self, *record).await,
            (Chore::Resume, None) => Ok(Tried::NotAtAll),
        }
    }

    /// Keeps other loops from `record` for `hold`. Gives `None` if one of them was first.
    async fn take(&self, record: &Record, hold: Duration) -> Result<Option<Record>, StoreError> {
        let schedule = Schedule::keeping(record).put_off(hold);
        self.engine.records().rewrite(record, &record.data, schedule).await
    }

    /// Stops trying `record`, which is left as `data`. Gives `false` if it has been written since.
    async fn abandon(&self, record: &Record, data: &Data) -> Result<bool, StoreError> {
        let schedule = Schedule::keeping(record).abandoned();
        let abandoned = self.engine.records().rewrite(record, data, schedule).await?;
        if let Some(abandoned) = &abandoned {
            telemetry::abandoned(abandoned);
            self.census.moved(Group::Interrupted, Some(Group::Abandoned));
        }
        Ok(abandoned.is_some())
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One read or one try, in a task of its own. Its place is given back even if the store panics.
struct Task {
    recovery: Arc<Recovery>,
    ticket: Option<Ticket>,
}

impl Task {
    /// A failure of the store has been logged, and leaves the record due or about to be.
    async fn run(mut self) {
        let recovery = self.recovery.clone();
        match &mut self.ticket {
            Some(Ticket::Read { id, finding }) => {
                *finding = recovery.examine(id).await.unwrap_or(Finding::Nothing);
            }
            Some(Ticket::Try { id, tried, .. }) => {
                *tried = recovery.try_now(id).await.unwrap_or(Tried::InVain);
            }
            None => {}
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.recovery.backlog().finish(ticket);
            self.recovery.changed.notify_one();
        }
    }
}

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

/// Counts are taken in every interval, and at least this often, unless the group is large or slow to count.
const COUNTS_AT_LEAST_EVERY: Duration = Duration::from_secs(15);

/// A SQL store counts a group by reading its part of an index, so a large one is counted less often.
const REST_FOR_EACH_COUNTED: Duration = Duration::from_millis(5);

/// Finds the ids that are due, and counts what is unsettled.
impl Recovery {
    async fn search(&self) {
        let has_due_times = AtomicBool::new(false);
        join3(self.passes(&has_due_times), self.repairs(&has_due_times), self.keep_gauges()).await;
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
                self.count_and_enqueue(id, entry, &mut counts);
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

    fn count_and_enqueue(&self, id: RecordId, entry: Entry, counts: &mut Counts) {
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
    async fn keep_gauges(&self) {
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
struct Census {
    namespace: String,
    state: Mutex<CensusState>,
}

#[derive(Default)]
struct CensusState {
    counts: Counts,
    has_counts: bool,
}

impl Census {
    fn new(namespace: &str) -> Self {
        telemetry::register_backlog(namespace);
        Self { namespace: namespace.to_owned(), state: Mutex::default() }
    }

    /// Corrects the last listing, since the next may be a while. `None` says that the record is settled.
    fn moved(&self, from: Group, to: Option<Group>) {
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
