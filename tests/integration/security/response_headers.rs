//! A response's credentials go to its first caller alone.

use axum::response::IntoResponse;
use http::HeaderValue;
use tower_idempotency::{MemoryStore, Store, store::RecordId};

use crate::support::*;

const CREDENTIALS: [&str; 5] =
    ["authorization", "set-cookie", "x-api-key", "x-auth-token", "x-pin"];

#[tokio::test]
async fn credentials_are_stored_only_if_cookies_are() {
    for stores in [false, true] {
        let layer = layer(MemoryStore::new());
        let layer = if stores { layer.store_cookies() } else { layer };
        let app = App::with(&layer, async |_, _| {
            let mut response = [("x-next-page-token", "2")].into_response();
            for name in CREDENTIALS {
                let mut value = HeaderValue::from_static("hunter2");
                value.set_sensitive(name == "x-pin");
                response.headers_mut().insert(name, value);
            }
            response
        });
        let (first, replay) = (app.send(keyed("k")).await, app.send(keyed("k")).await);
        for name in CREDENTIALS {
            assert_eq!(first.header(name), Some("hunter2"));
            assert_eq!(replay.header(name).is_some(), stores, "{name}");
        }
        assert_eq!((replay.is_replay(), replay.header("x-next-page-token")), (true, Some("2")));
        let stored = layer.store().read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap();
        assert_eq!(String::from_utf8_lossy(stored.unwrap().bytes()).contains("hunter2"), stores);
    }
}
