//! No one can take everything: operations, buffered bytes, the memory store or the workers.

use std::convert::Infallible;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tower::ServiceExt;
use tower_idempotency::MemoryStore;

use crate::support::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn one_scope_cannot_use_up_the_operations() {
    let layer = layer(MemoryStore::new()).max_operations(8);
    let ((held, gate), app) = (App::gated(&layer), App::new(&layer));
    let _held: Vec<_> = (0..6).map(|n| tokio::spawn(held.send(keyed(&n.to_string())))).collect();
    gate.reached_by(6).await;
    assert_eq!(app.gist(keyed("more")).await, "503 OVERLOADED");
    assert_eq!(app.gist(keyed("more").with(TENANT, "other")).await, "201 ran");
}

#[tokio::test]
async fn one_scope_cannot_fill_the_memory_store_even_with_responses_that_come_later() {
    let layer = layer(MemoryStore::with_max_bytes(MIB));
    let large = App::with(&layer, async |_, _| vec![0; 2 * MIB]);
    assert_eq!(
        [large.gist(keyed("a")).await, large.gist(keyed("b")).await],
        ["200 ran", "503 STORE_UNAVAILABLE"]
    );
    assert_eq!(App::new(&layer).gist(keyed("k").with(TENANT, "other")).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_count_against_the_limit_until_they_end() {
    let app = App::new(&layer(MemoryStore::new()).max_buffered_bytes(4 * MIB));
    let stall = |n: usize| {
        let body = stream::iter([Ok::<_, Infallible>(vec![b' '; MIB])]).chain(stream::pending());
        tokio::spawn(app.send(keyed(&n.to_string()).carrying(Body::from_stream(body))))
    };
    let stalled = [stall(1), stall(2), stall(3)];
    tokio::time::sleep(secs(1)).await;
    let upload = || keyed("k").carrying(vec![b' '; 50_000]);
    assert_eq!(app.gist(upload()).await, "503 OVERLOADED");
    assert_eq!(app.gist(upload().with(TENANT, "other")).await, "201 ran");
    assert_eq!(app.gist(keyed("small")).await, "201 ran");
    for upload in stalled {
        assert_eq!(upload.await.unwrap().status, 408);
    }
    assert_eq!(app.gist(upload()).await, "201 ran");
}

#[tokio::test]
async fn replays_count_against_the_limit_until_they_are_read() {
    let app = App::with(&layer(MemoryStore::new()).max_buffered_bytes(3 * MIB), async |_, _| {
        vec![0; MIB]
    });
    let unread = || app.router.clone().oneshot(keyed("k"));
    let (first, replay) = (unread().await.unwrap(), unread().await.unwrap());
    assert_eq!(app.gist(keyed("k")).await, "503 OVERLOADED");
    drop(replay);
    assert_eq!((app.gist(keyed("k")).await.as_str(), first.status().as_u16()), ("200 replay", 200));
}

#[test]
fn a_large_body_waits_for_a_blocking_thread_while_small_requests_go_on() {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build();
    runtime.unwrap().block_on(async {
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let app = App::new(&layer(MemoryStore::new()));
        let large = tokio::spawn(app.send(keyed("large").carrying(vec![b' '; MIB])));
        for n in 0..20 {
            assert_eq!(app.gist(keyed(&n.to_string())).await, "201 ran");
        }
        assert_eq!(app.runs(), 20);
        drop(release);
        assert_eq!(large.await.unwrap().gist(), "201 ran");
    });
}
