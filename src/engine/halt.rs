//! Why a step stops its attempt, and what the caller is then told.

use std::time::Duration;

use crate::{
    decision::SOON,
    rejection::{Code, Rejection},
};

/// A step at which an attempt cannot go on. No message has a step's value in it.
#[derive(Clone, Debug)]
pub(super) struct Halt {
    pub(super) step: String,
    pub(super) cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Cause {
    #[error("was called on a route or an engine that is not resumable")]
    NotResumable,
    #[error("was called twice in one attempt, and each step needs a name of its own")]
    NameUsedTwice,
    #[error("was called inside another step")]
    Nested,
    #[error("does not fit in the journal, whose limit is {0} {1}")]
    JournalFull(usize, &'static str),
    #[error(
        "is new, and an earlier attempt ran the step {0:?}, which this one has not reached; if a deploy renamed or dropped that step, or inserted this one, the handler must declare it"
    )]
    Missed(String),
    #[error("was left unfinished as another kind of step")]
    KindChanged,
    #[error("has a stored value that does not decode as `{0}`")]
    Undecodable(&'static str),
    #[error("has had its effect, and its value cannot be stored: {0}")]
    ValueLost(Unstorable),
    #[error("was rolled back, because its value cannot be stored: {0}")]
    ValueRefused(Unstorable),
    #[error("needs a transaction, and this store has none")]
    NoTransactions,
    #[error("asks for a `{0}`, which this store's driver does not lend")]
    OtherDriver(&'static str),
    #[error("could not begin or commit its transaction")]
    TransactionFailed,
    #[error("was dropped while its transaction was committing")]
    CommitDropped,
    #[error("ended its own transaction, so nobody knows what it committed")]
    Escaped,
    #[error("may have had its effect, and nobody has found out")]
    InDoubt,
    #[error("has not been found, but a call that was sent for it could still land")]
    QuietPeriod(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unstorable {
    #[error("it has no JSON form")]
    NotJson,
    #[error("it would overfill the journal, whose limit is {0} bytes")]
    TooLarge(usize),
}

impl Halt {
    /// Whether only a change to the server, or an operator, gets the operation any further.
    pub(super) fn needs_a_person(&self) -> bool {
        !matches!(
            self.cause,
            Cause::TransactionFailed | Cause::CommitDropped | Cause::QuietPeriod(_)
        )
    }

    pub(super) fn rejection(&self) -> Rejection {
        let (code, retry_after, next) = match self.cause {
            Cause::QuietPeriod(left) => {
                (Code::ReconcileRequired, Some(left.max(SOON)), "Retry with the same key")
            }
            Cause::NotResumable | Cause::ValueLost(_) | Cause::Escaped | Cause::InDoubt => {
                (Code::ReconcileRequired, None, "Ask the service's operator to settle it")
            }
            // During a deploy, the retry may reach a replica whose handler fits the journal.
            _ => (Code::Interrupted, Some(SOON), "Retry with the same key"),
        };
        let Self { step, cause } = self;
        let message = format!(
            "This operation has not finished, because its step {step:?} {cause}. {next}; a new key could \
             repeat an effect."
        );
        Rejection::new(code, message).with_retry_after(retry_after).with_detail("step", &**step)
    }
}
