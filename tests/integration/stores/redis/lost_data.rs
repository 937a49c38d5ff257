//! Every process notices that the server has lost data, and says so once.

use crate::{
    servers::{RedisServer, redis_call, redis_store_at},
    stores::support::*,
    support::Logs,
};

async fn marker(url: &str) -> Option<Vec<u8>> {
    let names: Vec<String> = redis_call(url, ("KEYS", "*marker")).await;
    assert!(names.len() <= 1, "markers pile up: {names:?}");
    redis_call(url, ("GET", names.concat())).await
}

#[tokio::test]
async fn a_restart_from_a_snapshot_and_a_flush_are_noticed() {
    let (server, logs) = (RedisServer::start(&["--appendonly", "no"]), Logs::capture());
    let url = server.url();
    let stores = [redis_store_at(&url).await, redis_store_at(&url).await];
    let losses = || logs.lines_with(&["ERROR", "has lost data"]).len();
    // One after the other, so that each has seen the marker.
    let work = async |name: &str| {
        for (n, store) in stores.iter().enumerate() {
            let before = marker(&url).await;
            claim_and_settle(store, &id(format!("{name}{n}"))).await;
            eventually("the marker moved", async || marker(&url).await != before).await;
        }
    };
    work("kept").await;
    let () = redis_call(&url, "SAVE").await;
    work("lost").await;
    assert_eq!(losses(), 0);

    server.restart();
    eventually("both saw the snapshot", async || losses() >= 2).await;
    assert_eq!(keys(&stores[0]).await, ["kept0", "kept1"]);
    work("later").await;
    assert_eq!(losses(), 2);

    let () = redis_call(&url, "FLUSHALL").await;
    eventually("both saw the flush", async || losses() >= 4).await;
    work("last").await;
    assert_eq!(losses(), 4);
}
