//! Records from the system that the layer replaces.

use axum::extract::Request;
use bytes::Bytes;
use http::StatusCode;
use serde_json::json;
use tower_idempotency::{Code, KeySource, MemoryStore, Reply, Scope, job::Job};

use crate::{operators::populate, support::*};

fn earlier(request: Request, body: Option<&'static str>) -> http::Request<Option<Bytes>> {
    request.map(|_| body.map(Bytes::from))
}

fn reply() -> Reply {
    Reply::json(StatusCode::CREATED, &json!({"id": "ch_old"})).unwrap().resource_id("ch_old")
}

on_every_store! {
    async fn a_retry_across_the_cut_over_is_replayed(store) {
        let layer = layer(store);
        let app = App::new(&layer);
        assert!(layer.import(earlier(keyed("whole"), Some(r#"{"currency":"eur","amount":1e2}"#)), reply()).await.unwrap());
        assert!(layer.import(earlier(keyed("bodiless"), None), reply()).await.unwrap());
        for key in ["whole", "bodiless"] {
            let retry = app.send(keyed(key)).await;
            assert_eq!((retry.gist().as_str(), retry.json()), ("201 replay", json!({"id": "ch_old"})));
            assert_eq!(app.gist(keyed(key).at("/charges")).await, "409 KEY_REUSED");
            let record = layer.engine().operator().record("acme", key).await.unwrap().unwrap();
            assert_eq!((record.settled_by(), record.resource_id()), (Some("import"), Some("ch_old")));
        }
        assert_eq!(app.gist(keyed("whole").carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!(app.gist(keyed("bodiless").carrying("{}")).await, "201 replay");
        assert_eq!(app.runs(), 0);
    }

    async fn an_import_replaces_no_record(store) {
        let layer = layer(store);
        let _live = populate(&layer, "acme").await;
        for key in ["in_flight", "committed", "unconfirmed", "failed", "refused"] {
            let is_imported = layer.import(earlier(keyed(key), None), reply()).await.unwrap();
            assert_eq!(is_imported, key == "refused", "{key}");
        }
        assert_eq!(App::new(&layer).send(keyed("committed")).await.body, "a stored body");
    }
}

#[tokio::test]
async fn an_import_is_keyed_scoped_and_bound_as_a_request_is() {
    let layer = layer(MemoryStore::new())
        .key_source(KeySource::json_pointer("/id").unwrap())
        .bind_caller(Scope::header("x-user"));
    let (body, by) = (r#"{"id":"k"}"#, |user| post("/hook", r#"{"id":"k"}"#).with("x-user", user));
    for (request, reply, code) in [
        (earlier(by("ann"), None), reply(), Code::KeyMissing),
        (earlier(by("ann").without(TENANT), Some(body)), reply(), Code::ScopeInvalid),
        (earlier(by(""), Some(body)), reply(), Code::ScopeInvalid),
        (earlier(by("ann"), Some(body)), Reply::value(&1).unwrap(), Code::Misconfigured),
    ] {
        assert_eq!(layer.import(request, reply).await.unwrap_err().code(), code);
    }
    assert!(layer.import(earlier(by("ann"), Some(body)), reply()).await.unwrap());
    let app = App::new(&layer);
    assert_eq!(
        [app.gist(by("ann")).await, app.gist(by("bob")).await],
        ["201 replay", "409 KEY_REUSED"]
    );
}

#[tokio::test]
async fn an_imported_job_does_not_run() {
    let layer = layer(MemoryStore::new());
    let (engine, job) = (layer.engine(), Job::json("acme", "k", "[1]").name("send"));
    assert!(engine.import(job.clone(), Reply::value(&7).unwrap()).await.unwrap());
    assert!(!engine.import(job.clone(), Reply::value(&8).unwrap()).await.unwrap());
    assert_eq!(engine.run(job, async |_| Ok::<_, ()>(9)).await.unwrap().into_value(), 7);
}
