//! The stores by themselves, without the engine.

#[cfg(feature = "conformance")]
mod conformance;
#[cfg(feature = "redis")]
mod lost_data;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
mod support;
