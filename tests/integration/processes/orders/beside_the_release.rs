//! A deploy makes `/v2/charges` resumable, while the released sandbox still serves it the old way.
//!
//! So the release gets true retries, with the key and the content of an interrupted order. If it asked
//! its reconciler, that would free an order with no line in the ledger, and commit any other half done.

use serde_json::Value;

use super::*;
use crate::support::{Edit, keyed};

const PATH: &str = "/v2/charges";
const NEW: &str = "--resumable-v2 --reconcile";

async fn versions(points: &[Point], server: &Sandbox) -> Vec<Value> {
    let mut versions = Vec::new();
    for point in points {
        versions.push(server.sees(&point.to_string(), "interrupted").await["version"].clone());
    }
    versions
}

async fn the_release_leaves_them_to_the_new_one(points: &[Point], rig: &Rig) {
    // This one has no sweep, so that whatever is settled here is settled by the release.
    let watcher = rig.start("").await;
    let interrupted = versions(points, &watcher).await;
    let (plain, reconciling) =
        tokio::join!(rig.start_released(""), rig.start_released("--reconcile"));

    // Once its sweep has settled two charges in turn, it has made a whole pass over the orders.
    for key in ["first", "second"] {
        assert_eq!(reconciling.gist(keyed(key).with("x-sandbox", "status=500")).await, "500 ran");
        watcher.sees(key, "committed").await;
    }
    for released in [&plain, &reconciling] {
        for point in points {
            assert_eq!(released.gist(point.request(PATH, None)).await, "500 RECONCILE_REQUIRED");
            assert_eq!(released.gist(keyed(&point.to_string())).await, "409 KEY_REUSED");
        }
    }
    assert_eq!(versions(points, &watcher).await, interrupted);

    let new = rig.start(NEW).await;
    for point in points {
        point.assert_stopped(rig).await;
        let answer = new.send(point.request(PATH, None)).await;
        assert_eq!(answer.gist(), "201 ran");
        for released in [&plain, &reconciling] {
            let replay = released.send(point.request(PATH, None)).await;
            assert_eq!((replay.gist().as_str(), &replay.body), ("201 replay", &answer.body));
        }
        point.assert_finished(rig, &answer).await;
    }
    let mut charges = rig.effects().await;
    charges.retain(|effect| effect.step.is_none());
    assert_eq!(charges.len(), 2, "the release has run an order: {charges:?}");
}

on_durable_stores! {
    async fn the_released_sandbox_runs_no_order_that_was_killed(rig) {
        let points = Point::all(&rig);
        kill_at(&points, &rig, NEW, PATH).await;
        the_release_leaves_them_to_the_new_one(&points, &rig).await;
    }

    async fn the_released_sandbox_runs_no_order_that_failed(rig) {
        let points = Point::all(&rig);
        fail_at(&points, &rig.start(NEW).await, PATH).await;
        the_release_leaves_them_to_the_new_one(&points, &rig).await;
    }

    async fn what_the_released_sandbox_left_unknown_is_not_resumed(rig) {
        let (released, new) = (rig.start_released("").await, rig.start("--resumable-v2 --finish").await);
        let charge = || keyed("k").at(PATH);
        assert_eq!(released.gist(charge().with("x-sandbox", "status=500")).await, "500 ran");
        assert_eq!(new.gist(charge()).await, "500 RECONCILE_REQUIRED");
        assert_eq!(rig.ids("k").await.len(), 1);
    }
}
