//! The layer among others, and tower's contract.

use std::convert::Infallible;

use axum::{
    Router,
    body::Body,
    extract::Request,
    middleware::{Next, from_fn},
    routing::post as on_post,
};
use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::time::timeout;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_http::{
    catch_panic::CatchPanicLayer, compression::CompressionLayer, limit::RequestBodyLimitLayer,
    timeout::TimeoutLayer, trace::TraceLayer,
};
use tower_idempotency::{MemoryStore, layer::RequestBody};

use crate::support::*;

const RUN_THEN_REPLAY: [&str; 2] = ["200 ran", "200 replay"];

async fn twice(app: &Router) -> [String; 2] {
    [send(app, keyed("k")).await.gist(), send(app, keyed("k")).await.gist()]
}

fn charges() -> Router {
    Router::new().route("/v1/charges", on_post(async |body: String| body.repeat(10)))
}

async fn echo<B: http_body::Body>(
    request: http::Request<B>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new(Full::new(request.into_body().collect().await.ok().unwrap().to_bytes())))
}

on_every_store! {
    async fn a_request_claimed_by_an_outer_layer_passes_through_an_inner_one(store) {
        let link = Faulty::new(store);
        let outer = layer(link.clone());
        let separately_made = layer(link.clone()).require_key();
        let app = charges().layer(outer.clone()).layer(separately_made).layer(outer);
        assert_eq!(twice(&app).await, RUN_THEN_REPLAY);
        assert_eq!(link.calls(), [Call::Insert, Call::Read, Call::Settle, Call::Insert]);
    }
}

#[tokio::test]
async fn an_inner_layer_on_another_store_still_guards_and_its_rejections_are_not_kept() {
    let durable = layer(MemoryStore::new());
    let replica = || charges().layer(durable.clone()).layer(layer(MemoryStore::new()));
    assert_eq!(twice(&replica()).await, RUN_THEN_REPLAY);
    let second = replica();
    assert_eq!(send(&second, keyed("k").carrying("other")).await.gist(), "409 KEY_REUSED");
    assert_eq!(send(&second, keyed("k")).await.gist(), "200 replay");
}

#[tokio::test]
async fn what_an_inner_layer_says_may_have_run_never_frees_the_outer_key() {
    let outer = layer(MemoryStore::new());
    let inner = || layer(MemoryStore::new()).max_response_size(1);
    let crashing = App::with(&inner(), async |_, _| -> () { panic!("after the charge") });
    let first = send(&crashing.router.layer(outer.clone()), keyed("k")).await;
    assert_eq!(first.gist(), "500 RECONCILE_REQUIRED");

    let unstored = App::new(&inner());
    unstored.send(keyed("j")).await;
    let retry = send(&unstored.router.layer(outer.clone()), keyed("j")).await;
    assert_eq!(retry.gist(), "500 RESPONSE_NOT_STORED");

    let restarted = App::new(&inner());
    for key in ["k", "j"] {
        assert_eq!(
            send(&restarted.router.clone().layer(outer.clone()), keyed(key)).await.status,
            500
        );
    }
    assert_eq!(restarted.runs(), 0);
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_transactional_layer_switches_off_only_its_own_clones() {
    let lease_mode = layer(crate::servers::postgres_store().await);
    let app = App::with(&layer(MemoryStore::new()), async |_, _| StatusCode::BAD_GATEWAY);
    let stack = app.router.clone().layer(lease_mode.clone()).layer(lease_mode.transactional());
    assert_eq!(send(&stack, keyed("k")).await.gist(), "502 ran");
    assert_eq!((send(&stack, keyed("k")).await.status, app.runs()), (500, 1));
}

#[tokio::test]
async fn it_works_as_a_route_layer() {
    let app = charges().route_layer(layer(MemoryStore::new()).require_key());
    assert_eq!(twice(&app).await, RUN_THEN_REPLAY);
    assert_eq!(send(&app, post("/missing", "")).await.status, 404);
}

#[tokio::test]
async fn it_works_among_tower_http_layers_and_around_from_fn() {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(CatchPanicLayer::new())
        .layer(CompressionLayer::new())
        .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, PATIENCE))
        .layer(RequestBodyLimitLayer::new(1000))
        .layer(layer(MemoryStore::new()))
        .layer(TraceLayer::new_for_http())
        .map_request(|request: http::Request<_>| request.map(Body::new))
        .layer(from_fn(async |request: Request, next: Next| next.run(request).await));
    let app = charges().layer(stack);
    let first = send(&app, keyed("k").with("accept-encoding", "gzip")).await;
    assert_eq!(first.header("content-encoding"), Some("gzip"));
    let retry = send(&app, keyed("k")).await;
    assert!(retry.is_replay() && retry.body.starts_with(b"{\"amount\""));
}

