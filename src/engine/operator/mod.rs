//! Looking at records, and settling by hand those that no reconciler can.
//!
//! Nothing here shows a stored response or touches a live claim. A key is resolved or forgotten only
//! at the version that the operator saw.

mod bulk;
mod error;
mod listing;
mod signals;
#[cfg(feature = "console")]
mod survey;

use std::{sync::Arc, time::Duration};

use self::listing::Walk;
pub use self::{
    bulk::Tally,
    error::{OperatorError, Unreadable},
    listing::{Filter, Listing},
    signals::LateSignal,
};
use super::{
    Engine,
    cancel::{self, Force},
    parts::{self, PartError},
    telemetry::audit::{Event, Impact},
};
pub use crate::model::{
    journal::{Step, StepState},
    record::State,
};
use crate::{
    model::{
        codec,
        data::Data,
        record::{Reading, Record},
        resolution::{Actor, Resolution},
        schedule::Schedule,
        undo::Cancellation,
    },
    rejection::Code,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

/// A listing gives up filling its page after this many store calls, and returns it short.
const MAX_CALLS: usize = 128;

/// For how long an owner that was cut off is kept from putting back a record that an operator removed.
const LONGEST_ABSENCE: Duration = Duration::from_hours(7 * 24);

/// The operator API over one engine's store and namespace.
///
/// In a single-tenant application the scope is the empty string. Each change is logged as an event with
/// the target `tower_idempotency::audit`.
///
/// ```
/// use tower_idempotency::{
///     Engine, MemoryStore, Resolution,
///     operator::{Filter, State},
/// };
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_idempotency::operator::OperatorError> {
/// let operator = Engine::new(MemoryStore::new()).operator().acting_as("on-call");
/// let unknown = operator.records(Filter::new().scope("acme").state(State::Unconfirmed)).await?;
/// for record in unknown.records() {
///     // Only once the provider has confirmed that it has no such charge:
///     operator.resolve("acme", record.key(), record.version(), Resolution::NotApplied).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Operator {
    engine: Engine,
    name: Option<Arc<str>>,
    reason: Option<Arc<str>>,
    time_limit: Option<Duration>,
    cursor: Option<Arc<str>>,
}

impl Operator {
    pub(super) fn new(engine: Engine) -> Self {
        Self { engine, name: None, reason: None, time_limit: None, cursor: None }
    }

    /// The same API, whose changes name this person or program in the audit trail and in
    /// [`Record::settled_by`].
    #[must_use]
    pub fn acting_as(&self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into().into()), ..self.clone() }
    }

    /// The same API, whose changes give this reason in the audit trail.
    #[must_use]
    pub fn because(&self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into().into()), ..self.clone() }
    }

    /// The record of one key, if it has one.
    pub async fn record(&self, scope: &str, key: &str) -> Result<Option<Record>, OperatorError> {
        Ok(self.whole_record(scope, key).await?.map(Record::without_reply))
    }

    /// One page of the records that match `filter`.
    pub async fn records(&self, filter: Filter) -> Result<Listing, OperatorError> {
        let mut walk = Walk::for_filter(&self.engine, &filter, filter.cursor.as_deref()).await?;
        let (mut records, mut unreadable) = (Vec::new(), Vec::new());
        for _ in 0..MAX_CALLS {
            let room = filter.limit.saturating_sub(records.len() + unreadable.len());
            let Some(page) = walk.next(room).await? else { break };
            for (id, entry) in page {
                match self.matching(&filter, &id, entry) {
                    Ok(record) => records.extend(record),
                    Err(error) => unreadable.push(error),
                }
            }
        }
        Ok(Listing { records, unreadable, next: walk.cursor() })
    }

    fn matching(
        &self,
        filter: &Filter,
        id: &RecordId,
        entry: Entry,
    ) -> Result<Option<Record>, Unreadable> {
        let record = self.decode(id, entry)?;
        Ok(record.filter(|record| filter.matches(record)).map(Record::without_reply))
    }

    async fn whole_record(&self, scope: &str, key: &str) -> Result<Option<Record>, OperatorError> {
        let id = self.engine.id(scope, key)?;
        let Some(entry) = self.engine.records().entry(&id).await? else { return Ok(None) };
        let Some(mut record) = self.decode(&id, entry)? else { return Ok(None) };
        match parts::read_steps(self.engine.records(), &mut record).await {
            Err(PartError::Store(error)) => Err(error.into()),
            // A record that has lost a part needs an operator most of all.
            _ => Ok(Some(record)),
        }
    }

    /// The whole record, if it is still at `version`.
    pub(crate) async fn record_at(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<Record, OperatorError> {
        let record = self.whole_record(scope, key).await?.ok_or(OperatorError::NotFound)?;
        (record.version() == version).then_some(record).ok_or(OperatorError::Changed)
    }

    /// Gives `None` for a tombstone, and for an entry that is only attached to a record.
    fn decode(&self, id: &RecordId, entry: Entry) -> Result<Option<Record>, Unreadable> {
        if id.attachment().is_some() {
            return Ok(None);
        }
        let version = entry.version();
        self.engine.records().decode(id, entry).map_err(|cause| Unreadable::new(id, version, cause))
    }

    /// Writes `data`, if the record is still the one that was examined.
    async fn change(
        &self,
        mut event: Event<'_>,
        examined: &Record,
        data: &Data,
    ) -> Result<(), OperatorError> {
        let records = self.engine.records();
        let write = records.encode(examined.id(), data, Version::fresh());
        applied(event.watch(records.change(examined, &write)).await?)?;
        // The change stands even if this fails, and recovery then removes them.
        let _ = parts::remove(records, examined.id(), data.spent_parts.clone()).await;
        Ok(())
    }

    /// The same for `data` that has the same outcome, so that the record's times and version stay.
    async fn rewrite(
        &self,
        action: &'static str,
        examined: &Record,
        data: &Data,
        schedule: Schedule,
    ) -> Result<(), OperatorError> {
        let (records, id) = (self.engine.records(), examined.id());
        let write = records.encode_with(id, data, schedule, Version::fresh());
        let writing = records.put(id, Some(examined.entry.version()), &write);
        applied(self.event(action, Some(id)).watch(writing).await?)
    }

    fn actor(&self) -> Actor<'_> {
        Actor::Operator(self.name.as_deref())
    }

    fn event<'a>(&'a self, action: &'static str, id: Option<&'a RecordId>) -> Event<'a> {
        let mut event = match id {
            Some(id) => Event::on(id, self.actor(), action),
            None => Event::across(&self.engine.settings().namespace, self.actor(), action),
        };
        event.reason = self.reason.as_deref();
        event
    }
}

