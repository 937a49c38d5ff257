//! The engine's settings, and their defaults.

use std::time::Duration;

use super::{
    budget::Budget,
    outcome::Mode,
    reconciler::NamedReconciler,
    record::{Record, Request},
    step_plan::JournalLimits,
};
use crate::decision::FailureLimit;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) mode: Mode,
    pub(super) namespace: String,
    pub(super) lease: Duration,
    pub(super) wait: Duration,
    pub(super) failure_limit: FailureLimit,
    pub(super) budget: Option<Budget>,
    pub(super) run_timeout: Duration,
    pub(super) reconciler_timeout: Duration,
    pub(super) max_operations: usize,
    pub(super) max_buffered_bytes: usize,
    pub(crate) max_response_size: usize,
    pub(super) journal_limits: JournalLimits,
    pub(super) reconciler: Option<NamedReconciler>,
    /// How many JSON pointers a conflict may name.
    pub(super) max_differing_fields: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Lease,
            namespace: String::new(),
            lease: Duration::from_secs(30),
            wait: Duration::ZERO,
            failure_limit: FailureLimit::default(),
            budget: None,
            run_timeout: Duration::from_mins(10),
            reconciler_timeout: Duration::from_secs(30),
            max_operations: 65_536,
            max_buffered_bytes: 512 << 20,
            max_response_size: 4 << 20,
            journal_limits: JournalLimits { steps: 256, bytes: 256 << 10 },
            reconciler: None,
            max_differing_fields: 0,
        }
    }
}

impl Settings {
    pub(crate) fn is_resumable(&self) -> bool {
        self.mode == Mode::Resumable
    }

    pub(crate) fn needs_outlines(&self) -> bool {
        self.max_differing_fields > 0
    }

    /// The reconciler, if it answers for the endpoint or the job of `request`.
    pub(super) fn reconciler_at(&self, request: &Request) -> Option<&NamedReconciler> {
        let named = self.reconciler.as_ref()?;
        let (method, path) = request.method_and_path();
        named.reconciler.answers_for(method, path).then_some(named)
    }

    /// The reconciler, if it may answer for `record`.
    pub(super) fn reconciler_for(&self, record: &Record) -> Option<&NamedReconciler> {
        // A reconciler speaks for a whole handler, and the steps of a resumable one speak for themselves.
        let named = self.reconciler_at(&record.data.request).filter(|_| !record.is_resumable());
        named.filter(|named| match record.reconciler() {
            Some(name) => name == named.name,
            None => named.reconciler.adopts_older_records(),
        })
    }
}
