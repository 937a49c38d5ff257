//! Spans, logs and metrics. Keys and scopes appear in spans and logs, and never as labels.

use std::{error::Error, fmt};

use tracing::{Span, field::Empty, level_filters::LevelFilter};

use super::outcome::Effect;
use crate::{decision::Decision, rejection::Rejection, store::RecordId};

/// Adds one to a counter, if the `metrics` feature is on.
macro_rules! count {
    ($name:literal $(, $label:literal => $value:expr)*) => {{
        #[cfg(feature = "metrics")]
        metrics::counter!($name $(, $label => $value)*).increment(1);
        #[cfg(not(feature = "metrics"))]
        let _ = ($($value,)*);
    }};
}

/// The span of one keyed request or job.
pub(crate) fn span(id: &RecordId) -> Span {
    // If any crate turns on tracing's `log` feature, even a span that nobody wants has a price.
    if LevelFilter::current() < LevelFilter::INFO {
        return Span::none();
    }
    tracing::info_span!(
        "idempotency",
        scope = id.scope(),
        key = id.key(),
        verdict = Empty,
        reason = Empty
    )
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

pub(super) fn resumed(by: &'static str) {
    count!("idempotency_resumed_total", "by" => by);
}

pub(super) fn abandoned(id: &RecordId, tries: u32) {
    tracing::error!(?id, tries, "the finisher has left an operation to an operator");
}

pub(super) fn step_failed(id: &RecordId, step: &str, cause: impl fmt::Display) {
    tracing::error!(?id, step, %cause, "a step stopped its attempt");
}

pub(super) fn reconciled(answer: &'static str) {
    count!("idempotency_reconciliations_total", "answer" => answer);
}

pub(super) fn unreadable(id: &RecordId, cause: impl fmt::Display) {
    tracing::error!(?id, %cause, "a stored record is unreadable");
    count!("idempotency_unreadable_records_total");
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

/// Times a store call.
pub(super) struct StoreTimer {
    #[cfg(feature = "metrics")]
    started: (&'static str, tokio::time::Instant),
}

impl StoreTimer {
    pub(super) fn start(_operation: &'static str) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            started: (_operation, tokio::time::Instant::now()),
        }
    }

    pub(super) fn stop(self) {
        #[cfg(feature = "metrics")]
        metrics::histogram!("idempotency_store_seconds", "operation" => self.started.0)
            .record(self.started.1.elapsed());
    }
}

/// How many records of a namespace a sweep left unknown, and how many it found interrupted.
pub(super) fn backlog(namespace: &str, unknown: usize, interrupted: usize) {
    tracing::debug!(namespace, unknown, interrupted, "swept");
    gauge("idempotency_unknown_records", namespace, unknown);
    gauge("idempotency_interrupted_records", namespace, interrupted);
}

/// How many operations of a namespace the finisher no longer tries.
pub(super) fn abandoned_backlog(namespace: &str, abandoned: usize) {
    gauge("idempotency_abandoned_records", namespace, abandoned);
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn gauge(name: &'static str, namespace: &str, value: usize) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(name, "namespace" => namespace.to_owned()).set(value as f64);
}

/// An error and its sources on one line.
pub(super) fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
