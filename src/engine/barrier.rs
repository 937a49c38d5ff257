//! Keeps replicas of version 0.1.0 from running a request that they know under another key.

use std::time::Duration;

use super::{
    record::codec::BARRIER,
    records::{Reading, Records},
    rejections,
};
use crate::{
    rejection::Rejection,
    store::{RecordId, Version, Write, Written},
};

/// A barrier is needed only while both releases run.
const LONGEST_LIFE: Duration = Duration::from_hours(7 * 24);

/// Leaves a barrier under `id`. Gives `false` if an operation has that key, which then stays as it is.
pub(super) async fn raise(records: &Records, id: &RecordId) -> Result<bool, Rejection> {
    let life = records.retention.map_or(LONGEST_LIFE, |retention| retention.min(LONGEST_LIFE));
    let barrier = Write::settled(BARRIER.into(), Version::fresh(), Some(life));
    let Reading::Vacant(version) = records.read(id).await? else { return Ok(false) };
    match records.put(id, version, &barrier).await.map_err(rejections::store_unavailable)? {
        Written::Applied => Ok(true),
        Written::Mismatch(Some(entry)) if entry.bytes() == BARRIER => Ok(true),
        // An older replica is at this key just now, and the retry will find what it has left.
        _ => Err(rejections::in_flight()),
    }
}
