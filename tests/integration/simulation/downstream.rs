//! Another protected service, whose answer a handler may pass on as its own.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    Code, Effect, IdempotencyLayer, MemoryStore, Scope, headers::IDEMPOTENCY_KEY,
    layer::RequestBody,
};

use super::{
    client::TENANT,
    handler::{Ending, respond},
    node::Node,
};

/// Tells the simulated client that a rejection is not about its own request.
pub(super) const PASSED_ON: HeaderName = HeaderName::from_static("x-passed-on");

/// An answer that says, truly, that the downstream request had no effect.
pub(super) async fn refusal(node: &Node) -> Response<Full<Bytes>> {
    let status = StatusCode::from_u16(node.pick([400, 409, 429, 503])).unwrap();
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header(TENANT))
        .require_key()
        .status(Code::KeyMissing, status);
    let mut request = Request::post("/mail").header(TENANT, "shop");
    if node.pick([true, false, false]) {
        request = request.header(IDEMPOTENCY_KEY, "k");
    }
    let request = request.body(Full::<Bytes>::default()).unwrap();
    let (mut head, body) =
        layer.layer(service_fn(fail_cleanly)).oneshot(request).await.unwrap().into_parts();
    // Over a network, only the status and the headers arrive.
    if node.pick([true, false]) {
        head.extensions.clear();
    }
    head.headers.insert(PASSED_ON, HeaderValue::from_static("true"));
    Response::from_parts(head, body.collect().await.unwrap().to_bytes().into())
}

async fn fail_cleanly(_: Request<RequestBody<Full<Bytes>>>) -> Ending {
    let mut response = respond(503, None)?;
    response.extensions_mut().insert(Effect::None);
    Ok(response)
}
