//! The verdict on a request: from what is known about its key to what may happen next.
//!
//! [`decide`] is pure and total. It does no I/O and reads no clock, and the layer, jobs, the
//! transactional mode and the operator API all take their verdict from it. [`decide_json`] is the
//! same function for callers in other languages.
//!
//! ```
//! use tower_idempotency::{
//!     decision::{Evidence, Verdict, decide},
//!     fingerprint::Fingerprint,
//! };
//!
//! let content = Fingerprint::from_bytes([1; 32]);
//! let first = Evidence::new(content);
//! assert_eq!(decide(&first).verdict(), Verdict::ReplaySafe);
//! assert_eq!(decide(&first.unconfirmed(content)).verdict(), Verdict::ReconcileRequired);
//! ```

mod json;

use std::time::Duration;

pub use self::json::{ContractError, decide_json};
use crate::fingerprint::Fingerprint;

/// The latest version of the rules and of their JSON form. Evidence of version 1 keeps its answers.
pub const CONTRACT_VERSION: u32 = 2;

/// When to come back if nothing more exact is known.
pub(crate) const SOON: Duration = Duration::from_secs(1);

/// Decides what may happen to a request. The first rule that matches wins.
pub fn decide(evidence: &Evidence) -> Decision {
    let Some(submitted) = evidence.fingerprint else {
        return Decision::new(Reason::NoKey);
    };
    let Some((fingerprint, recorded)) = evidence.record else {
        return start(evidence, Reason::NoRecord);
    };
    // A void key has no content to compare.
    let is_bound = !matches!(recorded, Recorded::Cancelled);
    if is_bound && evidence.is_known_to_differ {
        return Decision::new(Reason::KeyReused);
    }
    if is_bound && fingerprint != submitted {
        let changed = evidence.settings_changed;
        return Decision::new(if changed { Reason::FingerprintChanged } else { Reason::KeyReused });
    }
    match recorded {
        Recorded::Cancelled => Decision::new(Reason::Cancelled),
        Recorded::Waiting { retry_after } => Decision::brake(Reason::Waiting, retry_after),
        Recorded::Committed => Decision::new(Reason::Committed),
        Recorded::InFlight { lease_left: Duration::ZERO } => Decision::new(Reason::LeaseLapsed),
        Recorded::InFlight { .. } => Decision::brake(Reason::InFlight, SOON),
        Recorded::Unconfirmed => Decision::new(Reason::EffectUnconfirmed),
        Recorded::Interrupted { .. } if !evidence.is_resumable => {
            Decision::new(Reason::EffectUnconfirmed)
        }
        Recorded::Interrupted { failures, since_stop } => {
            retry(evidence, failures, since_stop, Reason::Interrupted)
        }
        Recorded::Failed { failures, since_failure } => {
            retry(evidence, failures, since_failure, Reason::NoEffectYet)
        }
    }
}

/// Lets another attempt start, unless the key is cooling down.
fn retry(evidence: &Evidence, failures: u32, since_failure: Duration, reason: Reason) -> Decision {
    let limit = evidence.failure_limit;
    if failures >= limit.failures && since_failure < limit.cool_down {
        Decision::brake(Reason::FailureLimit, limit.cool_down - since_failure)
    } else {
        start(evidence, reason)
    }
}

/// Lets an attempt start, if its scope can afford one.
fn start(evidence: &Evidence, reason: Reason) -> Decision {
    match evidence.budget {
        Some(budget) if budget.spent >= budget.limit => {
            Decision::brake(Reason::BudgetSpent, budget.refills_in)
        }
        _ => Decision::new(reason),
    }
}

/// A request, and what is known about its key and its scope.
#[derive(Clone, Debug)]
#[must_use]
pub struct Evidence {
    /// `None` for a request without a key.
    fingerprint: Option<Fingerprint>,
    record: Option<(Fingerprint, Recorded)>,
    settings_changed: bool,
    is_resumable: bool,
    is_known_to_differ: bool,
    failure_limit: FailureLimit,
    budget: Option<Budget>,
}

