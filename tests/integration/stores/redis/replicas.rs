//! Waiting for replicas, and following Sentinel.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::future::join_all;
use http::StatusCode;
use tower_idempotency::{
    Attempt, RedisStore, Store,
    store::{RedisOptions, Written},
};

use super::connections::{new_claim, serves_again};
use crate::{
    servers::{Proxy, RedisSentinel, RedisServer, redis_call, redis_store_at},
    stores::support::*,
    support::{App, Gate, PATIENCE, keyed, layer, secs},
};

async fn waiting_for_a_replica(url: String) -> RedisStore {
    let options = RedisOptions::new(redis::Client::open(url).unwrap());
    RedisStore::connect_with(options.wait_for_replicas(1)).await.unwrap()
}

/// Claims these keys at once, and gives those whose handlers would run.
async fn granted(store: &RedisStore, keys: std::ops::Range<u32>) -> Vec<u32> {
    let claims = keys.map(async |key| {
        let written = store.insert(&id(key), &new_claim(PATIENCE)).await;
        matches!(written, Ok(Written::Applied)).then_some(key)
    });
    join_all(claims).await.into_iter().flatten().collect()
}

#[tokio::test]
async fn a_replica_that_is_cut_off_and_promoted_has_every_claim_that_was_granted() {
    let primary = RedisServer::start(&["--appendfsync", "no"]);
    let wire = Proxy::to(&primary.url()).await;
    let replica = RedisServer::replica_of(&wire.url()).await;
    let store = waiting_for_a_replica(primary.url()).await;
    serves_again(&store).await;
    let mut ran = granted(&store, 0..200).await;
    wire.stall();
    ran.extend(granted(&store, 200..400).await);
    // The claim is on the primary, so it has to be withdrawn.
    assert!(!store.insert(&id("k"), &new_claim(PATIENCE)).await.unwrap_err().changed_nothing());

    primary.kill();
    let () = redis_call(&replica.url(), ("REPLICAOF", "NO", "ONE")).await;
    let ran_again = granted(&redis_store_at(&replica.url()).await, 0..400).await;
    assert!(!ran.is_empty() && ran_again.len() >= 200);
    assert_eq!(ran.iter().find(|key| ran_again.contains(key)), None);
}

#[tokio::test]
async fn a_claim_whose_reply_was_lost_still_waits_for_the_replica() {
    let primary = RedisServer::start(&[]);
    let replica = RedisServer::replica_of(&primary.url()).await;
    let proxy = Proxy::to(&primary.url()).await;
    let store = waiting_for_a_replica(proxy.url()).await;
    serves_again(&store).await;
    replica.freeze();
    proxy.drop_reply_to("lost-key");
    let error = store.insert(&id("lost-key"), &new_claim(PATIENCE)).await.unwrap_err();
    assert!(format!("{error:?}").contains("0 of 1 replicas"), "{error:?}");
    assert_eq!((proxy.dropped_replies(), error.changed_nothing()), (1, false));
}

#[tokio::test]
async fn a_renewal_waits_for_the_replica_even_after_a_lost_reply_and_an_outcome_does_not() {
    let primary = RedisServer::start(&[]);
    let replica = RedisServer::replica_of(&primary.url()).await;
    let proxy = Proxy::to(&primary.url()).await;
    let store = waiting_for_a_replica(proxy.url()).await;
    serves_again(&store).await;
    let mut version = insert(&redis_store_at(&primary.url()).await, &id("own-key"), claim()).await;
    replica.freeze();
    for loses_reply in [false, true] {
        if loses_reply {
            proxy.drop_reply_to("own-key");
        }
        let renewal = claim();
        let error = store.replace(&id("own-key"), version, &renewal).await.unwrap_err();
        assert!(format!("{error:?}").contains("0 of 1 replicas"), "{error:?}");
        version = renewal.version();
    }
    assert_eq!(proxy.dropped_replies(), 1);
    replace(&store, &id("own-key"), version, done(None)).await;
}

