//! Writes, reads and removes the parts of journals.
//!
//! A part never expires, since its record may stay unsettled for ever. Whoever ends an operation removes its
//! parts. Those that a crash leaves behind are found by recovery, as it goes through all that is unsettled.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Engine, records::Records, telemetry};
use crate::{
    model::{
        codec,
        journal::Journal,
        parts::{Part, PartName, Parts},
        record::{Reading, Record},
        rejections,
        schedule::Group,
    },
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
    wire::Malformed,
};

/// How many parts are read or removed at once.
const AT_ONCE: usize = 16;

#[derive(Debug, thiserror::Error)]
pub(super) enum PartError {
    #[error("a part of its journal cannot be read: {0}")]
    Unreadable(#[from] Malformed),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub(super) async fn write(records: &Records, id: &RecordId, part: &Part) -> Result<(), StoreError> {
    let id = part.name.id(id);
    let write = sealed(records, &id, codec::encode_part(&part.content), part.name.writer);
    match records.put(&id, None, &write).await? {
        // Nobody else writes under this name, so what is there is this part, resealed.
        Written::Applied | Written::Mismatch(Some(_)) => Ok(()),
        _ => Err(StoreError::local("a part of the journal is locked")),
    }
}

/// Writes the part that is stored as `entry` again, under the first key.
#[cfg(feature = "sealing")]
pub(super) async fn reseal(
    records: &Records,
    id: &RecordId,
    entry: &Entry,
) -> Result<Written, PartError> {
    let write = sealed(records, id, records.keys.open(id, entry.bytes())?, Version::fresh());
    Ok(records.put(id, Some(entry.version()), &write).await?)
}

fn sealed(records: &Records, id: &RecordId, part: Bytes, version: Version) -> Write {
    Write::scheduled(records.keys.seal(id, part), version, Group::Part.into(), None)
}

async fn read(records: &Records, id: RecordId) -> Result<Journal, PartError> {
    let entry: Entry = records.entry(&id).await?.ok_or(Malformed("it is missing"))?;
    Ok(codec::decode_part(&records.keys.open(&id, entry.bytes())?)?)
}

pub(super) async fn kept_request(
    records: &Records,
    record: &Record,
) -> Result<Option<Bytes>, PartError> {
    let Some(journal) = &record.data.journal else { return Ok(None) };
    match journal.parts.request() {
        Some(name) => Ok(read(records, name.id(record.id())).await?.kept_request),
        None => Ok(journal.kept_request.clone()),
    }
}

/// Gives `record` all the steps that are in its parts, or else none of them.
pub(super) async fn read_steps(records: &Records, record: &mut Record) -> Result<(), PartError> {
    let Some(journal) = record.data.journal.as_mut().filter(|it| it.lacks_parts()) else {
        return Ok(());
    };
    let reading = stream::iter(journal.parts.of_steps().names());
    let reading = reading.map(|name| read(records, name.id(&record.id))).buffered(AT_ONCE);
    let contents: Vec<_> = reading.try_collect().await?;
    contents.into_iter().for_each(|content| journal.add_part(content));
    Ok(())
}

/// The same for a record that is about to be claimed. Without every part, nothing may run.
pub(super) async fn complete(records: &Records, reading: Reading) -> Result<Reading, Rejection> {
    let Reading::Found(mut record) = reading else { return Ok(reading) };
    match read_steps(records, &mut record).await {
        Ok(()) => Ok(Reading::Found(record)),
        Err(PartError::Store(error)) => Err(rejections::store_unavailable(error)),
        // The operation may have ended meanwhile, and taken its parts with it.
        Err(error) => match records.read(record.id()).await? {
            newer if newer.version() != Some(record.entry.version()) => Ok(newer),
            _ => Err(telemetry::unreadable(record.id(), error)),
        },
    }
}

/// Removes parts that the record under `id` no longer points to.
pub(super) async fn remove(
    records: &Records,
    id: &RecordId,
    parts: Parts,
) -> Result<(), StoreError> {
    let removing = stream::iter(parts.names()).map(|name| remove_one(records, name.id(id), name));
    removing.buffer_unordered(AT_ONCE).try_collect().await
}

/// Whether the claim that will point to the part which is stored as `entry` may still be on its way.
pub(super) fn is_young(engine: &Engine, entry: &Entry) -> bool {
    entry.age() < engine.settings().lease + engine.records().lateness()
}

/// Removes the part under `id`, which is not young, unless its record needs it.
pub(super) async fn remove_if_spent(
    records: &Records,
    id: &RecordId,
    name: PartName,
) -> Result<(), StoreError> {
    let record_id = id.unattached();
    let record = records.entry(&record_id).await?.map(|entry| records.decode(&record_id, entry));
    match record.transpose().map(Option::flatten) {
        Ok(Some(record)) if name.is_needed_by(&record.data) => Ok(()),
        Ok(_) => remove_one(records, id.clone(), name).await,
        // A replica that can read the record may need it.
        Err(_) => Ok(()),
    }
}

async fn remove_one(records: &Records, id: RecordId, name: PartName) -> Result<(), StoreError> {
    let mut version = name.writer;
    while let Written::Mismatch(Some(resealed)) = records.remove(&id, version).await? {
        version = resealed.version();
    }
    Ok(())
}
