//! Resumes, in the background, the interrupted operations whose clients never come back.

use std::{collections::HashSet, mem, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::task::{self, JoinSet};

use super::{
    context::Context,
    record::{Record, State},
    telemetry,
    timing::Backoff,
};
use crate::store::{RecordId, StoreError, Version};

/// How many operations one finisher resumes at once.
const CONCURRENCY: usize = 32;

/// The pause before a try doubles up to this, unless the interval is longer.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// In a request's extensions: the finisher sends it to resume this very record. Only this crate can
/// make one, so nothing that a client sends can pose as the finisher.
#[derive(Clone, Debug)]
pub(crate) struct Resumption {
    pub(crate) id: RecordId,
    pub(crate) version: Version,
}

/// Sends kept requests to the application.
pub(crate) trait Resend: Send + 'static {
    /// Ends with the response. Gives `false` if the request was only told to come back later.
    fn resend(
        &mut self,
        resumption: Resumption,
        request: Bytes,
    ) -> impl Future<Output = bool> + Send + 'static;
}

pub(super) struct Finisher<R> {
    context: Arc<Context>,
    resend: R,
    interval: Duration,
    max_tries: u32,
    tries: JoinSet<()>,
    under_way: Vec<(task::Id, RecordId)>,
    /// The records that the last pass found abandoned, so that each is logged once.
    abandoned: HashSet<RecordId>,
}

impl<R: Resend> Finisher<R> {
    pub(super) fn new(
        context: Arc<Context>,
        resend: R,
        interval: Duration,
        max_tries: u32,
    ) -> Self {
        let (tries, under_way, abandoned) = Default::default();
        Self { context, resend, interval, max_tries, tries, under_way, abandoned }
    }

    pub(super) async fn run(mut self) {
        let fresh = Backoff::new(self.interval, self.interval * 4);
        let mut pauses = fresh;
        loop {
            if self.pass().await.is_ok() {
                pauses = fresh;
            }
            pauses.pause().await;
        }
    }

    async fn pass(&mut self) -> Result<(), StoreError> {
        let (context, mut abandoned) = (self.context.clone(), HashSet::new());
        let mut pages = context.records.unsettled(&context.settings.namespace)?;
        while let Some(page) = pages.next().await? {
            for (id, entry) in page {
                let Ok(Some(record)) = context.records.decode(&id, entry) else { continue };
                let journal =
                    record.data.own_journal().filter(|_| record.state() == State::Interrupted);
                let Some((tries, Some(request))) =
                    journal.map(|it| (it.finisher_tries, it.kept_request.clone()))
                else {
                    continue;
                };
                if tries >= self.max_tries {
                    if !self.abandoned.contains(&id) {
                        telemetry::abandoned(&id, tries);
                    }
                    abandoned.insert(id);
                } else if record.stopped_for() >= self.pause_after(tries) {
                    self.start_try(record, request).await;
                }
            }
        }
        telemetry::abandoned_backlog(&context.settings.namespace, abandoned.len());
        drop(mem::replace(&mut self.abandoned, abandoned));
        Ok(())
    }

    /// Even the first try waits, so that a client that is still there can come first.
    fn pause_after(&self, tries: u32) -> Duration {
        self.interval
            .saturating_mul(2_u32.saturating_pow(tries))
            .min(LONGEST_PAUSE.max(self.interval))
    }

    async fn start_try(&mut self, record: Record, request: Bytes) {
        loop {
            let ended = match self.tries.len() {
                CONCURRENCY => self.tries.join_next_with_id().await,
                _ => self.tries.try_join_next_with_id(),
            };
            let Some(ended) = ended else { break };
            let ended = ended.map_or_else(|panic| panic.id(), |(task, ())| task);
            self.under_way.retain(|(task, _)| *task != ended);
        }
        if self.under_way.iter().any(|(_, id)| *id == record.id) {
            return;
        }
        let (id, context) = (record.id.clone(), self.context.clone());
        let sent =
            self.resend.resend(Resumption { id: id.clone(), version: record.version() }, request);
        let task = self.tries.spawn(async move {
            if sent.await {
                count_unclaimed_try(&context, &record).await;
            }
        });
        self.under_way.push((task.id(), id));
    }
}

/// A claim counts its own try. This counts one that never got that far, as when its route is gone, and
/// changes nothing if the record has been written since.
async fn count_unclaimed_try(context: &Context, record: &Record) {
    let mut data = record.stopped_data();
    data.count_finisher_try();
    let write = context.records.encode(&record.id, &data, Version::fresh());
    // If this fails, the try is made once more.
    let _ = context.records.put(&record.id, Some(record.version()), &write).await;
}
