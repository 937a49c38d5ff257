use std::error::Error as _;

use http::Method;
use tower::limit::ConcurrencyLimit;
use tower_idempotency::client::ErrorKind;

use super::*;
use crate::support::PATIENCE;

#[tokio::test(start_paused = true)]
async fn every_attempt_is_the_same_request_with_the_callers_key() {
    for key in ["order-17", r#"" order \"17\"""#, "commande-é"] {
        let script = Script::new(&["reset", "503", "201"]);
        let mut request = charge(&[key.as_bytes()]);
        request.extensions_mut().insert(7_u8);
        let response = script.run(&RetryLayer::new(), request.clone()).await.unwrap();

        assert_eq!(receipt(&response).key(), Some(key));
        assert_eq!((receipt(&response).attempts(), script.requests().len()), (3, 3));
        for sent in script.requests() {
            assert_eq!((sent.method(), sent.uri()), (request.method(), request.uri()));
            assert_eq!((sent.headers(), sent.body()), (request.headers(), request.body()));
            assert_eq!(sent.extensions().get(), Some(&7_u8));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_without_a_key_gets_one_uuid_in_the_chosen_header() {
    let layer = RetryLayer::new().key_header("PayPal-Request-Id");
    let mut keys = Vec::new();
    for _ in 0..2 {
        let script = Script::new(&["reset", "201"]);
        let response = script.run(&layer, charge(&[])).await.unwrap();
        let key = receipt(&response).key().unwrap();
        for sent in script.requests() {
            assert_eq!(sent.headers()["paypal-request-id"], key);
            assert!(!sent.headers().contains_key("idempotency-key"));
        }
        keys.push(uuid::Uuid::parse_str(key).unwrap());
    }
    assert_ne!(keys[0], keys[1]);
}

#[tokio::test]
async fn an_invalid_key_is_refused_before_anything_is_sent() {
    let cases: [(&[&[u8]], &str); 8] = [
        (&[b""], "is empty"),
        (&[b"  "], "is empty"),
        (&[b"\" \""], "is blank"),
        (&[&[b'a'; 256]], "longer than 255"),
        (&[b"a\tb"], "control character"),
        (&[b"\xff"], "not valid UTF-8"),
        (&[b"\"a"], "starts with a quote"),
        (&[b"a", b"b"], "different values"),
    ];
    let script = Script::new(&["201"]);
    for (keys, cause) in cases {
        let error = script.run(&RetryLayer::new(), charge(keys)).await.unwrap_err();
        assert_eq!((error.kind(), error.attempts()), (ErrorKind::KeyInvalid, 0));
        assert!(error.source().unwrap().to_string().contains(cause), "{error:?}");
    }
    assert!(script.requests().is_empty());
    script.run(&RetryLayer::new(), charge(&[b"a", b"\"a\""])).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_required_key_is_asked_of_every_method_but_the_safe_ones() {
    let send = async |method: Method| {
        let (script, mut request) = (Script::new(&["503", "200"]), charge(&[]));
        *request.method_mut() = method;
        (script.run(&RetryLayer::new().require_key(), request).await, script.requests())
    };
    for method in [Method::POST, Method::PATCH, Method::PUT, Method::DELETE] {
        let (result, sent) = send(method).await;
        assert_eq!((result.unwrap_err().kind(), sent.len()), (ErrorKind::KeyMissing, 0));
    }
    let (result, sent) = send(Method::GET).await;
    assert_eq!((receipt(&result.unwrap()).key(), sent.len()), (None, 2));
    assert!(!sent[1].headers().contains_key("idempotency-key"));
}

#[tokio::test(start_paused = true)]
async fn a_final_error_has_the_generated_key_and_the_cause() {
    for (answers, kind, attempts, cause) in [
        (["503", "reset"], ErrorKind::Failed, 5, "reset"),
        (["503", "closed"], ErrorKind::NotReady, 1, "closed"),
    ] {
        let script = Script::new(&answers);
        let error = script.run(&RetryLayer::new(), charge(&[])).await.unwrap_err();
        assert_eq!((error.kind(), error.attempts()), (kind, attempts));
        assert_eq!(error.source().unwrap().to_string(), cause);
        assert_eq!(script.requests()[0].headers()["idempotency-key"], error.key().unwrap());
        assert!(error.to_string().ends_with(error.key().unwrap()));
    }
    let error = Script::new(&["closed"]).run(&RetryLayer::new(), charge(&[])).await.unwrap_err();
    assert_eq!(error.to_string(), "the inner service failed to become ready; nothing was sent");
}

#[tokio::test]
async fn the_key_can_be_read_from_a_future_that_will_be_dropped() {
    let script = Script::new(&["reset"]);
    let mut client = RetryLayer::new().layer(script.clone());
    let future = client.ready().await.unwrap().call(charge(&[]));
    assert_eq!(script.requests()[0].headers()["idempotency-key"], future.key().unwrap());
}

#[tokio::test(start_paused = true)]
async fn neither_a_refusal_nor_a_retry_keeps_the_inner_services_permit() {
    let limited = ConcurrencyLimit::new(Script::new(&["reset", "503", "201"]), 1);
    let mut client = RetryLayer::new().layer(limited);
    client.ready().await.unwrap().call(charge(&[b""])).await.unwrap_err();
    let retried = tokio::time::timeout(PATIENCE, client.clone().oneshot(charge(&[]))).await;
    assert_eq!(retried.unwrap().unwrap().status(), 201);
}
