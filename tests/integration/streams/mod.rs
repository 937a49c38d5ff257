//! Responses and requests that pass as they come. gRPC's are in `grpc::streams`.

#[cfg(feature = "axum")]
mod checked_uploads;
#[cfg(feature = "axum")]
mod digests;
#[cfg(feature = "axum")]
mod eager_clients;
mod items;
mod recorded;
mod replies;
#[cfg(feature = "axum")]
mod resumed_uploads;
mod unstored;

use std::sync::{Arc, Mutex};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tower::ServiceExt;
use tower_idempotency::{Doubt, IdempotencyLayer, MemoryStore, Store, operator::State};

use crate::support::*;

type Feed = mpsc::UnboundedSender<Result<&'static str, &'static str>>;

const EVENTS: (&str, &str) = ("content-type", "Text/Event-Stream; charset=utf-8");
const LINES: (&str, &str) = ("content-type", "application/x-ndjson");

/// A body that gives what the test feeds it, and ends only when the feed is dropped.
fn fed_body() -> (Body, Feed) {
    let (feed, mut chunks) = mpsc::unbounded_channel();
    (Body::from_stream(futures_util::stream::poll_fn(move |cx| chunks.poll_recv(cx))), feed)
}

/// An app that has this one response to give.
fn answering<S: Store>(layer: &IdempotencyLayer<S>, response: Response) -> App {
    let response = Arc::new(Mutex::new(Some(response)));
    App::with(layer, move |_, _| std::future::ready(response.lock().unwrap().take().unwrap()))
}

/// An app whose one response has this header, and a body that the test feeds.
fn fed<S: Store>(layer: &IdempotencyLayer<S>, (name, value): (&str, &str)) -> (App, Feed) {
    let (body, feed) = fed_body();
    (answering(layer, Response::builder().header(name, value).body(body).unwrap()), feed)
}

/// The body of the response to the key `k`, as soon as its head has come.
async fn open(app: &App) -> Body {
    soon(app.router.clone().oneshot(keyed("k"))).await.unwrap().into_body()
}

async fn next_chunk<B: http_body::Body<Data = Bytes> + Unpin>(body: &mut B) -> Option<Bytes> {
    body.frame().await?.ok()?.into_data().ok()
}

async fn state<S: Store>(layer: &IdempotencyLayer<S>) -> (State, Option<Doubt>) {
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    (record.state(), record.doubt())
}
