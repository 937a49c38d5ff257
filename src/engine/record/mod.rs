//! The record of one key.

pub(super) mod codec;
mod data;
mod dates;
mod derived_key;
mod journal;
mod journal_codec;
mod request;
mod resuming;
mod transition;

use std::time::{Duration, SystemTime};

use self::dates::time_of;
pub use self::{
    data::Doubt,
    journal::{Step, StepState},
};
pub(crate) use self::{
    data::{Data, Phase, Retention},
    dates::rfc3339,
    derived_key::{derived_key, stable_key},
    journal::{Journal, Kind, Progress},
    request::{CallerDigest, JOB_METHOD, Protocol, Request},
    transition::{Change, Resumable, Terms},
};
use crate::{
    decision::{Evidence, Reason, decide},
    fingerprint::Fingerprint,
    sealing::Keys,
    store::{Entry, RecordId, Version},
    wire::Malformed,
};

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
    pub(super) id: RecordId,
    pub(super) entry: Entry,
    pub(super) data: Data,
    keys: Keys,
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
}

impl Record {
    /// Reads an entry, or gives `None` for a tombstone.
    pub(crate) fn decode(
        id: &RecordId,
        entry: Entry,
        keys: &Keys,
    ) -> Result<Option<Self>, Malformed> {
        let data = codec::decode(&keys.open(id, entry.bytes())?)?;
        Ok(data.map(|data| Self { id: id.clone(), entry, data, keys: keys.clone() }))
    }

    /// Adds this record to `evidence`. Its times are judged on the store's clock.
    pub(super) fn add_to(&self, evidence: Evidence) -> Evidence {
        let (recorded, age) = (self.data.request.fingerprint, self.entry.age());
        match self.data.phase {
            Phase::InFlight { lease, .. } if age >= lease && self.data.can_resume() => {
                evidence.interrupted(recorded, self.data.failures.saturating_add(1), age - lease)
            }
            Phase::InFlight { lease, .. } => {
                evidence.in_flight(recorded, lease.saturating_sub(age))
            }
            Phase::Interrupted if self.data.can_resume() => {
                evidence.interrupted(recorded, self.data.failures, age)
            }
            Phase::Committed(_) => evidence.committed(recorded),
            Phase::Unconfirmed(_) | Phase::Interrupted => evidence.unconfirmed(recorded),
            Phase::Failed => evidence.failed(recorded, self.data.failures, age),
            // An attempt was let in since the last failure, so its cool-down is over.
            Phase::Released => evidence.failed(recorded, self.data.failures, Duration::MAX),
        }
    }

    /// The same, holding on to no response, which may take megabytes.
    pub(super) fn without_reply(mut self) -> Self {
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
        self.data.own_journal().is_some()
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
            Reason::Interrupted => State::Interrupted,
            Reason::InFlight => State::InFlight,
            Reason::Committed => State::Committed,
            Reason::EffectUnconfirmed | Reason::LeaseLapsed => State::Unconfirmed,
            _ => State::Failed,
        }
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

    /// What [`Attempt::stable_key`](crate::Attempt::stable_key) gave the handler for `label`.
    pub fn stable_key(&self, label: &str) -> String {
        stable_key(&self.id, label)
    }

    /// The version of this reading, which an operator's change must name.
    pub fn version(&self) -> Version {
        self.entry.version()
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
        self.data.reconciler.as_deref().filter(|&name| name != resuming::NO_RECONCILER)
    }

    /// When the key was first claimed, by the clock of the process that claimed it.
    pub fn recorded_at(&self) -> SystemTime {
        time_of(self.data.recorded_at)
    }

    /// When the record was last written, by the store's clock.
    pub fn updated_at(&self) -> SystemTime {
        self.entry.written_at()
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

    /// If the effect is unknown, for how long its handler had been stopped at this reading.
    pub fn unknown_for(&self) -> Option<Duration> {
        self.doubt().map(|_| self.stopped_for())
    }

    /// The steps of a resumable operation that has not ended, in the order in which they began.
    pub fn steps(&self) -> &[Step] {
        self.data.steps()
    }

    /// For how long the latest attempt had been stopped at this reading, if it has stopped.
    pub(super) fn stopped_for(&self) -> Duration {
        match self.data.phase {
            Phase::InFlight { lease, .. } => self.entry.age().saturating_sub(lease),
            _ => self.entry.age(),
        }
    }

    /// When this reading was made, in microseconds since the Unix epoch by the store's clock.
    pub(super) fn read_at(&self) -> u64 {
        self.entry.now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros()
            as u64
    }

    /// The data of a record whose latest attempt has stopped, ready to be rewritten.
    pub(super) fn stopped_data(&self) -> Data {
        let mut data = self.data.clone();
        data.note_stop(self.read_at().saturating_sub(self.stopped_for().as_micros() as u64));
        data
    }

    /// The same for a rewrite that changes no outcome, after which the record must expire as it would have.
    pub(super) fn data_keeping_expiry(&self) -> Data {
        let mut data = self.stopped_data();
        if !data.phase.is_unsettled() {
            let left = |at: SystemTime| at.duration_since(self.entry.now()).unwrap_or_default();
            data.retention =
                Some(self.expires_at().map(|at| left(at).max(Duration::from_millis(1))));
        }
        data
    }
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
