//! The tests that run the crate in this process: a module per behaviour. Those in `e2e` start its examples.

#[cfg(feature = "admin")]
mod admin;
mod careless;
#[cfg(feature = "client")]
mod client;
#[cfg(feature = "console")]
mod console;
mod decisions;
#[cfg(all(
    feature = "axum",
    feature = "conformance",
    feature = "deadpool-postgres-0-15",
    feature = "diesel-async-0-10",
    feature = "sea-orm-2"
))]
mod drivers;
mod formats;
mod grpc;
mod jobs;
mod layer;
mod manual;
mod observability;
mod operators;
#[cfg(feature = "axum")]
mod payments;
mod recipes;
mod reconciling;
mod recovery;
mod rollout;
mod security;
#[cfg(feature = "metrics")]
mod series;
mod servers;
mod simulation;
mod steps;
mod stores;
mod streams;
mod support;
#[cfg(all(feature = "axum", feature = "postgres"))]
mod transactional;
#[cfg(all(
    feature = "axum",
    feature = "postgres",
    feature = "redis",
    feature = "sealing",
    feature = "sqlite"
))]
mod upgrades;
