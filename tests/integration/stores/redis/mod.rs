//! The Redis store.

mod cluster;
mod connections;
mod lost_data;
mod replicas;
mod resharding;
mod schedule;
mod settings;
mod version_6;

use std::time::Duration;

use futures_util::future::join_all;
use redis::{AsyncTypedCommands, FromRedisValue, ToRedisArgs, aio::ConnectionManager};
use tower_idempotency::{
    RedisStore, Store,
    store::{RecordId, Write, Written},
};

use super::support::*;
use crate::servers::{
    Proxy, RedisCluster, RedisServer, redis_connection, redis_store_at, redis_url,
};

/// A store, and another way into its database.
async fn open(url: &str) -> (RedisStore, ConnectionManager) {
    (redis_store_at(url).await, redis_connection(url).await)
}

async fn call<T: FromRedisValue>(raw: &ConnectionManager, command: impl ToRedisArgs) -> T {
    redis::Cmd::new().arg(command).query_async(&mut raw.clone()).await.unwrap()
}

/// The database's keys in order, less the store's notice of a removal and the indexes that hold nothing else.
async fn names(raw: &ConnectionManager) -> Vec<String> {
    let mut names = Vec::new();
    for name in call::<Vec<String>>(raw, ("KEYS", "*")).await {
        let ids: Vec<Vec<u8>> = match name.split_once(":r:") {
            Some((_, id)) => vec![id.into()],
            None => call(raw, ("ZRANGE", &name, 0, -1)).await,
        };
        if ids != ["\u{ffff}tower-idempotency\x1f\x1fremoval".as_bytes()] {
            names.push(name);
        }
    }
    names.sort();
    names
}

#[tokio::test]
async fn a_value_in_the_documented_layout_is_read() {
    let (store, mut raw) = open(&redis_url().await).await;
    let times = [1_700_000_000_123_000_u64, 7_000_000_000_000].map(u64::to_be_bytes);
    let value = [b"idm1\xff\xff\xff\xff\xff\xff\xff\xfe\0", times.as_flattened(), b"\0\xffrecord"];
    // printf '\037acme\037planted' | sha256sum
    raw.set("idempotency:{e1}:r:\x1facme\x1fplanted", value.concat()).await.unwrap();
    raw.zadd("idempotency:{e1}:settled", "\x1facme\x1fplanted", 0).await.unwrap();
    assert_planted(&store).await;
}

#[tokio::test]
async fn writes_keep_the_documented_keys_under_the_prefix() {
    let (store, raw) = open(&redis_url().await).await;
    let (store, id) = (store.prefix("a*:"), id("planted"));
    let names = async || names(&raw).await;
    let record = "a*:{e1}:r:\x1facme\x1fplanted";
    let version = insert(&store, &id, claim()).await;
    assert_eq!(names().await, ["a*:{e1}:due:", record, "a*:{e1}:unsettled"]);
    let write = done(Some(Duration::from_secs(3600)));
    replace(&store, &id, version, write.clone()).await;
    assert_eq!(names().await, ["a*:{e1}:expiring", record, "a*:{e1}:settled"]);
    assert!(matches!(store.remove(&id, write.version()).await.unwrap(), Written::Applied));
    assert_eq!(names().await, [""; 0]);
}

#[tokio::test]
#[should_panic(expected = "must hold no brace")]
async fn a_prefix_with_a_hash_tag_is_refused() {
    let _ = redis_store_at(&redis_url().await).await.prefix("{app}:");
}

#[tokio::test]
async fn an_unreadable_value_fails_alone() {
    let (store, mut raw) = open(&redis_url().await).await;
    let keys_and_values =
        [("empty", ""), ("foreign", &"x".repeat(64)), ("short", "idm1"), ("list", "")];
    for (key, value) in keys_and_values {
        insert(&store, &id(key), done(Some(Duration::from_secs(3600)))).await;
        let name = raw.keys(format!("*\x1f{key}")).await.unwrap().remove(0);
        raw.del(&name).await.unwrap();
        let _: redis::Value =
            call(&raw, (if key == "list" { "LPUSH" } else { "SET" }, name, value)).await;
        assert_unreadable(&store, &id(key)).await;
    }
    claim_and_settle(&store, &id("good")).await;
    assert_eq!(keys(&store).await, ["good"]);
    assert_eq!(store.purge().await.unwrap(), 0);
}

#[tokio::test]
async fn expired_records_leave_nothing_behind() {
    let (store, raw) = open(&redis_url().await).await;
    join_all((0..300).map(async |key| {
        replace(&store, &id(key), insert(&store, &id(key), claim()).await, done(AT_ONCE)).await;
    }))
    .await;
    eventually("the indexes were emptied", async || names(&raw).await.is_empty()).await;
}

