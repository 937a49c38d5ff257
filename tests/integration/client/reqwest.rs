//! The layer as reqwest's middleware, against this crate's own server.

use std::{collections::HashSet, error::Error as _};

use axum::{
    body::Body,
    middleware::map_response,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder, reqwest};
use tokio::{task::JoinSet, time::sleep};
use tower_idempotency::{
    MemoryStore,
    client::{Error, ErrorKind, Receipt, RetryLayer},
};

use crate::{
    servers::Proxy,
    support::{Answer, App, TENANT, layer, millis, serve},
};

fn quick() -> RetryLayer {
    RetryLayer::new().backoff(millis(1), millis(10)).budget(1000, 1)
}

fn client(retry: RetryLayer) -> ClientWithMiddleware {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap()).with(retry).build()
}

async fn url_of(app: &App) -> String {
    format!("http://{}/v1/charges", serve(app.router.clone()).await)
}

fn charge(client: &ClientWithMiddleware, url: &str) -> RequestBuilder {
    client.post(url).header(TENANT, "acme").body("amount=100")
}

fn receipt(response: &reqwest::Response) -> Receipt {
    response.extensions().get().cloned().unwrap()
}

async fn read(response: reqwest::Response) -> Answer {
    Answer::read(http::Response::from(response)).await.unwrap()
}

async fn failure(request: RequestBuilder) -> Error {
    match request.send().await.unwrap_err() {
        reqwest_middleware::Error::Middleware(error) => error.downcast().unwrap(),
        other => panic!("{other:?} has no key"),
    }
}

#[tokio::test]
async fn a_thousand_operations_have_a_thousand_effects_though_half_of_the_responses_are_dropped() {
    let app = App::new(&layer(MemoryStore::new()));
    let (server, client) = (url_of(&app).await, client(quick()));

    let mut callers = JoinSet::new();
    for _ in 0..10 {
        // A proxy drops one reply at a time, so each caller has its own.
        let (proxy, client) = (Proxy::to(&server).await, client.clone());
        callers.spawn(async move {
            let mut runs = Vec::new();
            for _ in 0..100 {
                proxy.drop_reply_to("amount=100");
                let response = charge(&client, &proxy.url()).send().await.unwrap();
                let receipt = receipt(&response);
                assert_eq!((receipt.attempts(), receipt.is_replay()), (2, true));
                runs.push(read(response).await.json()["run"].as_u64().unwrap());
            }
            (runs, proxy.dropped_replies())
        });
    }
    let (runs, dropped): (Vec<_>, Vec<_>) = callers.join_all().await.into_iter().unzip();
    assert_eq!(dropped.iter().sum::<usize>(), 1000, "of 2,000 responses");
    assert_eq!(app.runs(), 1000);
    assert_eq!(HashSet::<u64>::from_iter(runs.concat()), (1..=1000).collect());
}

#[tokio::test]
async fn a_body_that_cannot_be_sent_twice_gets_one_attempt_and_its_key_replays() {
    let app = App::new(&layer(MemoryStore::new()));
    let (proxy, client) = (Proxy::to(&url_of(&app).await).await, client(quick()));
    let upload =
        || charge(&client, &proxy.url()).body(reqwest::Body::wrap("amount=100".to_owned()));

    proxy.drop_reply_to("amount=100");
    let error = failure(upload()).await;
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::Failed, 1));
    assert!(error.source().unwrap().is::<reqwest::Error>());

    let response = upload().header("idempotency-key", error.key().unwrap()).send().await.unwrap();
    assert_eq!((read(response).await.gist().as_str(), app.runs()), ("201 replay", 1));
}

#[tokio::test]
async fn an_unknown_outcome_and_a_reused_key_end_the_retries() {
    let app = App::with(&layer(MemoryStore::new()), async |_, _| StatusCode::BAD_GATEWAY);
    let (url, client) = (url_of(&app).await, client(quick()));
    for (body, attempts, gist) in
        [("amount=1", 2, "500 RECONCILE_REQUIRED"), ("amount=2", 1, "409 KEY_REUSED")]
    {
        let request = charge(&client, &url).header("idempotency-key", "k").body(body);
        let response = request.send().await.unwrap();
        let receipt = receipt(&response);
        assert_eq!((receipt.key(), receipt.attempts()), (Some("k"), attempts));
        assert_eq!(read(response).await.gist(), gist);
    }
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn attempts_are_limited_in_time_and_in_number() {
    let proxy = Proxy::to(&url_of(&App::new(&layer(MemoryStore::new()))).await).await;
    proxy.stall();
    let client = client(quick().attempt_timeout(millis(10)).max_attempts(3));
    let error = failure(charge(&client, &proxy.url()).header("idempotency-key", "k")).await;
    assert_eq!((error.kind(), error.attempts(), error.key()), (ErrorKind::TimedOut, 3, Some("k")));
}

#[tokio::test]
async fn a_missing_or_invalid_key_sends_nothing() {
    let app = App::new(&layer(MemoryStore::new()));
    let (url, client) = (url_of(&app).await, client(quick().require_key()));
    let missing = failure(charge(&client, &url)).await;
    let invalid = failure(charge(&client, &url).header("idempotency-key", "")).await;
    assert_eq!((missing.kind(), invalid.kind()), (ErrorKind::KeyMissing, ErrorKind::KeyInvalid));
    assert_eq!((missing.attempts(), invalid.attempts(), app.runs()), (0, 0, 0));
}

#[tokio::test]
async fn a_receipt_says_when_the_response_is_that_of_a_redirects_target() {
    let app =
        App::with(&layer(MemoryStore::new()), async |_, request| match request.uri().path() {
            "/v1/charges" => {
                (StatusCode::SEE_OTHER, [("location", "/v1/charges/1")]).into_response()
            }
            _ => StatusCode::FORBIDDEN.into_response(),
        });
    let url = url_of(&app).await + "#top";
    let staying = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let staying = ClientBuilder::new(staying.build().unwrap()).with(quick()).build();
    for (client, expected) in [(client(quick()), (403, true, false)), (staying, (303, false, true))]
    {
        let response = charge(&client, &url).header("idempotency-key", "k").send().await.unwrap();
        let receipt = receipt(&response);
        assert_eq!(
            (response.status().as_u16(), receipt.is_redirected(), receipt.is_replay()),
            expected
        );
    }
}

#[tokio::test]
async fn a_response_that_is_cut_off_after_its_head_is_retried() {
    let app = App::new(&layer(MemoryStore::new()));
    let cut_the_first = async |response: Response| {
        if response.headers().contains_key("idempotent-replayed") {
            return response;
        }
        let cut = stream::once(sleep(millis(20))).map(|()| Err("cut"));
        let body = Body::from_stream(stream::iter([Ok("{")]).chain(cut));
        ([("content-length", "9")], body).into_response()
    };
    let address = serve(app.router.clone().layer(map_response(cut_the_first))).await;
    let url = format!("http://{address}/v1/charges");
    let response = charge(&client(quick()), &url).send().await.unwrap();
    assert_eq!((response.url().as_str(), response.remote_addr()), (&*url, Some(address)));
    assert_eq!((receipt(&response).attempts(), response.content_length()), (2, Some(9)));
    let answer = read(response).await;
    assert_eq!((answer.gist().as_str(), &answer.json()["run"]), ("201 replay", &1.into()));
}
