//! The one integration test binary: a module per behaviour.

#[cfg(feature = "admin")]
mod admin;
mod decisions;
mod examples;
mod grpc;
mod jobs;
mod layer;
mod observability;
mod operators;
mod reconciling;
mod servers;
mod simulation;
mod stores;
mod support;