#[derive(Clone, Copy, Debug)]
enum Recorded {
    InFlight { lease_left: Duration },
    Committed,
    Cancelled,
    Unconfirmed,
    Waiting { retry_after: Duration },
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
struct Budget {
    limit: u32,
    spent: u32,
    refills_in: Duration,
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

    /// The operation at the `recorded` content waits, and its caller should ask again in `retry_after`.
    pub fn waiting(self, recorded: Fingerprint, retry_after: Duration) -> Self {
        self.record(recorded, Recorded::Waiting { retry_after })
    }

    /// The key has been cancelled, whatever the content.
    pub fn cancelled(self) -> Self {
        self.record(Fingerprint::from_bytes([0; 32]), Recorded::Cancelled)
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

/// A verdict, with its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    reason: Reason,
    retry_after: Option<Duration>,
}

impl Decision {
    fn new(reason: Reason) -> Self {
        Self { reason, retry_after: None }
    }

    fn brake(reason: Reason, retry_after: Duration) -> Self {
        Self { reason, retry_after: Some(retry_after) }
    }

    /// What may happen.
    pub fn verdict(&self) -> Verdict {
        match self.reason {
            Reason::NoKey | Reason::NoRecord | Reason::NoEffectYet | Reason::Interrupted => {
                Verdict::ReplaySafe
            }
            Reason::Committed => Verdict::ReplayStored,
            Reason::InFlight | Reason::Waiting | Reason::FailureLimit | Reason::BudgetSpent => {
                Verdict::Brake
            }
            Reason::EffectUnconfirmed | Reason::LeaseLapsed => Verdict::ReconcileRequired,
            Reason::KeyReused | Reason::FingerprintChanged | Reason::Cancelled => {
                Verdict::RejectConflict
            }
        }
    }

    /// Which rule matched.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// For a brake, when to come back.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

/// What may happen to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// Run it: no attempt has had an effect that running could repeat.
    ReplaySafe,
    /// Answer with the stored response.
    ReplayStored,
    /// Not now; the same request may come back.
    Brake,
    /// It may have had its effect. Someone must find out before it runs again.
    ReconcileRequired,
    /// The key belongs to other content, or has been cancelled.
    RejectConflict,
}

impl Verdict {
    /// The name in JSON, spans and metrics, such as `replay_safe`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ReplaySafe => "replay_safe",
            Self::ReplayStored => "replay_stored",
            Self::Brake => "brake",
            Self::ReconcileRequired => "reconcile_required",
            Self::RejectConflict => "reject_conflict",
        }
    }
}

/// Why a verdict was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The request has no key.
    NoKey,
    /// The key has no record.
    NoRecord,
    /// Earlier attempts are confirmed to have had no effect.
    NoEffectYet,
    /// An attempt completed with its effect confirmed.
    Committed,
    /// An attempt is running under a live lease.
    InFlight,
    /// The key is at its failure limit and still cooling down.
    FailureLimit,
    /// The scope's budget is spent.
    BudgetSpent,
    /// An attempt ended with its effect unconfirmed.
    EffectUnconfirmed,
    /// An attempt's owner stopped renewing its lease.
    LeaseLapsed,
    /// The record has another fingerprint.
    KeyReused,
    /// The record has another fingerprint, taken under other settings.
    FingerprintChanged,
    /// A resumable attempt was interrupted, and this one goes on from its journal.
    Interrupted,
    /// The operation waits for a signal or a time.
    Waiting,
    /// The key has been cancelled.
    Cancelled,
}

impl Reason {
    /// The name in JSON, spans and metrics, such as `no_record`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoKey => "no_key",
            Self::NoRecord => "no_record",
            Self::NoEffectYet => "no_effect_yet",
            Self::Committed => "committed",
            Self::InFlight => "in_flight",
            Self::FailureLimit => "failure_limit",
            Self::BudgetSpent => "budget_spent",
            Self::EffectUnconfirmed => "effect_unconfirmed",
            Self::LeaseLapsed => "lease_lapsed",
            Self::KeyReused => "key_reused",
            Self::FingerprintChanged => "fingerprint_changed",
            Self::Interrupted => "interrupted",
            Self::Waiting => "waiting",
            Self::Cancelled => "cancelled",
        }
    }
}
