//! Claims, runs, renews, settles and recovers, for any protocol. The rules that it follows are in `model`.

mod admission;
mod attempt;
mod breaker;
pub(crate) mod cancel;
mod execution;
pub mod job;
pub(crate) mod limits;
mod observing;
pub mod operator;
mod parts;
mod records;
mod recovery;
pub(crate) mod routes;
mod settings;
mod signals;
mod single_flight;
mod steps;
pub(crate) mod telemetry;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

#[cfg(feature = "postgres")]
pub use self::attempt::transaction::Transaction;
pub(crate) use self::{
    admission::{Admitted, Operation},
    attempt::{AttemptId, Origin},
    execution::{Caller, Delivery, Finished, Work},
    limits::Buffer,
    observing::{DryRun, Observer},
    recovery::finisher::{Finisher, Resend, Resumption, Sent},
    telemetry::{misconfigured, observed_rejection, rejected, unreadable},
};
pub use self::{
    attempt::{
        Attempt, NoteError,
        transaction::{SharedTransaction, TransactionUnavailable},
    },
    limits::NotDrained,
    recovery::reconciler::{Reconciler, ReconcilerFn, Unbound, reconciler_fn},
    signals::SignalError,
    steps::{OnceStep, StepNames, Steps, WaitStep},
};
use self::{
    job::{Completed, Job, JobError},
    limits::{Budgets, Operations, Permit},
    operator::Operator,
    records::Records,
    recovery::loops::Loops,
    routes::Routes,
    settings::Settings,
    single_flight::SingleFlight,
};
pub use crate::model::{
    data::Doubt,
    ending::Effect,
    record::Record,
    resolution::{IntoReply, Reply, Resolution},
    signal::Signalled,
    undo::Cancellation,
};
use crate::{
    key::InvalidName,
    model::{data::Data, rejections},
    quota::Quota,
    rejection::Rejection,
    store::{RecordId, Store, TransactionalStore},
    validate::nonzero,
};
pub(crate) use crate::{
    model::{
        end::{End, Outcome},
        ending::{Ending, Exit, Hint, Mode, Reach, UploadEvent},
        record::Reading,
        rejections::{bound_to_another_caller, not_stored},
        request::{CallerDigest, Protocol, Request},
    },
    timing::{rfc3339, within, within_window},
};

/// Runs each keyed operation at most once, over one store.
///
/// [`IdempotencyLayer`](crate::IdempotencyLayer) has one inside. Use one directly to
/// [`run`](Self::run) queue messages and other jobs, to [`sweep`](Self::sweep) for unknown outcomes,
/// or to get the [`operator`](Self::operator) API.
///
/// A clone can be given other settings. It still shares the store, the budgets, the count of
/// operations and [`drain`](Self::drain) with the original.
///
/// ```
/// use tower_idempotency::{Engine, MemoryStore, job::Job};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let engine = Engine::new(MemoryStore::new());
/// for delivery in 1..=2 {
///     let job = Job::json("acme", "invoice-17", r#"{"amount": 100}"#).name("bill");
///     let done = engine.run(job, move |_| async move { Ok::<_, std::io::Error>(delivery) }).await?;
///     assert_eq!(done.into_value(), 1);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Engine(Arc<Parts>);

/// A clone may be given other settings. It shares all that is behind an `Arc`.
#[derive(Clone)]
struct Parts {
    settings: Settings,
    records: Records,
    /// The same store as that of `records`, in transactional mode.
    transactions: Option<Arc<dyn TransactionalStore>>,
    operations: Arc<Operations>,
    buffered: Arc<Quota>,
    budgets: Arc<Budgets>,
    first_calls: Arc<SingleFlight>,
    waiters: Arc<SingleFlight>,
    held_polls: Arc<SingleFlight>,
    routes: Arc<Routes>,
    loops: Arc<Loops>,
}

impl Engine {
    /// An engine with the default settings.
    pub fn new(store: impl Store) -> Self {
        Self::on_shared(Arc::new(store))
    }

    /// An engine whose jobs share their record's transaction. See [`SharedTransaction`].
    pub fn transactional(store: impl TransactionalStore) -> Self {
        let store = Arc::new(store);
        Self::on_shared(store.clone()).share_transactions(store)
    }

