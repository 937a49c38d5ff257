//! The one state machine: from what is known about a key to what may happen next.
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

mod evidence;
mod json;
mod verdict;

use std::time::Duration;

use self::evidence::Recorded;
pub use self::{
    evidence::Evidence,
    json::{ContractError, decide_json},
    verdict::{Decision, Reason, Verdict},
};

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
    if evidence.is_known_to_differ {
        return Decision::new(Reason::KeyReused);
    }
    if fingerprint != submitted {
        let changed = evidence.settings_changed;
        return Decision::new(if changed { Reason::FingerprintChanged } else { Reason::KeyReused });
    }
    match recorded {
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

pub(crate) use self::evidence::FailureLimit;
