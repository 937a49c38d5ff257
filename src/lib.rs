//! Idempotency keys for any tower service.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[allow(dead_code, unused_imports)]
pub mod fingerprint;
mod key;
pub mod store;

pub use self::{
    key::InvalidName,
    store::{MemoryStore, Store},
};
