//! The application that both sides protect, and the callers that load it.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use axum::{Router, body::Body, extract::Request, response::Response, routing::post};
use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Method, StatusCode, Uri, header::CONTENT_TYPE, request::Parts,
};
use http_body_util::BodyExt;
use tokio::task::JoinSet;
use tower::{Service, ServiceExt};
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, Store, headers};

pub(crate) const PATH: &str = "/v1/charges";
const TENANT: HeaderName = HeaderName::from_static("x-tenant-id");
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const RESPONSE: &[u8; 90] =
    br#"{"id":"ch_3PqRsT2eZvKYlo2C0a1b2c3d4e5","amount":4200,"currency":"eur","status":"captured"}"#;

pub(crate) fn created() -> Response {
    let response = Response::builder().status(StatusCode::CREATED).header(CONTENT_TYPE, JSON);
    response.body(Bytes::from_static(RESPONSE).into()).unwrap()
}

/// The handler reads the body and answers, so what is measured is the layer.
pub(crate) fn application() -> Router {
    Router::new().route(PATH, post(async |_: Bytes| created()))
}

pub(crate) fn our_layer<S: Store>(store: S) -> IdempotencyLayer<S> {
    IdempotencyLayer::new(store, Scope::header(TENANT))
}

pub(crate) fn peer_layer<S>(store: S) -> idempotent::middleware::IdempotencyLayer<S> {
    idempotent::middleware::IdempotencyLayer::new(store)
        .scope(|head: &Parts| Some(head.headers.get(TENANT)?.to_str().ok()?.to_owned()))
}

pub(crate) fn ours_in_memory() -> Router {
    application().layer(our_layer(MemoryStore::new())).with_state(())
}

pub(crate) fn peer_in_memory() -> Router {
    let store = idempotent::memory::MemoryStore::builder().try_build().unwrap();
    application().layer(peer_layer(store)).with_state(())
}

/// The numbers of `count` keys that have not been used.
pub(crate) fn fresh_keys(count: u64) -> Range<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let first = NEXT.fetch_add(count, Ordering::Relaxed);
    first..first + count
}

/// What is sent, and what each answer is checked to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    FirstRun,
    Retry,
    Keyless,
}

pub(crate) fn request(kind: Kind, number: u64, body: &Bytes) -> Request {
    let mut request = Request::new(Body::from(body.clone()));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static(PATH);
    request.headers_mut().insert(CONTENT_TYPE, JSON);
    request.headers_mut().insert(TENANT, HeaderValue::from_static("acct_1042"));
    if kind != Kind::Keyless {
        // 36 characters, scattered as random UUIDs are.
        let mut key = *b"00000000-0000-4000-8000-000000000000";
        let bits = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for (digit, at) in (0..8).chain(28..36).enumerate() {
            key[at] = b"0123456789abcdef"[(bits >> (digit * 4)) as usize & 15];
        }
        request
            .headers_mut()
            .insert(headers::IDEMPOTENCY_KEY, HeaderValue::from_bytes(&key).unwrap());
    }
    request
}

/// Sends one request for each key from `callers` tasks, and gives the nanoseconds per request.
pub(crate) async fn drive(
    app: &Router,
    kind: Kind,
    keys: Range<u64>,
    body: &Bytes,
    callers: usize,
) -> f64 {
    let started = Instant::now();
    let mut tasks = JoinSet::new();
    for caller in 0..callers {
        let (mut app, body, keys) = (app.clone(), body.clone(), keys.clone());
        tasks.spawn(async move {
            for number in keys.skip(caller).step_by(callers) {
                let ready = ServiceExt::<Request>::ready(&mut app).await.unwrap();
                let response = ready.call(request(kind, number, &body)).await.unwrap();
                assert_eq!(response.status(), StatusCode::CREATED);
                let is_replay = response.headers().contains_key(headers::IDEMPOTENT_REPLAYED);
                assert_eq!(is_replay, kind == Kind::Retry);
                assert_eq!(
                    response.into_body().collect().await.unwrap().to_bytes().len(),
                    RESPONSE.len()
                );
            }
        });
    }
    tasks.join_all().await;
    started.elapsed().as_nanos() as f64 / (keys.end - keys.start) as f64
}
