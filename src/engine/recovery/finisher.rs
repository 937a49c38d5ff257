//! Resumes an interrupted operation, by sending its kept request through the application again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};

use super::{Recovery, backlog::Tried};
use crate::{
    engine::{
        parts::{self, PartError},
        telemetry,
    },
    model::{
        record::Record,
        schedule::{self, Schedule},
    },
    store::{RecordId, StoreError, Version},
    timing::Backoff,
};

/// In a request's extensions: the finisher sends it to resume this very record. Only this crate can
/// make one, so nothing that a client sends can pose as the finisher.
#[derive(Clone, Debug)]
pub(crate) struct Resumption {
    pub(crate) id: RecordId,
    version: Version,
    has_arrived: Arc<AtomicBool>,
}

impl Resumption {
    /// Notes that an idempotency layer has the request, and gives the version that it may claim.
    pub(crate) fn arrive(self) -> Version {
        self.has_arrived.store(true, Relaxed);
        self.version
    }

    pub(crate) fn has_arrived(&self) -> bool {
        self.has_arrived.load(Relaxed)
    }
}

/// What became of a request. Each cause is shown to operators, and so holds no body or value.
pub(crate) enum Sent {
    /// It was answered with a success.
    Finished,
    /// An idempotency layer has told it to come back.
    TooEarly { cause: String, retry_after: Duration },
    /// It has failed, and nothing ran unless under a claim.
    Failed { cause: String },
    /// It may have reached a handler that no layer protects.
    Astray { cause: String },
}

/// Sends a kept request to the application, and ends with its response.
pub(crate) type Resend = Box<dyn Fn(Resumption, Bytes) -> BoxFuture<'static, Sent> + Send + Sync>;

pub(crate) struct Finisher {
    pub(crate) resend: Resend,
    pub(crate) max_tries: u32,
}

impl Finisher {
    pub(super) fn pause_left(&self, record: &Record, interval: Duration) -> Duration {
        if record.tries() >= self.max_tries || record.schedule.is_some_and(|it| it.is_urgent) {
            return Duration::ZERO;
        }
        schedule::pause_before_resuming(interval, record.tries())
            .saturating_sub(record.stopped_for())
    }

    pub(super) async fn resume(
        &self,
        recovery: &Recovery,
        record: Record,
    ) -> Result<Tried, StoreError> {
        if record.tries() >= self.max_tries {
            return recovery.abandon(&record, &record.data).await.map(|_| Tried::NotAtAll);
        }
        let request = match parts::kept_request(recovery.engine.records(), &record).await {
            Ok(request) => request,
            Err(PartError::Store(error)) => return Err(error),
            // A claim has landed so late that its part was gone, and its handler never started.
            Err(_) if record.data.is_blank() => {
                let (records, mut data) = (recovery.engine.records(), record.data.clone());
                data.end_blank();
                let write = records.encode(record.id(), &data, Version::fresh());
                return records.change(&record, &write).await.map(|_| Tried::NotAtAll);
            }
            Err(error) => {
                count_unclaimed_try(recovery, &record, error.to_string()).await?;
                return Ok(Tried::InVain);
            }
        };
        let sending = recovery.engine.0.loops.begin_sending(recovery.life);
        let (Some(request), Some(_sending)) = (request, sending) else {
            return Ok(Tried::NotAtAll);
        };
        let Some(mut record) = recovery.take(&record, recovery.engine.settings().lease).await?
        else {
            return Ok(Tried::NotAtAll);
        };

        // A claim counts its own try, and changes the record, so that none of these writes is applied.
        match self.send(recovery, &mut record, request).await {
            Sent::Finished => return Ok(Tried::Well),
            Sent::TooEarly { cause, retry_after } => {
                let mut data = record.data.clone();
                data.stopped_because = Some(cause.into());
                let schedule = Schedule::keeping(&record).put_off(retry_after);
                recovery.engine.records().rewrite(&record, &data, schedule).await?;
            }
            Sent::Failed { cause } => count_unclaimed_try(recovery, &record, cause).await?,
            Sent::Astray { cause } => abandon_for_sure(recovery, &record, cause).await,
        }
        Ok(Tried::InVain)
    }

    /// Until a layer has the request, only the due time keeps other loops from sending it too.
    async fn send(&self, recovery: &Recovery, record: &mut Record, request: Bytes) -> Sent {
        let settings = recovery.engine.settings();
        let (id, version) = (record.id.clone(), record.version());
        let resumption = Resumption { id, version, has_arrived: Arc::default() };
        let mut sending = (self.resend)(resumption.clone(), request);
        let began = Instant::now();
        loop {
            if let Ok(sent) = timeout(settings.lease / 3, &mut sending).await {
                return sent;
            }
            if resumption.has_arrived() {
                return sending.await;
            }
            if began.elapsed() >= settings.run_timeout {
                return Sent::Astray { cause: "the router did not answer".into() };
            }
            if let Ok(Some(taken)) = recovery.take(record, settings.lease).await {
                *record = taken;
            }
        }
    }
}

async fn count_unclaimed_try(
    recovery: &Recovery,
    record: &Record,
    cause: String,
) -> Result<(), StoreError> {
    let mut data = record.data.clone();
    data.count_finisher_try();
    data.stopped_because = Some(cause.into());
    let pause = schedule::pause_before_resuming(recovery.interval, record.tries() + 1);
    let schedule = Schedule::keeping(record).put_off(pause);
    if let Some(counted) = recovery.engine.records().rewrite(record, &data, schedule).await? {
        telemetry::try_failed(&counted);
    }
    Ok(())
}

/// Another try could repeat an effect, so this write is retried until the store answers.
async fn abandon_for_sure(recovery: &Recovery, record: &Record, cause: String) {
    let records = recovery.engine.records();
    let cause = format!("the finisher's request met no idempotency layer, and {cause}");
    let mut pauses = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
    loop {
        // A write whose reply was lost may have rewritten the record since.
        let abandoned = async {
            let entry = records.entry(&record.id).await?;
            let latest = entry.and_then(|entry| records.decode(&record.id, entry).ok()?);
            let Some(latest) = latest.filter(|it| it.version() == record.version()) else {
                return Ok(true);
            };
            let mut data = latest.data.clone();
            data.count_finisher_try();
            data.stopped_because = Some(cause.as_str().into());
            Ok::<_, StoreError>(latest.is_abandoned() || recovery.abandon(&latest, &data).await?)
        };
        if let Ok(true) = abandoned.await {
            return;
        }
        pauses.pause().await;
    }
}
