//! Sends one operation to a node, as a request through the layer or as a job.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    Attempt, IdempotencyLayer, Rejection,
    headers::{IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED},
    job::{Job, JobError},
    layer::RequestBody,
};

use super::{
    handler::{Broken, handle},
    history::{Answer, Event, Receipt, Request},
    link::Link,
    node::Node,
    plan::{Key, NAMES},
};

pub(super) const TENANT: HeaderName = HeaderName::from_static("x-tenant-id");

pub(super) async fn send(
    node: &Arc<Node>,
    layer: &IdempotencyLayer<Link>,
    key: Key,
    amount: u32,
) -> Answer {
    let request = Request { id: node.world().serial(), key, amount };
    let body = match node.pick([true, true, false]) {
        true => format!(r#"{{"amount":{amount},"to":"x"}}"#),
        false => format!(r#"{{ "to": "\u0078", "amount": {amount}.0 }}"#),
    };
    let in_transaction = node.below([100]) < node.plan.transactions.into();
    let layer = &if in_transaction { layer.clone().transactional() } else { layer.clone() };
    node.log(Event::Sent(request));
    let answer = match node.plan.job == Some(key) {
        true => deliver_job(node.clone(), layer, request, body).await,
        false => post(node.clone(), layer, request, body).await,
    };
    node.log(Event::Answered(request, answer));
    answer
}

async fn post(
    node: Arc<Node>,
    layer: &IdempotencyLayer<Link>,
    request: Request,
    body: String,
) -> Answer {
    let service = service_fn(move |inner: http::Request<RequestBody<Full<Bytes>>>| {
        let node = node.clone();
        async move {
            let attempt: &Attempt = inner.extensions().get().expect("a keyed request");
            let (status, receipt) = handle(&node, attempt, request).await?;
            let body = receipt.map(Receipt::text).unwrap_or_default();
            let mut response = Response::new(Full::<Bytes>::from(body));
            *response.status_mut() = StatusCode::from_u16(status).unwrap();
            Ok::<_, Broken>(response)
        }
    });
    let (scope, key) = NAMES[request.key];
    let mut message = http::Request::new(Full::<Bytes>::from(body));
    (*message.method_mut(), *message.uri_mut()) = (Method::POST, Uri::from_static("/charges"));
    let headers = [(TENANT, scope), (IDEMPOTENCY_KEY, key), (CONTENT_TYPE, "application/json")];
    message
        .headers_mut()
        .extend(headers.map(|(name, text)| (name, HeaderValue::from_static(text))));

    let Ok(response) = layer.layer(service).oneshot(message).await else { return Answer::Failed };
    if let Some(rejection) = response.extensions().get::<Rejection>() {
        return understand(rejection);
    }
    let is_replay = response.headers().contains_key(IDEMPOTENT_REPLAYED);
    read(&response.into_body().collect().await.unwrap().to_bytes(), is_replay)
}

async fn deliver_job(
    node: Arc<Node>,
    layer: &IdempotencyLayer<Link>,
    request: Request,
    body: String,
) -> Answer {
    node.saw("jobs");
    let (scope, key) = NAMES[request.key];
    let work = move |attempt| async move {
        let (_, receipt) = handle(&node, &attempt, request).await?;
        receipt.map(Receipt::text).ok_or(Broken)
    };
    match layer.engine().run(Job::json(scope, key, body), work).await {
        Ok(done) => read(done.value().as_bytes(), done.is_replay()),
        Err(JobError::Rejected(rejection)) => understand(&rejection),
        Err(_) => Answer::Failed,
    }
}

/// One code serves for a claim that failed and for a commit that did, so only the words tell.
fn understand(rejection: &Rejection) -> Answer {
    match rejection.message() {
        text if text.starts_with("This request had no effect") => Answer::RolledBack,
        text if text.starts_with("This request may have run") => Answer::InDoubt,
        _ => Answer::Rejected(rejection.code()),
    }
}

fn read(body: &[u8], is_replay: bool) -> Answer {
    match (Receipt::within(body), is_replay) {
        (Some(receipt), false) => Answer::Fresh(receipt),
        (None, false) => Answer::Failed,
        // Nobody issues receipt 0, so the replay of a failure breaks an invariant.
        (receipt, true) => Answer::Replayed(receipt.unwrap_or(Receipt(0))),
    }
}
