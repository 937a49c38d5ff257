//! Streams and uploads across the sandbox's replicas, and beside the released one.

use futures_util::StreamExt;
use serde_json::json;

use super::rig::{Rig, switched};
use crate::support::{Client, Edit, content_digest, events, keyed, soon};

on_durable_stores! {
    async fn a_caller_that_drops_after_one_event_gets_the_rest_from_another_process(rig) {
        let (first, other) = rig.pair("--record-streams", "--record-streams --wait-ms 60000").await;
        let response = first.open(switched("k", "events=5")).await.unwrap();
        assert_eq!(response.status(), 201);
        let mut seen: Vec<_> = soon(events(response.into_body()).take(1).collect()).await;
        let retry = other.open(keyed("k").with("last-event-id", &seen[0].0)).await.unwrap();
        seen.extend(events(retry.into_body()).collect::<Vec<_>>().await);

        let [id] = &rig.ids("k").await[..] else { panic!("it did not run once") };
        let all = [1, 2, 3, 4, 5].map(|n| (n.to_string(), json!({"id": id, "n": n}).to_string()));
        assert_eq!(seen, all);
    }

    async fn the_released_sandbox_replays_new_streams_whole_and_runs_no_upload_again(rig) {
        let new = rig.start("--record-streams --stream-uploads 10000000").await;
        let released = rig.start_released("").await;
        for key in ["events=2", "lines=2"] {
            let first = new.send(switched(key, key)).await;
            let replay = released.send(keyed(key).with("last-event-id", "1")).await;
            assert_eq!((&*replay.gist(), replay.body), ("201 replay", first.body));
        }

        let file = vec![7; 5 << 20];
        let upload = || keyed("k").with("content-digest", content_digest([&file])).carrying(file.clone());
        assert_eq!(new.gist(upload()).await, "201 ran");
        let retry = Client::http2(released.process.address).send(upload()).await;
        assert_eq!(retry.gist(), "413 BODY_TOO_LARGE");
        assert_eq!(released.gist(keyed("k")).await, "409 KEY_REUSED");
        assert_eq!(rig.effects().await.len(), 3);
    }
}

/// The sandbox makes neither of these records, so a layer in this process does.
#[cfg(feature = "axum")]
#[tokio::test]
async fn the_released_sandbox_replays_a_handlers_reply_and_keeps_an_unverified_upload_unknown() {
    use tower_idempotency::{Reply, SqliteStore};

    use crate::support::{App, PATIENCE, layer};

    let rig = Rig::new(crate::servers::sqlite_url().await);
    let released = rig.start_released("").await;
    let store = SqliteStore::open(rig.store.strip_prefix("sqlite://").unwrap()).await.unwrap();
    let layer = layer(store).store_timeout(PATIENCE).stream_uploads(10 << 20);
    let app =
        App::with(&layer, async |_, _| (Reply::http(http::Response::new("public")), "secret"));
    assert_eq!(app.send(keyed("reply")).await.body, "secret");
    assert_eq!(released.send(keyed("reply")).await.body, "public");

    let upload = keyed("bad").with("content-digest", content_digest(["other"]));
    assert_eq!(app.gist(upload.carrying(vec![7; 5 << 20])).await, "500 RECONCILE_REQUIRED");
    assert_eq!(released.record("bad").await["state"], "unconfirmed");
    assert_eq!(released.gist(keyed("bad")).await, "409 KEY_REUSED");
    assert!(rig.effects().await.is_empty());
}

#[tokio::test]
async fn the_stream_switches_have_their_items_and_only_lines_are_stored_by_default() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    for (switch, content_type, retry) in [
        ("lines=2", "application/x-ndjson", "201 replay"),
        ("events=2", "text/event-stream", "500 RESPONSE_NOT_STORED"),
    ] {
        let first = server.send(switched(switch, switch)).await;
        assert_eq!((first.status, first.header("content-type")), (201, Some(content_type)));
        let [id] = &rig.ids(switch).await[..] else { panic!("{switch} did not run once") };
        let [one, two] = [1, 2].map(|n| json!({"id": id, "n": n}));
        let expected = match switch {
            "lines=2" => format!("{one}\n{two}\n"),
            _ => format!("id: 1\ndata: {one}\n\nid: 2\ndata: {two}\n\n"),
        };
        assert_eq!(first.body, expected);
        assert_eq!(server.gist(keyed(switch)).await, retry);
    }
    assert_eq!(server.send(switched("none", "lines=0")).await.body, "");
    assert_eq!(server.gist(switched("bad", "events=many")).await, "400 ran");
}
