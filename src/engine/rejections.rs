//! The wording of the engine's rejections. Each says whether anything ran and what to do next.

use std::{fmt, time::Duration};

use super::{
    halt::{Cause, Halt},
    outcome::{Rollback, Stop},
    record::{Record, Step},
    telemetry,
};
use crate::{
    decision::{Decision, Reason, SOON},
    rejection::{Code, Rejection},
    store::{RecordId, StoreError},
};

pub(super) fn brake(decision: Decision) -> Rejection {
    let (code, cause) = match decision.reason() {
        Reason::FailureLimit => {
            (Code::LimitReached, "its key has failed too often and is cooling down")
        }
        Reason::BudgetSpent => {
            (Code::LimitReached, "too many recent requests in its scope have failed")
        }
        _ => return in_flight(),
    };
    Rejection::not_now(code, cause).with_retry_after(decision.retry_after())
}

pub(super) fn in_flight() -> Rejection {
    Rejection::not_now(Code::InFlight, "another request with its idempotency key is still running")
}

/// `retry_after` is when a reconciler may know more; `None` if there is none.
pub(super) fn reconcile_required(retry_after: Option<Duration>) -> Rejection {
    let next = match retry_after {
        Some(_) => "Retry with the same key to learn the outcome",
        None => "Ask the service's operator to settle it",
    };
    let message = format!(
        "An attempt with this idempotency key may have had its effect, and it will not run again \
         until that is known. {next}; a new key could repeat the effect."
    );
    Rejection::new(Code::ReconcileRequired, message).with_retry_after(retry_after)
}

pub(crate) fn not_stored(record: &Record, cause: impl fmt::Display) -> Rejection {
    let message = format!(
        "This operation already ran and was not run again. Its response cannot be replayed, because \
         {cause}. Look its result up; a new key would repeat the effect."
    );
    with_resource(Rejection::new(Code::ResponseNotStored, message), record)
}

/// The driver's error is logged, and kept from clients: it can name hosts and tables.
pub(super) fn store_unavailable(error: StoreError) -> Rejection {
    let state = if error.is_full() { "full" } else { "unavailable" };
    Rejection::not_now(Code::StoreUnavailable, format_args!("the idempotency store is {state}"))
}

pub(crate) fn unreadable(id: &RecordId, cause: impl fmt::Display) -> Rejection {
    telemetry::unreadable(id, cause);
    Rejection::not_now(Code::StoreUnavailable, "the record of its idempotency key is unreadable")
}

/// A mistake in the server's set-up. The client is not to blame, and is told so.
pub(crate) fn misconfigured(cause: impl fmt::Display) -> Rejection {
    tracing::error!(%cause, "the idempotency layer is set up wrongly");
    let message = format!(
        "Nothing ran, because the server is set up wrongly: {cause}. The request is not at fault. \
         Send it again with the same key once the server has been corrected."
    );
    Rejection::new(Code::Misconfigured, message)
}

pub(super) fn overloaded() -> Rejection {
    Rejection::not_now(Code::Overloaded, "the server has too many operations in progress")
}

pub(super) fn too_much_buffered() -> Rejection {
    Rejection::not_now(
        Code::Overloaded,
        "the server holds too many requests and responses in memory",
    )
}

pub(super) fn rolled_back(rollback: Rollback) -> Rejection {
    let (cause, retry_after) = match rollback {
        Rollback::Stopped(Stop::Panicked) => ("the handler panicked", Some(SOON)),
        Rollback::Stopped(_) => ("the handler ran for too long", Some(SOON)),
        Rollback::ResponseNotStorable => ("its response is a stream, broken or too large", None),
        Rollback::Unsure => ("the handler could not tell whether it succeeded", None),
        Rollback::TransactionKept => ("the handler kept its transaction", None),
    };
    tracing::error!(cause, "an attempt was rolled back");
    let message = format!(
        "This request had no effect: it was rolled back, because {cause}. It runs anew if it is sent \
         again with the same key."
    );
    Rejection::new(Code::RolledBack, message).with_retry_after(retry_after)
}

/// The answer for a record that a step keeps from going on.
pub(super) fn blocked_at(step: &Step) -> Rejection {
    Halt { step: step.name.clone(), cause: Cause::InDoubt }.rejection()
}

pub(super) fn interrupted() -> Rejection {
    let message = "This operation was interrupted before its end. Retry with the same key, which goes on \
                   where it stopped; a new key could repeat an effect.";
    Rejection::new(Code::Interrupted, message).with_retry_after(Some(SOON))
}

/// The answer for an observed request that has stopped midway. It invites no retry.
pub(super) fn unrecorded(halt: Option<Halt>) -> Rejection {
    let cause = halt.map(|Halt { step, cause }| format!(", because its step {step:?} {cause}"));
    let message = format!(
        "This request may have had its effect, and was not seen to finish{}. The server does not \
         enforce its idempotency key, so a retry could repeat the effect. Look its outcome up first.",
        cause.unwrap_or_default()
    );
    Rejection::new(Code::ReconcileRequired, message)
}

pub(super) fn commit_failed() -> Rejection {
    let message = "This request had no effect, because its transaction could not commit. Retry with \
                   the same key.";
    Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON))
}

pub(super) fn commit_in_doubt() -> Rejection {
    let message = "This request may have run: the database did not confirm its commit. Retry with \
                   this key, which replays it if it did and runs it if it did not.";
    Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON))
}

pub(super) fn with_resource(rejection: Rejection, record: &Record) -> Rejection {
    match record.resource_id() {
        Some(id) => rejection.with_detail("existing_resource_id", id),
        None => rejection,
    }
}