/// The replica has the claim, and so would resume the request, but it never gets the step's intent.
#[tokio::test]
async fn a_once_step_runs_once_across_the_promotion_of_a_replica_that_was_cut_off() {
    let primary = RedisServer::start(&["--appendfsync", "no"]);
    let wire = Proxy::to(&primary.url()).await;
    let replica = RedisServer::replica_of(&wire.url()).await;
    let store = waiting_for_a_replica(primary.url()).await;
    serves_again(&store).await;

    let (charges, gate) = (Arc::new(AtomicUsize::new(0)), Gate::new());
    let app = |store| {
        let (charges, gate) = (charges.clone(), gate.clone());
        let layer = layer(store).resumable().takes_steps("POST /v1/charges").lease(secs(4));
        App::with(&layer, move |_, request: axum::extract::Request| {
            let steps = request.extensions().get::<Attempt>().unwrap().steps();
            let (charges, passed) = (charges.clone(), gate.pass());
            async move {
                passed.await;
                let charge = async |_: &str| Ok::<_, StatusCode>(charges.fetch_add(1, SeqCst));
                steps.once("charge", charge).await.map(drop)
            }
        })
    };
    let before = app(store);
    // On a loaded machine, even a replica that is connected can miss a claim's second.
    let first = tokio::spawn(async move { while before.send(keyed("k")).await.status == 503 {} });
    gate.reached_by(1).await;
    wire.stall();
    gate.open();
    first.await.unwrap();

    primary.kill();
    let () = redis_call(&replica.url(), ("REPLICAOF", "NO", "ONE")).await;
    let app = app(redis_store_at(&replica.url()).await);
    eventually("it was resumed", async || app.send(keyed("k")).await.status == 200).await;
    assert_eq!(charges.load(SeqCst), 1);
}

#[tokio::test]
async fn sentinel_is_followed_when_the_primary_dies_or_freezes() {
    let failovers = [RedisServer::kill as fn(&_), RedisServer::freeze].map(async |fail| {
        let primary = RedisServer::start(&[]);
        let _replica = RedisServer::replica_of(&primary.url()).await;
        let sentinel = RedisSentinel::watching(&primary).await;
        let options = RedisOptions::sentinel(sentinel.client()).wait_for_replicas(1);
        let store = RedisStore::connect_with(options).await.unwrap();
        serves_again(&store).await;
        let version = insert(&store, &id("k"), new_claim(PATIENCE)).await;
        fail(&primary);
        let (id, outcome) = (id("k"), done(None));
        eventually("the outcome was written", async || {
            let write = store.replace(&id, version, &outcome);
            let written = tokio::time::timeout(secs(1), write).await;
            matches!(written, Ok(Ok(Written::Applied)))
        })
        .await;
    });
    join_all(failovers).await;
}

/// Sentinel is kept from demoting the old primary, which would take claims for ever.
#[tokio::test]
async fn sentinel_is_followed_while_the_old_primary_still_answers() {
    let unruly = ["--rename-command", "SLAVEOF", "", "--rename-command", "REPLICAOF", ""];
    let primary = RedisServer::start(&unruly);
    let replica = RedisServer::replica_of(&primary.url()).await;
    let sentinel = RedisSentinel::watching(&primary).await;
    let store = RedisStore::connect_with(RedisOptions::sentinel(sentinel.client())).await.unwrap();
    let () = redis_call(&sentinel.url(), ("SENTINEL", "FAILOVER", "main")).await;
    let promoted = redis_store_at(&replica.url()).await;
    eventually("a record was on the new primary alone", async || {
        let id = id(fastrand::u64(..));
        store.insert(&id, &claim()).await.is_ok()
            && promoted.read(&id).await.is_ok_and(|entry| entry.is_some())
            && redis_store_at(&primary.url()).await.read(&id).await.unwrap().is_none()
    })
    .await;
}
