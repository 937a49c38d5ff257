//! The released sandbox and today's on one store, as during a deploy.

use axum::body::Body;
use http::Request;

use super::rig::{Rig, SHORT_LEASE, Sandbox, id_in, race, runs_among};
use crate::support::{Edit, keyed};

/// Requests, each with a retry that spells it differently.
fn spellings(key: &str) -> [[Request<Body>; 2]; 3] {
    let key = |n| format!("{key}-{n}");
    let form = |body| {
        keyed(&key(1)).with("content-type", "application/x-www-form-urlencoded").carrying(body)
    };
    [
        [keyed(&key(0)), keyed(&key(0)).carrying(r#"{ "currency": "\u0065ur", "amount": 1e2 }"#)],
        [form("amount=100&note=a+b"), form("note=a%20b&amount=100")],
        [
            keyed(&key(2)).at("/v1/charges?a=1&b=2"),
            keyed(&format!("\"{}\"", key(2)))
                .at("/v1/charges?b=2&a=1")
                .with("content-type", "application/json; charset=utf-8"),
        ],
    ]
}

async fn replays(rig: &Rig, writer: &Sandbox, reader: &Sandbox) {
    let cases = spellings("k").into_iter().zip(spellings("k")).enumerate();
    for (n, ([first, respelled], [identical, _])) in cases {
        let (key, original) = (format!("k-{n}"), writer.send(first).await);
        assert_eq!(original.gist(), "201 ran");
        for retry in [identical, respelled] {
            let replay = reader.send(retry).await;
            assert_eq!((replay.gist().as_str(), &replay.body), ("201 replay", &original.body));
            assert_eq!(replay.headers.get_all("link"), original.headers.get_all("link"));
        }
        assert_eq!(reader.gist(keyed(&key).carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!(rig.ids(&key).await, [id_in(&original)]);
    }
}

on_durable_stores! {
    async fn the_released_sandboxs_records_replay_on_the_new_one(rig) {
        // The released one makes the store, as it has in a deploy.
        let released = rig.start_released("").await;
        replays(&rig, &released, &rig.start("").await).await;
    }

    async fn the_new_sandboxs_records_replay_on_the_released_one(rig) {
        let new = rig.start("").await;
        replays(&rig, &new, &rig.start_released("").await).await;
    }

    async fn duplicates_that_race_across_releases_run_once(rig) {
        let (released, new) = (rig.start_released("").await, rig.start("").await);
        for key in ["a", "b", "c"] {
            assert_eq!(runs_among(&race([&released, &new], key).await, &rig, key).await, 1);
        }
    }

    async fn joined_header_lines_run_once_whichever_release_gets_them_first(rig) {
        let (released, new) = (rig.start_released("").await, rig.start("").await);
        assert_eq!(released.gist(keyed("a, a")).await, "201 ran");
        assert_eq!(new.gist(keyed("a, a")).await, "201 replay");

        assert_eq!(new.gist(keyed("b, b")).await, "201 ran");
        assert_eq!(released.gist(keyed("b, b")).await, "503 STORE_UNAVAILABLE");
        for (server, key) in [(&new, "b, b"), (&new, "b"), (&released, "b")] {
            assert_eq!(server.gist(keyed(key)).await, "201 replay");
        }
    }

    async fn the_released_sandbox_never_runs_what_the_new_one_has_claimed(rig) {
        let (released, new) = (rig.start_released("").await, rig.start(SHORT_LEASE).await);
        new.hold("k", "after=hold").await;
        new.process.kill().await;
        released.sees("k", "unconfirmed").await;
        assert_eq!(released.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
        assert_eq!(rig.ids("k").await.len(), 1);
    }
}

#[tokio::test]
async fn records_that_were_committed_in_a_transaction_replay_both_ways() {
    for is_released_first in [true, false] {
        let rig = Rig::transactional(crate::servers::postgres_url().await);
        let (released, new) = (rig.start_released("").await, rig.start("").await);
        let (writer, reader) = if is_released_first { (released, new) } else { (new, released) };
        replays(&rig, &writer, &reader).await;
    }
}
