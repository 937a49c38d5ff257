//! Runs a test once for each point at which its operation could crash.

use std::{
    any::Any,
    fmt::Display,
    future::poll_fn,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    points::{Crash, Points},
    store::{Controls, TestStore},
};
use crate::{BoxError, Code, Rejection, Store, headers::IDEMPOTENT_REPLAYED};

const MAX_TRIES: usize = 10;

/// Longer than any lease, quiet period or cool-down.
const BETWEEN_TRIES: Duration = Duration::from_hours(365 * 24);

/// Calls `test` once without a crash, and then once for each point at which its operation could crash:
/// just before and just after each write to the store, and at each [`Run::point`]. Gives the number of
/// those points.
///
/// `test` sets up afresh, builds the application on [`Run::store`], drives it with [`Run::send`] or
/// [`Run::retry`], and asserts that each effect has happened once.
///
/// ```
/// use axum::{Router, http::Request, routing::post};
/// use std::{collections::HashSet, sync::{Arc, Mutex}};
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, Steps, testing::crash_at_every_point};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// crash_at_every_point(async |run| {
///     let sent = Arc::new(Mutex::new(HashSet::new()));
///     let mailer = sent.clone();
///     let invite = async move |steps: Steps| {
///         let mail = async |key: &str| Ok::<_, ()>(mailer.lock().unwrap().insert(key.to_owned()));
///         steps.repeatable("mail", mail).await.map(drop)
///     };
///     let layer = IdempotencyLayer::new(run.store(MemoryStore::new()), Scope::header("x-tenant-id"));
///     let app: Router = Router::new().route("/invitations", post(invite)).layer(layer.resumable());
///
///     let request = Request::post("/invitations").header("x-tenant-id", "acme").header("idempotency-key", "k");
///     assert_eq!(run.send(app, request.body(String::new()).unwrap()).await.status(), 200);
///     assert_eq!(sent.lock().unwrap().len(), 1);
/// })
/// .await;
/// # }
/// ```
///
/// # Panics
///
/// At the first run in which `test` panics, with the point of that run's crash. Also if there is no point
/// to crash at, since the test would then show nothing.
pub async fn crash_at_every_point(mut test: impl AsyncFnMut(Run)) -> usize {
    let mut run_once = async |target| {
        let run =
            Run(Arc::new(Controls { points: Points::crashing_at(target), ..Controls::default() }));
        if let Err(panic) = AssertUnwindSafe(test(run.clone())).catch_unwind().await {
            let when = match target.zip(run.0.points.crash()) {
                Some((number, place)) => format!("after a crash at point {number}, {place}"),
                None => "without any crash".into(),
            };
            panic!("the test failed {when}:\n{}", message_of(&*panic));
        }
        run.0.points.passed()
    };
    assert!(
        run_once(None).await > 0,
        "there was no point to crash at: build the application on `run.store(..)`, and give \
         `run.send(..)` a request with an idempotency key"
    );
    // The writes of steps that run side by side can differ from run to run, so no count is relied on.
    let mut points = 0;
    while run_once(Some(points + 1)).await > points {
        points += 1;
    }
    points
}

/// One run of a test under [`crash_at_every_point`], with at most one crash.
#[derive(Clone, Debug)]
pub struct Run(Arc<Controls>);

impl Run {
    /// Wraps the store that the application is to use. Its records must be new in each run, so use an
    /// empty store or a new key.
    pub fn store<S: Store>(&self, store: S) -> TestStore<S> {
        TestStore::under(self.0.clone(), store)
    }

    /// Sends `request` until its operation has ended, and gives the last response. It is sent again after
    /// the crash, after a 5xx that was not stored, and when the layer says to retry.
    ///
    /// # Panics
    ///
    /// As [`retry`](Self::retry) does.
    pub async fn send<App, In, Out>(&self, mut app: App, request: Request<In>) -> Response<Bytes>
    where
        App: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>>,
        In: Clone,
        Out: Body<Error: Into<BoxError>>,
    {
        self.retry(async || -> Result<_, BoxError> {
            poll_fn(|cx| app.poll_ready(cx)).await.map_err(Into::into)?;
            let (head, body) = app.call(request.clone()).await.map_err(Into::into)?.into_parts();
            let body = read(body).await.map_err(Into::into)?;
            let is_final = match head.extensions.get::<Rejection>() {
                Some(it) => it.retry_after().is_none() && it.code() != Code::ReconcileRequired,
                None if head.headers.contains_key(IDEMPOTENT_REPLAYED) => true,
                None => !head.status.is_server_error(),
            };
            match is_final {
                true => Ok(Response::from_parts(head, body)),
                false => Err(format!("{} {}", head.status, String::from_utf8_lossy(&body)).into()),
            }
        })
        .await
    }

    /// Calls `operation` until it gives `Ok` and leaves no record unsettled. Use it for a job, a gRPC client,
    /// or a client with rules of its own. Between tries, every lease, quiet period and cool-down passes.
    ///
    /// # Panics
    ///
    /// If ten tries are not enough, as when the operation waits for an operator.
    pub async fn retry<T, E: Display>(
        &self,
        mut operation: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let Controls { points, clock, .. } = &*self.0;
        let mut last = String::new();
        for _ in 0..MAX_TRIES {
            points.begin_try();
            let result = AssertUnwindSafe(operation()).catch_unwind().await;
            match (result, points.end_try()) {
                (Err(panic), _) if !panic.is::<Crash>() => resume_unwind(panic),
                (Ok(Ok(value)), true) => match points.an_unsettled_id() {
                    Some(id) => last = left_unsettled(id.key()),
                    None => return value,
                },
                (Ok(Err(error)), true) => last = format!("gave: {error}"),
                // Nobody hears from a process that has crashed.
                _ => {}
            }
            clock.skip(BETWEEN_TRIES);
        }
        panic!("the operation had not ended after {MAX_TRIES} tries. The last one {last}");
    }

    /// Adds a point to crash at. Call it from a fake, between two effects of one step, with no lock held.
    pub fn point(&self, name: &str) {
        self.0.points.pass(format!("named {name:?}")).unwrap_or_else(|crash| crash.unwind());
    }
}

fn left_unsettled(key: &str) -> String {
    format!(
        "was answered, but left the key {key:?} interrupted or unknown. Once a step may have begun, a \
         refusal ends the operation only if it is marked `Effect::Committed`."
    )
}

async fn read<B: Body>(body: B) -> Result<Bytes, B::Error> {
    let (mut body, mut bytes) = (pin!(body), Vec::new());
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        if let Ok(data) = frame?.into_data() {
            bytes.put(data);
        }
    }
    Ok(bytes.into())
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref().copied()).unwrap_or("a panic with no message")
}
