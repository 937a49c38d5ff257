//! Bodies that are cut short, slow, or of a kind whose outcome cannot be read.

use std::convert::Infallible;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tower_idempotency::{KeySource, MemoryStore};

use crate::support::*;

/// `count` chunks of `size` bytes, one each second.
fn steady(count: usize, size: usize) -> Body {
    Body::from_stream(stream::iter(0..count).then(move |_| async move {
        tokio::time::sleep(secs(1)).await;
        Ok::<_, Infallible>(vec![b' '; size])
    }))
}

#[tokio::test]
async fn a_body_that_ends_short_of_its_length_is_refused_and_leaves_the_key_free() {
    let app = App::new(&layer(MemoryStore::new()));
    let upload = |body| keyed("k").with("content-length", "4").carrying(chunked([body]));
    let answer = app.send(upload("10")).await;
    assert_eq!(answer.gist(), "400 BODY_UNREADABLE");
    assert!(answer.message().contains("2 of 4 bytes"));
    assert_eq!((app.gist(upload("1000")).await.as_str(), app.runs()), ("201 ran", 1));
}

#[tokio::test]
async fn a_body_that_an_outer_layer_has_decoded_is_not_held_to_its_old_length() {
    let app = App::new(&layer(MemoryStore::new()));
    let stale = |key| keyed(key).with("content-length", "22");
    assert_eq!(app.gist(stale("a").carrying("10")).await, "201 ran");
    assert_eq!(
        app.gist(stale("b").with("content-encoding", "gzip").carrying(chunked(["10"]))).await,
        "201 ran"
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_and_steady_upload_runs() {
    let app = App::new(&layer(MemoryStore::new()));
    assert_eq!(app.gist(keyed("k").carrying(steady(33, 31_000))).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn a_stalled_or_trickling_upload_is_told_to_retry() {
    let app = App::new(&layer(MemoryStore::new()));
    let stalled = || stream::pending::<Result<Vec<u8>, Infallible>>();
    let halfway = stream::iter([Ok(vec![b' '; 1 << 20])]).chain(stalled());
    for body in [Body::from_stream(stalled()), Body::from_stream(halfway), steady(1000, 1)] {
        let answer =
            tokio::time::timeout(secs(61), app.send(keyed("k").carrying(body))).await.unwrap();
        assert_eq!(
            (answer.gist().as_str(), answer.header("retry-after")),
            ("408 BODY_STALLED", Some("1"))
        );
        assert!(answer.message().contains("within 30s"));
    }
    assert_eq!((app.gist(keyed("k")).await.as_str(), app.runs()), ("201 ran", 1));
}

#[tokio::test]
async fn a_keyed_connect_stream_is_refused_and_a_keyless_one_passes() {
    let app = App::new(&layer(MemoryStore::new()));
    for media_type in ["application/connect+proto", "Application/Connect+JSON; charset=utf-8"] {
        let call = || keyed("k").with("content-type", media_type);
        assert_eq!(app.gist(call()).await, "400 STREAM_UNSUPPORTED");
        assert_eq!(app.gist(call().without("idempotency-key")).await, "201 ran");
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyless_connect_stream_passes_a_layer_that_looks_for_keys_in_bodies() {
    let app = |source| App::new(&layer(MemoryStore::new()).key_source(source));
    let call = |body| post("/", body).with("content-type", "application/connect+json");
    let endless = Body::from_stream(stream::pending::<Result<Vec<u8>, Infallible>>());
    assert_eq!(app(KeySource::json_pointer("/id").unwrap()).gist(call(endless)).await, "201 ran");

    let app = app(KeySource::from_body_fn(|_, body| (body == b"keyed").then(|| "k".to_owned())));
    assert_eq!(app.gist(call("keyless".into())).await, "201 ran");
    assert_eq!(app.gist(call("keyed".into())).await, "400 STREAM_UNSUPPORTED");
}
