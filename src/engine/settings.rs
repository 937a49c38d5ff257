//! The engine's settings, and their defaults.

use std::time::Duration;

use super::{budget::Budget, outcome::Mode, reconciler::NamedReconciler, record::Record};
use crate::decision::FailureLimit;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) mode: Mode,
    pub(super) namespace: String,
    pub(super) lease: Duration,
    pub(super) wait: Duration,
    pub(super) failure_limit: FailureLimit,
    pub(super) budget: Option<Budget>,
    pub(super) run_timeout: Duration,
    pub(super) reconciler_timeout: Duration,
    pub(super) max_operations: usize,
    pub(crate) max_response_size: usize,
    pub(super) reconciler: Option<NamedReconciler>,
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
            max_response_size: 4 << 20,
            reconciler: None,
        }
    }
}

impl Settings {
    /// The reconciler that may answer for `record`. A record from before there was one is adopted.
    pub(super) fn reconciler_for(&self, record: &Record) -> Option<&NamedReconciler> {
        let reconciler = self.reconciler.as_ref()?;
        record.reconciler().is_none_or(|name| name == reconciler.name).then_some(reconciler)
    }
}
