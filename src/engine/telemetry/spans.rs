//! The spans of a request, an attempt and a step, and the link that joins an operation's attempts.

use tracing::{Span, field::Empty, info_span, level_filters::LevelFilter};

use crate::{
    engine::Attempt,
    model::journal::{Kind, StepState},
    store::RecordId,
};

/// If any crate turns on tracing's `log` feature, even a span that nobody wants has a price.
fn are_wanted() -> bool {
    LevelFilter::current() >= LevelFilter::INFO
}

/// The span of one keyed request or job.
pub(crate) fn request(id: &RecordId) -> Span {
    if !are_wanted() {
        return Span::none();
    }
    info_span!("idempotency", scope = id.scope(), key = id.key(), verdict = Empty, reason = Empty)
}

/// The span of an attempt that holds its key. A later one is linked to the operation's first request.
pub(crate) fn attempt(attempt: &Attempt) -> Span {
    if !are_wanted() {
        return Span::none();
    }
    let number = attempt.number();
    let first = attempt.hold().inspect(|data| data.request.extras().trace).filter(|_| number > 1);
    let span =
        info_span!("attempt", number, first_traceparent = first.map(tracing::field::display));
    #[cfg(feature = "tracing-opentelemetry-0-34")]
    if let Some(first) = first {
        open_telemetry::link(&span, first);
    }
    span
}

/// The span of a step that runs or is looked up. One that only returns its stored value has none.
pub(crate) fn step(name: &str, kind: Kind) -> Span {
    if !are_wanted() {
        return Span::none();
    }
    info_span!("step", name, kind = kind.as_str(), state = Empty, otel.status_code = Empty)
}

pub(crate) fn step_ended(span: &Span, state: StepState) {
    span.record("state", state.as_str());
    if !matches!(state, StepState::Finished | StepState::Waiting) {
        span.record("otel.status_code", "ERROR");
    }
}

#[cfg(feature = "tracing-opentelemetry-0-34")]
pub(crate) mod open_telemetry {
    use opentelemetry::trace::{
        SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState,
    };
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::model::trace::TraceParent;

    /// `None` unless `span` goes to OpenTelemetry.
    pub(crate) fn place_of(span: &Span) -> Option<TraceParent> {
        let context = span.context().span().span_context().clone();
        context.is_valid().then(|| TraceParent {
            trace_id: context.trace_id().to_bytes(),
            span_id: context.span_id().to_bytes(),
            flags: context.trace_flags().to_u8(),
        })
    }

    pub(crate) fn link(span: &Span, TraceParent { trace_id, span_id, flags }: TraceParent) {
        let (trace_id, span_id) = (TraceId::from_bytes(trace_id), SpanId::from_bytes(span_id));
        let (flags, is_remote) = (TraceFlags::new(flags), true);
        span.add_link(SpanContext::new(trace_id, span_id, flags, is_remote, TraceState::NONE));
    }
}
