//! What a decision is made from.

use std::time::Duration;

use crate::fingerprint::Fingerprint;

/// A request, and what is known about its key and its scope.
#[derive(Clone, Debug)]
#[must_use]
pub struct Evidence {
    /// `None` for a request without a key.
    pub(super) fingerprint: Option<Fingerprint>,
    pub(super) record: Option<(Fingerprint, Recorded)>,
    pub(super) settings_changed: bool,
    pub(super) is_resumable: bool,
    pub(super) is_known_to_differ: bool,
    pub(super) failure_limit: FailureLimit,
    pub(super) budget: Option<Budget>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Recorded {
    InFlight { lease_left: Duration },
    Committed,
    Unconfirmed,
    Interrupted { failures: u32, since_stop: Duration },
    Failed { failures: u32, since_failure: Duration },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FailureLimit {
    pub(crate) failures: u32,
    pub(crate) cool_down: Duration,
}

impl Default for FailureLimit {
    fn default() -> Self {
        Self { failures: 5, cool_down: Duration::from_secs(30) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub(super) limit: u32,
    pub(super) spent: u32,
    pub(super) refills_in: Duration,
}

impl Evidence {
    /// A keyed request with this content, whose key has no record.
    pub fn new(fingerprint: Fingerprint) -> Self {
        Self { fingerprint: Some(fingerprint), ..Self::without_key() }
    }

    /// A request without a key, which always runs.
    pub fn without_key() -> Self {
        Self {
            fingerprint: None,
            record: None,
            settings_changed: false,
            is_resumable: false,
            is_known_to_differ: false,
            failure_limit: FailureLimit::default(),
            budget: None,
        }
    }

    /// The key is claimed for the `recorded` content. A `lease_left` of zero is a lapsed lease.
    pub fn in_flight(self, recorded: Fingerprint, lease_left: Duration) -> Self {
        self.record(recorded, Recorded::InFlight { lease_left })
    }

    /// An attempt at the `recorded` content completed, and its effect is confirmed.
    pub fn committed(self, recorded: Fingerprint) -> Self {
        self.record(recorded, Recorded::Committed)
    }

    /// An attempt at the `recorded` content ended, and nobody knows whether it had its effect.
    pub fn unconfirmed(self, recorded: Fingerprint) -> Self {
        self.record(recorded, Recorded::Unconfirmed)
    }

    /// Every attempt at the `recorded` content is confirmed to have had no effect.
    pub fn failed(self, recorded: Fingerprint, failures: u32, since_failure: Duration) -> Self {
        self.record(recorded, Recorded::Failed { failures, since_failure })
    }

    /// A resumable attempt at the `recorded` content has stopped, and its journal lets another go on.
    /// `failures` counts the interruptions since a step last finished, this one included.
    pub fn interrupted(self, recorded: Fingerprint, failures: u32, since_stop: Duration) -> Self {
        self.record(recorded, Recorded::Interrupted { failures, since_stop })
    }

    /// Whether the request's handler has every effect inside a step. By default it has not.
    pub fn resumable(mut self, is_resumable: bool) -> Self {
        self.is_resumable = is_resumable;
        self
    }

    /// Whether the record's fingerprint was taken under other settings than the request's.
    pub fn settings_changed(mut self, changed: bool) -> Self {
        self.settings_changed = changed;
        self
    }

    /// Whether the request differs from the record's in something that fingerprints leave out.
    pub(crate) fn known_to_differ(mut self, differs: bool) -> Self {
        self.is_known_to_differ = differs;
        self
    }

    /// From `failures` on, each failure starts a `cool_down`. The default is 5 and 30 seconds.
    pub fn failure_limit(mut self, failures: u32, cool_down: Duration) -> Self {
        self.failure_limit = FailureLimit { failures, cool_down };
        self
    }

    /// The scope has `spent` failed or unknown attempts of its `limit`, and gets one back in
    /// `refills_in`. By default there is no budget.
    pub fn budget(mut self, limit: u32, spent: u32, refills_in: Duration) -> Self {
        self.budget = Some(Budget { limit, spent, refills_in });
        self
    }

    fn record(mut self, fingerprint: Fingerprint, recorded: Recorded) -> Self {
        self.record = Some((fingerprint, recorded));
        self
    }
}
