//! Runs a test once for each point at which its operation could crash, or hear from outside.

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
    events::{Events, Kind, Moved, Timing},
    points::{Crash, Points},
    store::{Controls, TestStore},
};
use crate::{
    BoxError, Code, Rejection, Store,
    engine::routes::{Routes, SHARED_ROUTES},
    headers::{IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    model::signal::LONGEST_WAIT,
};

/// Calls `test` once without a crash, and then once for each point at which its operation could crash:
/// just before and just after each write to the store, and at each [`Run::point`]. Gives the number of
/// those points.
///
/// `test` sets up afresh, builds the application on [`Run::store`], drives it with [`Run::send`] or
/// [`Run::retry`], and asserts that each effect has happened once. Each [`Run::signal`] and [`Run::cancel`]
/// adds further runs.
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
/// # #[derive(Clone)] struct User(u64);
///     let layer = IdempotencyLayer::new(run.store(MemoryStore::new()), Scope::extension(|user: &User| user.0));
///     let app: Router = Router::new().route("/invitations", post(invite)).layer(layer.resumable());
///
///     let request = Request::post("/invitations").extension(User(7)).header("idempotency-key", "k");
///     assert_eq!(run.send(app, request.body(String::new()).unwrap()).await.status(), 200);
///     assert_eq!(sent.lock().unwrap().len(), 1);
/// })
/// .await;
/// # }
/// ```
///
/// # Panics
///
/// At the first run in which `test` panics, with the point of that run's crash, signal or cancel. Also if
/// there is no point to crash at, since the test would then show nothing.
pub async fn crash_at_every_point(test: impl AsyncFnMut(Run)) -> usize {
    let mut harness = Harness { test, routes: Arc::default(), events: Vec::new() };
    assert!(
        harness.reaches(1, None, None).await,
        "there was no point to crash at: build the application on `run.store(..)`, and give \
         `run.send(..)` a request with an idempotency key"
    );
    // The runs without a crash come first, since their failures are the easiest to understand.
    let mut scenarios = Vec::new();
    for (event, kind) in harness.events.clone().into_iter().enumerate() {
        let moved = |timing| Some(Moved { event, timing });
        if kind == Kind::Signal {
            harness.reaches(1, moved(Timing::Never), None).await;
            scenarios.push((1, moved(Timing::Never)));
        }
        let mut point = 1;
        while harness.reaches(point, moved(Timing::At(point)), None).await {
            harness.reaches(point, moved(Timing::TwiceFrom(point)), None).await;
            // A crash at the event's own point comes first, so the event meets a process that is down.
            scenarios.push((point, moved(Timing::At(point))));
            point += 1;
        }
    }
    let points = harness.crash_from(1, None).await;
    for (first, moved) in scenarios {
        harness.crash_from(first, moved).await;
    }
    points
}

struct Harness<Test> {
    test: Test,
    routes: Arc<Routes>,
    /// The events that the test gave in its latest run.
    events: Vec<Kind>,
}

impl<Test: AsyncFnMut(Run)> Harness<Test> {
    /// Crashes at each point from `first` on, and gives the last.
    async fn crash_from(&mut self, first: usize, moved: Option<Moved>) -> usize {
        // The writes of steps that run side by side can differ from run to run, so no count is relied on.
        let mut point = first;
        while self.reaches(point, moved, Some(point)).await {
            point += 1;
        }
        point - 1
    }

    /// Runs the test once, and gives whether its operation got as far as `point`.
    async fn reaches(&mut self, point: usize, moved: Option<Moved>, crash: Option<usize>) -> bool {
        let (points, events) = (Points::crashing_at(crash), Events::new(moved));
        let controls = Arc::new(Controls { points, events, ..Controls::default() });
        let test = async { (self.test)(Run(controls.clone())).await };
        let test = SHARED_ROUTES.scope(self.routes.clone(), test);
        let result = AssertUnwindSafe(test).catch_unwind().await;
        self.events = controls.events.take_kinds();

        if let Err(panic) = result {
            let points = &controls.points;
            let crash = match crash.and_then(|point| points.describe(point)) {
                Some(point) => format!("after a crash at {point}"),
                None => "without any crash".into(),
            };
            let event = moved.and_then(|moved| self.describe(moved, points)).unwrap_or_default();
            panic!("the test failed {crash}{event}:\n{}", message_of(&*panic));
        }
        controls.points.passed() >= point
    }

    fn describe(&self, Moved { event, timing }: Moved, points: &Points) -> Option<String> {
        let kind = *self.events.get(event)?;
        let number = self.events[..=event].iter().filter(|&&it| it == kind).count();
        let name = if kind == Kind::Signal { "signal" } else { "cancel" };
        let when = match timing {
            Timing::Never => "never came".into(),
            Timing::At(point) => format!("came at {}", points.describe(point)?),
            Timing::TwiceFrom(point) => format!("came twice, first at {}", points.describe(point)?),
        };
        Some(format!(", when {name} {number} {when}"))
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref().copied()).unwrap_or("a panic with no message")
}

const MAX_TRIES: usize = 10;

/// A try that ends in a wait has not failed. This only stops a handler that waits for ever.
const MAX_WAITS: usize = 256;

/// Longer than any lease, quiet period, cool-down or wait.
const BETWEEN_TRIES: Duration = LONGEST_WAIT.saturating_add(Duration::from_secs(1));

/// One run of a test under [`crash_at_every_point`](super::crash_at_every_point), with at most one crash.
#[derive(Clone, Debug)]
pub struct Run(Arc<Controls>);

impl Run {
    /// Wraps the store that the application is to use. Its records must be new in each run, so use an
    /// empty store or a new key.
    pub fn store<S: Store>(&self, store: S) -> TestStore<S> {
        TestStore::under(self.0.clone(), store)
    }

    /// Sends `request` until its operation has ended, and gives the last response. It is sent again after
    /// the crash, after a 5xx that was not stored, after an interim response, and when the layer says to retry.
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
            let body = read_body(body).await.map_err(Into::into)?;
            let is_final = match head.extensions.get::<Rejection>() {
                _ if head.headers.contains_key(IDEMPOTENCY_STATE) => false,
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
    /// or a client with rules of its own. Between tries, a waiting operation gets its next
    /// [signal](Self::signal). Otherwise every lease, quiet period, cool-down and deadline passes.
    ///
    /// # Panics
    ///
    /// If ten tries are not enough, as when the operation waits for an operator, or if the effects
    /// given to [`did`](Self::did) do not balance.
    pub async fn retry<T, E: Display>(
        &self,
        mut operation: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let Controls { points, clock, events, effects, .. } = &*self.0;
        let (mut tries, mut waits, mut last) = (0, 0, String::new());
        while tries < MAX_TRIES && waits < MAX_WAITS {
            points.begin_try();
            let result = AssertUnwindSafe(operation()).catch_unwind().await;
            let has_lived = points.end_try();
            // A try that has seen its operation end is still true after an event that comes now.
            let unsettled = points.an_unsettled_id();
            let was_waiting = points.is_waiting();
            let mut has_heard = self.0.deliver_due().await;
            self.0.raise_events_panic();
            match (result, has_lived) {
                (Err(panic), _) if !panic.is::<Crash>() => resume_unwind(panic),
                (Ok(Ok(value)), true) => match (unsettled, effects.fault(points.is_undone())) {
                    (Some(id), _) => last = left_unsettled(id.key()),
                    (None, Some(fault)) => panic!("{fault}"),
                    (None, None) => return value,
                },
                (Ok(Err(error)), true) => last = format!("gave: {error}"),
                // Nobody hears from a process that has crashed.
                _ => {}
            }
            *(if was_waiting { &mut waits } else { &mut tries }) += 1;
            if was_waiting
                && !has_heard
                && let Some(signal) = events.next_signal()
            {
                self.0.deliver(signal).await;
                has_heard = true;
            }
            if !(was_waiting && has_heard) {
                clock.skip(BETWEEN_TRIES);
            }
        }
        panic!("the operation had not ended after {} tries. The last one {last}", tries + waits);
    }

    /// Gives the operation a signal, which `send` sends as its provider would: to the webhook, or with
    /// [`Engine::signal`](crate::Engine::signal). Call this before [`send`](Self::send).
    ///
    /// Signals come in the order of these calls, one each time that the operation waits. In further runs,
    /// this one comes at every point, twice, and never. So it may be early or too late, and the test's
    /// assertions must hold for a timeout too. Nothing crashes while `send` runs.
    pub fn signal<Fut>(&self, send: impl FnOnce() -> Fut + Clone + Send + 'static)
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.0.events.add(Kind::Signal, Box::new(move || send.clone()().boxed()));
    }

    /// Adds runs in which `cancel` is called at every point, once and twice. It may be too late, and for a
    /// handler without steps it may be told to come back. Call this before [`send`](Self::send).
    pub fn cancel<Fut>(&self, cancel: impl FnOnce() -> Fut + Clone + Send + 'static)
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.0.events.add(Kind::Cancel, Box::new(move || cancel.clone()().boxed()));
    }

    /// Notes that an effect has happened. Call it from a fake, unless that takes the call for a repeat.
    ///
    /// The run fails if one name has two effects, or if the operation ends undone or cancelled and an
    /// effect has not been [taken back](Self::undid).
    pub fn did(&self, effect: &str) {
        self.0.effects.did(effect);
    }

    /// Notes that `effect` has been taken back, as a refund does with `"charge"`. The run fails if that
    /// happens twice, or to an effect that never happened.
    pub fn undid(&self, effect: &str) {
        self.0.effects.undid(effect);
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

async fn read_body<B: Body>(body: B) -> Result<Bytes, B::Error> {
    let (mut body, mut bytes) = (pin!(body), Vec::new());
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        if let Ok(data) = frame?.into_data() {
            bytes.put(data);
        }
    }
    Ok(bytes.into())
}
