//! The wording of the engine's rejections. Each says whether anything ran and what to do next.

use std::{fmt, iter, time::Duration};

use serde_json::json;

use super::{
    data::{Data, Phase},
    end::Rollback,
    ending::Stop,
    journal::Step,
    record::Record,
    request::Request,
    resolution::Reply,
    signal::LONGEST_WAIT,
};
use crate::{
    decision::{Decision, Reason, SOON},
    fingerprint::Fingerprinter,
    key::InvalidName,
    rejection::{Code, Rejection},
    store::StoreError,
    timing::rfc3339,
};

pub(crate) fn brake(decision: Decision) -> Rejection {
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

pub(crate) fn in_flight() -> Rejection {
    Rejection::not_now(Code::InFlight, "another request with its idempotency key is still running")
}

/// `retry_after` is when a reconciler may know more; `None` if there is none.
pub(crate) fn reconcile_required(retry_after: Option<Duration>) -> Rejection {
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
pub(crate) fn store_unavailable(error: StoreError) -> Rejection {
    let state = if error.is_full() { "full" } else { "unavailable" };
    Rejection::not_now(Code::StoreUnavailable, format_args!("the idempotency store is {state}"))
}

pub(crate) fn overloaded() -> Rejection {
    Rejection::not_now(Code::Overloaded, "the server has too many operations in progress")
}

pub(crate) fn too_much_buffered() -> Rejection {
    Rejection::not_now(
        Code::Overloaded,
        "the server holds too many requests and responses in memory",
    )
}

pub(crate) fn rolled_back(rollback: Rollback) -> Rejection {
    let (cause, retry_after) = match rollback {
        Rollback::Stopped(Stop::Panicked) => ("the handler panicked", Some(SOON)),
        Rollback::Stopped(_) => ("the handler ran for too long", Some(SOON)),
        Rollback::ResponseNotStorable => ("its response is a stream, broken or too large", None),
        Rollback::Unsure => ("the handler could not tell whether it succeeded", None),
        Rollback::TransactionKept => ("the handler kept its transaction", None),
    };
    let message = format!(
        "This request had no effect: it was rolled back, because {cause}. It runs anew if it is sent \
         again with the same key."
    );
    Rejection::new(Code::RolledBack, message).with_retry_after(retry_after)
}

/// The answer for a record that a step keeps from going on.
pub(crate) fn blocked_at(step: &Step) -> Rejection {
    Halt::new(&step.name, Cause::InDoubt).rejection()
}

/// `failed` is the step that kept the attempt from going on, if one did.
pub(crate) fn interrupted(failed: Option<&str>) -> Rejection {
    let message = "This operation was interrupted before its end, and may still be finished. Retry with \
                   the same key, which goes on where it stopped; a new key could repeat an effect.";
    let rejection = Rejection::new(Code::Interrupted, message).with_retry_after(Some(SOON));
    failed.into_iter().fold(rejection, |rejection, step| rejection.with_detail("step", step))
}

/// When to ask again about an operation whose next attempt is `left` away. A signal may come at any time.
pub(crate) fn poll_after(phase: &Phase, left: Duration) -> Duration {
    if *phase == Phase::Waiting { left.clamp(SOON, SOON * 2) } else { left }
}

pub(crate) fn waiting(data: &Data, retry_after: Option<Duration>) -> Rejection {
    let message = "This operation has begun, and is waiting. Retry with the same key to get its result; a \
                   new key could repeat an effect.";
    let interim = data.journal.as_ref().and_then(|journal| journal.interim.clone());
    let interim = interim.map(|interim| Reply::new(data.request.protocol, interim));
    Rejection::new(Code::Waiting, message)
        .with_retry_after(retry_after)
        .with_interim(interim)
        .of_accepted(data.is_accepted())
}

pub(crate) fn cancelled() -> Rejection {
    let message = "This idempotency key has been cancelled. Nothing of its operation stands, and nothing \
                   will run under it. Use a new key for a new operation.";
    Rejection::new(Code::Cancelled, message)
}

pub(crate) fn detached() -> Rejection {
    let message = "This operation has not finished, because its handler answered while a spawned task \
                   still had its steps, and that task did not finish them. Retry with the same key; a \
                   new key could repeat an effect.";
    Rejection::new(Code::Interrupted, message).with_retry_after(Some(SOON))
}

/// The answer for an observed request that has stopped midway. It invites no retry.
pub(crate) fn unrecorded(halt: Option<Halt>) -> Rejection {
    let cause = halt.map(|halt| format!(", because {halt}"));
    let message = format!(
        "This request may have had its effect, and was not seen to finish{}. The server does not \
         enforce its idempotency key, so a retry could repeat the effect. Look its outcome up first.",
        cause.unwrap_or_default()
    );
    Rejection::new(Code::ReconcileRequired, message)
}

pub(crate) fn commit_failed() -> Rejection {
    let message = "This request had no effect, because its transaction could not commit. Retry with \
                   the same key.";
    Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON))
}

