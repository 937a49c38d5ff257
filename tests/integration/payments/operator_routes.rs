//! The operator routes for waits and cancels.

use serde_json::{Value, json};
use tower_idempotency::admin;

use super::*;

async fn call(shop: &Shop<MemoryStore>, method: &str, path: &str) -> (u16, Value) {
    let routes: Router = admin::router(shop.layer.engine().operator());
    let answer = send(&routes, post(path, "").by(method)).await;
    (answer.status, answer.json())
}

async fn keys(shop: &Shop<MemoryStore>, state: &str) -> Vec<String> {
    let (_, page) = call(shop, "GET", &format!("/records?state={state}")).await;
    let items = page["items"].as_array().unwrap().iter();
    let mut keys: Vec<_> = items.map(|it| it["key"].as_str().unwrap().to_owned()).collect();
    keys.sort();
    keys
}

#[tokio::test(start_paused = true)]
async fn an_operator_cancels_one_operation_or_many() {
    let shop = shop();
    shop.signal(true).await;
    for key in ["a", "b", "c", "k"] {
        send(&shop.router, keyed(key)).await;
    }
    assert_eq!(keys(&shop, "waiting").await, ["a", "b", "c"]);
    for (query, status) in [("k", 409), ("none", 404), ("a&version=x", 400), ("a", 202)] {
        let answer = call(&shop, "POST", &format!("/cancel?scope=acme&key={query}")).await;
        assert_eq!(answer.0, status, "{query}: {answer:?}");
    }
    sleep(secs(1)).await;
    assert_eq!(call(&shop, "POST", "/cancel?scope=acme&key=a").await.1["state"], "cancelled");

    assert_eq!(call(&shop, "POST", "/cancel-all?state=waiting").await.0, 400);
    let all =
        call(&shop, "POST", "/cancel-all?state=waiting&updated_until=9999-01-01T00:00:00Z").await;
    assert_eq!(all, (200, json!({"changed": 2, "kept": 0})));
    sleep(secs(1)).await;
    assert_eq!(keys(&shop, "cancelled").await, ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_late_signal_is_listed_until_the_version_that_was_seen_is_dismissed() {
    let shop = shop();
    shop.pay().await;
    shop.cancel().await;
    shop.until(State::Cancelled).await;
    let listed = async || call(&shop, "GET", "/late-signals").await.1["items"][0].clone();
    let dismiss = async |signal: &Value| {
        let version = signal["version"].as_str().unwrap();
        call(&shop, "DELETE", &format!("/late-signal?scope=acme&key=k&version={version}")).await.0
    };
    shop.signal(true).await;
    let first = listed().await;
    assert_eq!(
        ["scope", "key", "wait", "topic"].map(|name| &first[name]),
        ["acme", "k", "confirm", "k"]
    );
    shop.signal(false).await;
    let second = listed().await;
    assert_eq!(
        [dismiss(&first).await, dismiss(&second).await, dismiss(&second).await],
        [409, 200, 404]
    );
    assert!(listed().await.is_null());
}
