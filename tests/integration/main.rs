//! The one integration test binary: a module per behaviour.

mod grpc;
mod servers;
mod stores;
#[allow(unused_macros)]
mod support;