    /// Runs `work` unless this job has run, and returns its value or the stored one.
    ///
    /// An `Ok` value is stored as JSON. After an `Err` or a panic the effect is unknown, unless the
    /// closure says otherwise with [`Attempt::mark`]. Once the job is claimed, `work` runs in a task
    /// of its own, to its end, even if this future is dropped. See the [`job`](crate::job) module.
    pub async fn run<F, Fut, T, E>(&self, job: Job, work: F) -> Result<Completed<T>, JobError<E>>
    where
        F: FnOnce(Attempt) -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        job::run(self, job, work).await
    }

    /// Gives `value` to the [wait](Steps::wait) that has this `name` and `topic` in `scope`, on any replica.
    /// Once this returns `Ok`, the signal is durable.
    ///
    /// It may come before its wait or its request, and is then kept for seven days. A repeat does no harm.
    /// In a single-tenant application the scope is the empty string.
    pub fn signal<T: Serialize>(
        &self,
        scope: impl fmt::Display,
        name: &str,
        topic: impl fmt::Display,
        value: &T,
    ) -> BoxFuture<'static, Result<Signalled, SignalError>> {
        signals::send(self, Some(&scope.to_string()), name, &topic.to_string(), value)
    }

    /// The same for a wait that is [`across_scopes`](WaitStep::across_scopes).
    pub fn signal_across_scopes<T: Serialize>(
        &self,
        name: &str,
        topic: impl fmt::Display,
        value: &T,
    ) -> BoxFuture<'static, Result<Signalled, SignalError>> {
        signals::send(self, None, name, &topic.to_string(), value)
    }

    /// Cancels the operation under a key, whoever has sent it. A key without a record is made void.
    ///
    /// # Errors
    ///
    /// With `IN_FLIGHT` while a handler without steps is running, and if the store fails. Ask again.
    pub async fn cancel(&self, scope: &str, key: &str) -> Result<Cancellation, Rejection> {
        cancel::cancel(self, &self.id(scope, key)?, cancel::Force::Undo, async |_| Ok(())).await
    }

    /// Records a job that an earlier system has run, so that its next delivery gets `reply`, which is a
    /// [`Reply::value`]. Gives `false`, and changes nothing, if the key already has a record.
    ///
    /// # Errors
    ///
    /// If the job could not be run as it is, or if the store fails. The call can be repeated.
    pub async fn import(&self, job: Job, reply: Reply) -> Result<bool, Rejection> {
        let request = job.request(None, self.0.settings.needs_outlines())?;
        self.import_request(&job.id(self)?, request, reply).await
    }

    /// Looks for records that are due every `interval`, for ever. Spawn it, on one replica or on all,
    /// which then share the work. A [finisher](crate::IdempotencyLayer::finisher) does all this too.
    ///
    /// Each unknown record that names one of this engine's reconcilers is put to it once its quiet
    /// period is over. One that stays unknown is asked about less and less often. The sweep also sets the
    /// gauges, with or without a reconciler. It may be dropped at any point.
    ///
    /// # Panics
    ///
    /// If `interval` is zero.
    #[track_caller]
    pub fn sweep(&self, interval: Duration) -> impl Future<Output = ()> + Send + use<> {
        recovery::run(self.clone(), None, nonzero(interval, "sweep interval"))
    }

    /// The operator API. A record that it settles is kept for the retention of its own route.
    pub fn operator(&self) -> Operator {
        Operator::new(self.clone())
    }

    /// Stops finishers and sweeps from starting anything, and waits until no operation is running or
    /// waiting. If the process is still there a lease later, they go on.
    ///
    /// An operation outlives a caller that disconnects, so a server's graceful shutdown does not
    /// wait for it. Call this after that shutdown, or its outcome is left unknown.
    ///
    /// An outcome that the store has not taken is retried for as long as the store is down, and this
    /// waits for that too. [`drain_within`](Self::drain_within) sets a limit.
    pub async fn drain(&self) {
        let drain = self.0.loops.begin_drain();
        drain.until_sent().await;
        self.0.operations.idle().await;
    }

    /// Like [`drain`](Self::drain), for at most `limit`.
    ///
    /// # Errors
    ///
    /// If operations are left. Each outcome that is known and not yet written is then logged as an error.
    pub async fn drain_within(&self, limit: Duration) -> Result<(), NotDrained> {
        tokio::time::timeout(limit, self.drain()).await.map_err(|_| self.0.operations.report_left())
    }

    /// How many operations are running or waiting.
    pub fn operations(&self) -> usize {
        self.0.operations.count()
    }
}

/// What the layer and the engine's own parts need.
impl Engine {
    pub(crate) fn on_shared(store: Arc<dyn Store>) -> Self {
        telemetry::register_alerts();
        Self(Arc::new(Parts {
            settings: Settings::default(),
            records: Records::new(store),
            transactions: None,
            operations: Arc::default(),
            buffered: Arc::default(),
            first_calls: Arc::default(),
            budgets: Arc::default(),
            waiters: Arc::default(),
            held_polls: Arc::default(),
            routes: Routes::new(),
            loops: Arc::default(),
        }))
    }

    /// `store` must be the engine's own.
    pub(crate) fn share_transactions(self, store: Arc<dyn TransactionalStore>) -> Self {
        self.configure(|it| {
            it.settings.mode = Mode::Transactional;
            it.transactions = Some(store);
            // Transactions come from the application's pool, which can run dry while the store is well.
            it.records.breaker = Arc::default();
        })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn routes(&self) -> &Routes {
        &self.0.routes
    }

    fn records(&self) -> &Records {
        &self.0.records
    }

    pub(crate) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        RecordId::new(&self.0.settings.namespace, scope, key)
    }

    #[track_caller]
    pub(crate) fn finisher(
        &self,
        finisher: Finisher,
        interval: Duration,
    ) -> impl Future<Output = ()> + Send + use<> {
        recovery::run(self.clone(), Some(finisher), nonzero(interval, "finisher's interval"))
    }

