//! The rules of [`Store`](super::Store), as a test that any store can be put to.
//!
//! ```
//! use tower_idempotency::{MemoryStore, store::conformance};
//!
//! # #[tokio::main] async fn main() {
//! conformance::check(MemoryStore::new()).await;
//! # }
//! ```
//!
//! A store on PostgreSQL that lends transactions is also put to [`check_transactions`].

mod entries;
mod probe;
mod shop;
mod transactions;

pub use self::{entries::check, shop::Handler, transactions::check_transactions};
