//! Asks the reconciler about an unknown record, and writes its answer.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use super::{
    context::Context,
    reconciler::Resolution,
    record::{Data, Phase, Record},
    records::{Reading, Records},
    rejections, telemetry,
    timing::within,
};
use crate::{
    rejection::Rejection,
    store::{Entry, StoreError, Version, Written},
};

/// What is under the id after the reconciler, if the record has one, has been asked about it.
pub(super) async fn for_retry(context: &Context, reading: Reading) -> Result<Reading, Rejection> {
    let Some(record) = reading.record() else { return Ok(reading) };
    if context.settings.reconciler_for(record).is_none() {
        return Ok(reading);
    }
    let _permit = context.permit(&record.id)?;
    let Some(data) = ask(context, record).await else { return Ok(reading) };
    match write(&context.records, record, &data).await.map_err(rejections::store_unavailable)? {
        Ok(entry) => Reading::of(&record.id, Some(entry)),
        Err(changed) => Reading::of(&record.id, changed),
    }
}

/// `record` as its reconciler settles it; `None` if it stays unknown.
pub(super) async fn ask(context: &Context, record: &Record) -> Option<Data> {
    let named = context.settings.reconciler_for(record)?;
    let asking =
        AssertUnwindSafe(Box::pin(async { named.reconciler.reconcile(record.clone()).await }));
    let answer = match within(context.settings.reconciler_timeout, asking.catch_unwind()).await {
        None => Err("it timed out".into()),
        Some(Err(_)) => Err("it panicked".into()),
        Some(Ok(Ok(Resolution::NotApplied))) if !named.quiet_left(record).is_zero() => Ok(None),
        Some(Ok(answer)) => answer.and_then(|resolution| Ok(resolution.settle(record)?)),
    };
    telemetry::reconciled(match &answer {
        Ok(Some(Data { phase: Phase::Failed, .. })) => "not_applied",
        Ok(Some(_)) => "applied",
        Ok(None) => "still_unknown",
        Err(_) => "error",
    });
    answer.unwrap_or_else(|error| {
        let (id, cause) = (&record.id, telemetry::causes(&*error));
        tracing::error!(?id, reconciler = named.name, cause, "the reconciler failed");
        None
    })
}

/// Writes `data` if the record is still the one that was examined. Gives the new entry, or else
/// what is there instead.
pub(super) async fn write(
    records: &Records,
    examined: &Record,
    data: &Data,
) -> Result<Result<Entry, Option<Entry>>, StoreError> {
    let write = records.encode(data, Version::fresh());
    Ok(match records.put(&examined.id, Some(examined.version()), &write).await? {
        Written::Applied => {
            let applied = matches!(data.phase, Phase::Committed(_));
            tracing::info!(id = ?examined.id, applied, "an unknown effect was settled");
            let now = examined.entry.now();
            Ok(Entry::new(write.bytes().clone(), write.version(), now, now))
        }
        Written::Mismatch(entry) => Err(entry),
        Written::Locked => Err(None),
    })
}
