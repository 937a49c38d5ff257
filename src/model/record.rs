//! One reading of a key's record.

use std::{
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use super::{
    codec,
    data::{Data, Doubt, Phase},
    journal::Step,
    rejections,
    request::{CallerDigest, Protocol, Request, derived_key, stable_key},
    resolution::Actor,
    schedule::{self, Change, Group, Schedule},
};
use crate::{
    decision::{Evidence, Reason, decide},
    fingerprint::Fingerprint,
    sealing::Keys,
    store::{Entry, RecordId, Version, Write},
    timing::time_of,
    wire::Malformed,
};

/// What was last read under an id.
#[derive(Clone)]
pub(crate) enum Reading {
    /// Nothing has been read. Most keys are new, so it is worth claiming without a look.
    NotRead,
    /// No record: nothing at all, or a tombstone of this version.
    Vacant(Option<Version>),
    Found(Box<Record>),
    /// Another attempt's transaction holds the id.
    Locked,
}

impl Reading {
    pub(crate) fn record(&self) -> Option<&Record> {
        match self {
            Self::Found(record) => Some(record),
            _ => None,
        }
    }

    pub(crate) fn lacks_parts(&self) -> bool {
        self.record().and_then(|it| it.data.journal.as_ref()).is_some_and(|it| it.lacks_parts())
    }

    /// The request that the key is bound to.
    pub(crate) fn request(&self) -> Option<&Request> {
        self.record().map(|record| &record.data.request)
    }

    /// Takes a refusal of other content for no record, if the refusal allows a correction.
    pub(crate) fn allow_correction(&mut self, submitted: &Request) {
        if let Self::Found(record) = self
            && record.data.is_correctable
            && decide(&record.add_to(record.data.request.compare(submitted))).reason()
                == Reason::KeyReused
        {
            *self = Self::Vacant(Some(record.entry.version()));
        }
    }

    /// The version that a write must be conditional on.
    pub(crate) fn version(&self) -> Option<Version> {
        match self {
            Self::Found(record) => Some(record.entry.version()),
            Self::Vacant(version) => *version,
            Self::NotRead | Self::Locked => None,
        }
    }
}

/// What is known about one key, as a [`Reconciler`](crate::Reconciler) or an operator sees it.
///
/// It is a reading at one moment, and gives no access to the stored response.
///
/// ```
/// use tower_idempotency::Record;
///
/// fn ticket(record: &Record) -> String {
///     let reference = record.derived_key("charge");
///     format!("Did {} {} charge? Search for {reference}.", record.method(), record.path())
/// }
/// ```
#[derive(Clone)]
pub struct Record {
    pub(crate) id: RecordId,
    pub(crate) entry: Entry,
    pub(crate) data: Data,
    /// `None` for a claim, for most settled records, and for what an earlier release has written.
    pub(crate) schedule: Option<Schedule>,
    pub(crate) keys: Keys,
    /// The steps in the record and in its parts, as [`steps`](Self::steps) gives them.
    pub(crate) merged_steps: OnceLock<Box<[Step]>>,
}

/// Where an operation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// An attempt is running under a live lease.
    InFlight,
    /// The effect happened, and retries are replayed.
    Committed,
    /// Nobody knows whether the effect happened. This includes a lapsed lease.
    Unconfirmed,
    /// No attempt had an effect, and the same request may run again.
    Failed,
    /// A resumable attempt has stopped, and a retry or the finisher goes on from its steps.
    Interrupted,
    /// The operation waits for a signal or a time, and holds nothing meanwhile.
    Waiting,
    /// Nothing of the operation stands, and nothing runs under its key.
    Cancelled,
}

impl Record {
    /// Reads an entry, or gives `None` for a tombstone.
    pub(crate) fn decode(
        id: &RecordId,
        entry: Entry,
        keys: &Keys,
    ) -> Result<Option<Self>, Malformed> {
        let decoded = codec::decode(&keys.open(id, entry.bytes())?, entry.version())?;
        let record = |(data, schedule)| Self {
            id: id.clone(),
            entry,
            data,
            schedule,
            keys: keys.clone(),
            merged_steps: OnceLock::new(),
        };
        Ok(decoded.map(record))
    }

