//! What an application implements to find out whether an unknown effect happened, and how it is asked.

use std::{fmt, marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;

use super::{Recovery, backlog::Tried};
use crate::{
    BoxError,
    engine::{Engine, routes::Endpoints, telemetry, telemetry::audit::Event},
    model::{
        data::{Data, Phase},
        record::{Reading, Record},
        rejections,
        resolution::{Actor, Resolution},
        schedule::{self, Group, Schedule},
    },
    rejection::Rejection,
    store::{Entry, StoreError, Version, Written},
    timing::within,
};

/// Finds out whether an attempt whose outcome is unknown had its effect.
///
/// It is asked when a retry arrives and by [`Engine::sweep`](crate::Engine::sweep), perhaps by several replicas at once, so
/// it should look and not act. If it errors, panics or times out, the record stays unknown.
///
/// Make one of an async closure with [`reconciler_fn`](crate::reconciler_fn), or implement this trait.
#[async_trait]
#[diagnostic::on_unimplemented(
    note = "wrap a closure in `reconciler_fn`, and say what it answers for: `.endpoint(..)`, `.job(..)` or `.everything()`"
)]
pub trait Reconciler: Send + Sync + 'static {
    /// Says what became of `record`'s latest attempt.
    async fn reconcile(&self, record: Record) -> Result<Resolution, BoxError>;

    /// Whether it can find the effects of this endpoint: a method and a full path, or `JOB` and a
    /// job's name. It is never asked about others, where it would find nothing and free the key.
    fn answers_for(&self, method: &str, path: &str) -> bool;

    /// Whether a retry also asks it about a record that was claimed before its route had a reconciler.
    ///
    /// The default is no, because that handler may not have left the trail that this one looks for.
    fn adopts_older_records(&self) -> bool {
        false
    }
}

/// Makes a [`Reconciler`] of an async closure, which may capture a pool or a client, and may fail with
/// any error, such as `anyhow`'s. The closure is cloned for each call, as an axum handler is.
///
/// It is a reconciler only once it has been given the endpoints or jobs whose effects it can find. About
/// any other it would say "not applied", and that operation would run twice.
///
/// ```
/// use std::time::Duration;
/// use tower_idempotency::{
///     IdempotencyLayer, MemoryStore, Record, Reply, Resolution, Scope, reconciler_fn,
/// };
///
/// # #[derive(Clone)] struct Bank;
/// # impl Bank { async fn find(&self, _: &str) -> std::io::Result<Option<String>> { Ok(None) } }
/// # let bank = Bank;
/// let charges = reconciler_fn(async move |record: Record| -> std::io::Result<Resolution> {
///     Ok(match bank.find(&record.derived_key("charge")).await? {
///         Some(charge) => Resolution::Applied(Reply::json(http::StatusCode::CREATED, &charge)?),
///         None => Resolution::NotApplied,
///     })
/// });
/// # #[derive(Clone)] struct User(u64);
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0))
///     .reconciler("charges", Duration::from_secs(120), charges.endpoint("POST /v1/charges"));
/// ```
pub fn reconciler_fn<F, Fut, E>(reconcile: F) -> ReconcilerFn<F, Unbound>
where
    F: FnOnce(Record) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Resolution, E>> + Send,
    E: Into<BoxError>,
{
    ReconcilerFn { reconcile, endpoints: Endpoints::default(), adopts: false, binding: PhantomData }
}

/// A reconciler made by [`reconciler_fn`].
#[derive(Clone)]
#[must_use]
pub struct ReconcilerFn<F, Binding = ()> {
    reconcile: F,
    /// Empty if it answers for everything.
    endpoints: Endpoints,
    adopts: bool,
    binding: PhantomData<Binding>,
}

/// Marks a [`ReconcilerFn`] that has yet to say what it answers for.
#[derive(Clone, Copy, Debug)]
pub enum Unbound {}

impl<F> ReconcilerFn<F, Unbound> {
    /// Has it answer for all that its layer or engine runs, routes that are added later included.
    pub fn everything(self) -> ReconcilerFn<F> {
        self.bound()
    }
}

impl<F, Binding> ReconcilerFn<F, Binding> {
    /// Adds an endpoint that it answers for, as a method and the full path: `POST /v1/charges`. A
    /// segment in braces, as in `POST /orders/{id}/capture`, stands for any one segment. A gRPC method
    /// is `POST /package.Service/Method`.
    ///
    /// # Panics
    ///
    /// If `endpoint` is not a method, a space and a path, or if the path has a `{*wildcard}`.
    #[track_caller]
    pub fn endpoint(mut self, endpoint: &str) -> ReconcilerFn<F> {
        self.endpoints.add(endpoint);
        self.bound()
    }

    /// Adds the jobs of this [name](crate::job::Job::name) to what it answers for.
    pub fn job(mut self, name: impl Into<String>) -> ReconcilerFn<F> {
        self.endpoints.add_job(name.into());
        self.bound()
    }

    /// Lets it answer for records from before it was installed. See [`Reconciler::adopts_older_records`].
    pub fn adopt_older_records(mut self) -> Self {
        self.adopts = true;
        self
    }

    fn bound(self) -> ReconcilerFn<F> {
        let Self { reconcile, endpoints, adopts, .. } = self;
        ReconcilerFn { reconcile, endpoints, adopts, binding: PhantomData }
    }
}

#[async_trait]
impl<F, Fut, E> Reconciler for ReconcilerFn<F>
where
    F: FnOnce(Record) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Resolution, E>> + Send,
    E: Into<BoxError>,
{
    async fn reconcile(&self, record: Record) -> Result<Resolution, BoxError> {
        self.reconcile.clone()(record).await.map_err(Into::into)
    }

    fn answers_for(&self, method: &str, path: &str) -> bool {
        self.endpoints.is_empty() || self.endpoints.contain(method, path)
    }

    fn adopts_older_records(&self) -> bool {
        self.adopts
    }
}

