//! Keys that are bound to one caller within a scope.

use axum::Extension;
use http::StatusCode;
use tower_idempotency::{Effect, KeepRequests};

use super::*;

on_every_store! {
    async fn a_colleague_gets_a_conflict_that_tells_nothing(store) {
        let layer = layer(store);
        let app = App::with(&bound(layer.clone()), async |run, request| {
            attempt_of(&request).set_resource_id("ch_1");
            created(run)
        });
        assert_eq!(app.gist(by("ann", "k")).await, "201 ran");
        let same = app.send(by("bob", "k")).await;
        assert_eq!((same.gist().as_str(), details(&same)), ("409 KEY_REUSED", json!({"differs_in": ["content"]})));
        // A right guess at the content is answered as a wrong one is.
        assert_eq!(app.send(by("bob", "k").carrying("{}")).await.body, same.body);
        assert_eq!(App::new(&layer).send(by("bob", "k").at("/v1/notes")).await.gist(), "500 CREDENTIALS_CHANGED");

        assert_eq!(app.gist(by(" ann ", "k")).await, "201 replay");
        assert_eq!(details(&app.send(by("ann", "k").carrying("{}")).await)["existing_resource_id"], "ch_1");
        assert_eq!(app.runs(), 1);
    }
}

#[tokio::test]
async fn a_request_without_a_caller_is_refused_and_claims_nothing() {
    let app = App::new(&bound(layer(MemoryStore::new())));
    for request in [keyed("k"), by("", "k"), by("ann", "k").and("x-user", "bob")] {
        let answer = app.send(request).await;
        assert_eq!(answer.gist(), "400 SCOPE_INVALID");
        assert!(answer.message().contains("the caller is") && answer.message().contains("x-user"));
    }
    assert_eq!(app.gist(by("bob", "k")).await, "201 ran");
}

#[tokio::test]
async fn binding_can_be_turned_on_and_an_older_record_is_bound_when_it_next_runs() {
    let layer = layer(MemoryStore::new());
    App::new(&layer).send(keyed("done")).await;
    App::with(&layer, async |_, _| (Extension(Effect::None), "")).send(keyed("failed")).await;
    let app = App::new(&bound(layer));
    assert_eq!(app.gist(by("ann", "done")).await, "201 replay");
    assert_eq!(app.gist(by("ann", "failed")).await, "201 ran");
    assert_eq!(app.gist(by("bob", "failed")).await, "409 KEY_REUSED");
}

#[tokio::test(start_paused = true)]
async fn a_colleague_cannot_resume_an_operation_and_the_finisher_can() {
    let layer = bound(layer(MemoryStore::new())).resumable().keep_requests(KeepRequests::new());
    let app = App::with(&layer, async |run, request| {
        attempt_of(&request).steps().once("charge", async |_| Ok::<_, ()>(())).await.unwrap();
        if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::CREATED }
    });
    let nested = app.router.clone().layer(layer.clone());
    assert_eq!(send(&nested, by("ann", "k")).await.gist(), "502 ran");
    assert_eq!(app.gist(by("bob", "k")).await, "409 KEY_REUSED");
    tokio::spawn(layer.finisher(nested, secs(1)));
    tokio::time::sleep(secs(10)).await;
    assert_eq!(app.gist(by("ann", "k")).await, "201 replay");
    assert_eq!(app.gist(by("bob", "k")).await, "409 KEY_REUSED");
}

#[tokio::test]
async fn a_layer_further_out_must_bind_the_same_callers() {
    let plain = layer(MemoryStore::new());
    let by_team = plain.clone().bind_caller(Scope::header("x-team"));
    for (outer, inner) in
        [(&plain, plain.clone()), (&plain, layer(MemoryStore::new())), (&by_team, plain.clone())]
    {
        let app = App::new(&bound(inner));
        let answer =
            send(&app.router.clone().layer(outer.clone()), by("ann", "k").with("x-team", "a"))
                .await;
        assert_eq!((answer.gist().as_str(), app.runs()), ("500 MISCONFIGURED", 0));
    }
}