#[tokio::test]
async fn it_works_on_plain_hyper() {
    let service = ServiceBuilder::new()
        .layer(layer(MemoryStore::new()))
        .service_fn(echo::<RequestBody<Incoming>>);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::http1(listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = TowerToHyperService::new(service.clone());
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(socket), service),
            );
        }
    });
    for expected in RUN_THEN_REPLAY {
        let answer = client.send(keyed("k").carrying("hello")).await;
        assert_eq!(
            (answer.gist().as_str(), answer.header("content-length")),
            (expected, Some("5"))
        );
    }
    assert_eq!(client.send(post("/", "unkeyed")).await.body, "unkeyed");
}

#[tokio::test]
async fn request_trailers_reach_the_handler() {
    let app = App::with(&layer(MemoryStore::new()), async |_, request: Request| {
        let body = request.into_body().collect().await.unwrap();
        body.trailers().unwrap()["x-sum"].to_str().unwrap().to_owned()
    });
    let trailers = http::HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    let body = Full::new(Bytes::from("abc")).with_trailers(async { Some(Ok(trailers)) });
    assert_eq!(app.send(keyed("k").carrying(Body::new(body))).await.body, "7");
}

/// Sends every kind of request through two handles in turn. One that kept the only permit would
/// block the other.
async fn no_permit_leaks<S, B>(service: S)
where
    S: Service<Request, Response = Response<B>, Error: std::fmt::Debug> + Clone,
    B: http_body::Body<Error: Into<axum::BoxError>>,
{
    let mut handles = [service.clone(), service];
    let requests = [
        (keyed("k"), "200 ran"),
        (keyed("k"), "200 replay"),
        (keyed("k").carrying("other"), "409 KEY_REUSED"),
        (keyed(""), "400 KEY_INVALID"),
        (post("/", ""), "200 ran"),
        (keyed("k").without(TENANT), "400 SCOPE_INVALID"),
        (keyed("j"), "200 ran"),
    ];
    for (turn, (request, expected)) in requests.into_iter().enumerate() {
        let ready = timeout(secs(1), handles[turn % 2].ready()).await.expect("a permit leaked");
        let response = ready.unwrap().call(request).await.unwrap();
        assert_eq!(Answer::read(response).await.unwrap().gist(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_concurrency_limit_or_buffer_loses_no_permit() {
    let idempotent = || ServiceBuilder::new().layer(layer(MemoryStore::new()));
    no_permit_leaks(idempotent().concurrency_limit(1).service_fn(echo)).await;
    no_permit_leaks(idempotent().buffer(1).service_fn(echo)).await;
}

#[tokio::test(start_paused = true)]
async fn the_layer_is_ready_only_when_the_inner_service_is() {
    let service = ServiceBuilder::new()
        .layer(layer(MemoryStore::new()))
        .concurrency_limit(1)
        .service_fn(echo);
    let (mut first, mut second) = (service.clone(), service);
    ServiceExt::<Request>::ready(&mut first).await.unwrap();
    assert!(timeout(secs(1), ServiceExt::<Request>::ready(&mut second)).await.is_err());
}
