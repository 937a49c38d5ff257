//! Operations that are under way, and the look-up of a key.

use axum::Router;
use http::{HeaderValue, StatusCode};
use tower_idempotency::{
    MemoryStore,
    client::{LookUp, LookUpError},
};

use super::*;
use crate::support::{App, TENANT, keyed, layer, secs};

const ACCEPTED: &str = "202 | idempotency-state: in_flight | retry-after: 1";
const WAITING: &str = "409 | idempotency-error: IDEMPOTENCY_WAITING";

/// The status, whether it is unfinished, and the attempts.
async fn outcome(layer: &RetryLayer, answers: &[&str]) -> (u16, bool, u32) {
    let response = Script::new(answers).run(layer, charge(&[b"k"])).await.unwrap();
    (response.status().as_u16(), receipt(&response).is_unfinished(), receipt(&response).attempts())
}

#[tokio::test(start_paused = true)]
async fn by_default_an_unfinished_answer_is_returned_and_labelled() {
    let cancelled = "503 | idempotency-error: IDEMPOTENCY_CANCELLED | retry-after: 1";
    for (answers, expected) in [
        (&[ACCEPTED, "201"][..], (202, true, 1)),
        (&["200 | idempotency-state: waiting", "201"], (200, true, 1)),
        (&["202", "201"], (202, false, 1)),
        (&[WAITING, "201"], (201, false, 2)),
        (&[WAITING], (409, true, 5)),
        (&[cancelled, "201"], (503, false, 1)),
    ] {
        assert_eq!(outcome(&RetryLayer::new(), answers).await, expected, "{answers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn following_spends_neither_attempts_nor_the_budget() {
    let following = RetryLayer::new().follow(secs(600)).max_attempts(2);
    let broke = following.clone().budget(0, 1000);
    assert_eq!(outcome(&broke, &[ACCEPTED, WAITING, ACCEPTED, "201"]).await, (201, false, 4));
    for (answers, expected) in [
        (&[ACCEPTED, "reset", ACCEPTED, "503", "402"][..], (402, false, 5)),
        (&[ACCEPTED, "503", "503", "402"], (503, false, 3)),
        (&[ACCEPTED, "200 | idempotency-state: waiting"], (200, true, 2)),
        (&["202", "201"], (202, false, 1)),
    ] {
        assert_eq!(outcome(&following, answers).await, expected, "{answers:?}");
    }

    let (script, began) = (Script::new(&[ACCEPTED]), Instant::now());
    let response = script.run(&following, charge(&[])).await.unwrap();
    assert!(receipt(&response).is_unfinished() && (585..=600).contains(&began.elapsed().as_secs()));
    assert!(script.waits().iter().all(|&wait| wait >= secs(1)));
}

async fn assert_is_exact(look_up: impl AsyncFn(Router) -> LookUp) {
    let layer = layer(MemoryStore::new()).max_response_size(100);
    let app = App::with(&layer, async |run, _| match run {
        1 => (StatusCode::PAYMENT_REQUIRED, vec![0xff, 0]),
        2 => (StatusCode::BAD_GATEWAY, Vec::new()),
        _ => (StatusCode::OK, vec![b'a'; 200]),
    });
    for key in ["a/b ?", "unknown", "large"] {
        app.send(keyed(key)).await;
    }
    let look_up =
        async |router| look_up(router).await.header(TENANT, HeaderValue::from_static("acme"));
    let bank = look_up(Router::new().fallback_service(layer.key_status().cancelling())).await;

    let stored = bank.find_or_void("a/b ?").await.unwrap().unwrap();
    assert_eq!((stored.status().as_u16(), &stored.body()[..]), (402, &[0xff, 0][..]));
    assert_eq!(stored.headers()["content-type"], "application/octet-stream");
    assert!(bank.find_or_void("new").await.unwrap().is_none());
    assert_eq!(app.gist(keyed("new")).await, "409 CANCELLED");
    let unknown = bank.find_or_void("unknown").await.unwrap_err();
    assert!(unknown.to_string().contains("unconfirmed"), "{unknown}");
    assert!(matches!(bank.find_or_void("large").await, Err(LookUpError::ResponseNotStored)));

    let about_another_key =
        Router::new().fallback(async || r#"{"key": "x", "state": "cancelled"}"#);
    let not_cancelling = Router::new().fallback_service(layer.key_status());
    for router in [Router::new(), about_another_key, not_cancelling] {
        let answer = look_up(router).await.find_or_void("k").await;
        assert!(matches!(answer, Err(LookUpError::Undecided { .. })), "{answer:?}");
    }
}

#[tokio::test]
async fn a_look_up_gives_none_only_for_a_void_key() {
    assert_is_exact(async |router| LookUp::new::<_, String, _>(router, "/v1/keys/?a=1")).await;
}

#[cfg(feature = "reqwest-0-13")]
#[tokio::test]
async fn a_look_up_through_reqwest_is_the_same() {
    let client = reqwest_middleware::reqwest::Client::builder().no_proxy().build().unwrap();
    assert_is_exact(async |router| {
        let address = crate::support::serve(router).await;
        LookUp::reqwest(client.clone().into(), format!("http://{address}/v1/keys"))
    })
    .await;
}
