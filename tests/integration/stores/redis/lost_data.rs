//! Every process notices that the server has lost data, and says so once.

use redis::Value;

use crate::{
    servers::{RedisServer, redis_call, redis_store_at},
    stores::support::*,
    support::Logs,
};

/// Whether a store has looked for the record of this key, which nothing else here reads.
async fn is_watched(url: &str, key: &str) -> bool {
    let log: Vec<Vec<Value>> = redis_call(url, ("SLOWLOG", "GET", 10_000)).await;
    log.iter().any(|line| {
        let command: Vec<Vec<u8>> = redis::from_redis_value_ref(&line[3]).unwrap();
        matches!(&command[..], [name, _, _, record]
            if name.starts_with(b"EVAL") && record.ends_with(key.as_bytes()))
    })
}

#[tokio::test]
async fn a_restart_from_a_snapshot_and_a_flush_are_noticed() {
    let log_all = ["--slowlog-log-slower-than", "0", "--slowlog-max-len", "10000"];
    let server = RedisServer::start(&[&log_all[..], &["--appendonly", "no"]].concat());
    let logs = Logs::capture();
    let url = server.url();
    let stores = [redis_store_at(&url).await, redis_store_at(&url).await];
    let losses = || logs.lines_with(&["ERROR", "has lost data"]).len();
    let work = async |name: &str| {
        let keys = [0, 1].map(|n| format!("{name}{n}"));
        for (store, key) in stores.iter().zip(&keys) {
            claim_and_settle(store, &id(key)).await;
        }
        for key in &keys {
            eventually("the record was looked for", async || is_watched(&url, key).await).await;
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
