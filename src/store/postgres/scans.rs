//! Listings and counts, which may outlast their callers.
//!
//! While a long transaction holds back vacuum, every operation leaves a dead entry in each index, and no
//! `LIMIT` bounds how many of those a statement walks. So a slow statement is left running, its caller
//! gets an empty page, and the call with that page's cursor collects the answer.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, sleep, timeout};

use super::{
    calls::{Call, Scan, Sender},
    driver::Rows,
};
use crate::store::{
    Query, RecordId, StoreError, Version,
    sql::{Lane, Range},
};

/// How long one call waits for a statement. It is well within the default store timeout.
const WAIT: Duration = Duration::from_secs(2);

/// How long a statement may take before its connection counts as silent.
const MAX_TIME: Duration = Duration::from_secs(60);

/// Starts the cursor of an empty page. After it come 8 bytes that differ each time, and the cursor that
/// the call was given. No id starts so, and no due time.
const UNFINISHED: &[u8] = b"\x81unfinished";

pub(super) enum Scanned {
    Done(Range, Rows),
    /// The statement still runs, and this cursor leads back to it.
    Unfinished(Vec<u8>),
}

struct Running {
    rows: BoxFuture<'static, Result<Rows, StoreError>>,
    since: Instant,
}

pub(super) struct Scans {
    pub(super) lane: Lane<Sender>,
    reads: Lane<Sender>,
    unfinished: Mutex<HashMap<(Scan, Range), Running>>,
}

impl Scans {
    pub(super) fn new(lane: Lane<Sender>, reads: Lane<Sender>) -> Self {
        Self { lane, reads, unfinished: Mutex::default() }
    }

    pub(super) async fn run(&self, scan: Scan, query: &Query) -> Result<Scanned, StoreError> {
        let resumed = query.cursor().and_then(|cursor| cursor.strip_prefix(UNFINISHED)?.get(8..));
        let cursor = resumed.map_or(query.cursor(), |given| (!given.is_empty()).then_some(given));
        let position = query.clone().with_cursor(cursor.map(<[u8]>::to_vec));
        let range = match scan {
            Scan::List => Range::to_list(&position)?,
            Scan::Count => Range::to_count(&position)?,
            Scan::Due => Range::of_due(&position)?,
        };
        // A new listing must see every write so far. A count has no cursor, and may be a little old.
        let key = (scan, range.clone());
        let may_resume = resumed.is_some() || scan == Scan::Count;
        let earlier = may_resume.then(|| self.unfinished().remove(&key)).flatten();
        let mut running = earlier.unwrap_or_else(|| self.start(scan, range.clone()));
        tokio::select! {
            biased;
            rows = &mut running.rows => return Ok(Scanned::Done(range, rows?)),
            answered = self.wait() => answered?,
        }
        self.unfinished().insert(key, running);
        let nonce = Version::fresh().to_bits().to_be_bytes();
        Ok(Scanned::Unfinished([UNFINISHED, &nonce, cursor.unwrap_or_default()].concat()))
    }

    fn start(&self, scan: Scan, range: Range) -> Running {
        let lane = self.lane.clone();
        let rows = async move {
            let answer = timeout(MAX_TIME, lane.call(Call::Scan(scan, range), None)).await;
            let answer =
                answer.map_err(|_| StoreError::local("a scan of the table took a minute"))?;
            answer?.ok_or_else(|| StoreError::not_sent("another session has locked the table"))
        };
        Running { rows: rows.boxed(), since: Instant::now() }
    }

    /// Waits, and then makes sure that the table answers at all: an outage must not pass for empty pages.
    async fn wait(&self) -> Result<(), StoreError> {
        sleep(WAIT).await;
        let any = RecordId::new("", "", "any").expect("the names are valid");
        self.reads.call(Call::Read(any), None).await.map(drop)
    }

    /// Forgets the statements that nobody has come back for.
    pub(super) fn reclaim(&self) {
        self.unfinished().retain(|_, running| running.since.elapsed() < MAX_TIME + 5 * WAIT);
    }

    fn unfinished(&self) -> MutexGuard<'_, HashMap<(Scan, Range), Running>> {
        self.unfinished.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
