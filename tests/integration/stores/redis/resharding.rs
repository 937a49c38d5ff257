//! Listing and purging while a cluster moves a slot.

use std::{num::NonZeroUsize, time::Duration};

use redis::cluster::ClusterClient;
use sha2::{Digest, Sha256};
use tower_idempotency::{
    RedisStore, Store,
    store::{Query, RecordId},
};

use super::schedule::due;
use crate::{
    servers::{RedisCluster, redis_call},
    stores::support::*,
};

/// A store, 20 ids of its bucket `00`, and that bucket's way from one node to another.
struct Move {
    store: RedisStore,
    ids: Vec<RecordId>,
    cluster: RedisCluster,
    slot: usize,
    from: String,
    to: String,
}

impl Move {
    async fn new(is_own: bool) -> Self {
        let cluster = RedisCluster::start(&[]).await;
        let urls: Vec<_> = cluster.nodes.iter().map(|node| node.url()).collect();
        // By default the client meets TRYAGAIN with minutes of retries.
        let client = ClusterClient::builder(urls.clone()).min_retry_wait(1).max_retry_wait(10);
        let client = client.connection_timeout(Duration::from_secs(30)).build().unwrap();
        let store = match is_own {
            true => RedisStore::connect_cluster(urls.clone()).await.unwrap(),
            false => RedisStore::new(client.get_async_connection().await.unwrap()).await.unwrap(),
        };
        let ids = (0..).map(id).filter(|id| Sha256::digest(id.as_str())[0] == 0).take(20).collect();
        let slot: usize = redis_call(&urls[0], ("CLUSTER", "KEYSLOT", "{00}")).await;
        let owner = [5460, 10922].iter().filter(|&&last| slot > last).count();
        let (from, to) = (urls[owner].clone(), urls[(owner + 1) % 3].clone());
        Self { store, ids, cluster, slot, from, to }
    }

    async fn set_slot(&self, on: &str, state: &str, other: &str) {
        let other: String = redis_call(other, ("CLUSTER", "MYID")).await;
        redis_call(on, ("CLUSTER", "SETSLOT", self.slot, state, other)).await
    }

    async fn migrate(&self, pattern: &str) {
        let keys: Vec<String> = redis_call(&self.from, ("KEYS", pattern)).await;
        assert!(!keys.is_empty());
        let port = self.to.rsplit(':').next().unwrap();
        redis_call(&self.from, ("MIGRATE", "127.0.0.1", port, "", 0, 30_000, "KEYS", keys)).await
    }

    /// Moves the keys that match, and leaves the others behind.
    async fn begin(&self, pattern: &str) {
        self.set_slot(&self.to, "IMPORTING", &self.from).await;
        self.set_slot(&self.from, "MIGRATING", &self.to).await;
        self.migrate(pattern).await;
    }

    async fn finish(&self) {
        self.migrate("*{00}*").await;
        self.set_slot(&self.to, "NODE", &self.to).await;
        for node in &self.cluster.nodes {
            self.set_slot(&node.url(), "NODE", &self.to).await;
        }
    }

    async fn listed(&self, unsettled_only: bool) -> Option<usize> {
        let query = Query::new("", None, NonZeroUsize::MAX).unwrap();
        let page = self.store.list(&query.with_unsettled_only(unsettled_only)).await;
        page.ok().map(|page| page.entries().len())
    }
}

#[tokio::test]
async fn a_listing_while_a_slot_moves_is_whole_and_unlists_nothing() {
    let (index, records) = ("*{00}:unsettled", "*{00}:r:*[0-4]");
    for (moved_first, is_own) in [(index, false), (records, false), (index, true), (records, true)]
    {
        let slot = Move::new(is_own).await;
        for id in &slot.ids {
            insert(&slot.store, id, claim()).await;
        }
        slot.begin(moved_first).await;
        let meanwhile = [slot.listed(true).await, slot.listed(false).await];
        slot.finish().await;
        assert_eq!(slot.listed(true).await, Some(20));
        assert_eq!(meanwhile, [Some(20); 2]);
    }
}

/// Each record had an expiry before it was written again, so the purge has to look at it.
#[tokio::test]
async fn a_purge_while_a_slot_moves_unlists_no_live_record() {
    let slot = Move::new(false).await;
    for id in &slot.ids {
        insert(&slot.store, id, done(AT_ONCE)).await;
        eventually("it expired", async || slot.store.read(id).await.unwrap().is_none()).await;
        insert(&slot.store, id, done(None)).await;
    }
    // The indexes `expiring` and `settled` move first.
    slot.begin("*{00}:[es]*").await;
    assert_eq!(slot.store.purge().await.unwrap_or(0), 0);
    slot.finish().await;
    assert_eq!(slot.store.purge().await.unwrap(), 0);
    assert_eq!(slot.listed(false).await, Some(20));
}

#[tokio::test]
async fn writes_follow_a_slot_that_has_moved_and_a_repair_meanwhile_unlists_nothing() {
    let slot = Move::new(true).await;
    let mut versions = Vec::new();
    for id in &slot.ids {
        versions.push(insert(&slot.store, id, claim()).await);
    }
    slot.begin("*{00}:r:*[0-4]").await;
    assert_eq!(due(&slot.store, 100).await.len(), 20);
    slot.finish().await;
    assert_eq!(due(&slot.store, 100).await.len(), 20);
    for (id, version) in slot.ids.iter().zip(versions) {
        replace(&slot.store, id, version, done(None)).await;
    }
    assert_eq!(slot.listed(true).await, Some(0));
}
