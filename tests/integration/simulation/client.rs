//! Sends one operation to a node, as a request through its layers or as a job.

use std::{fmt::Debug, sync::Arc};

use bytes::Bytes;
use http::{HeaderName, Response, header::CONTENT_TYPE};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_idempotency::{
    Attempt, Code, IdempotencyLayer, KeySource, Rejection,
    headers::{IDEMPOTENCY_KEY, IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    job::{Job, JobError},
    layer::RequestBody,
};

use super::{
    application::Layers,
    downstream::PASSED_ON,
    handler::{Broken, handle},
    history::{Answer, Event, Receipt, Request},
    link::Link,
    node::{Halt, Node},
    plan::{Key, NAMES, Nesting, name_of, outer_key},
};

pub(super) const TENANT: HeaderName = HeaderName::from_static("x-tenant-id");

/// Words in the answer of an attempt that a step has stopped, and what they count as.
const HALTS: [(&str, &str); 5] = [
    ("answered without reaching it", "step: kept an early answer from standing"),
    ("has failed or been dropped", "step: did not start after another had failed"),
    ("which this one has not reached", "step: stopped at one that it missed"),
    ("could not begin or commit", "step: its transaction failed"),
    ("while its transaction was committing", "step: dropped while it committed"),
];

type Message = http::Request<Full<Bytes>>;

pub(super) async fn send(node: &Arc<Node>, layers: &Layers, key: Key, amount: u32) -> Answer {
    let request = Request { id: node.world().serial(), key, amount };
    let id = NAMES[key].1;
    let body = match node.pick([true, true, false]) {
        true => format!(r#"{{"amount":{amount},"id":"{id}","to":"x"}}"#),
        false => format!(r#"{{ "to": "\u0078", "id": "{id}", "amount": {amount}.0 }}"#),
    } + &" ".repeat(node.plan.bulk.request);
    let in_transaction = node.below([100]) < node.plan.transactions.into();
    let layer = match in_transaction {
        true => layers.main.clone().transactional(),
        false => layers.main.clone(),
    };
    let message = |key| message(node.plan.kind_of(key), key, body.clone());

    node.log(Event::Sent(request));
    let answer = match node.plan.nesting {
        _ if node.plan.job == Some(key) => deliver_job(node.clone(), &layer, request, body).await,
        None => {
            let host = node.clone();
            let handler = service_fn(move |message| serve(host.clone(), message, request));
            post(node, layer.layer(handler), request, message(key)).await
        }
        Some(Nesting::SameRecord) => {
            node.saw("nested: the same record");
            // Another engine could not see a claim in a transaction.
            let is_apart = !in_transaction && node.pick([true, false]);
            let inner = if is_apart { &layers.second } else { &layer };
            post_through(node, [&layer, inner], request, message(key)).await
        }
        Some(Nesting::OwnKey) => {
            node.saw("nested: an inner key");
            let inner = layer.key_source(KeySource::json_pointer("/id").unwrap());
            let outer = outer_key(key, 2 * amount as usize - node.pick([0, 1]));
            post_through(node, [&layers.second, &inner], request, message(outer)).await
        }
    };
    node.log(Event::Answered(request, answer));
    answer
}

pub(super) fn message(route: &str, key: Key, body: String) -> Message {
    let (scope, key) = name_of(key);
    http::Request::post(format!("/{route}s"))
        .header(TENANT, scope)
        .header(IDEMPOTENCY_KEY, key)
        .header(CONTENT_TYPE, "application/json")
        .body(body.into())
        .unwrap()
}

fn serve<B>(
    node: Arc<Node>,
    message: http::Request<B>,
    request: Request,
) -> impl Future<Output = Result<Response<Full<Bytes>>, Broken>> + use<B> {
    let attempt: Attempt = message.extensions().get().cloned().expect("a keyed request");
    async move { handle(&node, &attempt, request).await }
}

async fn post_through(
    node: &Arc<Node>,
    [outer, inner]: [&IdempotencyLayer<Link>; 2],
    request: Request,
    message: Message,
) -> Answer {
    let (host, inner) = (node.clone(), inner.clone());
    let between = service_fn(move |message: http::Request<RequestBody<Full<Bytes>>>| {
        host.log_as_owner(Event::Entered);
        let node = host.clone();
        let handler = service_fn(move |message| serve(node.clone(), message, request));
        inner.layer(handler).oneshot(message)
    });
    post(node, outer.layer(between), request, message).await
}

async fn post<B: Body<Error: Debug>>(
    node: &Node,
    service: impl Service<Message, Response = Response<B>>,
    request: Request,
    message: Message,
) -> Answer {
    let Ok(response) = service.oneshot(message).await else { return Answer::Failed };
    if response.status().is_success() && response.headers().contains_key(IDEMPOTENCY_STATE) {
        return Answer::Accepted;
    }
    let is_own = !response.headers().contains_key(PASSED_ON);
    if let (Some(rejection), true) = (response.extensions().get::<Rejection>(), is_own) {
        return understand(node, rejection);
    }
    let is_replay = response.headers().contains_key(IDEMPOTENT_REPLAYED);
    if response.status().is_client_error() && !is_replay {
        node.log(Event::Refused(request));
        node.world().refused.push(request.key);
        // Whatever the node has yet to write is lost, and a finisher goes by the rest.
        if node.plan.program.is_some() && node.strikes(5 * node.plan.mishaps) {
            node.halt(Halt::Crash { downtime: node.below([5, 100]) });
        }
    }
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
    let job = Job::json(scope, key, body).name(node.plan.kind_of(request.key));
    let worker = node.clone();
    let work = move |attempt| async move {
        let response = handle(&worker, &attempt, request).await?;
        let Ok(body) = response.into_body().collect().await;
        Receipt::within(&body.to_bytes()).map(Receipt::text).ok_or(Broken)
    };
    match layer.engine().run(job, work).await {
        Ok(done) => read(done.value().as_bytes(), done.is_replay()),
        Err(JobError::Rejected(rejection)) => understand(&node, &rejection),
        Err(_) => Answer::Failed,
    }
}

/// One code serves for a claim that failed and for a commit that did, so only the words tell.
fn understand(node: &Node, rejection: &Rejection) -> Answer {
    if let Some((_, label)) = HALTS.iter().find(|(words, _)| {
        rejection.code() == Code::Interrupted && rejection.message().contains(words)
    }) {
        node.saw(label);
    }
    match rejection.message() {
        text if text.starts_with("This request had no effect") => Answer::RolledBack,
        text if text.starts_with("This request may have run") => Answer::InDoubt,
        _ => Answer::Rejected(rejection.code()),
    }
}

fn read(body: &[u8], is_replay: bool) -> Answer {
    let says = |code: Code| String::from_utf8_lossy(body).contains(code.as_str());
    match (Receipt::within(body), is_replay) {
        // The layer inside has said that the operation ran, which the outer one stores as its result.
        (None, true) if says(Code::ResponseNotStored) => Answer::Rejected(Code::ResponseNotStored),
        (Some(receipt), false) => Answer::Fresh(receipt),
        (None, false) => Answer::Failed,
        // Nobody issues receipt 0, so the replay of a failure breaks an invariant.
        (receipt, true) => Answer::Replayed(receipt.unwrap_or(Receipt(0))),
    }
}
