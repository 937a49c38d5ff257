//! Every store passes the conformance suite, and broken ones do not.

use tower_idempotency::{
    MemoryStore, Store, async_trait,
    store::{
        DuePage, Entry, Page, Query, RecordId, StoreError, Version, Write, Written, conformance,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_store_conforms() {
    conformance::check(MemoryStore::new()).await;
}

#[cfg(feature = "sqlite")]
#[tokio::test(flavor = "multi_thread")]
async fn the_sqlite_store_conforms() {
    conformance::check(crate::servers::sqlite_store().await).await;
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn the_postgres_store_conforms_at_every_isolation_level() {
    let checks = [r"read\ committed", r"repeatable\ read", "serializable"].map(async |level| {
        let url = crate::servers::postgres_url().await;
        let url = format!("{url}&options=-c default_transaction_isolation={level}");
        conformance::check(crate::servers::postgres_store_at(&url).await).await;
    });
    futures_util::future::join_all(checks).await;
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread")]
async fn the_redis_store_conforms_in_both_protocols() {
    let checks = ["resp2", "resp3"].map(async |protocol| {
        let url = format!("{}?protocol={protocol}", crate::servers::redis_url().await);
        conformance::check(crate::servers::redis_store_at(&url).await).await;
    });
    futures_util::future::join_all(checks).await;
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread")]
async fn the_redis_store_conforms_on_a_cluster() {
    let cluster = crate::servers::RedisCluster::start(&[]).await;
    let store = tower_idempotency::RedisStore::new(cluster.connection().await).await.unwrap();
    conformance::check(store).await;
}

#[tokio::test(start_paused = true)]
async fn the_suite_leaves_a_store_as_it_found_it() {
    let store = MemoryStore::new();
    let write = Write::unsettled("mine".into(), Version::from_bits(1));
    let _ = store.insert(&RecordId::new("", "scope", "key").unwrap(), &write).await.unwrap();
    let used = store.used_bytes();
    conformance::check(store.clone()).await;
    assert_eq!(store.used_bytes(), used);
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "of racing inserts exactly one applies")]
async fn a_claim_that_is_not_atomic_is_caught() {
    conformance::check(Broken(MemoryStore::new(), Fault::ChecksThenWrites)).await;
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "a replace applies only at the expected version")]
async fn an_ignored_version_is_caught() {
    conformance::check(Broken(MemoryStore::new(), Fault::IgnoresVersion)).await;
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "an expired entry is absent to every method")]
async fn an_ignored_expiry_is_caught() {
    conformance::check(Broken(MemoryStore::new(), Fault::IgnoresExpiry)).await;
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "an entry is due once the time of its last write has come")]
async fn an_ignored_due_time_is_caught() {
    conformance::check(Broken(MemoryStore::new(), Fault::IgnoresDueTimes)).await;
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "a group has the entries whose last write put them there")]
async fn a_lost_group_is_caught() {
    conformance::check(Broken(MemoryStore::new(), Fault::LosesGroups)).await;
}

#[tokio::test(start_paused = true)]
async fn a_store_without_due_times_or_groups_conforms() {
    conformance::check(Broken(MemoryStore::new(), Fault::None)).await;
}

#[derive(PartialEq)]
enum Fault {
    None,
    IgnoresDueTimes,
    LosesGroups,
    ChecksThenWrites,
    IgnoresVersion,
    IgnoresExpiry,
}

struct Broken(MemoryStore, Fault);

impl Broken {
    async fn overwrite(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        match self.0.read(id).await? {
            Some(entry) => self.0.replace(id, entry.version(), write).await,
            None => self.0.insert(id, write).await,
        }
    }

    /// Drops due times and groups. Long lives are left alone, so that it takes waiting to find that fault.
    fn distort(&self, write: &Write) -> Write {
        if write.is_unsettled() {
            return Write::unsettled(write.bytes().clone(), write.version());
        }
        let is_short = write.time_to_live().is_some_and(|time| time.as_secs() < 60);
        match self.1 == Fault::IgnoresExpiry && is_short {
            true => Write::settled(write.bytes().clone(), write.version(), None),
            false => write.clone(),
        }
    }
}

#[async_trait]
impl Store for Broken {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.0.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        if self.1 == Fault::ChecksThenWrites && self.0.read(id).await?.is_none() {
            tokio::task::yield_now().await;
            return self.overwrite(id, write).await;
        }
        self.0.insert(id, &self.distort(write)).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if self.1 == Fault::IgnoresVersion && self.0.read(id).await?.is_some() {
            return self.overwrite(id, write).await;
        }
        self.0.replace(id, expected, &self.distort(write)).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.0.remove(id, expected).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        if query.group().is_none() || self.1 == Fault::LosesGroups {
            return self.0.list(query).await;
        }
        // Every unsettled entry has been written to the default group.
        self.0.list(&query.clone().with_group(Default::default())).await
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        if self.1 == Fault::IgnoresDueTimes { self.0.due(query).await } else { Ok(None) }
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.0.purge().await
    }
}
