//! Operations end although their clients never come back.

use axum::{Router, routing::post as on_post};
use tokio::time::sleep;
use tower_idempotency::{KeepRequests, Scope, store::RecordId};

use super::*;

#[derive(Clone)]
struct Account(String);

fn keep_account() -> KeepRequests {
    KeepRequests::new().caller(
        |request| request.extensions.get().map(|account: &Account| account.0.clone()),
        |name, request| _ = request.extensions.insert(Account(name)),
    )
}

fn by_account(keep: KeepRequests) -> IdempotencyLayer<MemoryStore> {
    let scope = Scope::extension(|account: &Account| account.0.clone());
    IdempotencyLayer::new(MemoryStore::new(), scope).resumable().keep_requests(keep)
}

fn authenticated() -> Request {
    let mut request = keyed("k").with("authorization", "Bearer secret").with("cookie", "secret");
    request.extensions_mut().insert(Account("acme".into()));
    request
}

/// Charges, and then fails in its first `failures` runs.
fn failing(layer: &IdempotencyLayer<MemoryStore>, calls: &Calls, failures: usize) -> App {
    app(layer, calls, move |run, steps, calls| async move {
        once(&steps, &calls, "charge").await.and(fail_if(run <= failures))
    })
}

async fn stored(layer: &IdempotencyLayer<MemoryStore>) -> String {
    let entry =
        layer.store().read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap().unwrap();
    String::from_utf8_lossy(entry.bytes()).into_owned()
}

#[tokio::test(start_paused = true)]
async fn the_finisher_sends_the_same_request_as_the_same_caller_without_credentials() {
    let layer = by_account(keep_account()).fingerprint_header("authorization");
    let handler = async |request: Request| {
        let (head, body) = request.into_parts();
        let attempt = head.extensions.get::<Attempt>().unwrap();
        attempt.steps().repeatable("begin", async |_| Outcome::Ok(())).await?;
        fail_if(attempt.number() < 3)?;
        let mut names: Vec<_> = head.headers.keys().map(|name| name.as_str()).collect();
        names.sort_unstable();
        let body = axum::body::to_bytes(body, 100).await.unwrap();
        Outcome::Ok(format!("{} {names:?} {body:?}", head.uri))
    };
    let router = Router::new().route("/v1/orders", on_post(handler).layer(layer.clone()));
    let request =
        || authenticated().at("/v1/orders?gift=1").with("accept-language", "de").carrying("tea");
    assert_eq!(send(&router, request()).await.status, 500);
    let kept = stored(&layer).await;
    assert!(kept.contains("tea") && !kept.contains("secret"));

    let _finishers = [(); 2].map(|()| tokio::spawn(layer.finisher(router.clone(), secs(1))));
    sleep(secs(6)).await;
    let retry = send(&router, request()).await;
    assert!(retry.is_replay());
    assert_eq!(
        retry.body,
        r#"/v1/orders?gift=1 ["accept-language", "content-type", "idempotency-key", "x-tenant-id"] b"tea""#
    );
    assert_eq!(layer.engine().operator().record("acme", "k").await.unwrap().unwrap().attempts(), 3);
    assert!(!stored(&layer).await.contains("accept-language:de"));
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_and_then_leaves_the_operation_to_an_operator_or_the_client() {
    let (logs, layer, calls) =
        (Logs::capture(), by_account(keep_account().max_tries(4)), Calls::default());
    let app = failing(&layer, &calls, 5);
    app.send(authenticated()).await;
    let _finisher = tokio::spawn(layer.finisher(app.router.clone(), secs(1)));
    sleep(millis(8500)).await;
    assert_eq!(app.runs(), 4, "tries come after 1, 2 and 4 seconds");
    sleep(secs(3600)).await;
    assert_eq!((app.runs(), logs.lines_with(&["ERROR", "left an operation"]).len()), (5, 1));
    assert_eq!(
        (app.gist(authenticated()).await.as_str(), calls.names().as_str()),
        ("200 ran", "charge")
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_comes_back_as_someone_else_or_to_no_route_runs_nothing_and_is_given_up() {
    let as_another = KeepRequests::new()
        .caller(|_| Some(()), |(), request| _ = request.extensions.insert(Account("eve".into())));
    let as_nobody = KeepRequests::new().caller(|_| Some(()), |(), _| {});
    for (keep, has_route) in [(as_another, true), (as_nobody, true), (keep_account(), false)] {
        let (logs, layer) = (Logs::capture(), by_account(keep.max_tries(2)));
        let app = failing(&layer, &Calls::default(), 1);
        app.send(authenticated()).await;
        let router = if has_route { app.router.clone() } else { Router::new() };
        let _finisher = tokio::spawn(layer.finisher(router, secs(1)));
        sleep(secs(60)).await;
        assert_eq!((app.runs(), state(&layer).await), (1, Some(State::Interrupted)));
        assert_eq!(logs.lines_with(&["ERROR", "left an operation"]).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_layer_on_another_store_takes_runs_nothing_and_is_given_up() {
    let (logs, layer) = (Logs::capture(), by_account(keep_account().max_tries(2)));
    let app = failing(&layer, &Calls::default(), 1);
    let router = app.router.clone().layer(by_account(keep_account()).observe());
    app.send(authenticated()).await;
    let _finisher = tokio::spawn(layer.finisher(router, secs(1)));
    sleep(secs(60)).await;
    assert_eq!((app.runs(), logs.lines_with(&["ERROR", "left an operation"]).len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_forgotten_on_the_finishers_way_is_not_started_anew() {
    let layer = by_account(keep_account());
    let (app, gate) = (failing(&layer, &Calls::default(), 1), Gate::new());
    app.send(authenticated()).await;
    let held = gate.clone();
    let slow = app.router.clone().layer(axum::middleware::map_request(move |request: Request| {
        let passed = held.pass();
        async { (passed.await, request).1 }
    }));
    let _finisher = tokio::spawn(layer.finisher(slow, secs(1)));
    gate.reached_by(1).await;
    let operator = layer.engine().operator();
    let version = operator.record("acme", "k").await.unwrap().unwrap().version();
    operator.forget("acme", "k", version).await.unwrap();
    gate.open();
    sleep(secs(10)).await;
    assert_eq!((app.runs(), state(&layer).await), (1, None));
}

#[tokio::test(start_paused = true)]
async fn a_request_past_the_limit_runs_and_is_left_to_its_client() {
    let (logs, layer) = (Logs::capture(), by_account(keep_account().max_size(20)));
    let app = failing(&layer, &Calls::default(), 1);
    app.send(authenticated()).await;
    let _finisher = tokio::spawn(layer.finisher(app.router.clone(), secs(1)));
    sleep(secs(10)).await;
    assert_eq!((app.runs(), logs.lines_with(&["WARN", "not kept", "limit"]).len()), (1, 1));
}

#[test]
#[should_panic = "is a credential"]
fn a_credential_cannot_be_kept() {
    drop(KeepRequests::new().header("Authorization"));
}
