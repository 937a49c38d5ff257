//! Every durable store notices that it has lost data.

use tower_idempotency::Store;

use super::support::*;
use crate::{servers, support::Logs};

fn losses(logs: &Logs) -> usize {
    logs.lines_with(&["ERROR", "has lost data"]).len()
}

/// Two processes use one store through a backup, its restoring and a flush. `marker` gives the
/// marker's bytes, by a way that does not lead through a store.
async fn both_notice(
    stores: [impl Store; 2],
    marker: impl AsyncFn() -> Vec<u8>,
    back_up: impl AsyncFnOnce(),
    restore: impl AsyncFnOnce(),
    flush: impl AsyncFnOnce(),
) {
    let logs = Logs::capture();
    // One after the other, so that each has seen the marker.
    let work = async |name: &str| {
        for (n, store) in stores.iter().enumerate() {
            let before = marker().await;
            claim_and_settle(store, &id(format!("{name}{n}"))).await;
            eventually("the marker moved", async || marker().await != before).await;
        }
    };
    work("kept").await;
    back_up().await;
    work("lost").await;
    assert_eq!(losses(&logs), 0);

    restore().await;
    eventually("both saw the backup", async || losses(&logs) >= 2).await;
    assert_eq!(keys(&stores[0]).await, ["kept0", "kept1"]);
    work("later").await;
    assert_eq!(losses(&logs), 2);

    flush().await;
    eventually("both saw the flush", async || losses(&logs) >= 4).await;
    work("last").await;
    assert_eq!(losses(&logs), 4);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_notices_a_restart_from_a_snapshot_and_a_flush() {
    use servers::{RedisServer, redis_call, redis_store_at};

    let server = RedisServer::start(&["--appendonly", "no"]);
    let url = server.url();
    let marker = async || {
        let names: Vec<String> = redis_call(&url, ("KEYS", "*marker")).await;
        assert!(names.len() <= 1, "markers pile up: {names:?}");
        redis_call::<Option<_>>(&url, ("GET", names.concat())).await.unwrap_or_default()
    };
    both_notice(
        [redis_store_at(&url).await, redis_store_at(&url).await],
        marker,
        async || redis_call(&url, "SAVE").await,
        async || server.restart(),
        async || redis_call(&url, "FLUSHALL").await,
    )
    .await;
}
