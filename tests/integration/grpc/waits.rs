//! Calls that wait, and that are cancelled.

use axum::Router;
use tower_idempotency::{Attempt, Cancellation, Code, KeepRequests, Reply};

use super::*;

/// Serves a method that waits for its charge's id, with an interim response for the key `interim`.
async fn start_waiting() -> (Layer, Caller) {
    let layer =
        layer().resumable().keep_requests(KeepRequests::new()).always_respond_async("/keys");
    let method = async |axum::Extension(attempt): axum::Extension<Attempt>| {
        let steps = attempt.steps();
        let mut wait = steps.wait::<String>("confirm", attempt.key(), secs(600));
        if attempt.key() == "interim" {
            wait = wait
                .meanwhile(Reply::grpc(ChargeResponse { id: "pending".into() }.encode_to_vec()));
        }
        let body = framed(&ChargeResponse { id: wait.await.unwrap_or_default() });
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body =
            http_body_util::BodyExt::with_trailers(Body::from(body), async { Some(Ok(trailers)) });
        ([("content-type", "application/grpc")], Body::new(body))
    };
    let router = Router::new().fallback(method).layer(layer.clone());
    tokio::spawn(layer.finisher(router.clone(), millis(50)));
    (layer, Caller::new(crate::support::serve(router).await))
}

/// Retries for as long as a stock client would.
async fn result(caller: &Caller, request: impl Fn() -> Request<ChargeRequest>) -> String {
    let is_final = |gist: &String| !gist.starts_with("Unavailable") && !gist.starts_with("pending");
    eventually("the result", async || Some(caller.gist(request()).await).filter(is_final)).await
}

#[tokio::test]
async fn a_waiting_call_gets_a_pushback_or_its_interim_response() {
    let (layer, caller) = start_waiting().await;
    let waiting = caller.charge(charge("k")).await.unwrap_err();
    assert_eq!(failure(&waiting), "Unavailable WAITING");
    assert!(waiting.metadata().contains_key("grpc-retry-pushback-ms"));
    for _ in 0..2 {
        let interim = caller.charge(charge("interim")).await.unwrap();
        assert_eq!(interim.metadata().get("idempotency-state").unwrap(), "waiting");
        assert_eq!(gist(Ok(interim)), "pending ran");
    }
    for key in ["k", "interim"] {
        layer.engine().signal("", "confirm", key, &"ch_1").await.unwrap();
        assert!(result(&caller, || charge(key)).await.starts_with("ch_1"));
    }
}

#[tokio::test]
async fn a_method_cancels_for_its_own_caller_alone() {
    let (layer, caller) = start_waiting().await;
    let by = |token| charge("k").with("authorization", token);
    caller.charge(by("ann")).await.unwrap_err();
    let (keys, ann, bob) = (layer.key_status(), by("ann"), by("bob"));

    let refused = keys.cancel("k", bob.metadata().as_ref(), bob.extensions()).await;
    assert_eq!(refused.unwrap_err().code(), Code::CredentialsChanged);
    let (metadata, extensions) = (ann.metadata().as_ref(), ann.extensions());
    assert_eq!(keys.void("k", metadata, extensions).await.unwrap(), Cancellation::TooLate);
    assert_eq!(keys.void("new", metadata, extensions).await.unwrap(), Cancellation::Cancelled);
    assert_eq!(keys.cancel("k", metadata, extensions).await.unwrap(), Cancellation::Undoing);
    assert_eq!(result(&caller, || by("ann")).await, "FailedPrecondition CANCELLED");
    assert_eq!(caller.gist(charge("new")).await, "FailedPrecondition CANCELLED");
}