/// Saying what became of an attempt or of a step.
impl Operator {
    /// Settles an unconfirmed or interrupted record, if it is still at `version`.
    ///
    /// The quiet period does not apply: the operator vouches that no call can still land. For a
    /// resumable operation, [`Resolution::NotApplied`] speaks only of the steps that are in doubt. Its
    /// finished steps stand, and it goes on from them **without asking their look-ups**. To have it try
    /// again, [`resume`](Self::resume) it instead.
    pub async fn resolve(
        &self,
        scope: &str,
        key: &str,
        version: Version,
        resolution: Resolution,
    ) -> Result<(), OperatorError> {
        self.settle(&self.stopped_record(scope, key, version).await?, resolution).await.map(drop)
    }

    /// Settles one step of a resumable operation, if its record is still at `version`. A retry or the
    /// finisher then goes on.
    ///
    /// If the step happened, give what it would have returned, as a [`Reply::value`](crate::Reply::value).
    /// After [`Resolution::NotApplied`] it runs again.
    pub async fn resolve_step(
        &self,
        scope: &str,
        key: &str,
        version: Version,
        step: &str,
        resolution: Resolution,
    ) -> Result<(), OperatorError> {
        let record = self.stopped_record(scope, key, version).await?;
        let found =
            record.data.step(step).ok_or_else(|| OperatorError::NoSuchStep(step.to_owned()))?;
        // A step that has had its effect may be given another value, but must never run again.
        if let StepState::Finished | StepState::ValueLost = found.state()
            && let Resolution::NotApplied = resolution
        {
            return Err(OperatorError::StepApplied(step.to_owned()));
        }
        let action = action_of(&resolution);
        let settled = resolution.settle_step(&record, step, self.actor());
        let Some(data) = settled.map_err(|e| OperatorError::WrongReply(e.into()))? else {
            return Ok(());
        };
        let mut event = self.event(action, Some(record.id()));
        event.step = Some(step);
        self.change(event, &record, &data).await
    }

