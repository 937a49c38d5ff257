//! Claims, runs, renews, settles, waits and reconciles, for any protocol.
//!
//! The modules are layered as `docs/architecture.md` lists them. Only this file and `setters` know
//! of [`Engine`]; the others are given a [`Context`].

mod admission;
mod attempt;
mod budget;
mod context;
mod execution;
mod hold;
pub mod job;
mod lending;
mod operations;
pub mod operator;
mod outcome;
mod reconciler;
mod reconciling;
mod record;
mod records;
mod rejections;
mod reply;
mod setters;
mod settings;
mod sweep;
mod telemetry;
mod timing;
mod waiting;
mod work;

use std::{fmt, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

#[cfg(feature = "admin")]
pub(crate) use self::record::rfc3339;
pub(crate) use self::{
    admission::{Admitted, Operation},
    outcome::{Ending, Exit, Mode, Outcome},
    record::{Protocol, Request},
    rejections::{not_stored, unreadable},
    telemetry::{rejected, span},
    timing::within,
    work::{Caller, Delivery, Finished, Work},
};
pub use self::{
    attempt::{Attempt, NoteError},
    lending::{SharedTransaction, TransactionUnavailable},
    outcome::Effect,
    reconciler::{Reconciler, Resolution},
    record::{Doubt, Record},
    reply::Reply,
};
use self::{
    context::Context,
    job::{Completed, Job, JobError},
    operator::Operator,
    records::Reading,
    settings::Settings,
    sweep::Sweep,
};
use crate::{
    key::InvalidName,
    rejection::Rejection,
    setting::nonzero,
    store::{RecordId, Store, TransactionalStore},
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

    /// The operator API. Records that it settles get this engine's retention.
    pub fn operator(&self) -> Operator {
        Operator::new(self.0.clone())
    }

    /// Waits until no operation is running or waiting.
    ///
    /// An operation outlives a caller that disconnects, so a server's graceful shutdown does not
    /// wait for it. Call this after that shutdown, or its outcome is left unknown.
    pub async fn drain(&self) {
        self.0.operations.idle().await;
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
        })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        self.0.id(scope, key)
    }

    /// Whether `attempt`'s claim also protects what this engine would run.
    pub(crate) async fn has_claim_of(&self, attempt: &Attempt) -> Result<bool, Rejection> {
        attempt.is_claimed_on(&self.0).await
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
