//! Claims, runs, renews, settles, waits and reconciles, for any protocol.
//!
//! The modules are layered as `docs/architecture.md` lists them. Only this file and `setters` know
//! of [`Engine`]; the others are given a [`Context`].

mod admission;
mod attempt;
mod audit;
mod barrier;
mod budget;
mod buffers;
mod conflict;
mod context;
mod execution;
mod finishing;
mod first_calls;
mod halt;
pub(crate) mod hashing;
mod health;
mod hold;
mod import;
pub mod job;
mod lending;
mod observing;
mod operations;
pub mod operator;
mod outcome;
mod reconciler;
mod reconciler_fn;
mod reconciling;
mod record;
mod records;
mod rejections;
mod reply;
mod setters;
mod settings;
mod step_plan;
mod steps;
mod sweep;
mod telemetry;
mod timing;
mod waiting;
mod work;

use std::{fmt, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::{
    admission::{Admitted, Operation},
    attempt::{AttemptId, Origin},
    buffers::Buffer,
    conflict::bound_to_another_caller,
    finishing::{Resend, Resumption},
    observing::{DryRun, Observer},
    outcome::{Ending, Exit, Mode, Outcome, UploadEvent},
    record::{CallerDigest, Protocol, Request, rfc3339},
    records::Reading,
    rejections::{misconfigured, not_stored, unreadable},
    telemetry::{observed_rejection, rejected, span},
    timing::{within, within_window},
    work::{Caller, Delivery, Finished, Work},
};
pub use self::{
    attempt::{Attempt, NoteError},
    lending::{SharedTransaction, TransactionUnavailable},
    operations::NotDrained,
    outcome::Effect,
    reconciler::{Reconciler, Resolution},
    reconciler_fn::{ReconcilerFn, reconciler_fn},
    record::{Doubt, Record},
    reply::Reply,
    steps::{OnceStep, Steps},
};
use self::{
    context::Context,
    job::{Completed, Job, JobError},
    operator::Operator,
    settings::Settings,
    sweep::Sweep,
};
use crate::{
    key::InvalidName,
    rejection::Rejection,
    store::{RecordId, Store, TransactionalStore},
    validate::nonzero,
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
///     let job = Job::json("acme", "invoice-17", r#"{"amount": 100}"#);
///     let done = engine.run(job, move |_| async move { Ok::<_, std::io::Error>(delivery) }).await?;
///     assert_eq!(done.into_value(), 1);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Engine(Arc<Context>);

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
        job::run(&self.0, job, work).await
    }

    /// Records a job that an earlier system has run, so that its next delivery gets `reply`, which is a
    /// [`Reply::value`]. Gives `false`, and changes nothing, if the key already has a record.
    ///
    /// # Errors
    ///
    /// If the job could not be run as it is, or if the store fails. The call can be repeated.
    pub async fn import(&self, job: Job, reply: Reply) -> Result<bool, Rejection> {
        let request = job.request(None, self.0.settings.needs_outlines())?;
        self.import_request(&job.id(&self.0)?, request, reply).await
    }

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
        Sweep::new(self.0.clone(), nonzero(interval, "sweep interval")).run()
    }

    /// The operator API. A record that it settles is kept for the retention of its own route.
    pub fn operator(&self) -> Operator {
        Operator::new(self.0.clone())
    }

    /// Waits until no operation is running or waiting.
    ///
    /// An operation outlives a caller that disconnects, so a server's graceful shutdown does not
    /// wait for it. Call this after that shutdown, or its outcome is left unknown.
    ///
    /// An outcome that the store has not taken is retried for as long as the store is down, and this
    /// waits for that too. [`drain_within`](Self::drain_within) sets a limit.
    pub async fn drain(&self) {
        self.0.operations.idle().await;
    }

    /// Like [`drain`](Self::drain), for at most `limit`.
    ///
    /// # Errors
    ///
    /// If operations are left. Each outcome that is known and not yet written is then logged as an error.
    pub async fn drain_within(&self, limit: Duration) -> Result<(), NotDrained> {
        self.0.operations.idle_within(limit).await
    }

    /// How many operations are running or waiting.
    pub fn operations(&self) -> usize {
        self.0.operations.count()
    }
}

