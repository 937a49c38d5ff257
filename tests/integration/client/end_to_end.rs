//! The client against this crate's own server.

use std::{collections::HashSet, io};

use axum::body::Body;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::task::JoinSet;
use tower::{BoxError, ServiceBuilder, util::MapResponseLayer};
use tower_idempotency::{Code, Dialect, MemoryStore};

use super::*;
use crate::{
    servers::Proxy,
    support::{Answer, App, layer, millis, secs, serve},
};

const DIALECTS: [Dialect; 4] =
    [Dialect::Default, Dialect::Ietf, Dialect::Stripe, Dialect::AgenticCommerce];

#[tokio::test]
async fn a_thousand_operations_have_a_thousand_effects_though_responses_are_dropped() {
    let app = App::new(&layer(MemoryStore::new()));
    let server = format!("http://{}/v1/charges", serve(app.router.clone()).await);
    let retry = RetryLayer::new().backoff(millis(1), millis(10)).budget(1000, 1);
    let client = retry.layer(Client::builder(TokioExecutor::new()).build_http());

    let mut callers = JoinSet::new();
    for _ in 0..10 {
        // A proxy drops one reply at a time, so each caller has its own.
        let (proxy, client) = (Proxy::to(&server).await, client.clone());
        callers.spawn(async move {
            let mut runs = Vec::new();
            for is_lost in [true, false].repeat(50) {
                if is_lost {
                    proxy.drop_reply_to("amount=100");
                }
                let mut request = charge(&[]);
                *request.uri_mut() = proxy.url().parse().unwrap();
                let response = client.clone().oneshot(request).await.unwrap();
                assert_eq!(response.status(), 201);
                assert_eq!(receipt(&response).is_replay(), is_lost);
                runs.push(Answer::read(response).await.unwrap().json()["run"].as_u64().unwrap());
            }
            (runs, proxy.dropped_replies())
        });
    }
    let (runs, dropped): (Vec<_>, Vec<_>) = callers.join_all().await.into_iter().unzip();
    assert_eq!(dropped.iter().sum::<usize>(), 500);
    assert_eq!(app.runs(), 1000);
    assert_eq!(HashSet::<u64>::from_iter(runs.concat()), (1..=1000).collect());
}

#[tokio::test(start_paused = true)]
async fn a_slow_operation_is_waited_out_in_every_dialect() {
    for dialect in DIALECTS {
        let app = App::with(&layer(MemoryStore::new()).dialect(dialect), |_, _| async {
            tokio::time::sleep(secs(2)).await;
            StatusCode::CREATED
        });
        let client = RetryLayer::new().attempt_timeout(secs(1)).layer(app.router.clone());
        let response = client.oneshot(charge(&[])).await.unwrap();
        // Timed out, in flight, replayed.
        assert_eq!((response.status().as_u16(), receipt(&response).attempts()), (201, 3));
        assert!(receipt(&response).is_replay());
        assert_eq!(app.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_outcome_and_a_reused_key_end_the_retries_in_every_dialect() {
    for dialect in DIALECTS {
        let server = layer(MemoryStore::new())
            .dialect(dialect)
            .status(Code::KeyReused, StatusCode::SERVICE_UNAVAILABLE);
        let app = App::with(&server, |_, _| async { StatusCode::BAD_GATEWAY });
        let client = RetryLayer::new().layer(app.router.clone());
        for (body, attempts, gist) in
            [("amount=1", 2, "500 RECONCILE_REQUIRED"), ("amount=2", 1, "503 KEY_REUSED")]
        {
            let request = charge(&[b"k"]).map(|_| body.to_owned());
            let response = client.clone().oneshot(request).await.unwrap();
            assert_eq!(receipt(&response).attempts(), attempts);
            assert_eq!(Answer::read(response).await.unwrap().gist(), gist);
        }
        assert_eq!(app.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_cut_off_is_retried_only_if_it_is_read_inside_the_layer() {
    let app = App::new(&layer(MemoryStore::new()));
    let cut_unless_replayed = |response: Response<Body>| {
        if response.headers().contains_key("idempotent-replayed") {
            return response;
        }
        let chunks = [Ok("{"), Err(io::Error::other("cut off"))];
        response.map(|_| Body::from_stream(futures_util::stream::iter(chunks)))
    };
    let server = MapResponseLayer::new(cut_unless_replayed).layer(app.router.clone());

    let response = RetryLayer::new().layer(server.clone()).oneshot(charge(&[])).await.unwrap();
    assert_eq!(receipt(&response).attempts(), 1);
    assert!(Answer::read(response).await.is_err());

    let reading = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .and_then(async |response: Response<Body>| {
            let (head, body) = response.into_parts();
            Ok::<_, BoxError>(Response::from_parts(head, body.collect().await?.to_bytes()))
        })
        .map_err(BoxError::from)
        .service(server);
    let response = reading.oneshot(charge(&[])).await.unwrap();
    assert!(receipt(&response).is_replay());
    assert_eq!((&response.body()[..], app.runs()), (&br#"{"run":2}"#[..], 2));
}
