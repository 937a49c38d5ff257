//! Server-sent events under `record_streams`.

use axum::response::IntoResponse;
use futures_util::StreamExt;

use super::*;

const THREE: [&str; 3] = ["id: 1\ndata: a\n\n", "id: 2\ndata: b\n\n", "id: 3\ndata: c\n\n"];

fn recording<S: Store>(store: S) -> IdempotencyLayer<S> {
    layer(store).record_streams()
}

fn event(id: &str, data: &str) -> (String, String) {
    (id.to_owned(), data.to_owned())
}

/// An app whose stream has `count` chunks of 1,000 bytes, all different, and those bytes.
fn long<S: Store>(layer: &IdempotencyLayer<S>, count: usize) -> (App, String) {
    let chunks: Vec<_> = (0..count).map(|n| format!("data: {n:992}\n\n")).collect();
    (answering(layer, ([EVENTS], chunked(chunks.clone())).into_response()), chunks.concat())
}

on_every_store! {
    async fn a_caller_that_drops_after_one_event_gets_the_rest_from_another_replica(store) {
        for (key, connect) in [("http1", Client::http1 as fn(_) -> _), ("http2", Client::http2)] {
            let first = recording(store.clone()).store_timeout(PATIENCE);
            let (app, feed) = fed(&first, EVENTS);
            let other = App::new(&recording(store.clone()).store_timeout(PATIENCE));
            let client = connect(serve(app.router.clone()).await);
            let mut stream = events(soon(client.open(keyed(key))).await.unwrap().into_body());
            feed.send(Ok(THREE[0])).unwrap();
            assert_eq!(soon(stream.next()).await, Some(event("1", "a")));
            drop((stream, client));

            let client = connect(serve(other.router.clone()).await);
            let retry = || keyed(key).with("last-event-id", "1");
            assert_eq!(client.send(retry()).await.gist(), "429 IN_FLIGHT");
            THREE[1..].iter().for_each(|event| feed.send(Ok(event)).unwrap());
            drop(feed);
            soon(first.drain()).await;
            let rest: Vec<_> = events(client.open(retry()).await.unwrap().into_body()).collect().await;
            assert_eq!(rest, [event("2", "b"), event("3", "c")]);
            assert_eq!((app.runs(), other.runs()), (1, 0));
        }
    }
}

#[tokio::test]
async fn a_replay_begins_after_the_last_event_id_if_it_has_that_event() {
    let all = THREE.concat();
    let length = [("content-length", all.len().to_string())];
    let app =
        answering(&recording(MemoryStore::new()), ([EVENTS], length, all.clone()).into_response());
    let client = Client::http1(serve(app.router).await);
    assert_eq!(client.send(keyed("k")).await.body, all);
    for (id, rest) in [("2", THREE[2]), ("3", ""), ("4", &all), ("", &all)] {
        let replay = soon(client.send(keyed("k").with("last-event-id", id))).await;
        assert_eq!((&*replay.gist(), &replay.body[..]), ("200 replay", rest.as_bytes()), "{id}");
    }
}

#[tokio::test]
async fn only_plain_events_are_cut() {
    for headers in [[EVENTS, ("content-encoding", "br")], [LINES, ("x-any", "1")]] {
        let app = answering(&recording(MemoryStore::new()), (headers, THREE[0]).into_response());
        app.send(keyed("k")).await;
        assert_eq!(app.send(keyed("k").with("last-event-id", "1")).await.body, THREE[0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_waits_gets_the_rest_when_the_stream_ends() {
    let (app, feed) = fed(&recording(MemoryStore::new()).wait(secs(10)), EVENTS);
    drop(open(&app).await);
    let retry = tokio::spawn(app.send(keyed("k").with("last-event-id", "2")));
    for event in THREE {
        tokio::time::sleep(secs(1)).await;
        feed.send(Ok(event)).unwrap();
    }
    drop(feed);
    assert_eq!(retry.await.unwrap().body, THREE[2]);
}

#[tokio::test]
async fn a_slow_reader_does_not_hold_up_the_record_and_misses_nothing() {
    let layer = recording(MemoryStore::new());
    let (app, all) = long(&layer, 1000);
    let mut body = open(&app).await;
    let start = next_chunk(&mut body).await.unwrap();
    soon(layer.drain()).await;
    assert!(app.send(keyed("k")).await.body == all);
    assert!([start, body.collect().await.unwrap().to_bytes()].concat() == all.as_bytes());
}

#[tokio::test(start_paused = true)]
async fn past_a_limit_a_stream_arrives_whole_at_its_readers_pace_and_is_not_stored() {
    let layer = || recording(MemoryStore::new());
    for (layer, count, retry) in [
        (layer().max_response_size(100_000), 100, "200 replay"),
        (layer().max_response_size(99_999), 100, "500 RESPONSE_NOT_STORED"),
        (layer().max_response_size(100_000), 300, "500 RESPONSE_NOT_STORED"),
        (layer().max_buffered_bytes(100_000), 300, "500 RESPONSE_NOT_STORED"),
    ] {
        let (app, all) = long(&layer, count);
        let body = open(&app).await;
        tokio::time::sleep(secs(1)).await;
        assert_eq!(state(&layer).await.0 == State::InFlight, retry != "200 replay");
        assert!(body.collect().await.unwrap().to_bytes() == all);
        assert_eq!(app.gist(keyed("k")).await, retry);
    }
}

#[tokio::test]
async fn a_stream_that_passes_the_limit_without_its_caller_is_stopped_and_unknown() {
    let layer = recording(MemoryStore::new()).max_response_size(20);
    let (app, feed) = fed(&layer, EVENTS);
    drop(open(&app).await);
    THREE.iter().for_each(|event| feed.send(Ok(event)).unwrap());
    soon(feed.closed()).await;
    layer.drain().await;
    assert_eq!(state(&layer).await, (State::Unconfirmed, Some(Doubt::ResponseBroken)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_or_overruns_is_unknown_and_never_looks_whole() {
    for (header, doubt) in
        [(EVENTS, Doubt::ResponseBroken), (LINES, Doubt::ResponseBroken), (EVENTS, Doubt::TimedOut)]
    {
        let layer = recording(MemoryStore::new());
        let (app, feed) = fed(&layer, header);
        let mut body = open(&app).await;
        feed.send(Ok(THREE[0])).unwrap();
        if doubt == Doubt::ResponseBroken {
            feed.send(Err("the source failed")).unwrap();
        }
        assert_eq!(next_chunk(&mut body).await.unwrap(), THREE[0]);
        assert!(body.frame().await.unwrap().is_err());
        layer.drain().await;
        assert_eq!(state(&layer).await, (State::Unconfirmed, Some(doubt)));
        assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
    }
}
