//! Logs, metrics, spans and the audit trail. Keys and scopes appear in logs, and never as labels.

pub(super) mod audit;
pub(crate) mod spans;

use std::{error::Error, fmt};

use tracing::Span;

use super::Attempt;
use crate::{
    decision::Decision,
    model::{ending::Effect, journal::StepState, record::Record, signal::Slot, undo::Cancellation},
    rejection::{Code, Rejection},
    store::RecordId,
};

/// Adds one to a counter, if the `metrics` feature is on.
macro_rules! count {
    ($name:literal $(, $label:literal => $value:expr)*) => {{
        #[cfg(feature = "metrics")]
        metrics::counter!($name $(, $label => $value)*).increment(1);
        #[cfg(not(feature = "metrics"))]
        let _ = ($($value,)*);
    }};
}

/// A request's last decision, the one that was acted on.
pub(super) fn decided(span: &Span, decision: Decision) {
    let (verdict, reason) = (decision.verdict().as_str(), decision.reason().as_str());
    if !span.is_none() {
        span.record("verdict", verdict).record("reason", reason);
    }
    tracing::debug!(verdict, reason, "decided");
    count!("idempotency_decisions_total", "verdict" => verdict, "reason" => reason);
}

pub(crate) fn rejected(rejection: &Rejection) {
    tracing::debug!(code = rejection.code().as_str(), cause = rejection.message(), "rejected");
    count!("idempotency_rejections_total", "code" => rejection.code().as_str());
}

/// The `tracing` target of what an observing layer would have done.
const OBSERVED: &str = "tower_idempotency::observed";

pub(super) fn observed(id: &RecordId, decision: Decision) {
    let (verdict, reason) = (decision.verdict().as_str(), decision.reason().as_str());
    tracing::info!(target: OBSERVED, scope = id.scope(), key = id.key(), verdict, reason);
    count!("idempotency_observed_decisions_total", "verdict" => verdict, "reason" => reason);
}

/// A request that an enforcing layer would have refused before it came to a verdict.
pub(crate) fn observed_rejection(rejection: &Rejection) {
    let code = rejection.code().as_str();
    tracing::info!(target: OBSERVED, code, cause = rejection.message());
    count!("idempotency_observed_rejections_total", "code" => code);
}

pub(super) fn attempt_ended(effect: Effect) {
    let effect = match effect {
        Effect::Committed => "committed",
        Effect::Refused => "refused",
        Effect::None => "none",
        Effect::Unknown => "unknown",
    };
    count!("idempotency_attempts_total", "effect" => effect);
}

pub(super) fn lease_lost(id: &RecordId) {
    tracing::error!(?id, "the lease was lost before the attempt's outcome was recorded");
    count!("idempotency_lost_leases_total");
}

pub(super) fn record_vanished(id: &RecordId) {
    tracing::error!(
        ?id,
        "the store has lost a record that was in flight; other keys may run twice"
    );
    count!("idempotency_lost_data_total", "what" => "record");
}

pub(super) fn interrupted(id: &RecordId) {
    tracing::info!(?id, "an operation was interrupted, and can be resumed");
    count!("idempotency_interrupted_total");
}

pub(super) fn late_signal(slot: &Slot) {
    let (id, wait, topic) = (&slot.waiter, &slot.name, &slot.topic);
    tracing::error!(
        ?id,
        wait,
        topic,
        "a signal came after its wait had ended, or differs from the one that ended it"
    );
    count!("idempotency_late_signals_total");
}

pub(super) fn cancelled(id: &RecordId, answer: Cancellation) {
    tracing::info!(?id, ?answer, "an operation was asked to cancel");
    count!("idempotency_cancels_total");
}

pub(super) fn resumed(by: &'static str) {
    count!("idempotency_resumed_total", "by" => by);
}

pub(super) fn abandoned(record: &Record) {
    let (id, tries, cause) = (record.id(), record.tries(), record.stopped_because());
    tracing::error!(?id, tries, cause, "the finisher has left an operation to an operator");
}

/// The finisher's request has ended without an attempt, so the application is probably set up wrongly.
pub(super) fn try_failed(record: &Record) {
    let (id, cause) = (record.id(), record.stopped_because());
    tracing::warn!(?id, cause, "the finisher's request did not resume its operation");
}

/// `state` is what the owner had to record. This may be the only sign of an effect that happened twice.
pub(super) fn outcome_dropped(id: &RecordId, state: &'static str) {
    tracing::error!(
        ?id,
        state,
        "an attempt's outcome was not recorded, because its record was taken or the store refused it; \
         check that its effect did not happen twice"
    );
    count!("idempotency_dropped_outcomes_total");
}

