//! Streams across the sandbox's replicas.

use futures_util::StreamExt;
use serde_json::json;

use super::rig::{Rig, switched};
use crate::support::{Edit, events, keyed, soon};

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
