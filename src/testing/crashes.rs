//! Runs a test once for each point at which its operation could crash, or hear from outside.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;

use super::{
    Run,
    events::{Events, Kind, Moved, Timing},
    points::Points,
    store::Controls,
};
use crate::engine::routes::{Routes, SHARED_ROUTES};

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
    let mut courses = Vec::new();
    for (event, kind) in harness.events.clone().into_iter().enumerate() {
        let moved = |timing| Some(Moved { event, timing });
        if kind == Kind::Signal {
            harness.reaches(1, moved(Timing::Never), None).await;
            courses.push((1, moved(Timing::Never)));
        }
        let mut point = 1;
        while harness.reaches(point, moved(Timing::At(point)), None).await {
            harness.reaches(point, moved(Timing::TwiceFrom(point)), None).await;
            // A crash at the event's own point comes first, so the event meets a process that is down.
            courses.push((point, moved(Timing::At(point))));
            point += 1;
        }
    }
    let points = harness.crash_from(1, None).await;
    for (first, moved) in courses {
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
