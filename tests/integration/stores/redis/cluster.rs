//! A cluster on the store's own connections, while a primary dies or freezes.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::Client;
use sha2::{Digest, Sha256};
use tokio::{
    task::JoinSet,
    time::{Instant, interval, timeout},
};
use tower_idempotency::{RedisStore, Store, store::RedisOptions};

use super::{
    connections::new_claim,
    schedule::{due, query},
};
use crate::{
    servers::{RedisCluster, RedisServer, redis_call},
    stores::support::*,
    support::{App, PATIENCE, created, keyed, layer, secs},
};

/// Tells whether a key is on the first primary.
async fn on_first_primary(cluster: &RedisCluster) -> impl Fn(&str) -> bool + use<> {
    let mut slots = redis::pipe();
    for bucket in 0..256 {
        slots.cmd("CLUSTER").arg("KEYSLOT").arg(format!("{bucket:02x}"));
    }
    let mut raw = crate::servers::redis_connection(&cluster.nodes[0].url()).await;
    let slots: Vec<u16> = slots.query_async(&mut raw).await.unwrap();
    move |key| slots[usize::from(Sha256::digest(id(key).as_str())[0])] <= 5460
}

#[cfg(feature = "conformance")]
#[tokio::test(flavor = "multi_thread")]
async fn the_store_conforms() {
    let cluster = RedisCluster::start(&[]).await;
    let store = RedisStore::connect_cluster([cluster.nodes[0].url()]).await.unwrap();
    tower_idempotency::store::conformance::check(store).await;
}

#[tokio::test]
async fn a_silent_shard_fails_alone_and_only_all_of_them_are_an_outage() {
    let cluster = RedisCluster::start(&["--cluster-node-timeout", "600000"]).await;
    let is_on_first = on_first_primary(&cluster).await;
    let store = RedisStore::connect_cluster([cluster.nodes[0].url()]).await.unwrap();
    let (lost, mut kept): (Vec<_>, Vec<_>) =
        (0..60).map(|key| key.to_string()).partition(|key| is_on_first(key));
    for key in lost.iter().chain(&kept) {
        insert(&store, &id(key), claim()).await;
    }
    cluster.nodes[0].freeze();

    let error = store.read(&id(&lost[0])).await.unwrap_err();
    assert!(!error.is_outage(), "{error:?}");
    eventually("a claim was known not to be sent", async || {
        let error = store.insert(&id(&lost[0]), &new_claim(PATIENCE)).await.unwrap_err();
        !error.is_outage() && error.changed_nothing()
    })
    .await;
    let mut found = due(&store, 7).await;
    found.sort();
    kept.sort();
    assert_eq!(found, kept);
    assert!(store.count(&query(100)).await.is_err(), "a part was counted as the whole");
    let late = RedisStore::connect_cluster(cluster.urls()).await.unwrap();
    assert!(late.read(&id(&kept[0])).await.unwrap().is_some());

    cluster.nodes[1..].iter().for_each(RedisServer::freeze);
    let is_outage = async || store.read(&id(&kept[0])).await.is_err_and(|error| error.is_outage());
    eventually("it was an outage", is_outage).await;
    cluster.nodes.iter().for_each(RedisServer::thaw);
    let is_whole = async || store.count(&query(100)).await.is_ok_and(|count| count == Some(60));
    eventually("every shard was back", is_whole).await;
}

struct Sent {
    key: String,
    at: Instant,
    answered_at: Instant,
    is_served: bool,
}

/// What a failover did to new keys that came at a fixed rate.
#[derive(Debug)]
struct Figures {
    sent_to_other_shards: usize,
    refused_on_other_shards: usize,
    /// From the promotion to the last answer that was a refusal or took over a second.
    whole_after: Duration,
}

