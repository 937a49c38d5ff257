//! What leaves neither the handler's writes nor a record, so that the retry simply runs.

use std::io;

use axum::{body::Body, response::IntoResponse};
use futures_util::stream;
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::sync::mpsc;
use tower_idempotency::{Effect, fingerprint::Selection};

use super::{Shop, at_first, execute, ordering};
use crate::support::{Answer, App, Edit, created, eventually, grpc_call, keyed, millis, secs};

/// Checks the first answer, that nothing is left of its attempt, and that the retry runs.
async fn rolls_back(shop: &Shop, app: App, gist: &str) -> Answer {
    let first = app.send(keyed("k")).await;
    assert_eq!((&*first.gist(), shop.rows().await), (gist, (0, 0)));
    runs_anew(shop, &app).await;
    first
}

/// A rollback that is slow finishes in the background, and until then the key is in flight.
async fn runs_anew(shop: &Shop, app: &App) {
    let retry = async || Some(app.gist(keyed("k")).await).filter(|gist| gist != "429 IN_FLIGHT");
    assert_eq!(eventually("the key free", retry).await, "201 ran");
    assert_eq!(shop.rows().await, (1, 1));
}

#[tokio::test]
async fn a_server_error_or_a_refusal_is_passed_on() {
    for status in [500, 503, 408, 422] {
        let shop = Shop::open().await;
        let answer = move |_| async move { StatusCode::from_u16(status).unwrap() };
        rolls_back(&shop, at_first(&shop.layer(), answer), &format!("{status} ran")).await;
    }
}

#[tokio::test]
async fn failures_are_not_counted_against_the_key() {
    let shop = Shop::open().await;
    let layer = shop.layer().failure_limit(1, secs(3600));
    rolls_back(&shop, at_first(&layer, async |_| StatusCode::BAD_GATEWAY), "502 ran").await;
}

#[tokio::test]
async fn a_panic_says_to_retry() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |attempt| -> StatusCode {
        let _borrowed = attempt.transaction().unwrap();
        panic!("on purpose")
    });
    assert!(rolls_back(&shop, app, "500 ROLLED_BACK").await.header("retry-after").is_some());
}

#[tokio::test]
async fn the_run_time_limit_stops_a_statement_and_frees_the_key() {
    let shop = Shop::open().await;
    let slow = at_first(&shop.layer().run_timeout(millis(300)), async |attempt| {
        execute(&attempt, "SELECT pg_sleep(600)").await.unwrap();
    });
    assert_eq!((&*slow.gist(keyed("k")).await, shop.rows().await), ("500 ROLLED_BACK", (0, 0)));
    runs_anew(&shop, &at_first(&shop.layer(), async |_| created(1))).await;
}

#[tokio::test]
async fn a_response_that_cannot_be_stored_is_not_passed_on() {
    let responses: [fn() -> _; 3] = [
        || vec![b'x'; 101].into_response(),
        || {
            let events = Body::from_stream(stream::pending::<io::Result<String>>());
            ([(CONTENT_TYPE, "text/event-stream")], events).into_response()
        },
        || Body::from_stream(stream::iter([Ok("x"), Err(io::Error::other("cut"))])).into_response(),
    ];
    for response in responses {
        let shop = Shop::open().await;
        let app =
            at_first(&shop.layer().max_response_size(100), move |_| async move { response() });
        let first = rolls_back(&shop, app, "500 ROLLED_BACK").await;
        assert!(first.message().contains("had no effect"));
    }
}

#[tokio::test]
async fn a_success_whose_effect_is_said_to_be_unknown_is_not_passed_on() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |_| (StatusCode::ACCEPTED, Effect::Unknown, ""));
    rolls_back(&shop, app, "500 ROLLED_BACK").await;
}

#[tokio::test]
async fn a_transaction_that_outlives_its_handler_ends_when_it_is_dropped() {
    let shop = Shop::open().await;
    let (sender, mut leaked) = mpsc::unbounded_channel();
    let app = ordering(&shop.layer().store_timeout(secs(2)), move |run, attempt| {
        sender.send((attempt.transaction().unwrap(), attempt)).unwrap();
        async move { created(run) }
    });
    let answer = async || Some(app.send(keyed("k")).await).filter(|_| app.runs() > 0);
    assert_eq!(eventually("a run", answer).await.gist(), "500 ROLLED_BACK");

    // The attempt is kept, as by a task that goes on to other work.
    let (transaction, attempt) = leaked.recv().await.unwrap();
    drop(transaction);
    runs_anew(&shop, &at_first(&shop.layer(), async |_| created(1))).await;
    assert!(attempt.transaction().is_err());
}

#[tokio::test]
async fn a_plain_success_for_a_request_that_says_it_is_grpc_is_not_passed_on() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |_| created(1));
    assert_eq!((&*app.gist(grpc_call("k")).await, shop.rows().await), ("200 ROLLED_BACK", (0, 0)));
}

#[tokio::test]
async fn an_early_mark_does_not_commit_a_handler_that_timed_out() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |attempt| {
        attempt.mark(Effect::Committed);
        StatusCode::REQUEST_TIMEOUT
    });
    rolls_back(&shop, app, "408 ran").await;
}

/// A panic leaves no record, as a crash does, so nothing binds the retry to the first one's content.
#[tokio::test]
async fn a_provider_gets_one_stable_key_whatever_the_retry_or_a_deploy_has_changed() {
    async fn crash() {
        panic!("after the charge");
    }
    let shop = Shop::open().await;
    let (provider, mut calls) = mpsc::unbounded_channel();
    let deployed = shop.layer().selection(Selection::new().excludes(["/sent_at"]).unwrap());
    for (layer, sent_at) in [(shop.layer(), 1), (shop.layer(), 2), (deployed, 1)] {
        let provider = provider.clone();
        let app = at_first(&layer, move |attempt| {
            provider.send(attempt.stable_key("charge")).unwrap();
            crash()
        });
        app.send(keyed("k").carrying(format!(r#"{{"amount": 100, "sent_at": {sent_at}}}"#))).await;
        assert_eq!(shop.rows().await, (0, 0));
    }
    let [first, others @ ..] = [(); 3].map(|()| calls.try_recv().unwrap());
    assert_eq!(others, [first.clone(), first]);
}
