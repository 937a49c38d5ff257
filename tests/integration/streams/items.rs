//! Line-delimited JSON and the like, which passes as it comes and is stored all the same.

use axum::{Extension, response::IntoResponse};
use futures_util::{FutureExt, StreamExt, stream};
use tower_idempotency::Streamed;

use super::*;

#[tokio::test]
async fn each_line_arrives_before_the_next_is_made_and_all_are_replayed() {
    for connect in [Client::http1, Client::http2] {
        let (app, feed) = fed(&layer(MemoryStore::new()), LINES);
        let client = connect(serve(app.router.clone()).await);
        let mut body = soon(client.open(keyed("k"))).await.unwrap().into_body();
        for line in ["1\n", "2\n"] {
            feed.send(Ok(line)).unwrap();
            assert_eq!(soon(next_chunk(&mut body)).await.unwrap(), line);
        }
        assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        drop(feed);
        assert_eq!(body.collect().await.unwrap().to_bytes(), "");
        let replay = client.send(keyed("k")).await;
        assert_eq!((&*replay.gist(), &replay.body[..]), ("200 replay", &b"1\n2\n"[..]));
    }
}

#[tokio::test(start_paused = true)]
async fn the_content_type_or_the_handler_says_what_is_not_held_back() {
    for (content_type, is_marked, passes) in [
        ("application/x-ndjson", false, true),
        ("Application/JSONL; charset=utf-8", false, true),
        ("application/json-seq", false, true),
        ("application/vnd.acme.orders+ndjson", false, true),
        ("multipart/mixed; boundary=b", false, true),
        ("text/csv", true, true),
        ("text/event-stream", true, true),
        ("text/csv", false, false),
        ("application/json", false, false),
        ("text/plain; of=ndjson", false, false),
    ] {
        let (layer, (body, feed)) = (layer(MemoryStore::new()), fed_body());
        let parts = (is_marked.then_some(Extension(Streamed)), [("content-type", content_type)]);
        let app = answering(&layer, (parts.0, parts.1, body).into_response());
        feed.send(Ok("first,")).unwrap();
        let first =
            tokio::time::timeout(secs(1), async { next_chunk(&mut open(&app).await).await });
        assert_eq!(first.await.ok().flatten(), passes.then_some("first,".into()), "{content_type}");

        // The caller has left, and the response is stored either way.
        tokio::time::sleep(secs(1)).await;
        feed.send(Ok("last")).unwrap();
        drop(feed);
        layer.drain().await;
        assert_eq!(app.send(keyed("k")).await.body, "first,last", "{content_type}");
    }
}

/// Otherwise it is written after the head, and Nagle's algorithm has it wait for an acknowledgement.
#[tokio::test(flavor = "multi_thread")]
async fn a_first_line_that_needs_no_waiting_comes_with_the_head() {
    let line = stream::once(async {
        std::thread::sleep(millis(50));
        std::io::Result::Ok("1\n")
    });
    let response = ([LINES], Body::from_stream(line.chain(stream::pending()))).into_response();
    let mut body = open(&answering(&layer(MemoryStore::new()), response)).await;
    assert_eq!(next_chunk(&mut body).now_or_never(), Some(Some("1\n".into())));
}

#[tokio::test]
async fn lines_that_are_all_there_keep_their_length() {
    let app = answering(&layer(MemoryStore::new()), ([LINES], "1\n2\n").into_response());
    let client = Client::http1(serve(app.router).await);
    for gist in ["200 ran", "200 replay"] {
        let answer = client.send(keyed("k")).await;
        assert_eq!((&*answer.gist(), answer.header("content-length")), (gist, Some("4")));
    }
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn in_a_transaction_a_stream_waits_for_its_commit() {
    let layer = layer(crate::servers::postgres_store().await).store_timeout(PATIENCE);
    let layer = layer.transactional().record_streams();
    for (key, header) in [("lines", LINES), ("events", EVENTS)] {
        let (app, feed) = fed(&layer, header);
        let mut first = tokio::spawn(app.router.clone().oneshot(keyed(key)));
        feed.send(Ok("data: 1\n\n")).unwrap();
        eventually("the run", async || (app.runs() == 1).then_some(())).await;
        assert!(tokio::time::timeout(millis(100), &mut first).await.is_err());
        drop(feed);
        first.await.unwrap().unwrap();
        assert_eq!(app.send(keyed(key)).await.body, "data: 1\n\n");
    }
}