/// Has the first primary `fail` under load, and checks that no key runs twice.
async fn fails_over(fail: fn(&RedisServer), per_second: u32) -> Figures {
    let tolerant = ["--cluster-node-timeout", "3000", "--cluster-require-full-coverage", "no"];
    let cluster = RedisCluster::start(&tolerant).await;
    // The promoted replica needs one of its own, for claims to wait for.
    let replicas = cluster.add_replicas(&[0, 0, 1, 2], &tolerant).await;
    let is_on_first = on_first_primary(&cluster).await;
    let seed = Client::open(cluster.nodes[0].url()).unwrap();
    let options = RedisOptions::cluster([seed]).wait_for_replicas(1);
    let layer = layer(RedisStore::connect_with(options).await.unwrap());
    let runs = Arc::new(Mutex::new(HashMap::<_, u32>::new()));
    let app = App::with(&layer, {
        let runs = runs.clone();
        move |run, request: axum::extract::Request| {
            let key = request.headers()["idempotency-key"].to_str().unwrap().to_owned();
            *runs.lock().unwrap().entry(key).or_default() += 1;
            async move { created(run) }
        }
    });

    let sent = Arc::new(Mutex::new(Vec::<Sent>::new()));
    let mut requests = JoinSet::new();
    let load = async {
        let mut ticks = interval(secs(1) / per_second);
        loop {
            ticks.tick().await;
            let (key, at, sent) = (format!("k{}", requests.len()), Instant::now(), sent.clone());
            let answer = app.send(keyed(&key));
            requests.spawn(async move {
                let is_served = answer.await.status == 201;
                sent.lock().unwrap().push(Sent { key, at, answered_at: Instant::now(), is_served });
            });
        }
    };
    let is_whole = async || {
        let since = Instant::now();
        eventually("every shard served", async || {
            let sent = sent.lock().unwrap();
            let latest = sent.iter().rev().take_while(|sent| sent.is_served && sent.at > since);
            latest.count() > per_second as usize
        })
        .await;
    };
    let is_primary = async |replica: &RedisServer| {
        redis_call::<String>(&replica.url(), ("INFO", "replication")).await.contains("role:master")
    };
    let failover = async {
        is_whole().await;
        let failed_at = Instant::now();
        fail(&cluster.nodes[0]);
        let is_promoted = async || is_primary(&replicas[0]).await || is_primary(&replicas[1]).await;
        eventually("a replica was promoted", is_promoted).await;
        let promoted_at = Instant::now();
        is_whole().await;
        // A frozen primary wakes up, and still takes itself for one.
        cluster.nodes[0].thaw();
        is_whole().await;
        (failed_at, promoted_at)
    };
    let (failed_at, promoted_at) =
        tokio::select! { times = failover => times, times = load => times };
    timeout(PATIENCE, requests.join_all()).await.unwrap();

    let sent = std::mem::take(&mut *sent.lock().unwrap());
    for chunk in sent.chunks(50) {
        futures_util::future::join_all(chunk.iter().map(|sent| app.send(keyed(&sent.key)))).await;
    }
    assert_eq!(runs.lock().unwrap().iter().find(|&(_, &runs)| runs > 1), None);
    assert!(sent.iter().any(|sent| !sent.is_served), "no key met the fault");

    let others = || sent.iter().filter(|sent| sent.at > failed_at && !is_on_first(&sent.key));
    let troubled =
        sent.iter().filter(|sent| !sent.is_served || sent.answered_at > sent.at + secs(1));
    let figures = Figures {
        sent_to_other_shards: others().count(),
        refused_on_other_shards: others().filter(|sent| !sent.is_served).count(),
        whole_after: troubled.map(|sent| sent.answered_at - promoted_at).max().unwrap_or_default(),
    };
    println!("{} keys, promoted after {:?}: {figures:?}", sent.len(), promoted_at - failed_at);
    figures
}

/// On a loaded machine a replica can miss a claim's second. An open breaker would refuse most keys.
#[tokio::test]
async fn the_other_shards_keep_serving_while_a_frozen_primary_is_replaced() {
    let figures = fails_over(RedisServer::freeze, 40).await;
    assert!(figures.refused_on_other_shards * 10 < figures.sent_to_other_shards, "{figures:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a quiet machine"]
async fn service_is_whole_within_10_s_of_a_promotion() {
    for fail in [RedisServer::kill, RedisServer::freeze] {
        let figures = fails_over(fail, 300).await;
        assert!(
            figures.refused_on_other_shards == 0 && figures.whole_after < secs(10),
            "{figures:?}"
        );
    }
}
