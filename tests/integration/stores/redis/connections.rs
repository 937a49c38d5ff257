//! The connections that the store opens itself.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use redis::Value;
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tower_idempotency::{
    RedisStore, Store,
    store::{RedisOptions, Write, Written},
};

use super::schedule::{due, query};
use crate::{
    servers::{Proxy, RedisSentinel, RedisServer, redis_call, redis_store_at, redis_url},
    stores::support::*,
    support::{Logs, PATIENCE, millis, secs},
};

pub(super) fn new_claim(within: Duration) -> Write {
    claim().with_send_by(Instant::now() + within)
}

/// Claims and settles a new key, trying as the engine would until the store answers.
pub(super) async fn serves_again(store: &RedisStore) {
    let serve = async || {
        let (id, claim) = (id(fastrand::u64(..)), new_claim(secs(1)));
        let _ = store.insert(&id, &claim).await.ok()?;
        store.replace(&id, claim.version(), &done(None)).await.ok()
    };
    let serves = async || matches!(timeout(secs(2), serve()).await, Ok(Some(Written::Applied)));
    eventually("the store served a new key", serves).await;
}

pub(super) async fn info(url: &str, section: &str, name: &str) -> u64 {
    redis_call::<redis::InfoDict>(url, ("INFO", section)).await.get(name).unwrap()
}

#[cfg(feature = "conformance")]
#[tokio::test(flavor = "multi_thread")]
async fn the_store_conforms_in_both_protocols() {
    let checks = ["resp2", "resp3"].map(async |protocol| {
        let url = format!("{}?protocol={protocol}", redis_url().await);
        tower_idempotency::store::conformance::check(RedisStore::connect(url).await.unwrap()).await;
    });
    join_all(checks).await;
}

