//! The stores by themselves, without the engine.

#[cfg(feature = "conformance")]
mod conformance;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
mod postgres_batches;
#[cfg(feature = "postgres")]
mod postgres_claims;
#[cfg(feature = "postgres")]
mod postgres_connections;
#[cfg(feature = "postgres")]
mod postgres_trouble;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql_due;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql_losses;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(feature = "sqlite")]
mod sqlite_batches;
#[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
mod support;
