//! Resumable handlers: each effect once, however often they are interrupted.

mod deploys;
mod endings;
mod finisher;
#[cfg(feature = "testing")]
mod harness;
mod kinds;
mod many_items;
mod operators;
mod parts;
#[cfg(feature = "postgres")]
mod transactions;

use std::sync::{Arc, Mutex};

use axum::{extract::Request, response::IntoResponse};
use http::StatusCode;
use tower_idempotency::{Attempt, IdempotencyLayer, MemoryStore, Steps, Store, operator::State};

use crate::support::*;

type Outcome<T = ()> = Result<T, StatusCode>;

const FAILED: StatusCode = StatusCode::INTERNAL_SERVER_ERROR;

/// The calls that steps have made, by name and key.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<(String, String)>>>);

impl Calls {
    fn make(&self, name: &str, key: &str) -> Outcome<usize> {
        let mut calls = self.0.lock().unwrap();
        calls.push((name.to_owned(), key.to_owned()));
        Ok(calls.len())
    }

    fn find(&self, key: &str) -> Outcome<Option<usize>> {
        Ok(self.0.lock().unwrap().iter().position(|call| call.1 == key).map(|index| index + 1))
    }

    fn names(&self) -> String {
        self.0.lock().unwrap().iter().map(|call| &*call.0).collect::<Vec<_>>().join(" ")
    }
}

fn resumable() -> IdempotencyLayer<MemoryStore> {
    layer(MemoryStore::new()).resumable()
}

/// An app whose handler gets the number of its run, its steps, and where to make its calls.
fn app<S: Store, Fut>(
    layer: &IdempotencyLayer<S>,
    calls: &Calls,
    handler: impl Fn(usize, Steps, Calls) -> Fut + Clone + Send + Sync + 'static,
) -> App
where
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    let calls = calls.clone();
    App::with(layer, move |run, request: Request| {
        handler(run, request.extensions().get::<Attempt>().unwrap().steps(), calls.clone())
    })
}

async fn repeatable(steps: &Steps, calls: &Calls, name: &str) -> Outcome<usize> {
    steps.repeatable(name, async |key| calls.make(name, key)).await
}

async fn once(steps: &Steps, calls: &Calls, name: &str) -> Outcome<usize> {
    steps.once(name, async |key| calls.make(name, key)).await
}

fn fail_if(condition: bool) -> Outcome {
    if condition { Err(FAILED) } else { Ok(()) }
}

async fn state<S: Store>(layer: &IdempotencyLayer<S>) -> Option<State> {
    layer.engine().operator().record("acme", "k").await.unwrap().map(|record| record.state())
}

/// Asserts the gist of a rejection, and that it names `step` and says all of `words`.
#[track_caller]
fn assert_names(answer: &Answer, gist: &str, step: &str, words: &str) {
    assert_eq!(answer.gist(), gist, "{answer:?}");
    assert_eq!(answer.json()["error"]["details"]["step"], step);
    assert!(answer.message().contains(words), "{}", answer.message());
}
