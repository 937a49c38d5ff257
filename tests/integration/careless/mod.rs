//! Handlers that were written without the manual, on default settings.

mod courses;
mod freeing;
mod reads;
mod review;

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Router,
    extract::Request,
    response::{IntoResponse, Response},
    routing,
};
use http::StatusCode;
use tokio::{task::yield_now, time::sleep};
use tower_idempotency::{
    Attempt, Effect, IdempotencyLayer, MemoryStore, Record, Steps, Store, job::Job, operator::State,
};

use crate::support::*;

type Outcome<T = ()> = Result<T, StatusCode>;

const FAILED: StatusCode = StatusCode::BAD_GATEWAY;

/// The effects that have happened, in order.
#[derive(Clone, Default)]
struct World(Arc<Mutex<Vec<&'static str>>>);

impl World {
    /// Has an effect, as a call over the network does.
    async fn call(&self, effect: &'static str) -> Outcome {
        yield_now().await;
        self.0.lock().unwrap().push(effect);
        Ok(())
    }

    fn effects(&self) -> String {
        self.0.lock().unwrap().join(" ")
    }
}

fn attempt_of(request: &Request) -> Attempt {
    request.extensions().get::<Attempt>().unwrap().clone()
}

/// A resumable app whose handler gets the number of its run, its steps and the world.
fn resumable<Fut>(
    handler: impl Fn(usize, Steps, World) -> Fut + Clone + Send + Sync + 'static,
) -> (App, World, IdempotencyLayer<MemoryStore>)
where
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    let (layer, world) = (layer(MemoryStore::new()).resumable(), World::default());
    let seen = world.clone();
    let app = App::with(&layer, move |run, request| {
        handler(run, attempt_of(&request).steps(), world.clone())
    });
    (app, seen, layer)
}

async fn step(steps: &Steps, world: &World, name: &'static str) -> Outcome {
    steps.repeatable(name, async |_| world.call(name).await).await
}

/// A step that fails with `status` in the first run, before its effect.
async fn flaky(
    steps: &Steps,
    world: &World,
    name: &'static str,
    run: usize,
    status: u16,
) -> Outcome {
    let call = async |_: &str| match run {
        1 => Err(StatusCode::from_u16(status).unwrap()),
        _ => world.call(name).await,
    };
    steps.repeatable(name, call).await
}

async fn record<S: Store>(layer: &IdempotencyLayer<S>) -> Option<Record> {
    layer.engine().operator().record("acme", "k").await.unwrap()
}

async fn state<S: Store>(layer: &IdempotencyLayer<S>) -> Option<State> {
    record(layer).await.map(|record| record.state())
}

/// What `N` sends of one request get.
async fn gists<const N: usize>(app: &Router) -> [String; N] {
    let mut gists = [const { String::new() }; N];
    for gist in &mut gists {
        *gist = send(app, keyed("k")).await.gist();
    }
    gists
}
