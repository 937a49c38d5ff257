//! What someone with a copy of a store's files can read.

use std::{fs, path::Path};

use http::StatusCode;
use tower_idempotency::KeepRequests;

use super::*;

/// Each marks one thing that a record holds.
const PARTS: [&str; 8] =
    ["body", "path", "note", "step-name", "step-value", "resource", "header", "response"];

/// Leaves an interrupted order and a finished one. Their plaintext is `marker`, a dash and a part.
async fn traffic<S: Store>(layer: IdempotencyLayer<S>, marker: &'static str) {
    let text = move |part: &str| format!("{marker}-{part}");
    let layer = layer.store_timeout(PATIENCE).resumable().keep_requests(KeepRequests::new());
    let app = App::with(&layer, move |run, request| async move {
        let attempt = attempt_of(&request);
        attempt.set_resource_id(text("resource"));
        attempt.save_note(text("note")).await.unwrap();
        let step = async |_: &str| Ok::<_, StatusCode>(text("step-value"));
        attempt.steps().once(text("step-name"), step).await?;
        if run < 3 {
            return Err(StatusCode::BAD_GATEWAY);
        }
        Ok(([("x-receipt", text("header"))], text("response")))
    });
    for (key, gist) in
        [("stuck", "502 ran"), ("done", "502 ran"), ("done", "200 ran"), ("done", "200 replay")]
    {
        let request = keyed(&text(key).replace('-', " ")).at(&format!("/{}", text("path")));
        assert_eq!(app.gist(request.carrying(json!(text("body")).to_string())).await, gist);
    }
}

/// The same traffic without a key shows that the dump would reveal each part.
async fn check<S: Store + Clone>(store: S, dump: impl AsyncFn() -> Vec<u8>) {
    traffic(layer(store.clone()).seal(ring(&[1])), "sealed").await;
    traffic(layer(store.clone()).keyed_fingerprints(ring(&[2])), "keyed").await;
    traffic(layer(store.clone()), "clear").await;
    let dump = dump().await;
    for part in PARTS {
        let found = ["clear", "sealed", "keyed"].map(|it| holds(&dump, format!("{it}-{part}")));
        assert_eq!(found, [true, false, false], "{part}");
    }
}

/// All the files under `path`, end to end, with their logs and their dead rows.
#[allow(dead_code, reason = "only the durable stores have files")]
fn files(path: &Path) -> Vec<u8> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.map(|entry| files(&entry.unwrap().path())).collect::<Vec<_>>().concat()
        }
        Err(_) => fs::read(path).unwrap_or_default(),
    }
}

#[tokio::test]
async fn memory() {
    let store = MemoryStore::new();
    let query = tower_idempotency::store::Query::new("", None, 100.try_into().unwrap()).unwrap();
    check(store.clone(), async || {
        let page = store.list(&query).await.unwrap();
        page.entries().iter().flat_map(|(_, entry)| entry.bytes().to_vec()).collect()
    })
    .await;
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn sqlite() {
    let directory = tempfile::tempdir().unwrap();
    let store = tower_idempotency::SqliteStore::open(directory.path().join("db")).await.unwrap();
    check(store, async || files(directory.path())).await;
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis() {
    use crate::servers::{RedisServer, redis_store_at};
    let server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    check(redis_store_at(&server.url()).await, async || files(server.directory())).await;
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn postgres() {
    use crate::servers::{PostgresServer, postgres_store_at};
    let server = PostgresServer::start(&[]);
    let store = postgres_store_at(&server.url()).await;
    check(store.clone(), async || {
        sqlx::raw_sql("CHECKPOINT").execute(store.pool()).await.unwrap();
        files(server.directory())
    })
    .await;
}
