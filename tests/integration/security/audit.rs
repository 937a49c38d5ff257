//! Who changed a record, and why.

use http::StatusCode;
use tower_idempotency::{Reply, Resolution};

use super::*;
use crate::operators::populate;

const TARGET: &str = "tower_idempotency::audit";

#[tokio::test]
async fn each_change_by_an_operator_is_one_event_with_its_actor_and_reason() {
    let layer = layer(MemoryStore::new());
    let (_live, logs) = (populate(&layer, "acme").await, Logs::capture());
    let operator = layer.engine().operator().acting_as("on\ncall").because("ticket \"7\"");
    let version = async |key| record(&layer, key).await.version();

    operator
        .resolve("acme", "unconfirmed", version("unconfirmed").await, Resolution::NotApplied)
        .await
        .unwrap();
    assert_eq!(record(&layer, "unconfirmed").await.settled_by(), Some("operator:on\ncall"));
    assert_eq!(record(&layer, "committed").await.settled_by(), None);
    operator.redact("acme", "committed").await.unwrap();
    operator.forget("acme", "failed", version("failed").await).await.unwrap();
    operator.erase_scope("acme").await.unwrap();
    operator.purge().await.unwrap();

    let who = r#"actor="operator:on\ncall" reason="ticket \"7\"""#;
    for what in [
        [r#"action="not_applied""#, r#"scope="acme" key="unconfirmed" result="written""#],
        [r#"action="redact""#, r#"scope="acme" key="committed" result="written""#],
        [r#"action="forget""#, r#"scope="acme" key="failed" result="written""#],
        [r#"action="erase_scope""#, r#"scope="acme" result="written""#],
        [r#"action="purge""#, r#"result="unchanged""#],
    ] {
        assert_eq!(logs.lines_with(&[TARGET, who, what[0], what[1]]).len(), 1, "{what:?}");
    }
    assert_eq!(logs.lines_with(&[TARGET]).len(), 5);
}

#[tokio::test]
async fn a_change_that_the_store_did_not_confirm_is_in_the_trail() {
    let link = Faulty::new(MemoryStore::new());
    let (layer, logs) = (layer(link.clone()), Logs::capture());
    App::new(&layer).send(keyed("k")).await;
    link.next(Call::Settle, Fault::LoseReply);
    layer.engine().operator().redact("acme", "k").await.unwrap_err();
    assert_eq!(
        logs.lines_with(&[TARGET, r#"actor="operator""#, r#"result="unconfirmed""#]).len(),
        1
    );
}

#[tokio::test]
async fn each_answer_of_a_reconciler_is_an_event() {
    let logs = Logs::capture();
    let layer = layer(MemoryStore::new()).reconciler(
        "bank",
        secs(0),
        for_everything(async |record: Record| match record.key() {
            "applied" => Ok(Resolution::Applied(Reply::http(http::Response::new("")))),
            "not_applied" => Ok(Resolution::NotApplied),
            "still_unknown" => Ok(Resolution::StillUnknown),
            _ => Err("the bank is down".into()),
        }),
    );
    for (answer, result, settled_by) in [
        ("applied", "written", Some("reconciler:bank")),
        ("not_applied", "written", Some("reconciler:bank")),
        ("still_unknown", "unchanged", None),
        ("error", "unchanged", None),
    ] {
        App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY).send(keyed(answer)).await;
        App::new(&layer).send(keyed(answer)).await;
        let event = format!(r#"action="{answer}" actor="reconciler:bank" reason="handler_failed""#);
        assert_eq!(logs.lines_with(&[TARGET, &event, result]).len(), 1, "{answer}");
        assert_eq!(record(&layer, answer).await.settled_by(), settled_by);
    }
}

#[tokio::test]
async fn a_record_keeps_the_id_of_its_first_request() {
    let layer = layer(MemoryStore::new()).request_id_header("X-Request-Id");
    let app =
        App::with(&layer, async |_, _| (axum::Extension(tower_idempotency::Effect::None), ""));
    for id in ["first", "second"] {
        assert_eq!(app.gist(keyed("k").with("x-request-id", id)).await, "200 ran");
    }
    assert_eq!(record(&layer, "k").await.request_id(), Some("first"));
    app.send(keyed("long").with("x-request-id", [0xff; 9000])).await;
    assert_eq!(record(&layer, "long").await.request_id().unwrap().chars().count(), 255);
    app.send(keyed("none")).await;
    assert_eq!(record(&layer, "none").await.request_id(), None);
}

#[cfg(feature = "admin")]
#[tokio::test]
async fn the_routes_name_the_authenticated_actor_and_can_be_read_only() {
    use tower_idempotency::admin::{Actor, read_only_router, router};
    let layer = layer(MemoryStore::new());
    let (_live, logs) = (populate(&layer, "acme").await, Logs::capture());
    let call = |method: &str, uri: &str| post(uri, r#"{"effect":"not_applied"}"#).by(method);
    let changes = [
        ("POST", "/redact?scope=acme&key=committed&reason=on+request"),
        ("POST", "/resolve-all?updated_until=2999-01-01T00:00:00Z&reason=on+request"),
        ("DELETE", "/records?scope=acme&reason=on+request"),
        ("POST", "/purge?reason=on+request"),
    ];

    let reading = read_only_router(layer.engine().operator());
    assert_eq!(send(&reading, call("GET", "/record?scope=acme&key=committed")).await.status, 200);
    assert_eq!(
        send(&reading, call("GET", "/records")).await.json()["items"].as_array().unwrap().len(),
        4
    );
    let others = [("POST", "/resolve?key=k"), ("DELETE", "/record?key=k"), ("POST", "/reseal")];
    for (method, uri) in changes.into_iter().chain(others) {
        assert!(matches!(send(&reading, call(method, uri)).await.status, 404 | 405), "{uri}");
    }

    let routes = router(layer.engine().operator()).layer(axum::Extension(Actor::new("on-call")));
    for uri in ["/redact", "/redact?scope=", "/redact?scope=acme&key=", "/redact?scope=acme&kye=k"]
    {
        assert_eq!(send(&routes, call("POST", uri)).await.status, 400, "{uri}");
    }
    assert_eq!(logs.lines_with(&[TARGET]), [""; 0]);
    for (method, uri) in changes {
        assert_eq!(send(&routes, call(method, uri)).await.status, 200, "{uri}");
    }
    assert_eq!(
        logs.lines_with(&[TARGET, r#"actor="operator:on-call" reason="on request""#]).len(),
        4
    );
}