pub(crate) fn commit_in_doubt() -> Rejection {
    let message = "This request may have run: the database did not confirm its commit. Retry with \
                   this key, which replays it if it did and runs it if it did not.";
    Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON))
}

pub(crate) fn with_resource(rejection: Rejection, record: &Record) -> Rejection {
    match record.resource_id() {
        Some(id) => rejection.with_detail("existing_resource_id", id),
        None => rejection,
    }
}

pub(crate) fn key_reused(
    submitted: &Request,
    record: &Record,
    fingerprinter: &Fingerprinter,
    max_differing_fields: usize,
) -> Rejection {
    let recorded = &record.data.request;
    let differs_in: Vec<_> = if recorded.endpoint == submitted.endpoint {
        let fields = recorded.differing_fields(submitted);
        iter::once("content").chain(fields.take(max_differing_fields)).collect()
    } else {
        vec!["endpoint"]
    };
    let [covers, excludes, ignores] = fingerprinter.get_selection().published();
    #[cfg(feature = "grpc")]
    let excludes =
        [excludes, fingerprinter.get_descriptors().map(|d| d.excluded()).unwrap_or_default()]
            .concat();
    let remedy = json!({
        "to_record_this_request":
            "If this is another operation than the recorded one, send it with a new key.",
        "to_replay_the_recorded_response":
            "Send the original request again, to the same endpoint and with this key.",
    });
    let fingerprint = record.keys.show(record.id(), submitted.fingerprint);
    let rejection = Rejection::new(
        Code::KeyReused,
        "This request did not run, because its idempotency key was already used for a request with \
         other content or another endpoint. Send the original request to get its response, or use a \
         new key for a new operation.",
    )
    .with_detail("differs_in", differs_in)
    .with_detail("submitted_request_fingerprint", fingerprint.to_string())
    .with_detail("recorded_request_fingerprint", record.fingerprint().to_string())
    .with_detail("existing_recorded_at", rfc3339(record.recorded_at()))
    .with_detail("fingerprint_covers", covers)
    .with_detail("fingerprint_excludes", excludes)
    .with_detail("fingerprint_ignores", ignores)
    .with_detail("fingerprint_note", r#"The lists hold JSON pointers, and "" is the whole body."#)
    .with_detail("remedy", remedy);
    with_resource(rejection, record)
}

/// It says nothing of the recorded request, not even whether the rest of its content is the same.
pub(crate) fn bound_to_another_caller() -> Rejection {
    let message = "This request did not run, because its idempotency key was already used by another \
                   caller. Use a new key for a new operation.";
    Rejection::new(Code::KeyReused, message).with_detail("differs_in", ["content"].as_slice())
}

/// The sender may be the first one with a new token, and so must not be told to use a new key.
pub(crate) fn credentials_changed() -> Rejection {
    let message = "This request did not run. Its idempotency key was used with other credentials, and \
                   the server cannot tell whether they are the same caller's. Send it with the first \
                   credentials, or look its outcome up; a new key could repeat the effect.";
    Rejection::new(Code::CredentialsChanged, message)
}

pub(crate) fn fingerprint_changed(record: &Record) -> Rejection {
    let rejection = Rejection::new(
        Code::FingerprintChanged,
        "This request did not run. Its idempotency key was used before the server changed how it \
         compares requests, so it cannot tell whether this is the same one, and that one may have \
         had its effect. Send the original request byte for byte, or look its outcome up before you \
         use a new key.",
    );
    with_resource(
        rejection.with_detail("existing_recorded_at", rfc3339(record.recorded_at())),
        record,
    )
}

/// A step at which an attempt cannot go on. No message has a step's value in it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its step {step:?} {cause}")]
pub(crate) struct Halt {
    pub(crate) step: String,
    pub(crate) cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Cause {
    #[error("was called on a route or an engine that is not resumable")]
    NotResumable,
    #[error("was called twice in one attempt, and each step needs a name of its own")]
    NameUsedTwice,
    #[error("was called after its attempt had ended, by a task that the handler did not wait for")]
    TooLate,
    #[error("was called inside another step")]
    Nested,
    #[error("has the id {0:?} twice in its list, so no item has run")]
    RepeatedItem(String),
    #[error(
        "is an item that has waited for something outside any step, which a retry would do again; each effect of an item belongs in a step of the `Steps` that it is given"
    )]
    ItemWithoutSteps,
    #[error("does not fit in the journal, whose limit is {0} {1}")]
    JournalFull(usize, &'static str),
    #[error(
        "is new, and an earlier attempt ran the step {0:?}, which this one has not reached; if a deploy renamed or dropped that step, or inserted this one, the handler must declare it"
    )]
    Missed(String),
    #[error(
        "may have had its effect, and the handler answered without reaching it; a handler may branch only on the request and on its steps' values, so move its checks into `read` steps"
    )]
    NotReached,
    #[error("was begun by an earlier attempt, and a handler that takes no steps has run since")]
    Bypassed,
    #[error(
        "would start after the step {0:?} has failed or been dropped, and a later attempt might do both; pass that error on, or make the failure a value of that step"
    )]
    AfterFailure(String),
    #[error("was recorded as another kind of step")]
    KindChanged,
    #[error("has a stored value that does not decode as `{0}`")]
    Undecodable(&'static str),
    #[error("has had its effect, and its value cannot be stored: {0}")]
    ValueLost(Unstorable),
    #[error("was rolled back or only read, and its value cannot be stored: {0}")]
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
    #[error("is waiting")]
    Waiting,
    #[error(
        "waits, and nothing could resume it: that needs `keep_requests`, and a request that can be kept"
    )]
    CannotWait,
    #[error("has a deadline that has passed at once, or is more than {} days away", LONGEST_WAIT.as_secs() / 86_400)]
    BadDeadline,
    #[error("cannot wait, because {0}")]
    BadTopic(InvalidName),
    #[error("waits for a topic that another operation has waited for")]
    TopicTaken,
    #[error("has a signal that does not decode as `{0}`")]
    SignalUndecodable(&'static str),
    #[error("could not look for its signal, because the store failed")]
    SlotUnavailable,
    #[error(
        "was given a response that cannot be stored: a stream, one that is too large or of another protocol, or an error as an interim response"
    )]
    BadReply,
    #[error("is being undone")]
    TurningBack,
    #[error("may have had its effect, which must be known before anything is undone")]
    Unsettled,
    #[error(
        "has had an effect that no undo names, so the handler's decision to undo cannot be carried out"
    )]
    NoReturn,
    #[error("is to be undone, and the handler no longer has an undo that names it")]
    UndoRemoved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unstorable {
    #[error("it has no JSON form")]
    NotJson,
    #[error("its JSON does not decode as `{0}`")]
    Undecodable(&'static str),
    #[error("it would overfill the journal, whose limit is {0} bytes")]
    TooLarge(usize),
}

impl Halt {
    pub(crate) fn new(step: &str, cause: Cause) -> Self {
        Self { step: step.to_owned(), cause }
    }

    /// Whether only a change to the server, or an operator, gets the operation any further.
    pub(crate) fn needs_a_person(&self) -> bool {
        !matches!(
            self.cause,
            Cause::TransactionFailed
                | Cause::CommitDropped
                | Cause::QuietPeriod(_)
                | Cause::Waiting
                | Cause::SlotUnavailable
                | Cause::TurningBack
                | Cause::Unsettled
        )
    }

    pub(crate) fn rejection(&self) -> Rejection {
        let (code, retry_after, next) = match self.cause {
            Cause::QuietPeriod(left) => {
                (Code::ReconcileRequired, Some(left.max(SOON)), "Retry with the same key")
            }
            Cause::NotResumable
            | Cause::ValueLost(_)
            | Cause::Escaped
            | Cause::InDoubt
            | Cause::Bypassed
            | Cause::ItemWithoutSteps
            | Cause::NoReturn => {
                (Code::ReconcileRequired, None, "Ask the service's operator to settle it")
            }
            // During a deploy, the retry may reach a replica whose handler fits the journal.
            _ => (Code::Interrupted, Some(SOON), "Retry with the same key"),
        };
        let message = format!(
            "This operation has not finished, because {self}. {next}; a new key could repeat an effect."
        );
        Rejection::new(code, message).with_retry_after(retry_after).with_detail("step", &*self.step)
    }
}
