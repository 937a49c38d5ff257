//! What every part of the engine is given: the settings, the store and the process's counters.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    budget::Budgets,
    buffers::Buffer,
    first_calls::FirstCalls,
    operations::{Operations, Permit},
    outcome::Mode,
    record::Data,
    records::Records,
    rejections,
    settings::Settings,
    waiting::Waiters,
};
use crate::{
    key::InvalidName,
    quota::Quota,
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
    pub(super) buffered: Arc<Quota>,
    pub(super) first_calls: Arc<FirstCalls>,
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
            buffered: Arc::default(),
            first_calls: Arc::default(),
            budgets: Arc::default(),
            waiters: Arc::default(),
        }
    }

    pub(super) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        RecordId::new(&self.settings.namespace, scope, key)
    }

    /// `claimed` is the record as an attempt of `outer` has claimed it.
    pub(super) fn setting_overridden_by(
        &self,
        outer: &Self,
        claimed: &Data,
    ) -> Option<&'static str> {
        let reconciler = self.settings.reconciler_at(&claimed.request);
        let kept_for = |context: &Self| context.records.retention.unwrap_or(Duration::MAX);
        match (self.settings.mode, outer.settings.mode) {
            (Mode::Transactional, Mode::Lease) => Some("transactional mode"),
            (Mode::Transactional | Mode::Lease, Mode::Resumable) => {
                Some("mode, which is not resumable,")
            }
            (Mode::Resumable, Mode::Lease | Mode::Transactional) => Some("resumable mode"),
            _ if kept_for(self) > kept_for(outer) => Some("longer retention"),
            (Mode::Resumable, Mode::Resumable) => None,
            _ => reconciler
                .filter(|it| claimed.reconciler.as_ref() != Some(&it.name))
                .map(|_| "reconciler"),
        }
    }

    /// A place among the operations that may run or wait at once.
    pub(super) fn permit(&self, id: &RecordId) -> Result<Permit, Rejection> {
        self.permit_in(id.scope())
    }

    pub(super) fn permit_in(&self, scope: &str) -> Result<Permit, Rejection> {
        self.operations
            .admit(scope, self.settings.max_operations)
            .ok_or_else(rejections::overloaded)
    }

    pub(super) fn buffer(&self, scope: &str) -> Buffer {
        Buffer::new(self.buffered.clone(), scope, self.settings.max_buffered_bytes)
    }

    /// Counts bytes that cannot be turned away any more, for as long as the result lives.
    pub(super) fn count_as_buffered(&self, scope: &str, bytes: Bytes) -> Bytes {
        if Buffer::is_needed_for(bytes.len()) { self.buffer(scope).hold(bytes) } else { bytes }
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
