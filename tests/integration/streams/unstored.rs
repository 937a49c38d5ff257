//! Responses that are too large to store, or that never stop to be stored.

use tokio::time::sleep;

use super::*;

on_every_store! {
    async fn a_response_around_the_limit_arrives_whole_and_runs_once(store) {
        const LIMIT: usize = 4 << 20;
        let app = App::with(&layer(store).store_timeout(PATIENCE), async |_, request: axum::extract::Request| {
            let (shape, size) = request.uri().path()[1..].split_once('/').unwrap();
            let bytes = Bytes::from(vec![7; size.parse().unwrap()]);
            let chunks = bytes.chunks(100_000).map(|chunk| bytes.slice_ref(chunk)).collect::<Vec<_>>();
            if shape == "whole" { Body::from(bytes) } else { chunked(chunks) }
        });
        let client = Client::http1(serve(app.router.clone()).await);
        for (shape, size) in
            [("whole", LIMIT - 1), ("chunks", LIMIT), ("whole", LIMIT + 1), ("chunks", LIMIT + 1), ("chunks", 2 * LIMIT)]
        {
            let path = format!("/{shape}/{size}");
            let first = client.send(keyed(&path).at(&path)).await;
            assert!(first.status == 200 && first.body == vec![7; size], "{path}");
            let retry = client.send(keyed(&path).at(&path)).await;
            if size <= LIMIT {
                assert!(retry.is_replay() && retry.body == first.body, "{path}");
            } else {
                assert_eq!((retry.gist().as_str(), retry.header("retry-after")), ("500 RESPONSE_NOT_STORED", None));
                assert_eq!(retry.json()["error"]["details"]["original_status"], 200);
            }
        }
        assert_eq!(app.runs(), 5);
    }

    async fn events_arrive_as_they_come_and_are_settled_before_their_end(store) {
        let layer = layer(store);
        let (app, feed) = fed(&layer, EVENTS);
        let client = Client::http1(serve(app.router.clone()).await);
        let mut body = client.open(keyed("k")).await.unwrap().into_body();
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            feed.send(Ok(event)).unwrap();
            assert_eq!(next_chunk(&mut body).await.unwrap(), event);
            assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        }
        drop(feed);
        assert!(body.frame().await.is_none());
        assert_eq!(app.gist(keyed("k")).await, "500 RESPONSE_NOT_STORED");
    }
}

#[tokio::test(start_paused = true)]
async fn the_bytes_that_complete_a_declared_length_wait_for_the_record() {
    let link = Faulty::new(MemoryStore::new());
    let layer = layer(link.clone()).max_response_size(2);
    let (app, feed) = fed(&layer, ("content-length", "6"));
    feed.send(Ok("abc")).unwrap();
    let mut body = app.router.oneshot(keyed("k")).await.unwrap().into_body();
    assert_eq!(next_chunk(&mut body).await.unwrap(), "abc");
    sleep(secs(100)).await;
    feed.send(Ok("def")).unwrap();
    assert!(tokio::time::timeout(secs(1), body.frame()).await.is_err());
    assert_eq!(state(&layer).await, (State::InFlight, None));
    drop(feed);
    assert_eq!(next_chunk(&mut body).await.unwrap(), "def");
    assert_eq!(state(&layer).await, (State::Committed, None));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_is_dropped_or_overruns_is_unknown() {
    for ending in ["breaks", "dropped", "overruns"] {
        let layer = layer(MemoryStore::new());
        let (app, feed) = fed(&layer, EVENTS);
        let mut body = app.router.oneshot(keyed("k")).await.unwrap().into_body();
        feed.send(Ok("data: 1\n\n")).unwrap();
        next_chunk(&mut body).await.unwrap();
        if ending == "breaks" {
            feed.send(Err("the source failed")).unwrap();
        }
        if ending == "dropped" {
            drop(body);
        } else {
            assert!(body.frame().await.unwrap().is_err(), "a broken stream must not look whole");
        }
        layer.drain().await;
        let doubt = if ending == "overruns" { Doubt::TimedOut } else { Doubt::ResponseBroken };
        assert_eq!(state(&layer).await, (State::Unconfirmed, Some(doubt)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_response_within_the_limit_is_still_stored() {
    let (app, feed) = fed(&layer(MemoryStore::new()), ("content-type", "text/plain"));
    let first = tokio::spawn(app.send(keyed("k")));
    sleep(secs(100)).await;
    feed.send(Ok("late")).unwrap();
    drop(feed);
    assert_eq!([first.await.unwrap().body, app.send(keyed("k")).await.body], ["late"; 2]);
}
