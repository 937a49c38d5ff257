//! Throwaway servers on loopback, and fresh stores on them.
//!
//! `*_store()` and `*_url()` are cheap: each call gets an empty corner of one server that the whole
//! test process shares. A test that kills or reconfigures a server starts its own.

// Which helpers are used depends on the features.
#![allow(dead_code, unused_imports)]

#[cfg(feature = "postgres")]
mod pgbouncer;
#[cfg(feature = "postgres")]
mod postgres;
mod proxy;
#[cfg(feature = "redis")]
mod redis;
mod slow_link;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
mod supervisor;

#[cfg(feature = "redis")]
pub(crate) use self::redis::*;
#[cfg(feature = "sqlite")]
pub(crate) use self::sqlite::*;
#[cfg(feature = "postgres")]
pub(crate) use self::{pgbouncer::PgBouncer, postgres::*};
pub(crate) use self::{proxy::Proxy, slow_link::SlowLink};

/// An empty store on the shared server.
#[cfg(feature = "postgres")]
pub(crate) async fn postgres_store() -> tower_idempotency::PostgresStore {
    postgres_store_at(&postgres_url().await).await
}

/// A store with a pool of its own, and its table created.
#[cfg(feature = "postgres")]
pub(crate) async fn postgres_store_at(url: &str) -> tower_idempotency::PostgresStore {
    let store = tower_idempotency::PostgresStore::new(sqlx::PgPool::connect(url).await.unwrap());
    store.create_schema().await.unwrap();
    store
}
