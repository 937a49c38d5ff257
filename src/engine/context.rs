//! What every part of the engine is given: the settings, the store and the process's counters.

use std::{fmt, sync::Arc};

use super::{
    budget::Budgets,
    operations::{Operations, Permit},
    records::Records,
    rejections,
    settings::Settings,
    waiting::Waiters,
};
use crate::{
    key::InvalidName,
    rejection::Rejection,
    store::{RecordId, Store, TransactionalStore},
};

/// A clone may be given other settings. It shares all that is behind an `Arc`.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) settings: Settings,
    pub(super) records: Records,
    /// The same store as that of `records`, in transactional mode.
    pub(super) transactions: Option<Arc<dyn TransactionalStore>>,
    pub(super) operations: Arc<Operations>,
    pub(super) budgets: Arc<Budgets>,
    pub(super) waiters: Arc<Waiters>,
}

impl Context {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            settings: Settings::default(),
            records: Records::new(store),
            transactions: None,
            operations: Arc::default(),
            budgets: Arc::default(),
            waiters: Arc::default(),
        }
    }

    pub(super) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        RecordId::new(&self.settings.namespace, scope, key)
    }

    /// A place among the operations that may run or wait at once.
    pub(super) fn permit(&self) -> Result<Permit, Rejection> {
        self.operations.admit(self.settings.max_operations).ok_or_else(rejections::overloaded)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("settings", &self.settings)
            .field("retention", &self.records.retention)
            .field("store_timeout", &self.records.timeout)
            .field("operations", &self.operations.count())
            .finish_non_exhaustive()
    }
}
