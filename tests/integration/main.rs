//! The one integration test binary: a module per behaviour.

#[cfg(feature = "admin")]
mod admin;
#[cfg(feature = "client")]
mod client;
mod decisions;
#[cfg(all(
    feature = "axum",
    feature = "conformance",
    feature = "deadpool-postgres-0-15",
    feature = "diesel-async-0-10",
    feature = "sea-orm-2"
))]
mod drivers;
mod examples;
mod formats;
mod grpc;
mod jobs;
mod layer;
mod manual;
mod observability;
#[cfg(feature = "_openapi-tests")]
mod openapi;
mod operators;
#[cfg(all(unix, feature = "admin", feature = "postgres", feature = "redis", feature = "sqlite"))]
mod processes;
mod recipes;
mod reconciling;
mod rollout;
mod security;
mod servers;
mod simulation;
mod steps;
mod stores;
mod streams;
mod support;
#[cfg(all(feature = "axum", feature = "postgres"))]
mod transactional;