#[tokio::test]
async fn a_commit_lands_after_a_closed_connection_a_script_flush_and_a_restart() {
    let server = RedisServer::start(&[]);
    let (store, raw) = open(&server.url()).await;
    for fault in ["closed", "flushed", "restarted"] {
        let version = insert(&store, &id(fault), claim()).await;
        match fault {
            "closed" => {
                assert_eq!(call::<u64>(&raw, ("CLIENT", "KILL", "TYPE", "normal")).await, 1)
            }
            "flushed" => call(&raw, ("SCRIPT", "FLUSH")).await,
            _ => server.restart(),
        }
        replace(&store, &id(fault), version, done(None)).await;
    }
}

#[tokio::test]
async fn a_server_that_was_down_is_used_again() {
    let server = RedisServer::start(&[]);
    let store = redis_store_at(&server.url()).await;
    let version = insert(&store, &id("k"), claim()).await;
    server.kill();
    assert!(store.read(&id("k")).await.is_err());
    server.restart();
    eventually("the store recovered", async || store.read(&id("k")).await.is_ok()).await;
    replace(&store, &id("k"), version, done(None)).await;
}

#[tokio::test]
async fn a_write_whose_reply_was_lost_shows_its_version() {
    let proxy = Proxy::to(&redis_url().await).await;
    let (store, write) = (redis_store_at(&proxy.url()).await, claim());
    claim_and_settle(&store, &id("loads the script")).await;
    proxy.drop_reply_to("lost-key");
    let written = store.insert(&id("lost-key"), &write).await.unwrap();
    assert!(
        matches!(written, Written::Mismatch(Some(entry)) if entry.version() == write.version())
    );
    assert_eq!(proxy.dropped_replies(), 1);
}

#[tokio::test]
async fn a_full_server_refuses_new_keys_and_still_replays_and_settles() {
    let server = RedisServer::start(&[]);
    let (store, raw) = open(&server.url()).await;
    let version = insert(&store, &id("old"), claim()).await;
    let () = call(&raw, ("CONFIG", "SET", "maxmemory", 1)).await;
    let () = call(&raw, ("SCRIPT", "FLUSH")).await;
    assert!(store.insert(&id("new"), &claim()).await.unwrap_err().is_full());
    assert_eq!(names(&raw).await.len(), 3);
    replace(&store, &id("old"), version, done(None)).await;
    assert!(matches!(
        store.insert(&id("old"), &claim()).await.unwrap(),
        Written::Mismatch(Some(_))
    ));
    assert_eq!(keys(&store).await, ["old"]);
}

#[tokio::test]
async fn a_listing_drops_the_ids_of_records_that_were_deleted() {
    let (store, raw) = open(&redis_url().await).await;
    insert(&store, &id("evicted"), claim()).await;
    let record = names(&raw).await.remove(1);
    assert_eq!(call::<u64>(&raw, ("DEL", record)).await, 1);
    let is_tidy = async || keys(&store).await.is_empty() && names(&raw).await.is_empty();
    eventually("the index was emptied", is_tidy).await;
}

#[tokio::test]
async fn a_large_record_is_given_by_every_call() {
    let (store, id) = (redis_store_at(&redis_url().await).await, id("large"));
    let write = Write::unsettled(vec![7; 100_000].into(), claim().version());
    insert(&store, &id, write.clone()).await;
    for written in [
        store.insert(&id, &claim()).await,
        store.replace(&id, claim().version(), &claim()).await,
        store.remove(&id, claim().version()).await,
        store.read(&id).await.map(Written::Mismatch),
    ] {
        let Ok(Written::Mismatch(Some(entry))) = written else { panic!("{written:?}") };
        assert_eq!((entry.bytes(), entry.version()), (write.bytes(), write.version()));
    }
    assert_eq!(keys(&store).await, ["large"]);
}

#[tokio::test]
async fn one_tenant_spreads_over_a_cluster_whatever_its_braces() {
    let cluster = RedisCluster::start(&[]).await;
    let store = RedisStore::connect_cluster(cluster.urls()).await.unwrap();
    for key in 0..90 {
        claim_and_settle(&store, &RecordId::new("", "{acme}", &format!("{{k}}{key}")).unwrap())
            .await;
    }
    claim_and_settle(&store, &longest_id()).await;
    let nodes =
        join_all(cluster.nodes.iter().map(async |node| redis_connection(&node.url()).await)).await;
    for node in &nodes {
        assert!(call::<Vec<String>>(node, ("KEYS", "*:r:*")).await.len() >= 15);
    }
}
