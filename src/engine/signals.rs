//! Stores signals, and wakes the operations that wait for them.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::Serialize;

use super::{Engine, records::Records, telemetry};
use crate::{
    key::InvalidName,
    model::{
        data::Phase,
        record::Reading,
        schedule::Schedule,
        signal::{MAX_SIGNAL_BYTES, MAX_SIGNALS, Signalled, Slot},
    },
    store::{Entry, RecordId, StoreError, Written},
    wire::Malformed,
};

/// When a signal is looked at again, once it has woken an operation that has not come for it.
const RECHECK_AFTER: Duration = Duration::from_hours(24);

/// Why a signal may not have been stored. It is safe to send it again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SignalError {
    /// No wait can have that scope or topic.
    #[error(transparent)]
    InvalidName(#[from] InvalidName),
    /// The value cannot be written as JSON.
    #[error("the signal's value has no JSON form")]
    NotJson(#[source] serde_json::Error),
    /// The value is larger than 64 KiB.
    #[error("the signal's value is larger than {MAX_SIGNAL_BYTES} bytes")]
    TooLarge,
    /// The topic has 16 other values that no wait has seen.
    #[error("the topic already has {MAX_SIGNALS} different signals that no wait has seen")]
    TooMany,
    /// The store failed, or holds something for this topic that cannot be read.
    #[error("the signal may not have been stored")]
    Store(#[from] StoreError),
}

/// Without a `scope`, the topic is unique across scopes.
pub(super) fn send<T: Serialize>(
    engine: &Engine,
    scope: Option<&str>,
    name: &str,
    topic: &str,
    value: &T,
) -> BoxFuture<'static, Result<Signalled, SignalError>> {
    let (engine, empty) = (engine.clone(), Slot::new(name, topic));
    let (id, value) = (empty.id(&engine.settings().namespace, scope), serde_json::to_vec(value));
    Box::pin(async move {
        let (id, value) = (id?, Bytes::from(value.map_err(SignalError::NotJson)?));
        if value.len() > MAX_SIGNAL_BYTES {
            return Err(SignalError::TooLarge);
        }
        let records = engine.records();
        let (mut signalled, slot) = update(records, &id, &empty, |slot| slot.add(&value)).await?;
        // The signal is durable, and stays due. If this fails, recovery wakes the operation instead.
        if let Some(waiter) = slot.to_wake()
            && let Ok(Woken::HasEnded) = wake(&engine, waiter).await
        {
            let close = |slot: &mut Slot| {
                slot.close();
                slot.add(&value)
            };
            signalled = update(records, &id, &empty, close).await?.0;
        }
        signalled.ok_or(SignalError::TooMany)
    })
}

/// Changes the slot under `id` in one atomic write, and gives it as it then is.
pub(super) async fn update<T>(
    records: &Records,
    id: &RecordId,
    empty: &Slot,
    mut change: impl FnMut(&mut Slot) -> T,
) -> Result<(T, Slot), StoreError> {
    // An insert that fails shows what is there, so it costs no more than a read.
    let mut found = None;
    loop {
        let before = found.as_ref().map(|entry| open(records, id, entry)).transpose();
        let before = before.map_err(StoreError::unavailable)?;
        let mut slot = before.clone().unwrap_or_else(|| empty.clone());
        let result = change(&mut slot);
        if before.as_ref() == Some(&slot) {
            return Ok((result, slot));
        }
        match write(records, id, found.as_ref(), &slot, Duration::ZERO).await? {
            Written::Applied => {
                if slot.late_signals() > before.map_or(0, |before| before.late_signals()) {
                    telemetry::late_signal(&slot);
                }
                return Ok((result, slot));
            }
            Written::Mismatch(entry) => found = entry,
            Written::Locked => return Err(StoreError::local("the slot of a signal is locked")),
        }
    }
}

pub(super) fn open(records: &Records, id: &RecordId, entry: &Entry) -> Result<Slot, Malformed> {
    Slot::decode(&records.keys.open(id, entry.bytes())?)
}

pub(super) async fn write(
    records: &Records,
    id: &RecordId,
    over: Option<&Entry>,
    slot: &Slot,
    due_in: Duration,
) -> Result<Written, StoreError> {
    let write = slot.write(records.keys.seal(id, slot.encode()), records.retention, due_in);
    records.put(id, over.map(Entry::version), &write).await
}

/// Sees to a slot that is due, because its sender could not wake its operation, or has not yet.
pub(super) async fn deliver(
    engine: &Engine,
    id: &RecordId,
    entry: &Entry,
) -> Result<(), StoreError> {
    let records = engine.records();
    let slot = open(records, id, entry).map_err(StoreError::unavailable)?;
    let Some(waiter) = slot.to_wake() else { return Ok(()) };
    match wake(engine, waiter).await? {
        Woken::IsRunning => {}
        Woken::WillLook => drop(write(records, id, Some(entry), &slot, RECHECK_AFTER).await?),
        Woken::HasEnded => drop(update(records, id, &slot, Slot::close).await?),
    }
    Ok(())
}

enum Woken {
    /// Its attempt may have looked before the signal came, and be about to wait.
    IsRunning,
    /// Its next attempt begins after this moment, and so will find the signal.
    WillLook,
    HasEnded,
}

async fn wake(engine: &Engine, id: &RecordId) -> Result<Woken, StoreError> {
    let records = engine.records();
    loop {
        let reading = records.reading_of(id, records.entry(id).await?);
        let Reading::Found(record) = reading.map_err(StoreError::unavailable)? else {
            return Ok(Woken::HasEnded);
        };
        let mut data = record.data.clone();
        match data.phase {
            Phase::InFlight { .. } => return Ok(Woken::IsRunning),
            ref phase if phase.is_unsettled() => data.wake(),
            _ => return Ok(Woken::HasEnded),
        }
        let Some(schedule) = Schedule::restarting(&record).filter(|_| !record.is_abandoned())
        else {
            return Ok(Woken::WillLook);
        };
        if records.rewrite(&record, &data, schedule).await?.is_some() {
            engine.0.loops.wake(id);
            return Ok(Woken::WillLook);
        }
    }
}
