//! The cost of a request through an axum `Router` and the layer, on the memory store.

mod support;

use std::time::Instant;

use axum::{Router, body::Body, extract::Request, routing::post};
use bytes::Bytes;
use criterion::{BenchmarkId, Criterion};
use http::StatusCode;
use tower::ServiceExt;
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, headers};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    NoKey,
    FirstRun,
    IdenticalRetry,
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("layer");
    for (label, size) in support::SIZES {
        let body = &support::payment_json(size);
        for work in [Work::NoKey, Work::FirstRun, Work::IdenticalRetry] {
            group.bench_function(BenchmarkId::new(format!("{work:?}"), label), |bencher| {
                bencher.to_async(&runtime).iter_custom(|count| async move {
                    let app = application();
                    send(&app, Work::FirstRun, 0, body).await;
                    let started = Instant::now();
                    for number in 1..=count {
                        send(&app, work, number, body).await;
                    }
                    started.elapsed()
                });
            });
        }
    }
    group.finish();
    criterion.final_summary();
}

fn application() -> Router {
    Router::new()
        .route("/v1/charges", post(async |_: Bytes| (StatusCode::CREATED, r#"{"id":"ch_1"}"#)))
        .layer(IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id")))
        .with_state(())
}

async fn send(app: &Router, work: Work, number: u64, body: &Bytes) {
    let request = Request::post("/v1/charges").header("x-tenant-id", "acme");
    let request = match work {
        Work::NoKey => request,
        Work::FirstRun => request.header(headers::IDEMPOTENCY_KEY, number),
        Work::IdenticalRetry => request.header(headers::IDEMPOTENCY_KEY, 0),
    };
    let request = request.header("content-type", "application/json").body(Body::from(body.clone()));
    let response = app.clone().oneshot(request.unwrap()).await.unwrap();
    let is_replay = response.headers().contains_key(headers::IDEMPOTENT_REPLAYED);
    assert_eq!((response.status(), is_replay), (StatusCode::CREATED, work == Work::IdenticalRetry));
}
