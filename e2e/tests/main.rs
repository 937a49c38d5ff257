//! The examples and the sandbox as real processes, and the OpenAPI description against validators.
//!
//! Run them from the repository's root: `cargo test --all-features --test e2e`.

#![cfg(unix)]

mod console;
mod example;
mod examples;
mod openapi;
mod processes;
#[path = "../../tests/integration/servers/mod.rs"]
mod servers;
#[path = "../../tests/integration/support/mod.rs"]
mod support;
mod traces;