/// What the layer needs.
impl Engine {
    pub(crate) fn on_shared(store: Arc<dyn Store>) -> Self {
        Self(Arc::new(Context::new(store)))
    }

    /// `store` must be the engine's own.
    pub(crate) fn share_transactions(self, store: Arc<dyn TransactionalStore>) -> Self {
        self.configure(|context| {
            context.settings.mode = Mode::Transactional;
            context.transactions = Some(store);
            // Transactions come from the application's pool, which can run dry while the store is well.
            context.records.health = Arc::default();
        })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        self.0.id(scope, key)
    }

    #[track_caller]
    pub(crate) fn finisher<R: Resend>(
        &self,
        resend: R,
        interval: Duration,
        max_tries: u32,
    ) -> impl Future<Output = ()> + Send + use<R> {
        let interval = nonzero(interval, "finisher's interval");
        finishing::Finisher::new(self.0.clone(), resend, interval, max_tries).run()
    }

    pub(crate) async fn import_request(
        &self,
        id: &RecordId,
        request: Request,
        reply: Reply,
    ) -> Result<bool, Rejection> {
        import::import(&self.0, id, request, reply).await
    }

    pub(crate) fn buffer(&self, scope: &str) -> Buffer {
        self.0.buffer(scope)
    }

    pub(crate) async fn has_record(&self, id: &RecordId) -> Result<bool, Rejection> {
        Ok(self.read(id).await?.is_some())
    }

    pub(crate) async fn raise_barrier(&self, id: &RecordId) -> Result<bool, Rejection> {
        barrier::raise(&self.0.records, id).await
    }

    /// The record under `id`, with its reply.
    pub(crate) async fn read(&self, id: &RecordId) -> Result<Option<Box<Record>>, Rejection> {
        let reading = self.0.records.read(id).await?;
        Ok(if let Reading::Found(record) = reading { Some(record) } else { None })
    }

    pub(crate) fn observer(&self, scope: &str) -> Result<Observer, Rejection> {
        Observer::new(&self.0, scope)
    }

    pub(crate) async fn dry_run(
        &self,
        scope: &str,
        key: Option<&str>,
        request: &Request,
    ) -> Option<DryRun> {
        DryRun::begin(&self.0, scope, key, request).await
    }

    /// Whether `attempt`'s record is in this engine's store.
    pub(crate) async fn has_record_of(&self, attempt: &Attempt) -> Result<bool, Rejection> {
        attempt.is_claimed_on(&self.0).await
    }

    /// Whether the record of `outer` shows what this engine's keys would hide.
    pub(crate) fn hides_more_than(&self, outer: &Attempt) -> bool {
        outer.hold().context().records.keys.protect_less_than(&self.0.records.keys)
    }

    /// A setting of this engine that safety depends on, and that the claim of `outer` does not honour.
    pub(crate) fn setting_overridden_by(&self, outer: &Attempt) -> Option<&'static str> {
        let hold = outer.hold();
        hold.inspect(|data| self.0.setting_overridden_by(hold.context(), data))
    }

    pub(crate) fn first_reading(
        &self,
        id: &RecordId,
    ) -> impl Future<Output = Result<Reading, Rejection>> {
        admission::first_reading(&self.0, id)
    }

    pub(crate) fn admit<W: Work>(
        &self,
        operation: Operation<'_>,
        work: W,
    ) -> impl Future<Output = Result<Admitted<W::Output>, Rejection>> {
        admission::admit(&self.0, operation, work)
    }

    fn configure(mut self, change: impl FnOnce(&mut Context)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.0).finish()
    }
}
