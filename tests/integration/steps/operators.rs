//! Operators settle one step, or many records at once.

use std::time::SystemTime;

use tower_idempotency::{
    Doubt, Record, Reply, Resolution,
    operator::{Filter, OperatorError, StepState},
};

use super::*;

/// Reserves, and then charges. The first charge fails after its call, and has no look-up.
async fn stuck() -> (IdempotencyLayer<MemoryStore>, App, Calls) {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |run, steps, calls| {
        once(&steps, &calls, "reserve").await?;
        let charge =
            async |key: &str| calls.make("charge", key).and_then(|n| fail_if(run == 1).map(|()| n));
        Outcome::Ok(steps.once("charge", charge).await?.to_string())
    });
    app.send(keyed("k")).await;
    assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
    (layer, app, calls)
}

async fn record(layer: &IdempotencyLayer<MemoryStore>) -> Record {
    layer.engine().operator().record("acme", "k").await.unwrap().unwrap()
}

#[tokio::test]
async fn a_step_is_settled_with_its_value_or_runs_again() {
    for (resolution, body, made) in [
        (Resolution::Applied(Reply::value(&77).unwrap()), "77", "reserve charge"),
        (Resolution::NotApplied, "3", "reserve charge charge"),
    ] {
        let (layer, app, calls) = stuck().await;
        let before = record(&layer).await;
        let steps: Vec<_> = before.steps().iter().map(|step| (step.name(), step.state())).collect();
        assert_eq!(steps, [("reserve", StepState::Finished), ("charge", StepState::Unconfirmed)]);
        let operator = layer.engine().operator();
        operator.resolve_step("acme", "k", before.version(), "charge", resolution).await.unwrap();
        let after = record(&layer).await;
        assert_eq!((after.state(), after.settled_by()), (State::Interrupted, Some("operator")));
        assert_eq!((app.send(keyed("k")).await.body, calls.names()), (body.into(), made.into()));
    }
}

#[tokio::test]
async fn a_wrong_resolution_of_a_step_changes_nothing() {
    let (layer, ..) = stuck().await;
    let (operator, version) = (layer.engine().operator(), record(&layer).await.version());
    let resolve = async |version, step, resolution| {
        operator.resolve_step("acme", "k", version, step, resolution).await.unwrap_err()
    };
    let (stale, response) = ("0".repeat(16).parse().unwrap(), Reply::http(http::Response::new("")));
    assert!(matches!(
        resolve(stale, "charge", Resolution::NotApplied).await,
        OperatorError::Changed
    ));
    assert!(matches!(
        resolve(version, "mail", Resolution::NotApplied).await,
        OperatorError::NoSuchStep(_)
    ));
    assert!(matches!(
        resolve(version, "reserve", Resolution::NotApplied).await,
        OperatorError::StepApplied(_)
    ));
    assert!(matches!(
        resolve(version, "charge", Resolution::Applied(response)).await,
        OperatorError::WrongReply(_)
    ));
    assert_eq!(record(&layer).await.version(), version);
}

on_every_store! {
    async fn a_filter_settles_the_records_that_match_it_and_no_others(store) {
        let layer = layer(store);
        let app = App::with(&layer, async |_, request: Request| {
            StatusCode::from_bytes(request.headers()["x-status"].as_bytes()).unwrap()
        });
        let fail = async |request: Request, status| app.send(request.with("x-status", status)).await;
        for key in ["a", "b", "c", "d", "e", "spared"] {
            fail(keyed(key), "502").await;
        }
        fail(keyed("timed out"), "504").await;
        fail(keyed("refund").at("/v1/refunds"), "502").await;
        fail(keyed("rival").with(TENANT, "rival"), "502").await;
        fail(keyed("done"), "201").await;

        let (operator, now) = (layer.engine().operator(), SystemTime::now());
        let filter = Filter::new().scope("acme").path("/v1/charges").doubt(Doubt::HandlerFailed).limit(2);
        let settle = async |filter| {
            let resolution = |it: &Record| if it.key() == "spared" { Resolution::StillUnknown } else { Resolution::NotApplied };
            operator.resolve_all(filter, resolution).await.map(|tally| (tally.changed, tally.kept))
        };
        assert_eq!(settle(filter.clone().updated_until(now - secs(3600))).await.unwrap(), (0, 0));
        assert_eq!(settle(filter.clone().recorded_from(now + secs(3600))).await.unwrap(), (0, 0));
        assert!(matches!(settle(Filter::new().state(State::Committed)).await, Err(OperatorError::NotUnconfirmed)));
        assert_eq!(settle(filter.recorded_from(now - secs(3600)).updated_until(now + secs(3600))).await.unwrap(), (5, 0));

        let left = operator.records(Filter::new().state(State::Unconfirmed)).await.unwrap();
        let mut left: Vec<_> = left.records().iter().map(Record::key).collect();
        left.sort_unstable();
        assert_eq!(left, ["refund", "rival", "spared", "timed out"]);
        assert_eq!(App::new(&layer).gist(keyed("e")).await, "201 ran");
    }
}

#[cfg(feature = "admin")]
#[tokio::test]
async fn the_routes_show_steps_without_values_and_settle_them() {
    use serde_json::json;
    let (layer, app, calls) = stuck().await;
    let routes = tower_idempotency::admin::router(layer.engine().operator());
    let shown = send(&routes, post("/record?scope=acme&key=k", "").by("GET")).await.json();
    let charge = &shown["steps"][1];
    assert_eq!((&charge["name"], &charge["state"]), (&json!("charge"), &json!("unconfirmed")));
    assert_eq!(calls.find(charge["key"].as_str().unwrap()), Ok(Some(2)));
    let mut fields: Vec<_> = shown["steps"][0].as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(fields, ["finished_at", "key", "name", "started_at", "state", "topic", "undo"]);

    let not_applied = r#"{"effect":"not_applied"}"#;
    for query in [
        "",
        "updated_until=yesterday",
        "updated_until=2999-01-01T00:00:00Z&scope=",
        "updated_until=2999-01-01T00:00:00Z&doubt=x",
        "updated_until=2999-01-01T00:00:00Z&limit=1",
        "updated_until=2999-01-01T00:00:00Z&cursor=",
    ] {
        assert_eq!(
            send(&routes, post(&format!("/resolve-all?{query}"), not_applied)).await.status,
            400,
            "{query}"
        );
    }
    let body =
        json!({"version": shown["version"], "step": "charge", "effect": "applied", "value": 77});
    let answer = send(&routes, post("/resolve?scope=acme&key=k", body.to_string())).await;
    assert_eq!(answer.json()["state"], "interrupted");
    assert_eq!(app.send(keyed("k")).await.body, "77");
}