/// Makes the counters that should never rise, since an alert on a rise would miss one that is born at 1.
pub(super) fn register_alerts() {
    #[cfg(feature = "metrics")]
    for counter in [
        metrics::counter!("idempotency_lost_data_total", "what" => "record"),
        metrics::counter!("idempotency_lost_data_total", "what" => "marker"),
        metrics::counter!("idempotency_unreadable_records_total"),
        metrics::counter!("idempotency_lost_leases_total"),
        metrics::counter!("idempotency_late_signals_total"),
        metrics::counter!("idempotency_dropped_outcomes_total"),
        metrics::counter!("idempotency_attempts_total", "effect" => "unknown"),
        metrics::counter!("idempotency_reconciliations_total", "answer" => "error"),
        metrics::counter!("idempotency_rejections_total", "code" => Code::Overloaded.as_str()),
        metrics::counter!("idempotency_rejections_total", "code" => Code::Misconfigured.as_str()),
    ] {
        counter.increment(0);
    }
}

pub(super) fn step_failed(id: &RecordId, step: &str, cause: impl fmt::Display) {
    tracing::error!(?id, step, %cause, "a step stopped its attempt");
}

pub(super) fn reconciled(answer: &'static str) {
    count!("idempotency_reconciliations_total", "answer" => answer);
}

/// Reports a record that cannot be read, and gives the answer for its key.
pub(crate) fn unreadable(id: &RecordId, cause: impl fmt::Display) -> Rejection {
    tracing::error!(?id, %cause, "a stored record is unreadable");
    count!("idempotency_unreadable_records_total");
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

/// `left_out` is how many failures have gone without a log line, or `None` if this one does too.
pub(super) fn store_failed(
    operation: &'static str,
    error: &(dyn Error + 'static),
    left_out: Option<u64>,
) {
    if let Some(left_out) = left_out {
        tracing::error!(
            operation,
            cause = causes(error),
            left_out,
            "a call to the idempotency store failed"
        );
    }
    count!("idempotency_store_errors_total", "operation" => operation);
}

/// Times a store call or a step.
pub(super) struct Timer {
    #[cfg(feature = "metrics")]
    started: tokio::time::Instant,
}

impl Timer {
    pub(super) fn start() -> Self {
        Self {
            #[cfg(feature = "metrics")]
            started: tokio::time::Instant::now(),
        }
    }

    pub(super) fn step_ended(
        &self,
        _attempt: &Attempt,
        _name: &crate::model::journal::Name,
        _state: StepState,
    ) {
        #[cfg(feature = "metrics")]
        {
            let routes = _attempt.hold().engine().routes();
            // The items of a list share their labels.
            let list = _name.item().split_once('[').map(|(list, _)| format!("{list}[]/"));
            let step = list.unwrap_or_default() + _name.own();
            let (route, step) = routes.labels(_attempt.route().unwrap_or_default(), &step);
            let state = _state.as_str();
            metrics::histogram!("idempotency_step_seconds", "route" => route, "step" => step, "state" => state)
                .record(self.started.elapsed());
        }
    }

    pub(super) fn stop(self, _operation: &'static str) {
        #[cfg(feature = "metrics")]
        metrics::histogram!("idempotency_store_seconds", "operation" => _operation)
            .record(self.started.elapsed());
    }
}

#[cfg(feature = "metrics")]
fn backlog_gauges(namespace: &str) -> [metrics::Gauge; 3] {
    [
        "idempotency_unknown_records",
        "idempotency_interrupted_records",
        "idempotency_abandoned_records",
    ]
    .map(|name| metrics::gauge!(name, "namespace" => namespace.to_owned()))
}

/// Makes a namespace's gauges, and leaves any value that another loop has given them.
pub(super) fn register_backlog(_namespace: &str) {
    #[cfg(feature = "metrics")]
    backlog_gauges(_namespace).iter().for_each(|gauge| gauge.increment(0));
}

/// How many records of a namespace wait for someone. The interrupted ones include the abandoned.
pub(super) fn backlog(namespace: &str, unknown: u64, interrupted: u64, abandoned: u64) {
    tracing::debug!(namespace, unknown, interrupted, abandoned, "counted");
    #[cfg(feature = "metrics")]
    for (gauge, count) in backlog_gauges(namespace).iter().zip([unknown, interrupted, abandoned]) {
        gauge.set(count as f64);
    }
}

/// An error and its sources on one line.
pub(super) fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