    /// Has recovery try one record again now, with its tries counted afresh, even if it was abandoned.
    ///
    /// This vouches for nothing. A resumed operation asks its look-ups, an unknown one is put to its
    /// reconciler, and quiet periods hold.
    ///
    /// # Errors
    ///
    /// With [`OperatorError::NothingToResume`] unless it has a kept request or a reconciler to go by.
    pub async fn resume(&self, scope: &str, key: &str) -> Result<(), OperatorError> {
        self.resume_record(&self.record(scope, key).await?.ok_or(OperatorError::NotFound)?).await
    }

    /// [Cancels](crate::Engine::cancel) an operation, if its record is still at `version`.
    pub async fn cancel(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<Cancellation, OperatorError> {
        self.cancel_record(self.record_at(scope, key, version).await?).await
    }

    async fn cancel_record(&self, record: Record) -> Result<Cancellation, OperatorError> {
        let id = record.id().clone();
        let mut event = self.event("cancel", Some(&id));
        event.impact = Impact::Unconfirmed;
        let reading = Reading::Found(record.into());
        let cancelled =
            match cancel::try_once(&self.engine, &id, Force::UndoAndResume, &reading).await {
                Err(rejection) if rejection.code() != Code::InFlight => {
                    return Err(StoreError::unavailable(rejection).into());
                }
                Err(_) => Err(OperatorError::InFlight),
                Ok(cancelled) => cancelled.map_err(|_| OperatorError::Changed),
            };
        let is_written = matches!(cancelled, Ok(Cancellation::Cancelled | Cancellation::Undoing));
        event.impact = if is_written { Impact::Written } else { Impact::Unchanged };
        cancelled
    }

    pub(crate) async fn resume_record(&self, record: &Record) -> Result<(), OperatorError> {
        if record.state() == State::InFlight {
            return Err(OperatorError::InFlight);
        }
        let schedule = Schedule::restarting(record).ok_or(OperatorError::NothingToResume)?;
        let mut data = record.data.clone();
        if record.is_resumable() {
            data.start_counts_afresh();
            data.wake();
        }
        self.rewrite("resume", record, &data, schedule).await?;
        self.engine.wake(record.id());
        Ok(())
    }

    async fn stopped_record(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<Record, OperatorError> {
        let record = self.record_at(scope, key, version).await?;
        check_is_stopped(record.state()).map(|()| record)
    }

    /// Gives whether `resolution` changed the record.
    async fn settle(&self, record: &Record, resolution: Resolution) -> Result<bool, OperatorError> {
        let action = action_of(&resolution);
        let settled = resolution.settle(record, self.actor());
        let Some(data) = settled.map_err(|e| OperatorError::WrongReply(e.into()))? else {
            return Ok(false);
        };
        self.change(self.event(action, Some(record.id())), record, &data).await.map(|()| true)
    }
}

fn applied(written: Written) -> Result<(), OperatorError> {
    matches!(written, Written::Applied).then_some(()).ok_or(OperatorError::Changed)
}

fn check_is_stopped(state: State) -> Result<(), OperatorError> {
    let is_stopped = matches!(state, State::Unconfirmed | State::Interrupted | State::Waiting);
    is_stopped.then_some(()).ok_or(OperatorError::NotUnconfirmed)
}

fn action_of(resolution: &Resolution) -> &'static str {
    if let Resolution::Applied(_) = resolution { "applied" } else { "not_applied" }
}

/// Changing what records hold, and nothing about what may run.
impl Operator {
    /// Drops one key's stored response and its note, and keeps the key spent. A retry is told that the
    /// operation ran and that its response is gone.
    ///
    /// # Errors
    ///
    /// With [`OperatorError::NotSettled`] if the operation has not ended. It needs what its record holds.
    pub async fn redact(&self, scope: &str, key: &str) -> Result<(), OperatorError> {
        let record = self.whole_record(scope, key).await?.ok_or(OperatorError::NotFound)?;
        self.redact_record(&record).await.map(drop)
    }