    /// What the store holds once `write` has replaced this record. Its time is that of this reading.
    pub(crate) fn entry_after(&self, write: &Write) -> Entry {
        let now = self.entry.now();
        Entry::new(write.bytes().clone(), write.version(), now, now)
            .with_unsettled(write.is_unsettled())
    }

    pub(crate) fn last_change(&self) -> Change {
        let own = Change { version: self.entry.version(), at: micros(self.entry.written_at()) };
        self.schedule.and_then(|schedule| schedule.last_change).unwrap_or(own)
    }

    /// The time since the last change; zero if the store's clock has stepped back.
    fn age(&self) -> Duration {
        self.entry.now().duration_since(self.updated_at()).unwrap_or_default()
    }

    /// Whether no attempt can still have an outcome to write, as one that was overtaken may.
    pub(crate) fn was_ended_by_its_only_owner(&self) -> bool {
        let is_owners = self.settled_by().is_none_or(|by| by == Actor::Import.to_string());
        !self.data.phase.is_unsettled() && self.data.attempts <= 1 && is_owners
    }

    /// Adds this record to `evidence`. Its times are judged on the store's clock.
    pub(crate) fn add_to(&self, evidence: Evidence) -> Evidence {
        let (recorded, age) = (self.data.request.fingerprint, self.age());
        match self.data.phase {
            Phase::InFlight { lease, .. } if age >= lease && self.data.can_resume() => {
                evidence.interrupted(recorded, self.data.failures.saturating_add(1), age - lease)
            }
            Phase::InFlight { lease, .. } => {
                evidence.in_flight(recorded, lease.saturating_sub(age))
            }
            Phase::Interrupted | Phase::Waiting if self.data.can_resume() => {
                match self.sleeps_for() {
                    Some(left) => {
                        evidence.waiting(recorded, rejections::poll_after(&self.data.phase, left))
                    }
                    None => evidence.interrupted(recorded, self.data.failures, age),
                }
            }
            Phase::Cancelled => evidence.cancelled(),
            Phase::Committed(_) => evidence.committed(recorded),
            Phase::Unconfirmed(_) | Phase::Interrupted | Phase::Waiting => {
                evidence.unconfirmed(recorded)
            }
            Phase::Failed => evidence.failed(recorded, self.data.failures, age),
            // An attempt was let in since the last failure, so its cool-down is over.
            Phase::Released => evidence.failed(recorded, self.data.failures, Duration::MAX),
        }
    }

    /// For how long no attempt may start. A job that waits looks for its signal at each delivery.
    fn sleeps_for(&self) -> Option<Duration> {
        let is_woken = self.data.phase == Phase::Waiting && self.protocol() == Protocol::Job;
        let left = self.data.journal.as_ref()?.wakes_in().saturating_sub(self.age());
        Some(left).filter(|left| !left.is_zero() && !is_woken)
    }

    /// The same, holding on to no response, which may take megabytes.
    pub(crate) fn without_reply(mut self) -> Self {
        if let Phase::Committed(reply) = &mut self.data.phase {
            *reply = bytes::Bytes::new();
        }
        Self { entry: self.entry.without_bytes(), ..self }
    }

    pub(crate) fn id(&self) -> &RecordId {
        &self.id
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.data.request.protocol
    }

    /// What retries are answered with, if the operation is committed.
    pub(crate) fn reply(&self) -> Option<&bytes::Bytes> {
        if let Phase::Committed(reply) = &self.data.phase { Some(reply) } else { None }
    }

    /// Whether the record is bound to someone other than `caller`, who may learn nothing of it.
    pub(crate) fn is_hidden_from(&self, caller: Option<CallerDigest>) -> bool {
        self.data.request.extras().caller.is_some_and(|own| Some(own) != caller)
    }

    /// Whether the latest attempt was claimed as resumable, and its operation has not ended.
    pub(crate) fn is_resumable(&self) -> bool {
        self.data.journal.is_some()
    }

    #[cfg(feature = "admin")]
    pub(crate) fn has_keyed_fingerprint(&self) -> bool {
        self.keys.fingerprints.is_some()
    }

    /// Where the operation stands.
    pub fn state(&self) -> State {
        let unhindered = Evidence::new(self.data.request.fingerprint)
            .resumable(true)
            .failure_limit(1, Duration::ZERO);
        match decide(&self.add_to(unhindered)).reason() {
            Reason::Interrupted | Reason::Waiting if self.data.phase == Phase::Waiting => {
                State::Waiting
            }
            Reason::Interrupted | Reason::Waiting => State::Interrupted,
            Reason::Cancelled => State::Cancelled,
            Reason::InFlight => State::InFlight,
            Reason::Committed => State::Committed,
            Reason::EffectUnconfirmed | Reason::LeaseLapsed => State::Unconfirmed,
            _ => State::Failed,
        }
    }