impl<F, Binding> fmt::Debug for ReconcilerFn<F, Binding> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReconcilerFn")
            .field("endpoints", &self.endpoints)
            .field("adopts", &self.adopts)
            .finish_non_exhaustive()
    }
}

/// An engine's reconciler, with the name that its records carry.
#[derive(Clone)]
pub(crate) struct NamedReconciler {
    pub(crate) name: String,
    pub(crate) quiet_period: Duration,
    pub(crate) reconciler: Arc<dyn Reconciler>,
}

impl NamedReconciler {
    /// What was left of the quiet period when `record` was read, which is before the reconciler looks.
    pub(crate) fn quiet_left(&self, record: &Record) -> Duration {
        self.quiet_period.saturating_sub(record.unknown_for().unwrap_or_default())
    }
}

impl fmt::Debug for NamedReconciler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciler")
            .field("name", &self.name)
            .field("quiet_period", &self.quiet_period)
            .finish_non_exhaustive()
    }
}

/// The name of the answer of a reconciler that gave none.
const ERROR: &str = "error";

/// What came of asking the reconciler.
enum Reconciled {
    StillUnknown,
    /// It has erred, panicked or timed out.
    Failed,
    Settled(Entry),
    /// Someone else has changed the record since it was examined.
    Overtaken(Written),
}

/// What is under the id after the reconciler, if the record has one, has been asked about it.
pub(crate) async fn for_retry(engine: &Engine, reading: Reading) -> Result<Reading, Rejection> {
    let Some(record) = reading.record() else { return Ok(reading) };
    if engine.settings().reconciler_for(record).is_none() {
        return Ok(reading);
    }
    let _permit = engine.permit(record.scope())?;
    match reconcile(engine, record).await.map_err(rejections::store_unavailable)? {
        Reconciled::StillUnknown | Reconciled::Failed => Ok(reading),
        Reconciled::Settled(entry) => engine.records().reading_of(&record.id, Some(entry)),
        Reconciled::Overtaken(lost) => engine.records().reading_after(&record.id, lost),
    }
}

/// Takes `record` for this loop and asks about it. If that settles nothing, it is due again after a pause.
pub(super) async fn for_recovery(recovery: &Recovery, record: Record) -> Result<Tried, StoreError> {
    let engine = &recovery.engine;
    let hold = engine.settings().reconciler_timeout + engine.records().timeout * 2;
    let Some(record) = recovery.take(&record, hold).await? else { return Ok(Tried::NotAtAll) };
    let (tried, cause) = match reconcile(engine, &record).await? {
        Reconciled::Settled(_) => {
            recovery.census.moved(Group::Unknown, None);
            return Ok(Tried::Well);
        }
        Reconciled::Overtaken(_) => return Ok(Tried::Well),
        Reconciled::StillUnknown => (Tried::Well, "the reconciler could not tell"),
        Reconciled::Failed => (Tried::InVain, "the reconciler failed"),
    };
    let (mut data, asks) = (record.data.clone(), record.tries().saturating_add(1));
    data.stopped_because = Some(cause.into());
    let pause = schedule::pause_before_asking(recovery.interval, asks, record.stopped_for());
    let schedule = Schedule { asks, ..Schedule::keeping(&record).put_off(pause) };
    engine.records().rewrite(&record, &data, schedule).await.map(|_| tried)
}

/// Asks about `record`, and writes the answer if the record is still the one that was examined.
async fn reconcile(engine: &Engine, record: &Record) -> Result<Reconciled, StoreError> {
    let Some(named) = engine.settings().reconciler_for(record) else {
        return Ok(Reconciled::StillUnknown);
    };
    let (answer, settled) = ask(engine, named, record).await;
    telemetry::reconciled(answer);
    let mut event = Event::on(&record.id, Actor::Reconciler(&named.name), answer);
    event.reason = record.doubt().map(|doubt| doubt.as_str());
    let Some(data) = settled else {
        return Ok(if answer == ERROR { Reconciled::Failed } else { Reconciled::StillUnknown });
    };
    let write = engine.records().encode(&record.id, &data, Version::fresh());
    Ok(match event.watch(engine.records().change(record, &write)).await? {
        Written::Applied => Reconciled::Settled(record.entry_after(&write)),
        lost => Reconciled::Overtaken(lost),
    })
}

/// The name of the reconciler's answer, and `record` as that settles it.
async fn ask(
    engine: &Engine,
    named: &NamedReconciler,
    record: &Record,
) -> (&'static str, Option<Data>) {
    let asking =
        AssertUnwindSafe(Box::pin(async { named.reconciler.reconcile(record.clone()).await }));
    let answer = match within(engine.settings().reconciler_timeout, asking.catch_unwind()).await {
        None => Err("it timed out".into()),
        Some(Err(_)) => Err("it panicked".into()),
        Some(Ok(Ok(Resolution::NotApplied))) if !named.quiet_left(record).is_zero() => Ok(None),
        Some(Ok(answer)) => answer
            .and_then(|resolution| Ok(resolution.settle(record, Actor::Reconciler(&named.name))?)),
    };
    match answer {
        Ok(Some(data)) if data.phase == Phase::Failed => ("not_applied", Some(data)),
        Ok(Some(data)) => ("applied", Some(data)),
        Ok(None) => ("still_unknown", None),
        Err(error) => {
            let (id, cause) = (&record.id, telemetry::causes(&*error));
            tracing::error!(?id, reconciler = named.name, cause, "the reconciler failed");
            (ERROR, None)
        }
    }
}
