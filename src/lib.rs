//! Idempotency keys for any tower service.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod key;
pub mod store;

pub use self::{
    key::InvalidName,
    store::{MemoryStore, Store},
};
