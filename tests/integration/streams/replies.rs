//! A handler says what its retries get in place of its response.

use axum::{Extension, response::IntoResponse};
use http::StatusCode;
use serde_json::json;
use tower_idempotency::{Effect, Reply};

use super::*;

const SECRET: &str = "shown only once";

fn without_the_secret() -> Reply {
    Reply::json(StatusCode::CREATED, &json!({"id": "tok_1"})).unwrap().resource_id("tok_1")
}

fn see_other() -> Extension<Reply> {
    let response = http::Response::builder().status(303).header("location", "/exports/1");
    Extension(Reply::http(response.body("").unwrap()))
}

on_every_store! {
    async fn a_secret_reaches_only_the_first_caller(store) {
        let layer = layer(store).store_timeout(PATIENCE);
        let response = (Extension(without_the_secret()), [("x-secret", SECRET)], SECRET);
        let app = answering(&layer, response.into_response());
        assert_eq!(app.send(keyed("k")).await.body, SECRET);
        let retry = app.send(keyed("k")).await;
        assert_eq!((&*retry.gist(), retry.json()), ("201 replay", json!({"id": "tok_1"})));
        assert_eq!(retry.header("x-secret"), None);
        let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
        assert_eq!(record.resource_id(), Some("tok_1"));
    }
}

#[tokio::test]
async fn a_layer_further_out_does_not_store_the_secret_either() {
    let response = (Extension(without_the_secret()), SECRET).into_response();
    let app = answering(&layer(MemoryStore::new()), response);
    let outer = app.router.layer(layer(MemoryStore::new()));
    assert_eq!(send(&outer, keyed("k")).await.body, SECRET);
    assert_eq!(send(&outer, keyed("k")).await.json(), json!({"id": "tok_1"}));
}

#[tokio::test]
async fn a_reply_that_cannot_be_stored_never_gives_way_to_the_secret() {
    for reply in [Reply::grpc("of another protocol"), Reply::http(Response::new(vec![0; 101]))] {
        let layer = layer(MemoryStore::new()).max_response_size(100);
        let app = answering(&layer, (Extension(reply), SECRET).into_response());
        assert_eq!(app.send(keyed("k")).await.body, SECRET);
        assert_eq!(app.gist(keyed("k")).await, "500 RESPONSE_NOT_STORED");
    }
}

#[tokio::test]
async fn a_reply_commits_nothing_by_itself() {
    let app = App::with(&layer(MemoryStore::new()), async |run, _| {
        let status = [StatusCode::BAD_REQUEST, StatusCode::BAD_GATEWAY][run - 1];
        (status, see_other(), ())
    });
    for gist in ["400 ran", "502 ran", "500 RECONCILE_REQUIRED"] {
        assert_eq!(app.gist(keyed("k")).await, gist);
    }
}

#[tokio::test(start_paused = true)]
async fn the_retry_of_a_large_export_is_sent_to_it_once_it_is_known_to_be_made() {
    for (ending, stated, retry) in [
        ("read", None, "303 replay"),
        ("dropped", None, "303 replay"),
        ("broken", None, "500 RECONCILE_REQUIRED"),
        ("broken", Some(Extension(Effect::Committed)), "303 replay"),
    ] {
        let (layer, (body, feed)) = (layer(MemoryStore::new()).max_response_size(40), fed_body());
        let app = answering(&layer, (see_other(), stated, body).into_response());
        let row = "a row that is longer than the limit of forty bytes\n";
        feed.send(Ok(row)).unwrap();
        let body = Some(open(&app).await).filter(|_| ending != "dropped");
        tokio::time::sleep(secs(1)).await;
        assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        feed.send(if ending == "broken" { Err("the source failed") } else { Ok(row) }).unwrap();
        drop(feed);
        if let Some(body) = body {
            let read = body.collect().await.ok().map(|all| all.to_bytes());
            assert_eq!(read, (ending == "read").then(|| row.repeat(2).into()));
        }
        layer.drain().await;
        let answer = app.send(keyed("k")).await;
        assert_eq!(answer.gist(), retry, "{ending}");
        assert_eq!(answer.header("location"), answer.is_replay().then_some("/exports/1"));
    }
}
