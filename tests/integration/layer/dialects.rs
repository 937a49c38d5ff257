//! How rejections look.

use http::StatusCode;
use serde_json::json;
use tower::ServiceExt;
use tower_idempotency::{Code, Dialect, IdempotencyLayer, MemoryStore, Rejection};

use crate::support::*;

type Layer = IdempotencyLayer<Faulty>;

/// A reused key, a key in flight, an unknown outcome, an invalid key and a store that is down.
async fn rejections(configure: impl FnOnce(Layer) -> Layer) -> [Answer; 5] {
    let layer = configure(layer(Faulty::new(MemoryStore::new())));
    let (app, gate) = App::gated(&layer);
    let _first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY).send(keyed("unknown")).await;
    [
        app.send(keyed("k").carrying("other")).await,
        app.send(keyed("k")).await,
        app.send(keyed("unknown")).await,
        app.send(keyed("")).await,
        {
            layer.store().always(Fault::Refuse);
            app.send(keyed("new")).await
        },
    ]
}

const CODES: [&str; 5] =
    ["KEY_REUSED", "IN_FLIGHT", "RECONCILE_REQUIRED", "KEY_INVALID", "STORE_UNAVAILABLE"];

#[tokio::test]
async fn each_dialect_has_its_statuses_and_all_have_the_same_headers() {
    for (dialect, statuses) in [
        (Dialect::Default, [409, 429, 500, 400, 503]),
        (Dialect::Ietf, [422, 409, 500, 400, 503]),
        (Dialect::Stripe, [400, 409, 500, 400, 503]),
        (Dialect::AgenticCommerce, [422, 409, 500, 400, 503]),
    ] {
        let answers = rejections(|layer| layer.dialect(dialect)).await;
        assert_eq!(answers.each_ref().map(|answer| answer.status), statuses);
        assert_eq!(answers.each_ref().map(Answer::code), CODES.map(Some));
        let header = |name| answers.each_ref().map(|answer| answer.header(name));
        assert_eq!(header("retry-after"), [None, Some("1"), None, None, Some("1")]);
        assert_eq!(
            header("idempotency-key"),
            [Some("k"), Some("k"), Some("unknown"), None, Some("new")]
        );
    }
}

#[tokio::test]
async fn the_default_dialect_has_a_code_a_message_and_details() {
    for (answer, code) in rejections(|layer| layer).await.iter().zip(CODES) {
        assert_eq!(answer.header("content-type"), Some("application/json"));
        assert_eq!(answer.header("stripe-should-retry"), None);
        let error = &answer.json()["error"];
        assert_eq!(error["code"], format!("IDEMPOTENCY_{code}"));
        assert!(error["message"].is_string() && error["details"].is_object());
    }
}

#[tokio::test]
async fn the_ietf_dialect_is_a_problem_document() {
    let [reused, ..] = rejections(|layer| layer.dialect(Dialect::Ietf)).await;
    assert_eq!(reused.header("content-type"), Some("application/problem+json"));
    let problem = reused.json();
    assert_eq!(
        (&problem["status"], &problem["code"]),
        (&json!(422), &json!("IDEMPOTENCY_KEY_REUSED"))
    );
    for member in ["type", "title", "detail", "recorded_request_fingerprint"] {
        assert!(problem[member].as_str().is_some_and(|text| !text.is_empty()), "{member}");
    }
}

#[tokio::test]
async fn the_stripe_dialect_tells_its_sdks_what_to_do() {
    let answers = rejections(|layer| layer.dialect(Dialect::Stripe)).await;
    for name in ["stripe-should-retry", "x-should-retry"] {
        let should_retry = answers.each_ref().map(|answer| answer.header(name).unwrap());
        assert_eq!(should_retry, ["false", "true", "false", "false", "true"]);
    }
    let errors = answers.map(|answer| answer.json()["error"].take());
    assert_eq!(errors[0]["type"], "idempotency_error");
    assert_eq!(errors[1]["code"], "idempotency_key_in_use");
    assert_eq!(
        (&errors[2]["type"], &errors[3]["type"]),
        (&json!("api_error"), &json!("invalid_request_error"))
    );
}

#[tokio::test]
async fn an_application_changes_one_status_or_renders_its_own_way() {
    let [reused, in_flight, ..] = rejections(|layer| {
        layer.status(Code::InFlight, StatusCode::SERVICE_UNAVAILABLE).rewrite_rejection(
            |rejection, response| {
                if rejection.code() == Code::KeyReused {
                    *response = http::Response::new(
                        rejection.details()["fingerprint_covers"].to_string().into(),
                    );
                    *response.status_mut() = StatusCode::IM_A_TEAPOT;
                }
            },
        )
    })
    .await;
    assert_eq!((reused.gist().as_str(), &reused.body[..]), ("418 KEY_REUSED", &b"[\"\"]"[..]));
    assert_eq!(in_flight.gist(), "503 IN_FLIGHT");
}

#[tokio::test]
async fn outer_layers_find_the_rejection_in_the_response() {
    let response = App::new(&layer(MemoryStore::new())).router.oneshot(keyed("")).await.unwrap();
    assert_eq!(response.extensions().get::<Rejection>().unwrap().code(), Code::KeyInvalid);
}
