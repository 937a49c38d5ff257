//! What the fuzz targets share.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    Attempt, IdempotencyLayer, MemoryStore, Scope,
    fingerprint::{Content, ContentError, Fingerprint, Fingerprinter},
};

/// Runs `future` on a runtime of its own, which takes every background task with it.
pub fn block_on(future: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future);
}

/// Sends a request to a handler that answers with its attempt's key, or with nothing.
pub async fn send(
    layer: &IdempotencyLayer<MemoryStore>,
    request: Request<Bytes>,
) -> Response<Bytes> {
    let service = layer.layer(service_fn(async |request: Request<_>| {
        let key = request.extensions().get::<Attempt>().map(|attempt| attempt.key().to_owned());
        Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(key.unwrap_or_default())))
    }));
    let (head, body) = service.oneshot(request.map(Full::new)).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

/// The fingerprint of a POST to `/p.S/M`. A value that no header can carry is left out.
pub fn fingerprint(
    fingerprinter: &Fingerprinter,
    headers: &[(&'static str, &[u8])],
    body: &[u8],
) -> Result<Fingerprint, ContentError> {
    let headers: HeaderMap = headers
        .iter()
        .filter_map(|(name, value)| {
            Some((HeaderName::from_static(name), HeaderValue::from_bytes(value).ok()?))
        })
        .collect();
    let body = Bytes::copy_from_slice(body);
    fingerprinter.fingerprint(Content::new("POST", "/p.S/M", &body).headers(&headers))
}

/// A keyed POST to `/p.S/M`.
pub fn keyed(content_type: &'static str, body: &[u8]) -> Request<Bytes> {
    let request = Request::post("/p.S/M").header("idempotency-key", "k");
    request.header("content-type", content_type).body(Bytes::copy_from_slice(body)).unwrap()
}

/// A layer with an empty store.
pub fn layer() -> IdempotencyLayer<MemoryStore> {
    IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant())
}
