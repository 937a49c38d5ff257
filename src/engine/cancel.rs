//! Cancels an operation by its key, or makes a key void that has none.

use super::{Engine, admission::MAX_LOST_RACES, telemetry};
use crate::{
    decision::{Evidence, Verdict, decide},
    model::{
        data::{Data, Phase},
        record::{Reading, Record, State},
        rejections,
        request::{Protocol, Request},
        schedule::Schedule,
        undo::Cancellation,
    },
    rejection::Rejection,
    store::{RecordId, Version, Written},
    timing::unix_millis,
};

/// How far a cancel may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Force {
    /// It only makes void a key under which nothing has happened and nothing is running.
    Void,
    /// It leaves an abandoned operation to its operator, since another try may be what does harm.
    Undo,
    UndoAndResume,
}

/// `allow` may refuse to touch the record that is found, as when it is another caller's.
pub(crate) async fn cancel<F: Future<Output = Result<(), Rejection>>>(
    engine: &Engine,
    id: &RecordId,
    force: Force,
    allow: impl Fn(Record) -> F,
) -> Result<Cancellation, Rejection> {
    let _permit = engine.permit(id.scope())?;
    let mut reading = engine.records().read(id).await?;
    for _ in 0..MAX_LOST_RACES {
        if let Some(record) = reading.record() {
            allow(record.clone()).await?;
        }
        reading = match try_once(engine, id, force, &reading).await? {
            Ok(cancellation) => return Ok(cancellation),
            Err(lost) => engine.records().reading_after(id, lost)?,
        };
    }
    Err(rejections::in_flight())
}

/// Cancels what `reading` shows, or gives what has taken its place.
pub(super) async fn try_once(
    engine: &Engine,
    id: &RecordId,
    force: Force,
    reading: &Reading,
) -> Result<Result<Cancellation, Written>, Rejection> {
    let records = engine.records();
    let (mut data, schedule) = match reading {
        Reading::Locked | Reading::NotRead => return Err(rejections::in_flight()),
        Reading::Vacant(_) if engine.settings().is_observing => {
            return Err(telemetry::misconfigured(
                "a layer that observes cannot make a key void, since an observed request leaves no record",
            ));
        }
        Reading::Vacant(_) => {
            spend_budget(engine, id)?;
            (Data::unused(Request::with_any_content(Protocol::Http, ("", "")), unix_millis()), None)
        }
        Reading::Found(record) if force == Force::Void && record.data.phase.is_unsettled() => {
            return Ok(Ok(Cancellation::TooLate));
        }
        // The claim stays its owner's, who finds the request at its next write: before any new effect.
        Reading::Found(record) if matches!(record.data.phase, Phase::InFlight { .. }) => {
            if record.state() == State::InFlight && !record.is_resumable() {
                return Err(rejections::in_flight());
            }
            (record.data.clone(), Some(Schedule::keeping(record)))
        }
        Reading::Found(record) if record.is_abandoned() && force == Force::Undo => {
            (record.data.clone(), Some(Schedule::keeping(record)))
        }
        Reading::Found(record) => (record.stopped_data(), None),
    };
    let (cancellation, is_changed) = data.ask_to_cancel();
    if is_changed {
        let schedule = schedule.unwrap_or_else(|| Schedule::of(&data));
        let write = records.encode_with(id, &data, schedule, Version::fresh());
        match records
            .put(id, reading.version(), &write)
            .await
            .map_err(rejections::store_unavailable)?
        {
            Written::Applied => telemetry::cancelled(id, cancellation),
            lost => return Ok(Err(lost)),
        }
        if cancellation == Cancellation::Undoing {
            engine.0.loops.wake(id);
        }
    }
    Ok(Ok(cancellation))
}

/// A void key is a record that no work stands behind, so it counts as a failed attempt does.
fn spend_budget(engine: &Engine, id: &RecordId) -> Result<(), Rejection> {
    let Some(budget) = engine.settings().budget else { return Ok(()) };
    let any = Evidence::new(crate::fingerprint::Fingerprint::from_bytes([0; 32]));
    let decision = decide(&engine.0.budgets.add_to(budget, id, any));
    if decision.verdict() == Verdict::Brake {
        return Err(rejections::brake(decision));
    }
    engine.0.budgets.spend(budget, id);
    Ok(())
}