    /// Has this process's finishers and sweeps look at `id` now, and not at their next pass.
    fn wake(&self, id: &RecordId) {
        self.0.loops.wake(id);
    }

    pub(crate) async fn import_request(
        &self,
        id: &RecordId,
        request: Request,
        reply: Reply,
    ) -> Result<bool, Rejection> {
        admission::import(self, id, request, reply).await
    }

    pub(crate) fn buffer(&self, scope: &str) -> Buffer {
        Buffer::new(self.0.buffered.clone(), scope, self.0.settings.max_buffered_bytes)
    }

    /// Counts bytes that cannot be turned away any more, for as long as the result lives.
    pub(crate) fn count_as_buffered(&self, scope: &str, bytes: Bytes) -> Bytes {
        if Buffer::is_needed_for(bytes.len()) { self.buffer(scope).hold(bytes) } else { bytes }
    }

    /// A place among the operations that may run or wait at once.
    fn permit(&self, scope: &str) -> Result<Permit, Rejection> {
        let permit = self.0.operations.admit(scope, self.0.settings.max_operations);
        permit.ok_or_else(rejections::overloaded)
    }

    /// A record that cannot be read holds its key too.
    pub(crate) async fn has_record(&self, id: &RecordId) -> Result<bool, Rejection> {
        let entry = self.records().entry(id).await.map_err(rejections::store_unavailable)?;
        Ok(entry.is_some_and(|entry| !matches!(self.records().decode(id, entry), Ok(None))))
    }

    /// The record under `id`, with its reply.
    pub(crate) async fn read(&self, id: &RecordId) -> Result<Option<Box<Record>>, Rejection> {
        let reading = self.0.records.read(id).await?;
        Ok(if let Reading::Found(record) = reading { Some(record) } else { None })
    }

    /// The record under `id` once its operation is no longer under way, or `limit` has passed. Where there is
    /// no place to wait, it is read at once.
    pub(crate) async fn read_at_end(
        &self,
        id: &RecordId,
        limit: Duration,
    ) -> Result<Option<Box<Record>>, Rejection> {
        let until = tokio::time::Instant::now() + limit;
        if let Ok(_permit) = self.permit(id.scope())
            && let Some(Reading::Found(record)) =
                self.0.held_polls.wait_for_end(self.records(), id, until).await
        {
            return Ok(Some(record));
        }
        self.read(id).await
    }

    pub(crate) fn observer(&self, scope: &str) -> Result<Observer, Rejection> {
        Observer::new(self, scope)
    }

    pub(crate) async fn dry_run(
        &self,
        scope: &str,
        key: Option<&str>,
        request: &Request,
    ) -> Option<DryRun> {
        DryRun::begin(self, scope, key, request).await
    }

    /// Whether `attempt`'s record is in this engine's store.
    pub(crate) async fn has_record_of(&self, attempt: &Attempt) -> Result<bool, Rejection> {
        attempt.is_claimed_on(self).await
    }

    /// Whether the record of `outer` shows what this engine's keys would hide.
    pub(crate) fn hides_more_than(&self, outer: &Attempt) -> bool {
        outer.hold().engine().records().keys.protect_less_than(&self.0.records.keys)
    }

    /// A setting of this engine that safety depends on, and that the claim of `outer` does not honour.
    pub(crate) fn setting_overridden_by(&self, outer: &Attempt) -> Option<&'static str> {
        let (own, claimed) = (self.settings(), outer.hold().inspect(Data::clone));
        let outer = outer.hold().engine();
        let reconciler = own.reconciler_at(&claimed.request);
        let kept_for = |engine: &Self| engine.records().retention.unwrap_or(Duration::MAX);
        match (own.mode, outer.settings().mode) {
            (Mode::Transactional, Mode::Lease) => Some("transactional mode"),
            (Mode::Transactional | Mode::Lease, Mode::Resumable) => {
                Some("mode, which is not resumable,")
            }
            (Mode::Resumable, Mode::Lease | Mode::Transactional) => Some("resumable mode"),
            _ if kept_for(self) > kept_for(outer) => Some("longer retention"),
            (Mode::Resumable, Mode::Resumable) => None,
            _ => reconciler
                .filter(|it| claimed.reconciler.as_ref() != Some(&it.name))
                .map(|_| "reconciler"),
        }
    }

    pub(crate) fn first_reading(
        &self,
        id: &RecordId,
        content_size: usize,
    ) -> impl Future<Output = Result<Reading, Rejection>> {
        admission::first_reading(self, id, content_size)
    }

    pub(crate) fn admit<W: Work>(
        &self,
        operation: Operation<'_>,
        work: W,
    ) -> impl Future<Output = Result<Admitted<W::Output>, Rejection>> {
        admission::admit(self, operation, work)
    }

    fn configure(mut self, change: impl FnOnce(&mut Parts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("settings", &self.0.settings)
            .field("retention", &self.0.records.retention)
            .field("store_timeout", &self.0.records.timeout)
            .field("operations", &self.0.operations.count())
            .finish_non_exhaustive()
    }
}
