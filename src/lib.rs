//! Idempotency keys for any tower service.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[allow(dead_code, unused_imports)]
pub mod fingerprint;
mod key;
pub mod store;

#[cfg(feature = "postgres")]
pub use self::store::PostgresStore;
#[cfg(feature = "redis")]
pub use self::store::RedisStore;
#[cfg(feature = "sqlite")]
pub use self::store::SqliteStore;
pub use self::{
    key::InvalidName,
    store::{MemoryStore, Store},
};
