//! An application that counts its runs, and gates that hold a handler without a clock.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use tower_idempotency::{IdempotencyLayer, Store};

use super::{Answer, PATIENCE, send};

/// The usual response, which tells runs apart.
pub(crate) fn created(run: usize) -> Response {
    (StatusCode::CREATED, Json(json!({"run": run}))).into_response()
}

/// One handler on every path, behind a layer.
#[derive(Clone)]
pub(crate) struct App {
    pub(crate) router: Router,
    runs: Arc<AtomicUsize>,
}

impl App {
    pub(crate) fn new<S: Store>(layer: &IdempotencyLayer<S>) -> Self {
        Self::with(layer, |run, _| async move { created(run) })
    }

    /// The handler gets the number of its run, from 1.
    pub(crate) fn with<S, F, Fut>(layer: &IdempotencyLayer<S>, handler: F) -> Self
    where
        S: Store,
        F: Fn(usize, Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: IntoResponse> + Send + 'static,
    {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let counted = move |request: Request| {
            let response = handler(counter.fetch_add(1, Ordering::SeqCst) + 1, request);
            async { response.await.into_response() }
        };
        Self { router: Router::new().fallback(counted).layer(layer.clone()), runs }
    }

    /// Every run waits at the gate, and then gives the usual response.
    pub(crate) fn gated<S: Store>(layer: &IdempotencyLayer<S>) -> (Self, Gate) {
        let gate = Gate::new();
        let held = gate.clone();
        let app = Self::with(layer, move |run, _| {
            let passed = held.pass();
            async move {
                passed.await;
                created(run)
            }
        });
        (app, gate)
    }

    pub(crate) fn send(&self, request: Request<Body>) -> impl Future<Output = Answer> + use<> {
        send(&self.router, request)
    }

    /// Sends a request, and gives its [`Answer::gist`].
    pub(crate) async fn gist(&self, request: Request<Body>) -> String {
        self.send(request).await.gist()
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.load(Ordering::SeqCst)
    }
}

/// Holds whoever passes it until it is opened.
#[derive(Clone)]
pub(crate) struct Gate(watch::Sender<GateState>);

#[derive(Default)]
struct GateState {
    is_open: bool,
    arrived: usize,
    passed: usize,
}

impl Gate {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::default())
    }

    pub(crate) fn pass(&self) -> impl Future<Output = ()> + use<> {
        let gate = self.0.clone();
        async move {
            gate.send_modify(|state| state.arrived += 1);
            gate.subscribe().wait_for(|state| state.is_open).await.unwrap();
            gate.send_modify(|state| state.passed += 1);
        }
    }

    /// Waits until `count` have arrived.
    pub(crate) async fn reached_by(&self, count: usize) {
        let mut state = self.0.subscribe();
        let reached = timeout(PATIENCE, state.wait_for(|state| state.arrived >= count)).await;
        assert!(reached.is_ok(), "the gate was never reached");
    }

    pub(crate) fn open(&self) {
        self.0.send_modify(|state| state.is_open = true);
    }

    /// How many have gone on past the gate.
    pub(crate) fn passed(&self) -> usize {
        self.0.borrow().passed
    }
}