    /// Whether the operation has not ended, and gets further without a person or its client.
    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self.state(), State::InFlight | State::Waiting | State::Interrupted)
            && !self.is_abandoned()
    }

    /// The scope; empty in a single-tenant application.
    pub fn scope(&self) -> &str {
        self.id.scope()
    }

    /// The idempotency key.
    pub fn key(&self) -> &str {
        self.id.key()
    }

    /// What [`Attempt::derived_key`](crate::Attempt::derived_key) gave the handler for `label`.
    pub fn derived_key(&self, label: &str) -> String {
        derived_key(&self.id, self.data.request.fingerprint, label)
    }

    /// The key that `step` was last given: the reference to search for at its provider.
    pub fn step_key(&self, step: &Step) -> String {
        self.derived_key(&step.key_label())
    }

    /// Whether an undo has been asked for or is under way.
    pub fn is_undoing(&self) -> bool {
        self.data.course().is_back()
    }

    /// What [`Attempt::stable_key`](crate::Attempt::stable_key) gave the handler for `label`.
    pub fn stable_key(&self, label: &str) -> String {
        stable_key(&self.id, label)
    }

    /// The version of this reading, which an operator's change must name. Recovery's own bookkeeping
    /// leaves it as it is.
    pub fn version(&self) -> Version {
        self.last_change().version
    }

    /// The content that the key is bound to. With keyed fingerprints, this is the keyed one.
    pub fn fingerprint(&self) -> Fingerprint {
        self.keys.show(&self.id, self.data.request.fingerprint)
    }

    /// The id of the first request, if the layer has a
    /// [header for it](crate::IdempotencyLayer::request_id_header).
    pub fn request_id(&self) -> Option<&str> {
        self.data.request.extras().request_id.as_deref()
    }

    /// Where the first request of a resumable operation stands in a distributed trace, as the value of a
    /// `traceparent` header.
    pub fn traceparent(&self) -> Option<String> {
        self.data.request.extras().trace.map(|trace| trace.to_string())
    }

    /// Who last said what became of an attempt, if that was not its handler: `operator`,
    /// `operator:NAME`, `reconciler:NAME` or `import`.
    pub fn settled_by(&self) -> Option<&str> {
        self.data.settled_by.as_deref()
    }

    /// Whether an operator has [redacted](crate::operator::Operator::redact) the record.
    pub fn is_redacted(&self) -> bool {
        self.data.is_redacted
    }

    /// The request's method, or `JOB` for a job.
    pub fn method(&self) -> &str {
        self.data.request.method_and_path().0
    }

    /// The request's full path, without its query, or a job's name.
    pub fn path(&self) -> &str {
        self.data.request.method_and_path().1
    }

    /// How many attempts have started.
    pub fn attempts(&self) -> u32 {
        self.data.attempts
    }

    /// How many attempts are confirmed to have failed with no effect, or have been interrupted since a
    /// step last finished.
    pub fn failures(&self) -> u32 {
        self.data.failures
    }

    /// The latest attempt's note.
    pub fn note(&self) -> Option<&str> {
        self.data.note.as_deref()
    }

    /// The resource that the latest attempt named.
    pub fn resource_id(&self) -> Option<&str> {
        self.data.resource_id.as_deref()
    }

    /// The name of the reconciler whose sweep takes this record.
    pub fn reconciler(&self) -> Option<&str> {
        self.data.reconciler.as_deref().filter(|_| !self.is_resumable())
    }

    /// When the key was first claimed, by the clock of the process that claimed it.
    pub fn recorded_at(&self) -> SystemTime {
        time_of(self.data.recorded_at)
    }

    /// When the record was last written by an attempt or settled, by the store's clock.
    pub fn updated_at(&self) -> SystemTime {
        let change = self.schedule.and_then(|schedule| schedule.last_change);
        let time_of = |change: Change| SystemTime::UNIX_EPOCH + Duration::from_micros(change.at);
        change.map_or(self.entry.written_at(), time_of)
    }

    /// When the record expires, by the store's clock.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.entry.expires_at()
    }

    /// Why the effect is unknown, if it is.
    pub fn doubt(&self) -> Option<Doubt> {
        match self.data.phase {
            Phase::Unconfirmed(doubt) => Some(doubt),
            _ if self.state() != State::Unconfirmed => None,
            _ if self.data.blocking_step().is_some() => Some(Doubt::StepInDoubt),
            _ => Some(Doubt::LeaseLapsed),
        }
    }

    /// Why the latest attempt left a resumable operation unfinished, for a person. It holds no body and
    /// no value.
    pub fn stopped_because(&self) -> Option<&str> {
        self.data.stopped_because.as_deref()
    }

    /// If the effect is unknown, for how long its handler had been stopped at this reading.
    pub fn unknown_for(&self) -> Option<Duration> {
        self.doubt().map(|_| self.stopped_for())
    }

    /// How often recovery has tried in vain: the finisher since a step last finished, or the reconciler
    /// since the effect became unknown.
    pub fn tries(&self) -> u32 {
        match &self.data.journal {
            Some(journal) => journal.finisher_tries,
            None => self.schedule.map_or(0, |schedule| schedule.asks),
        }
    }

    /// The earliest time of recovery's next try, by the store's clock. It is `None` unless a finisher or
    /// a sweep, if one runs, will try this record.
    pub fn next_try_at(&self) -> Option<SystemTime> {
        schedule::chore(self)?;
        self.entry.now().checked_add(schedule::due_in(self)?)
    }

    /// Whether the operation is interrupted and nothing but its client will resume it: the finisher has
    /// given up, or its request was not kept. See [`Operator::resume`](crate::operator::Operator::resume).
    pub fn is_abandoned(&self) -> bool {
        Schedule::keeping(self).group == Group::Abandoned
    }

    /// The steps of a resumable operation that has not ended, in the order in which they began.
    ///
    /// A record from a listing leaves out the earlier finished steps of a large journal.
    pub fn steps(&self) -> &[Step] {
        match &self.data.journal {
            Some(journal) if !journal.archive.steps().is_empty() => {
                self.merged_steps.get_or_init(|| {
                    let mut steps: Box<[_]> = journal.all_steps().cloned().collect();
                    steps.sort_by_key(|step| step.started_at);
                    steps
                })
            }
            _ => self.data.steps(),
        }
    }

    /// The last 256 steps of an operation that has ended, unless it has been redacted. They have no topics.
    pub fn past_steps(&self) -> Vec<Step> {
        self.data.history.as_deref().map(codec::decode_history).unwrap_or_default()
    }

    /// For how long the latest attempt had been stopped at this reading, if it has stopped.
    pub(crate) fn stopped_for(&self) -> Duration {
        match self.data.phase {
            Phase::InFlight { lease, .. } => self.age().saturating_sub(lease),
            _ => self.age(),
        }
    }

    /// When this reading was made, in microseconds since the Unix epoch by the store's clock.
    pub(crate) fn read_at(&self) -> u64 {
        micros(self.entry.now())
    }

    /// The data of a record whose latest attempt has stopped, ready to be changed.
    pub(crate) fn stopped_data(&self) -> Data {
        let mut data = self.data.clone();
        if let Some(clock) = data.journal.as_mut().and_then(|journal| journal.clock.as_mut()) {
            *clock = clock.saturating_add(self.age().as_millis() as u64);
        }
        data.note_stop(self.read_at().saturating_sub(self.stopped_for().as_micros() as u64));
        data
    }

    /// The data for a rewrite, after which the record must expire as it would have.
    pub(crate) fn data_keeping_expiry(&self) -> Data {
        let mut data = self.data.clone();
        if !data.phase.is_unsettled() {
            let left = |at: SystemTime| at.duration_since(self.entry.now()).unwrap_or_default();
            data.retention =
                Some(self.expires_at().map(|at| left(at).max(Duration::from_millis(1))));
        }
        data
    }
}

fn micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

/// Leaves out the stored response, which must not reach a log.
impl std::fmt::Debug for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Record")
            .field("id", &self.id)
            .field("state", &self.state())
            .field("version", &self.version())
            .field("endpoint", &self.data.request.endpoint)
            .field("attempts", &self.data.attempts)
            .finish_non_exhaustive()
    }
}