#[tokio::test]
async fn a_server_that_cannot_be_used_is_refused_with_the_cause() {
    let primary = RedisServer::start(&[]);
    let replica = RedisServer::replica_of(&primary.url()).await;
    let sentinel = RedisSentinel::watching(&primary).await;
    let (node, locked, down) = (
        RedisServer::start(&["--cluster-enabled", "yes"]),
        RedisServer::start(&["--requirepass", "secret"]),
        RedisServer::start(&[]),
    );
    down.kill();
    for (url, cause) in [
        (replica.url(), "read-only replica"),
        (sentinel.url(), "RedisOptions::sentinel"),
        (node.url(), "RedisStore::connect_cluster"),
        (locked.url(), "NOAUTH"),
        (down.url(), "refused"),
    ] {
        let error = RedisStore::connect(url).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn the_documented_acl_is_enough() {
    let manual = include_str!("../../../../docs/stores.md");
    let rule = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    let (server, logs) = (RedisServer::start(&[]), Logs::capture());
    let () = redis_call(&server.url(), rule.split(' ').collect::<Vec<_>>()).await;
    let store = RedisStore::connect(server.url().replace("//", "//shop:secret@")).await.unwrap();
    replace(&store, &id("a"), insert(&store, &id("a"), claim()).await, done(AT_ONCE)).await;
    let version = insert(&store, &id("b"), done(None)).await;
    eventually("it expired", async || keys(&store).await == ["b"]).await;
    store.purge().await.unwrap();
    assert!(matches!(store.remove(&id("b"), version).await.unwrap(), Written::Applied));

    // A repair, and every kind of query.
    insert(&store, &id("planted"), claim()).await;
    let record = "idempotency:{e1}:r:\x1facme\x1fplanted";
    let _: u64 = redis_call(&server.url(), ("SETRANGE", record, 12, "\x01")).await;
    assert_eq!(due(&store, 1).await, ["planted"]);
    assert_eq!(store.count(&query(10)).await.unwrap(), Some(1));
    let flag = async || redis_call::<String>(&server.url(), ("GETRANGE", record, 12, 12)).await;
    eventually("it was repaired", async || flag().await == "0").await;
    let denials: Vec<HashMap<String, Value>> = redis_call(&server.url(), ("ACL", "LOG")).await;
    for denial in denials {
        let command: String = redis::from_redis_value_ref(&denial["object"]).unwrap();
        assert!(command.starts_with("config") || command.starts_with("client"), "{command}");
    }
    assert_eq!(logs.lines_with(&["WARN", "could not"]), [""; 0]);
}

#[tokio::test]
async fn a_commit_lands_after_closed_connections_and_a_restart() {
    let server = RedisServer::start(&[]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    let version = insert(&store, &id("closed"), claim()).await;
    let _: u64 = redis_call(&server.url(), ("CLIENT", "KILL", "TYPE", "normal")).await;
    replace(&store, &id("closed"), version, done(None)).await;
    let version = insert(&store, &id("restarted"), claim()).await;
    server.restart();
    replace(&store, &id("restarted"), version, done(None)).await;
}

#[tokio::test]
async fn silent_connections_are_replaced() {
    let proxy = Proxy::to(&redis_url().await).await;
    let store = RedisStore::connect(proxy.url()).await.unwrap();
    let version = insert(&store, &id("k"), claim()).await;
    proxy.silence();
    serves_again(&store).await;
    replace(&store, &id("k"), version, done(None)).await;
}

#[tokio::test]
async fn a_demoted_primary_is_left_for_the_one_that_the_address_has_moved_to() {
    let old = RedisServer::start(&[]);
    let new = RedisServer::replica_of(&old.url()).await;
    let proxy = Proxy::to(&old.url()).await;
    let store = RedisStore::connect(proxy.url()).await.unwrap();
    claim_and_settle(&store, &id("before")).await;
    let () = redis_call(&new.url(), ("REPLICAOF", "NO", "ONE")).await;
    proxy.lead_to(&new.url());
    let port = new.url().rsplit(':').next().unwrap().to_owned();
    let () = redis_call(&old.url(), ("REPLICAOF", "127.0.0.1", port)).await;
    claim_and_settle(&store, &id("after")).await;
    assert!(redis_store_at(&new.url()).await.read(&id("after")).await.unwrap().is_some());
}

#[tokio::test]
async fn a_claim_that_gets_no_connection_is_known_not_to_be_sent() {
    let server = RedisServer::start(&[]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    for (fail, mend) in [
        (RedisServer::kill as fn(&_), RedisServer::restart as fn(&_)),
        (RedisServer::freeze, RedisServer::thaw),
    ] {
        let logs = Logs::capture();
        fail(&server);
        eventually("it noticed", async || !logs.lines_with(&["replacing"]).is_empty()).await;
        let error = store.insert(&id("k"), &new_claim(millis(300))).await.unwrap_err();
        assert!(error.changed_nothing() && !error.is_full(), "{error:?}");
        mend(&server);
        serves_again(&store).await;
        assert!(store.read(&id("k")).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn a_claim_whose_time_has_passed_is_not_sent_on_any_connection() {
    let url = redis_url().await;
    for store in [RedisStore::connect(&*url).await.unwrap(), redis_store_at(&url).await] {
        let error = store.insert(&id("k"), &new_claim(Duration::ZERO)).await.unwrap_err();
        assert!(error.changed_nothing());
        assert!(store.read(&id("k")).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn of_a_crowd_of_claims_on_a_stalled_server_most_are_never_sent() {
    let proxy = Proxy::to(&redis_url().await).await;
    let store = RedisStore::connect(proxy.url()).await.unwrap();
    proxy.stall();
    let mut claims = JoinSet::new();
    for key in 0..2000 {
        let store = store.clone();
        claims.spawn(async move { (key, store.insert(&id(key), &new_claim(secs(1))).await) });
    }
    let mut refused = Vec::new();
    while refused.len() < 2000 - 512 {
        let (key, written) = timeout(PATIENCE, claims.join_next()).await.unwrap().unwrap().unwrap();
        assert!(written.unwrap_err().changed_nothing());
        refused.push(key);
    }
    proxy.resume();
    claims.join_all().await;
    serves_again(&store).await;
    for key in refused {
        assert!(store.read(&id(key)).await.unwrap().is_none());
    }
}

/// With no replica to answer, `WAIT` blocks the claims' connection for a second at a time.
#[tokio::test]
async fn an_outcome_passes_claims_that_are_held_up() {
    let server = RedisServer::start(&["--appendfsync", "no"]);
    let options = RedisOptions::new(redis::Client::open(server.url()).unwrap());
    let store = RedisStore::connect_with(options.wait_for_replicas(1)).await.unwrap();
    let owner = redis_store_at(&server.url()).await;
    eventually("an outcome was written while a claim waited", async || {
        let (begun, new) = (id(fastrand::u64(..)), id(fastrand::u64(..)));
        let (version, claim) = (insert(&owner, &begun, claim()).await, new_claim(PATIENCE));
        let settle = async {
            while info(&server.url(), "clients", "blocked_clients").await == 0 {}
            replace(&store, &begun, version, done(None)).await;
        };
        tokio::select! {
            biased;
            _ = store.insert(&new, &claim) => false,
            () = settle => true,
        }
    })
    .await;
}

#[tokio::test]
async fn abandoned_retries_of_a_large_record_do_not_each_fetch_it() {
    let server = RedisServer::start(&["--appendonly", "no"]);
    let options = RedisOptions::new(redis::Client::open(server.url()).unwrap());
    let store = RedisStore::connect_with(options.accept_loss_on_restart()).await.unwrap();
    insert(&store, &id("large"), Write::settled(vec![7; 4 << 20].into(), claim().version(), None))
        .await;
    let (large, small, claim) = (id("large"), id("small"), new_claim(PATIENCE));
    let retries = join_all((0..200).map(|_| store.insert(&large, &claim)));
    tokio::select! {
        biased;
        _ = retries => panic!("a new key waited for all the large replies"),
        _ = insert(&store, &small, new_claim(PATIENCE)) => {}
    }
    assert_eq!(store.read(&large).await.unwrap().unwrap().bytes().len(), 4 << 20);
    let sent = info(&server.url(), "stats", "total_net_output_bytes").await;
    assert!(sent < 100 * (4 << 20), "{sent} bytes were sent");
    let peak = info(&server.url(), "memory", "used_memory_peak").await;
    assert!(peak < 64 << 20, "the server took {peak} bytes");
}

#[tokio::test]
async fn a_small_outcome_passes_large_ones() {
    let server = RedisServer::start(&["--appendfsync", "no"]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    claim_and_settle(&store, &id("loads the script")).await;
    let large = Write::settled(vec![7; 4 << 20].into(), claim().version(), None);
    let finished = AtomicUsize::new(0);
    let large_ones = join_all((0..20).map(async |key| {
        insert(&store, &id(key), large.clone()).await;
        finished.fetch_add(1, SeqCst);
    }));
    let small = async {
        insert(&store, &id("small"), done(None)).await;
        finished.load(SeqCst)
    };
    let (_, ahead) = futures_util::future::join(large_ones, small).await;
    assert!(ahead < 10, "it waited for {ahead}");
}

#[tokio::test]
async fn a_storm_of_retries_runs_few_scripts_and_changes_no_answer() {
    let server = RedisServer::start(&[]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    let large = Write::settled(vec![7; 100_000].into(), claim().version(), None);
    let writes = [("done", done(None)), ("running", claim()), ("large", large)];
    for (key, write) in &writes {
        insert(&store, &id(key), write.clone()).await;
    }
    let meets = async |(key, write): &(&str, Write)| {
        let written = store.insert(&id(key), &claim()).await;
        let Ok(Written::Mismatch(Some(entry))) = written else { panic!("{written:?}") };
        assert_eq!((entry.bytes(), entry.version()), (write.bytes(), write.version()));
        assert!(entry.now().duration_since(entry.written_at()).unwrap() < 2 * PATIENCE);
    };
    for _ in 0..500 {
        meets(&writes[0]).await;
    }
    let stats: redis::InfoDict = redis_call(&server.url(), ("INFO", "commandstats")).await;
    let scripts: String = stats.get("cmdstat_evalsha").unwrap();
    let scripts: u32 = scripts.split(['=', ',']).nth(1).unwrap().parse().unwrap();
    assert!(scripts < 400, "{scripts} scripts ran");
    meets(&writes[1]).await;
    meets(&writes[2]).await;
    insert(&store, &id("new"), claim()).await;
}

#[tokio::test]
async fn a_claim_that_meets_a_stall_in_a_storm_of_retries_is_known_not_to_be_sent() {
    let server = RedisServer::start(&[]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    claim_and_settle(&store, &id("done")).await;
    for _ in 0..50 {
        let _ = store.insert(&id("done"), &claim()).await.unwrap();
    }
    server.freeze();
    let refused = timeout(PATIENCE, store.insert(&id("new"), &new_claim(millis(100)))).await;
    assert!(refused.unwrap().unwrap_err().changed_nothing());
}

#[tokio::test]
async fn the_connections_close_with_the_last_clone() {
    let server = RedisServer::start(&[]);
    let store = RedisStore::connect(server.url()).await.unwrap();
    claim_and_settle(&store, &id("k")).await;
    drop(store);
    let is_alone = async || info(&server.url(), "clients", "connected_clients").await == 1;
    eventually("they closed", is_alone).await;
}

#[test]
fn the_store_outlives_the_runtime_that_connected_it() {
    let server = RedisServer::start(&[]);
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let store = runtime().block_on(RedisStore::connect(server.url())).unwrap();
    runtime().block_on(claim_and_settle(&store, &id("k")));
}
