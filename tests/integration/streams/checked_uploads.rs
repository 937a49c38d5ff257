//! Every upload is held to its digest and its limit, and a mismatch is blamed on whoever caused it.

use std::io::Write;

use axum::{body::to_bytes, extract::Request};
use flate2::{Compression, write::GzEncoder};
use http::StatusCode;
use tower_http::decompression::RequestDecompressionLayer;
use tower_idempotency::{IdempotencyLayer, MemoryStore};

use crate::support::*;

fn taking_uploads() -> IdempotencyLayer<MemoryStore> {
    layer(MemoryStore::new()).max_body_size(100).stream_uploads(1000).require_key()
}

async fn publish(request: Request) -> Result<String, StatusCode> {
    let body = to_bytes(request.into_body(), usize::MAX).await;
    Ok(body.map_err(|_| StatusCode::BAD_REQUEST)?.len().to_string())
}

#[tokio::test]
async fn an_upload_without_a_key_is_checked_too() {
    let app = App::with(&taking_uploads(), async |_, request| publish(request).await);
    #[rustfmt::skip]
    let table = [
        // size, the byte that its digest is of => with a declared length, and without
        (50,   Some(1), "200 ran",             "200 ran"),
        (50,   Some(2), "400 BODY_UNREADABLE", "400 BODY_UNREADABLE"),
        (1000, Some(1), "200 ran",             "200 ran"),
        (1000, Some(2), "400 ran",             "400 ran"),
        (1000, None,    "200 ran",             "200 ran"),
        (1010, Some(1), "413 BODY_TOO_LARGE",  "400 ran"),
        (1010, None,    "413 BODY_TOO_LARGE",  "400 ran"),
    ];
    for (size, digest_of, declared, undeclared) in table {
        let bodies = [vec![1; size].into(), chunked(vec![vec![1; 10]; size / 10])];
        for (body, expected) in bodies.into_iter().zip([declared, undeclared]) {
            let mut request = post("/", body).by("PUT");
            if let Some(byte) = digest_of {
                request = request.with("content-digest", content_digest([vec![byte; size]]));
            }
            let answer = app.send(request).await;
            assert_eq!(answer.gist(), expected, "{size} bytes, {digest_of:?}");
            assert!(answer.status != 200 || answer.body == size.to_string());
        }
    }
}

#[tokio::test]
async fn decompression_goes_inside_and_is_the_servers_mistake_outside() {
    let route = || axum::Router::new().fallback(publish);
    let inside = route().layer(RequestDecompressionLayer::new()).layer(taking_uploads());
    let outside = route().layer(taking_uploads()).layer(RequestDecompressionLayer::new());
    let (inside, outside) =
        (Client::http1(serve(inside).await), Client::http1(serve(outside).await));
    for size in [20, 500] {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        write!(gzip, "{:size$}", "{}").unwrap();
        let (body, key) = (gzip.finish().unwrap(), size.to_string());
        let request = || {
            let request = keyed(&key).with("content-digest", content_digest([&body]));
            request.with("content-encoding", "gzip").carrying(body.clone())
        };
        assert_eq!(inside.send(request()).await.body, key);
        assert_eq!(inside.send(request()).await.gist(), "200 replay");
        let answer = outside.send(request()).await;
        assert_eq!(answer.gist(), "500 MISCONFIGURED");
        assert!(answer.message().contains("put decompression inside"));
    }
    let corrupt = keyed("k").with("content-digest", content_digest(["other"]));
    assert_eq!(outside.send(corrupt).await.gist(), "400 BODY_UNREADABLE");
}
