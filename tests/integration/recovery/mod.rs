//! Recovery costs what is due, is fair, and can be seen and restarted.

mod due_times;
mod failures;
mod fairness;
#[cfg(feature = "metrics")]
mod gauges;
mod on_servers;
mod operators;
mod routers;
mod tapped;

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{Router, extract::Request};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::time::{Instant, sleep};
use tower_idempotency::{
    Attempt, IdempotencyLayer, KeepRequests, MemoryStore, Reconciler, Record, Reply, Resolution,
    Store,
    operator::{Filter, State},
    reconciler_fn,
};

use self::tapped::Tapped;
use crate::support::*;

/// How a provider treats a call.
#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Works,
    Fails,
    /// It charges, and its answer is an error.
    FailsAfterCharging,
    Hangs,
}

/// A bank that takes 10 ms over each call.
#[derive(Clone)]
struct Bank(Arc<Mutex<Books>>);

type MoodByScopeAndPath = Box<dyn Fn(&str, &str) -> Mood + Send>;

struct Books {
    mood: MoodByScopeAndPath,
    charges: HashMap<String, usize>,
    /// When each call came.
    calls: Vec<Instant>,
}

impl Bank {
    fn new(mood: Mood) -> Self {
        let books =
            Books { mood: Box::new(move |_, _| mood), charges: HashMap::new(), calls: Vec::new() };
        Self(Arc::new(books.into()))
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }

    /// Sets its mood by scope and path, and forgets its calls.
    fn set(&self, mood: impl Fn(&str, &str) -> Mood + Send + 'static) {
        let mut books = self.books();
        (books.mood, books.calls) = (Box::new(mood), Vec::new());
    }

    async fn call(&self, scope: &str, path: &str) -> Mood {
        self.books().calls.push(Instant::now());
        let mood = (self.books().mood)(scope, path);
        match mood {
            Mood::Hangs => pending().await,
            Mood::Works => sleep(millis(10)).await,
            _ => {}
        }
        mood
    }

    fn charges(&self) -> usize {
        self.books().charges.values().sum()
    }

    /// Every path charges in a step that has a look-up.
    fn routes<S: Store>(&self, layer: &IdempotencyLayer<S>) -> Router {
        let bank = self.clone();
        let order = async move |request: Request| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            let (steps, path) = (attempt.steps(), request.uri().path().to_owned());
            let charge = steps.once("charge", async |key| {
                let mood = bank.call(attempt.scope(), &path).await;
                if mood != Mood::Fails {
                    *bank.books().charges.entry(key.to_owned()).or_default() += 1;
                }
                (mood == Mood::Works).then_some(()).ok_or(StatusCode::BAD_GATEWAY)
            });
            let find = async |key: &str| {
                let books = bank.books();
                match (books.mood)(attempt.scope(), &path) {
                    Mood::FailsAfterCharging => Err(StatusCode::BAD_GATEWAY),
                    _ => Ok(books.charges.contains_key(key).then_some(())),
                }
            };
            charge.or_find(Duration::ZERO, find).await
        };
        Router::new().fallback(order).layer(layer.clone())
    }

    /// Finds each charge while the bank works.
    fn reconciler(&self) -> impl Reconciler {
        let bank = self.clone();
        reconciler_fn(async move |record: Record| match bank.call(record.scope(), "").await {
            Mood::Works => Ok(applied()),
            _ => Err("the bank is down"),
        })
        .endpoint("POST /v1/charges")
    }
}

fn applied() -> Resolution {
    Resolution::Applied(Reply::json(StatusCode::CREATED, &"found").unwrap())
}

fn keeping<S: Store>(store: S, max_tries: u32) -> IdempotencyLayer<S> {
    layer(store).resumable().keep_requests(KeepRequests::new().max_tries(max_tries))
}

/// Sends the keys from 0 up to `count`, each of which must fail.
async fn fail_many(routes: &Router, count: usize, edit: impl Fn(Request) -> Request) {
    let answers = stream::iter(0..count).map(|key| send(routes, edit(keyed(&key.to_string()))));
    let statuses: Vec<_> = answers.buffered(128).map(|answer| answer.status).collect().await;
    assert!(statuses.iter().all(|&status| status == 502));
}

/// Routes that leave every key unknown.
fn in_doubt<S: Store>(layer: &IdempotencyLayer<S>) -> Router {
    App::with(layer, async |_, _| StatusCode::BAD_GATEWAY).router
}

async fn record<S: Store>(layer: &IdempotencyLayer<S>, scope: &str, key: &str) -> Record {
    layer.engine().operator().record(scope, key).await.unwrap().unwrap()
}

async fn count<S: Store>(layer: &IdempotencyLayer<S>, mut filter: Filter) -> usize {
    let mut count = 0;
    loop {
        let page = layer.engine().operator().records(filter.clone()).await.unwrap();
        count += page.records().len();
        let Some(cursor) = page.next() else { return count };
        filter = filter.cursor(cursor);
    }
}

async fn until_counted<S: Store>(layer: &IdempotencyLayer<S>, filter: Filter, expected: usize) {
    let has_come = async || (count(layer, filter.clone()).await == expected).then_some(());
    eventually(&format!("{expected} of {filter:?}"), has_come).await;
}

fn committed() -> Filter {
    Filter::new().state(State::Committed)
}

/// Leaves the key `k` in flight under an owner whose handler has ended, and who cannot say so.
async fn cut_off<S: Store>(layer: &IdempotencyLayer<S>, link: &Faulty) {
    let (app, gate) = App::gated(layer);
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Refuse);
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "201 ran");
}
