//! Asks the reconciler about an unknown record, and writes its answer.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use super::{
    audit::{Actor, Event, Impact},
    context::Context,
    reconciler::{NamedReconciler, Resolution},
    record::{Data, Phase, Record},
    records::Reading,
    rejections, telemetry,
    timing::within,
};
use crate::{
    rejection::Rejection,
    store::{Entry, StoreError, Version, Written},
};

/// What came of asking the reconciler.
pub(super) enum Reconciled {
    StillUnknown,
    Settled(Entry),
    /// Someone else has changed the record since it was examined.
    Overtaken(Written),
}

/// What is under the id after the reconciler, if the record has one, has been asked about it.
pub(super) async fn for_retry(context: &Context, reading: Reading) -> Result<Reading, Rejection> {
    let Some(record) = reading.record() else { return Ok(reading) };
    if context.settings.reconciler_for(record).is_none() {
        return Ok(reading);
    }
    let _permit = context.permit(&record.id)?;
    match reconcile(context, record).await.map_err(rejections::store_unavailable)? {
        Reconciled::StillUnknown => Ok(reading),
        Reconciled::Settled(entry) => context.records.reading_of(&record.id, Some(entry)),
        Reconciled::Overtaken(lost) => context.records.reading_after(&record.id, lost),
    }
}

/// Asks about `record`, and writes the answer if the record is still the one that was examined.
pub(super) async fn reconcile(
    context: &Context,
    record: &Record,
) -> Result<Reconciled, StoreError> {
    let Some(named) = context.settings.reconciler_for(record) else {
        return Ok(Reconciled::StillUnknown);
    };
    let (answer, settled) = ask(context, named, record).await;
    telemetry::reconciled(answer);
    let mut event = Event {
        actor: Actor::Reconciler(&named.name),
        reason: record.doubt().map(|doubt| doubt.as_str()),
        action: answer,
        namespace: &context.settings.namespace,
        scope: Some(record.scope()),
        key: Some(record.key()),
        step: None,
        impact: Impact::Unchanged,
    };
    let Some(data) = settled else { return Ok(Reconciled::StillUnknown) };
    let write = context.records.encode(&record.id, &data, Version::fresh());
    let written =
        event.watch(context.records.put(&record.id, Some(record.version()), &write)).await?;
    let now = record.entry.now();
    Ok(match written {
        Written::Applied => {
            Reconciled::Settled(Entry::new(write.bytes().clone(), write.version(), now, now))
        }
        lost => Reconciled::Overtaken(lost),
    })
}

/// The name of the reconciler's answer, and `record` as that settles it.
async fn ask(
    context: &Context,
    named: &NamedReconciler,
    record: &Record,
) -> (&'static str, Option<Data>) {
    let asking =
        AssertUnwindSafe(Box::pin(async { named.reconciler.reconcile(record.clone()).await }));
    let answer = match within(context.settings.reconciler_timeout, asking.catch_unwind()).await {
        None => Err("it timed out".into()),
        Some(Err(_)) => Err("it panicked".into()),
        Some(Ok(Ok(Resolution::NotApplied))) if !named.quiet_left(record).is_zero() => Ok(None),
        Some(Ok(answer)) => answer
            .and_then(|resolution| Ok(resolution.settle(record, Actor::Reconciler(&named.name))?)),
    };
    match answer {
        Ok(Some(data)) if data.phase == Phase::Failed => ("not_applied", Some(data)),
        Ok(Some(data)) => ("applied", Some(data)),
        Ok(None) => ("still_unknown", None),
        Err(error) => {
            let (id, cause) = (&record.id, telemetry::causes(&*error));
            tracing::error!(?id, reconciler = named.name, cause, "the reconciler failed");
            ("error", None)
        }
    }
}