    pub(crate) async fn redact_record(&self, record: &Record) -> Result<bool, OperatorError> {
        if record.data.phase.is_unsettled() {
            return Err(OperatorError::NotSettled);
        }
        // Its attempt may have crashed before it had removed them.
        parts::remove(self.engine.records(), record.id(), record.data.spent_parts.clone()).await?;
        if record.is_redacted() {
            return Ok(false);
        }
        let mut data = record.data_keeping_expiry();
        data.redact();
        self.rewrite("redact", record, &data, Schedule::keeping(record)).await.map(|()| true)
    }
}

/// Removing records, which frees their keys.
impl Operator {
    /// Frees one key, if its record is still at `version`. **A retry then runs again.**
    ///
    /// This is also the way out of an unreadable record.
    pub async fn forget(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<(), OperatorError> {
        let (records, id) = (self.engine.records(), self.engine.id(scope, key)?);
        let entry = records.entry(&id).await?.ok_or(OperatorError::NotFound)?;
        let (decoded, standing) = (self.decode(&id, entry.clone()), self.standing(&id, &entry));
        let record = decoded.ok().flatten();
        let tombstone = match standing {
            Standing::Tombstone => return Err(OperatorError::NotFound),
            _ if record.as_ref().map_or(entry.version(), Record::version) != version => {
                return Err(OperatorError::Changed);
            }
            Standing::Live => return Err(OperatorError::InFlight),
            Standing::Ended => records.tombstone(Version::fresh()),
            Standing::OwnerMayReturn => lasting_tombstone(),
        };
        let mut event = self.event("forget", Some(&id));
        applied(match &record {
            Some(record) => event.watch(records.change(record, &tombstone)).await?,
            None => event.watch(records.put(&id, Some(version), &tombstone)).await?,
        })?;
        let left = record.map(|record| record.data.into_parts()).unwrap_or_default();
        let _ = parts::remove(records, &id, left).await;
        Ok(())
    }

    /// Reclaims the space of expired records now, in every namespace, and returns how many went. It
    /// takes as long as it needs.
    pub async fn purge(&self) -> Result<u64, OperatorError> {
        let mut event = self.event("purge", None);
        event.impact = Impact::Unconfirmed;
        let removed = self.engine.records().purge().await?;
        event.impact = if removed > 0 { Impact::Written } else { Impact::Unchanged };
        Ok(removed)
    }

    fn standing(&self, id: &RecordId, entry: &Entry) -> Standing {
        match self.engine.records().decode(id, entry.clone()) {
            Ok(None) => Standing::Tombstone,
            Ok(Some(record)) if record.state() == State::InFlight => Standing::Live,
            Ok(Some(record)) if record.was_ended_by_its_only_owner() => Standing::Ended,
            // It may be the claim of a replica that writes a later format, or has another key.
            Err(_) if entry.is_unsettled() && entry.age() < self.engine.settings().lease => {
                Standing::Live
            }
            _ => Standing::OwnerMayReturn,
        }
    }
}

/// Whether an entry is an operator's to remove, and what must be left in its place.
enum Standing {
    Tombstone,
    Live,
    Ended,
    /// One of its owners may only be paused or cut off. If that came back and found nothing, it would
    /// take the record for lost and put it back, with its response.
    OwnerMayReturn,
}

fn lasting_tombstone() -> Write {
    Write::settled(codec::tombstone(), Version::fresh(), Some(LONGEST_ABSENCE))
}
