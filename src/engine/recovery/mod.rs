//! Settles and finishes the operations that no retry comes back for.
//!
//! One loop serves both the finisher and the sweep, which is a finisher without a router. A record goes
//! through it in three stages:
//!
//! 1. `search` finds the ids that are due, and keeps the gauges.
//! 2. [`Recovery::examine`] reads the record, and says what it needs of this loop.
//! 3. When its turn comes in the `backlog`, the `finisher` or the `reconciler` tries it.
//!
//! # Several loops
//!
//! Loops on one namespace may differ in their routers and reconcilers. A loop leaves due what only
//! another could do. It takes a record for itself with a conditional write that puts the due time off,
//! so replicas share the work. Nothing that is safe depends on that: the try's own writes are conditional.

mod backlog;
pub(super) mod finisher;
pub(super) mod loops;
pub(super) mod reconciler;
mod search;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::join3;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use self::{
    backlog::{Backlog, Finding, Ticket, Tried},
    finisher::Finisher,
    loops::Life,
    search::Census,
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
    store::{RecordId, StoreError},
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
                    tokio::spawn(Job { recovery: self.clone(), ticket: Some(ticket) }.run());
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
struct Job {
    recovery: Arc<Recovery>,
    ticket: Option<Ticket>,
}

impl Job {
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

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.recovery.backlog().finish(ticket);
            self.recovery.changed.notify_one();
        }
    }
}
