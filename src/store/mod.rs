//! Where records are kept.
//!
//! A [`Store`] is a versioned register with no policy in it: it never looks into the bytes that it
//! holds, and every rule about what may run lives above it.

#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(any(feature = "postgres-core", feature = "redis", feature = "sqlite"))]
mod durable;
mod entry;
mod error;
mod id;
mod listing;
mod memory;
#[cfg(feature = "postgres-core")]
pub mod postgres;
pub(crate) mod reclaimer;
#[cfg(feature = "redis")]
mod redis_store;
#[cfg(any(feature = "postgres-core", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
mod transactional;
#[cfg(any(feature = "postgres-core", feature = "redis", feature = "sqlite"))]
mod witness;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
#[cfg(feature = "redis")]
pub use redis;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use sqlx;

#[cfg(feature = "postgres")]
pub use self::postgres::PostgresStore;
#[cfg(feature = "redis")]
pub use self::redis_store::{RedisOptions, RedisStore};
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
pub use self::{
    entry::{Entry, Group, InvalidVersion, Version, Write, Written},
    error::StoreError,
    id::RecordId,
    listing::{DuePage, Page, Query},
    memory::MemoryStore,
    transactional::{
        HandlerWrites, OpenTransaction, TransactionClaim, TransactionError, TransactionalStore,
    },
};

/// Keeps records atomically.
///
/// An implementation promises that:
///
/// - each call is atomic, and what it acknowledged is seen by every later call, from any process;
/// - an expired entry is absent to every method;
/// - an entry that has not expired is never dropped, whatever the pressure;
/// - all times come from one clock, the store's own.
///
/// A call that fails or is dropped may still take effect, late or twice. The engine copes with that.
///
/// Implement it with [`async_trait`](crate::async_trait), and check the result with the suite behind
/// the `conformance` feature.
///
/// ```
/// use tower_idempotency::{
///     MemoryStore, Store,
///     store::{RecordId, Version, Write, Written},
/// };
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (store, id) = (MemoryStore::new(), RecordId::new("", "acme", "order-17")?);
/// let [first, second] = [1, 2].map(|n| Write::unsettled("claim".into(), Version::from_bits(n)));
/// assert!(matches!(store.insert(&id, &first).await?, Written::Applied));
/// assert!(matches!(store.insert(&id, &second).await?, Written::Mismatch(Some(_))));
/// assert!(matches!(store.replace(&id, first.version(), &second).await?, Written::Applied));
/// # Ok(())
/// # }
/// ```
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Returns the entry under `id`.
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError>;

    /// Writes if there is no entry under `id`, and otherwise returns the one that is there.
    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError>;

    /// Writes if the entry under `id` has the `expected` version, and otherwise returns what is there.
    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError>;

    /// Removes the entry under `id` if it has the `expected` version, and otherwise returns what is
    /// there.
    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError>;

    /// Returns a page of the entries that match, in an order of the store's choosing.
    ///
    /// An entry that matches from the first page to the last is listed exactly once. Listing
    /// unsettled entries must stay fast however many settled ones there are.
    async fn list(&self, query: &Query) -> Result<Page, StoreError>;

    /// Returns a page of the ids under the query's prefix whose [due time](Write::due_in) has come. An
    /// unsettled entry that was written without one is due.
    ///
    /// Recovery calls this on every pass, so it must cost what is due, and next to nothing when nothing
    /// is. It may list an id that is no longer due. `None`, the default, says that the store keeps no
    /// due times: recovery then lists all that is unsettled.
    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        let _ = query;
        Ok(None)
    }

    /// Counts the unsettled entries of the query's namespace and [group](Query::group), without reading
    /// them. It may stop at the query's limit. `None`, the default, says that the store cannot.
    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        let _ = query;
        Ok(None)
    }

    /// Reclaims the space of expired entries, and returns how many it removed.
    ///
    /// The stores of this crate also do so in the background.
    async fn purge(&self) -> Result<u64, StoreError>;

    /// Begins a transaction on the store's own database, for a transaction step. It holds no record
    /// until it commits. `None`, the default, says that the store has no such transactions.
    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        Ok(None)
    }

    /// How long settled records are kept unless the application says; `None` is for ever. After that
    /// their keys run anew, so only a store that cannot keep them should set a limit.
    fn default_retention(&self) -> Option<Duration> {
        None
    }

    /// Whether a read costs next to nothing. If so, the engine reads before it claims, which spares
    /// an identical retry its fingerprint.
    fn reads_are_cheap(&self) -> bool {
        false
    }
}

/// Lets an application choose its store at run time, as `Arc<dyn Store>`.
// Written out, because `#[async_trait]` would box each future a second time.
#[deny(clippy::missing_trait_methods)]
impl<S: Store + ?Sized> Store for Arc<S> {
    fn read<'a: 'f, 'b: 'f, 'f>(&'a self, id: &'b RecordId) -> Call<'f, Option<Entry>> {
        S::read(self, id)
    }

    fn insert<'a: 'f, 'b: 'f, 'c: 'f, 'f>(
        &'a self,
        id: &'b RecordId,
        write: &'c Write,
    ) -> Call<'f, Written> {
        S::insert(self, id, write)
    }

    fn replace<'a: 'f, 'b: 'f, 'c: 'f, 'f>(
        &'a self,
        id: &'b RecordId,
        expected: Version,
        write: &'c Write,
    ) -> Call<'f, Written> {
        S::replace(self, id, expected, write)
    }

    fn remove<'a: 'f, 'b: 'f, 'f>(
        &'a self,
        id: &'b RecordId,
        expected: Version,
    ) -> Call<'f, Written> {
        S::remove(self, id, expected)
    }

    fn list<'a: 'f, 'b: 'f, 'f>(&'a self, query: &'b Query) -> Call<'f, Page> {
        S::list(self, query)
    }

    fn due<'a: 'f, 'b: 'f, 'f>(&'a self, query: &'b Query) -> Call<'f, Option<DuePage>> {
        S::due(self, query)
    }

    fn count<'a: 'f, 'b: 'f, 'f>(&'a self, query: &'b Query) -> Call<'f, Option<u64>> {
        S::count(self, query)
    }

    fn purge<'a: 'f, 'f>(&'a self) -> Call<'f, u64> {
        S::purge(self)
    }

    fn begin_transaction<'a: 'f, 'f>(&'a self) -> Call<'f, Option<Box<dyn OpenTransaction>>> {
        S::begin_transaction(self)
    }

    fn default_retention(&self) -> Option<Duration> {
        S::default_retention(self)
    }

    fn reads_are_cheap(&self) -> bool {
        S::reads_are_cheap(self)
    }
}

type Call<'f, T> = futures_util::future::BoxFuture<'f, Result<T, StoreError>>;
