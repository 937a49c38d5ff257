//! Claims, runs, renews, settles, waits and reconciles, for any protocol.

mod admission;
mod answers;
mod attempt;
mod budget;
mod claim;
mod derived_key;
mod execution;
pub mod job;
mod lease;
mod lending;
pub mod operator;
mod reconcile;
mod record;
mod register;
mod reply;
mod settings;
mod sweep;
mod telemetry;
mod timing;
mod tracker;
mod transaction;
mod waiting;
mod work;

use std::{fmt, sync::Arc};

pub use self::lending::{SharedTransaction, TransactionUnavailable};
#[cfg(feature = "admin")]
pub(crate) use self::record::rfc3339;
pub(crate) use self::{
    admission::{Admitted, Arrival},
    answers::{not_stored, unreadable},
    attempt::Ending,
    record::Protocol,
    telemetry::{rejected, span},
    timing::within,
    work::{Caller, Delivery, Finished, Outcome, Work},
};
pub use self::{
    attempt::{Attempt, Effect, NoteError},
    reconcile::{Reconciler, Resolution},
    record::{Doubt, Record},
    reply::Reply,
};
use self::{budget::Budgets, settings::Settings, tracker::Tracker, waiting::Waiters};
use crate::store::Store;

/// Runs each keyed operation at most once, over one store.
///
/// [`IdempotencyLayer`](crate::IdempotencyLayer) has one inside. Use one directly to
/// [`run`](Self::run) queue messages and other jobs, to [`sweep`](Self::sweep) for unknown outcomes,
/// or to get the [`operator`](Self::operator) API.
///
/// A clone can be given other settings. It still shares the store, the budgets, the count of
/// operations and [`drain`](Self::drain) with the original.
///
/// ```
/// use tower_idempotency::{Engine, MemoryStore, job::Job};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let engine = Engine::new(MemoryStore::new());
/// for delivery in 1..=2 {
///     let job = Job::json("acme", "invoice-17", r#"{"amount": 100}"#);
///     let done = engine.run(job, move |_| async move { Ok::<_, std::io::Error>(delivery) }).await?;
///     assert_eq!(done.into_value(), 1);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Engine(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    settings: Settings,
    store: Arc<dyn Store>,
    tracker: Arc<Tracker>,
    budgets: Arc<Budgets>,
    waiters: Arc<Waiters>,
}

impl Engine {
    /// An engine with the default settings.
    pub fn new(store: impl Store) -> Self {
        Self::on_shared(Arc::new(store))
    }

    pub(crate) fn on_shared(store: Arc<dyn Store>) -> Self {
        Self(Arc::new(Inner {
            settings: Settings::new(store.default_retention()),
            store,
            tracker: Arc::default(),
            budgets: Arc::default(),
            waiters: Arc::default(),
        }))
    }

    /// Waits until no operation is running or waiting.
    ///
    /// An operation outlives a caller that disconnects, so a server's graceful shutdown does not
    /// wait for it. Call this after that shutdown, or its outcome is left unknown.
    pub async fn drain(&self) {
        self.0.tracker.idle().await;
    }

    /// How many operations are running or waiting.
    pub fn operations(&self) -> usize {
        self.0.tracker.count()
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut Arc::make_mut(&mut self.0).settings);
        self
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("operations", &self.operations()).finish_non_exhaustive()
    }
}
