//! The rules of [`Store`], as a test that any store can be put to.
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

mod expiry;
mod listing;
mod probe;
mod races;
mod register;
mod transactions;

use std::sync::Arc;

use self::probe::Probe;
pub use self::transactions::{Handler, check_transactions};
use super::Store;

/// Checks a store against the rules of [`Store`], in a few seconds of real time.
///
/// It works in namespaces of its own and removes what it wrote, so the store may be in use. Races
/// are found most readily on a multi-threaded runtime.
///
/// # Panics
///
/// At the first rule that the store breaks, or call that fails, with a message that names the rule.
pub async fn check(store: impl Store) {
    let store: Arc<dyn Store> = Arc::new(store);
    macro_rules! rule {
        ($rule:literal, $check:path) => {
            let probe = Probe::new(store.clone(), $rule);
            $check(&probe).await;
            probe.clean_up().await;
        };
    }
    rule!("an entry is read back as it was written", register::round_trip);
    rule!("different ids are different entries", register::distinct_ids);
    rule!("an insert leaves an existing entry alone and returns it", register::insert);
    rule!("a replace applies only at the expected version", register::replace);
    rule!("a remove applies only at the expected version", register::remove);
    rule!("times come from one running clock", register::clock);
    rule!("of racing inserts exactly one applies", races::inserts);
    rule!("of racing writes at one version exactly one applies", races::replaces);
    rule!("an expired entry is absent to every method", expiry::expired_is_absent);
    rule!("a write replaces the expiry, and a purge keeps live entries", expiry::live_is_kept);
    rule!("a listing has the entries that match and no others", listing::filters);
    rule!("pages list each entry exactly once", listing::pages);
    rule!("a foreign cursor is refused as invalid", listing::foreign_cursor);
}
