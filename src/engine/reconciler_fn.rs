//! A reconciler made of a closure, and bound to the routes that it knows about.

use std::fmt;

use async_trait::async_trait;

use super::{
    reconciler::{Reconciler, Resolution},
    record::{JOB_METHOD, Record},
};
use crate::BoxError;

/// Makes a [`Reconciler`] of an async closure, which may capture a pool or a client, and may fail with
/// any error, such as `anyhow`'s. The closure is cloned for each call, as an axum handler is.
///
/// Name the endpoints and jobs whose effects it can find. About any other it would say "not applied",
/// and that operation would run twice.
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
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"))
///     .reconciler("charges", Duration::from_secs(120), charges.endpoint("POST /v1/charges"));
/// ```
pub fn reconciler_fn<F, Fut, E>(reconcile: F) -> ReconcilerFn<F>
where
    F: FnOnce(Record) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Resolution, E>> + Send,
    E: Into<BoxError>,
{
    ReconcilerFn { reconcile, endpoints: Vec::new(), adopts: false }
}

/// A reconciler made by [`reconciler_fn`]. Until it is given an endpoint or a job, it answers for
/// everything that its layer or engine runs.
#[derive(Clone)]
#[must_use]
pub struct ReconcilerFn<F> {
    reconcile: F,
    /// Methods with their paths, and `JOB` with jobs' names.
    endpoints: Vec<(String, String)>,
    adopts: bool,
}

impl<F> ReconcilerFn<F> {
    /// Adds an endpoint that it answers for, as a method and the full path: `POST /v1/charges`. A
    /// segment in braces, as in `POST /orders/{id}/capture`, stands for any one segment. A gRPC method
    /// is `POST /package.Service/Method`.
    ///
    /// # Panics
    ///
    /// If `endpoint` is not a method, a space and a path, or if the path has a `{*wildcard}`.
    #[track_caller]
    pub fn endpoint(mut self, endpoint: &str) -> Self {
        let parts =
            endpoint.trim().split_once(' ').map(|(method, path)| (method, path.trim_start()));
        let Some((method, path)) =
            parts.filter(|(_, path)| path.starts_with('/') && !path.contains("{*"))
        else {
            panic!(
                "the endpoint {endpoint:?} is not a method and a path, as in \"POST /orders/{{id}}\""
            );
        };
        self.endpoints.push((method.to_ascii_uppercase(), path.to_owned()));
        self
    }

    /// Adds the jobs of this [name](crate::job::Job::name) to what it answers for.
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.endpoints.push((JOB_METHOD.to_owned(), name.into()));
        self
    }

    /// Lets it answer for records from before it was installed. See [`Reconciler::adopts_older_records`].
    pub fn adopt_older_records(mut self) -> Self {
        self.adopts = true;
        self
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
        let matches = |(known_method, pattern): &(String, String)| {
            known_method == method
                && if method == JOB_METHOD { pattern == path } else { path_matches(pattern, path) }
        };
        self.endpoints.is_empty() || self.endpoints.iter().any(matches)
    }

    fn adopts_older_records(&self) -> bool {
        self.adopts
    }
}

fn path_matches(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    let all_match = pattern.split('/').all(|expected| {
        let is_parameter = expected.starts_with('{') && expected.ends_with('}');
        segments
            .next()
            .is_some_and(|segment| segment == expected || is_parameter && !segment.is_empty())
    });
    all_match && segments.next().is_none()
}

impl<F> fmt::Debug for ReconcilerFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReconcilerFn")
            .field("endpoints", &self.endpoints)
            .field("adopts", &self.adopts)
            .finish_non_exhaustive()
    }
}
