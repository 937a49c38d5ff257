//! Spares the server its scripts in a storm of retries, as after an outage.
//!
//! A script costs the server several times what a plain read does. So while most claims meet a
//! settled record, a claim reads first. Otherwise that would only add a round trip.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use tokio::time::{Instant, timeout_at};

use super::{connection::Connection, layout::entry, scripts::LARGE};
use crate::store::Entry;

const MAX_SCORE: u8 = 32;

/// What a claim that meets no settled record takes off the score, where a retry adds one. So the
/// score is high while more than three claims in four are retries.
const PENALTY: u8 = 3;

/// A running score of the latest claims. It only chooses between two ways to the same answer, so
/// an update may be lost.
#[derive(Default)]
pub(super) struct Retries(AtomicU8);

impl Retries {
    pub(super) fn count(&self, is_retry: bool) {
        let old = self.0.load(Relaxed);
        let new = if is_retry { MAX_SCORE.min(old + 1) } else { old.saturating_sub(PENALTY) };
        if new != old {
            self.0.store(new, Relaxed);
        }
    }

    pub(super) fn prevail(&self) -> bool {
        self.0.load(Relaxed) > MAX_SCORE / 2
    }
}

/// The settled record under `key`, if it is small. Anything else, a failure too, is for the script.
///
/// It gives up at `send_by`, so that the claim is then known not to have been sent.
pub(super) async fn look(
    connection: &Connection,
    key: &str,
    send_by: Option<Instant>,
) -> Option<Entry> {
    match send_by {
        Some(deadline) => timeout_at(deadline, read_settled(connection, key)).await.ok()?,
        None => read_settled(connection, key).await,
    }
}

async fn read_settled(connection: &Connection, key: &str) -> Option<Entry> {
    // A cluster's client would ask another node for the time.
    let Connection::Own(keeper) = connection else { return None };
    let mut read = redis::Pipeline::with_capacity(2);
    read.cmd("TIME").cmd("GETRANGE").arg((key, 0, LARGE));
    let ((seconds, micros), value): ((u64, u64), Vec<u8>) =
        keeper.link()?.query(&read).await.ok()?;
    if value.len() > LARGE {
        return None;
    }
    // The record may have been written between the two commands.
    let entry = entry(value, seconds * 1_000_000 + micros).ok()?;
    (!entry.is_unsettled() && entry.written_at() <= entry.now()).then_some(entry)
}
