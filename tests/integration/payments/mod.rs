//! Operations that wait, and that are undone or cancelled.

mod accepted;
mod cancels;
mod key_status;
#[cfg(feature = "admin")]
mod operator_routes;
#[cfg(feature = "client")]
mod two_services;
mod undos;
mod waits;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    response::{IntoResponse, Response},
    routing,
};
use http::StatusCode;
use tokio::time::sleep;
use tower_idempotency::{
    Cancellation, IdempotencyLayer, KeepRequests, MemoryStore, Record, Signalled, Steps, Store,
    operator::State,
};

use crate::support::*;

type Outcome<T = ()> = Result<T, StatusCode>;

const INTERVAL: Duration = Duration::from_millis(250);
const HALF_AN_HOUR: Duration = Duration::from_mins(30);

/// The world outside: the effects that have happened, and what goes wrong there.
#[derive(Clone, Default)]
struct World(Arc<Mutex<Facts>>);

#[derive(Default)]
struct Facts {
    effects: Vec<(&'static str, String)>,
    /// Calls that fail before their effect, and calls whose answer is lost after it.
    down: Vec<&'static str>,
    unheard: Vec<&'static str>,
    confirmation: Option<bool>,
}

impl World {
    fn set(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.0.lock().unwrap());
    }

    fn reach(&self, call: &str) -> Outcome {
        let is_down = self.0.lock().unwrap().down.contains(&call);
        if is_down { Err(StatusCode::BAD_GATEWAY) } else { Ok(()) }
    }

    /// A `once` step with a look-up.
    async fn step(&self, steps: &Steps, name: &'static str) -> Outcome {
        let call = async |key: &str| {
            self.reach(name)?;
            let mut facts = self.0.lock().unwrap();
            facts.effects.push((name, key.to_owned()));
            if facts.unheard.contains(&name) { Err(StatusCode::GATEWAY_TIMEOUT) } else { Ok(()) }
        };
        let find = async |key: &str| {
            self.reach("find")?;
            Ok(self.0.lock().unwrap().effects.iter().any(|it| it.1 == key).then_some(()))
        };
        steps.once(name, call).or_find(Duration::ZERO, find).await
    }

    async fn undoable(&self, steps: &Steps, name: &'static str, undo: &'static str) -> Outcome {
        self.step(steps, name).await?;
        let world = self.clone();
        steps.on_undo(name, async move |steps| world.step(&steps, undo).await);
        Ok(())
    }

    fn effects(&self) -> String {
        self.0.lock().unwrap().effects.iter().map(|it| it.0).collect::<Vec<_>>().join(" ")
    }
}

/// Reserves, charges, waits for a confirmation under its key as the topic, ships, and sends a receipt.
async fn payment(steps: Steps, world: World) -> Outcome<Response> {
    world.undoable(&steps, "reserve", "release").await?;
    world.undoable(&steps, "charge", "refund").await?;
    let ask = async || world.reach("ask").map(|()| world.0.lock().unwrap().confirmation);
    let confirmed = steps.wait("confirm", steps.attempt().key(), HALF_AN_HOUR);
    if confirmed.or_find(secs(600), ask).await? != Some(true) {
        return steps.undo((StatusCode::PAYMENT_REQUIRED, "declined")).await;
    }
    world.step(&steps, "ship").await?;
    world.step(&steps, "receipt").await?;
    Ok(StatusCode::CREATED.into_response())
}

struct Shop<S: Store> {
    layer: IdempotencyLayer<S>,
    router: Router,
    world: World,
}

fn resumable<S: Store>(store: S) -> IdempotencyLayer<S> {
    layer(store).store_timeout(PATIENCE).resumable().keep_requests(KeepRequests::new())
}

fn shop() -> Shop<MemoryStore> {
    Shop::new(resumable(MemoryStore::new()), payment).with_finisher()
}

fn shop_with<Fut>(
    handler: impl Fn(Steps, World) -> Fut + Clone + Send + Sync + 'static,
) -> Shop<MemoryStore>
where
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    Shop::new(resumable(MemoryStore::new()), handler).with_finisher()
}

impl<S: Store> Shop<S> {
    fn new<Fut>(
        layer: IdempotencyLayer<S>,
        handler: impl Fn(Steps, World) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output: IntoResponse> + Send + 'static,
    {
        let world = World::default();
        let shared = world.clone();
        let route = routing::post(move |steps: Steps| {
            let response = handler(steps, shared.clone());
            async { response.await.into_response() }
        });
        Self {
            router: Router::new().route("/v1/charges", route).layer(layer.clone()),
            layer,
            world,
        }
    }

    fn with_finisher(self) -> Self {
        tokio::spawn(self.layer.finisher(self.router.clone(), INTERVAL));
        self
    }

    async fn pay(&self) -> Answer {
        send(&self.router, keyed("k")).await
    }

    async fn signal(&self, value: impl serde::Serialize) -> Signalled {
        self.layer.engine().signal("acme", "confirm", "k", &value).await.unwrap()
    }

    async fn cancel(&self) -> Cancellation {
        self.layer.engine().cancel("acme", "k").await.unwrap()
    }

    async fn record(&self) -> Record {
        self.layer.engine().operator().record("acme", "k").await.unwrap().unwrap()
    }

    async fn until(&self, state: State) {
        eventually("the state", async || (self.record().await.state() == state).then_some(()))
            .await;
    }

    async fn late_topics(&self) -> Vec<String> {
        let late = self.layer.engine().operator().late_signals(10).await.unwrap();
        late.iter().map(|signal| signal.topic().to_owned()).collect()
    }
}
