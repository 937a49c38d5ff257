//! What a decision says.

use std::time::Duration;

/// A verdict, with its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    reason: Reason,
    retry_after: Option<Duration>,
}

impl Decision {
    pub(super) fn new(reason: Reason) -> Self {
        Self { reason, retry_after: None }
    }

    pub(super) fn brake(reason: Reason, retry_after: Duration) -> Self {
        Self { reason, retry_after: Some(retry_after) }
    }

    /// What may happen.
    pub fn verdict(&self) -> Verdict {
        match self.reason {
            Reason::NoKey | Reason::NoRecord | Reason::NoEffectYet | Reason::Interrupted => {
                Verdict::ReplaySafe
            }
            Reason::Committed => Verdict::ReplayStored,
            Reason::InFlight | Reason::FailureLimit | Reason::BudgetSpent => Verdict::Brake,
            Reason::EffectUnconfirmed | Reason::LeaseLapsed => Verdict::ReconcileRequired,
            Reason::KeyReused | Reason::FingerprintChanged => Verdict::RejectConflict,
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
    /// The key belongs to other content.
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
        }
    }
}
