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

mod json;
mod rules;

pub(crate) use self::rules::{FailureLimit, SOON};
pub use self::{
    json::{ContractError, decide_json},
    rules::{CONTRACT_VERSION, Decision, Evidence, Reason, Verdict, decide},
};
