//! The decision core, through its JSON contract.

use serde_json::{Value, json};
use tower_idempotency::{MemoryStore, decision::decide_json};

use crate::support::*;

fn decide(evidence: &Value) -> Value {
    serde_json::from_str(&decide_json(&evidence.to_string()).unwrap()).unwrap()
}

#[test]
fn every_case_of_the_matrix_gets_its_decision() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("data/decisions.json")).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let mut decision = decide(&case["evidence"]);
        let members = decision.as_object_mut().unwrap();
        assert_eq!(members.remove("contractVersion"), Some(json!(1)));
        assert_eq!(
            members.remove("requestHash").unwrap().is_null(),
            case["evidence"]["key"].is_null()
        );
        assert_eq!(decision, case["decision"], "{}", case["name"]);
    }
}

#[tokio::test]
async fn the_core_hashes_a_request_as_the_layer_does() {
    let layer = layer(MemoryStore::new());
    for (key, body) in [("object", json!({"b": 1, "a": [2]})), ("null", json!(null))] {
        App::new(&layer).send(keyed(key).at("/pay?x=1").carrying(body.to_string())).await;
        let recorded =
            layer.engine().operator().record("acme", key).await.unwrap().unwrap().fingerprint();
        for endpoint in ["POST /pay?x=1", " post  /pay?x=1 ", "/pay?x=1"] {
            let decision = decide(
                &json!({"contractVersion": 1, "key": "k", "endpoint": endpoint, "body": body}),
            );
            assert_eq!(decision["requestHash"], recorded.to_string());
        }
    }
}

#[test]
fn numbers_in_evidence_are_exact() {
    let evidence = r#"{"contractVersion": 1, "key": "k", "endpoint": "POST /", "body": 9007199254740992,
        "record": {"state": "committed", "endpoint": "POST /", "body": 9007199254740993}}"#;
    assert!(decide_json(&format!("\u{feff}{evidence}")).unwrap().contains("reject_conflict"));
}

#[test]
fn evidence_that_is_not_of_this_contract_is_an_error_that_names_the_cause() {
    let hash = "a".repeat(64);
    for (change, cause) in [
        (json!({"contractVersion": 3, "novel": true}), "contractVersion is 3"),
        (json!({"contractVersion": "1"}), "contractVersion is \"1\""),
        (json!({"key": " "}), "key is blank"),
        (json!({"requestHash": "abc"}), "64"),
        (json!({"requestHash": null}), "either endpoint with body, or requestHash"),
        (json!({"requestHash": null, "endpoint": "POST /"}), "either"),
        (json!({"endpoint": "POST /", "body": 1}), "either"),
        (json!({"recrod": {}}), "recrod"),
        (json!({"record": {"state": "done", "requestHash": hash}}), "done"),
        (json!({"record": {"state": "in_flight", "requestHash": hash}}), "leaseLeftMs"),
        (
            json!({"record": {"state": "failed", "requestHash": hash, "failures": 1}}),
            "sinceFailureMs",
        ),
    ] {
        let mut evidence = json!({"contractVersion": 1, "key": "k", "requestHash": hash});
        evidence.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let error = decide_json(&evidence.to_string()).unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    assert!(decide_json("{}").unwrap_err().to_string().contains("contractVersion"));
}

#[test]
fn waiting_and_cancelled_records_are_known_from_version_2() {
    let (hash, other) = ("a".repeat(64), "b".repeat(64));
    let waiting = |hash| json!({"state": "waiting", "requestHash": hash, "retryAfterMs": 1500});
    for (record, expected) in [
        (waiting(&hash), json!(["brake", "waiting", 1500])),
        (waiting(&other), json!(["reject_conflict", "key_reused", null])),
        (json!({"state": "cancelled"}), json!(["reject_conflict", "cancelled", null])),
    ] {
        let mut evidence =
            json!({"contractVersion": 2, "key": "k", "requestHash": hash, "record": record});
        let decision = decide(&evidence);
        assert_eq!(json!(["verdict", "reason", "retryAfterMs"].map(|it| &decision[it])), expected);
        evidence["contractVersion"] = json!(1);
        assert!(
            decide_json(&evidence.to_string())
                .unwrap_err()
                .to_string()
                .contains("contractVersion 2")
        );
    }
}
