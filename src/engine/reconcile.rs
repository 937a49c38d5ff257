//! Finds out whether an unknown effect happened.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;

use super::{
    Engine, Protocol, Record, Reply, answers,
    record::{Data, Phase},
    register::Sight,
    telemetry,
    timing::within,
};
use crate::{
    BoxError,
    decision::SOON,
    rejection::Rejection,
    store::{Entry, StoreError, Version, Written},
};

/// Finds out whether an attempt whose outcome is unknown had its effect.
///
/// It is asked when a retry arrives and by [`Engine::sweep`], perhaps by several replicas at once, so
/// it should look and not act. If it errors, panics or times out, the record stays unknown.
///
/// An async closure is a reconciler:
///
/// ```
/// use std::time::Duration;
/// use tower_idempotency::{Engine, MemoryStore, Record, Reply, Resolution};
///
/// # async fn find_charge(key: &str) -> std::io::Result<Option<String>> { Ok(None) }
/// let engine = Engine::new(MemoryStore::new()).reconciler(
///     "charges",
///     Duration::from_secs(120),
///     |record: Record| async move {
///         Ok(match find_charge(&record.derived_key("charge")).await? {
///             Some(id) => Resolution::Applied(Reply::value(&id)?),
///             None => Resolution::NotApplied,
///         })
///     },
/// );
/// ```
#[async_trait]
pub trait Reconciler: Send + Sync + 'static {
    /// Says what became of `record`'s latest attempt.
    async fn reconcile(&self, record: Record) -> Result<Resolution, BoxError>;
}

#[async_trait]
impl<F, Fut> Reconciler for F
where
    F: Fn(Record) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Resolution, BoxError>> + Send,
{
    async fn reconcile(&self, record: Record) -> Result<Resolution, BoxError> {
        self(record).await
    }
}

/// What became of an attempt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Resolution {
    /// The effect happened. Retries get this reply.
    Applied(Reply),
    /// The effect did not happen and no longer can, so the request may run again.
    ///
    /// Answer this only from a source that would show the effect: not from a search index or a
    /// replica that lags by more than the quiet period, and not when the look-up failed.
    NotApplied,
    /// There is no telling yet.
    StillUnknown,
}

#[derive(Clone)]
pub(super) struct Installed {
    pub(super) name: String,
    pub(super) quiet_period: Duration,
    pub(super) reconciler: Arc<dyn Reconciler>,
}

impl Installed {
    /// Judged at the record's reading, which is before the reconciler looked.
    pub(super) fn quiet_left(&self, record: &Record) -> Duration {
        self.quiet_period.saturating_sub(record.unknown_for().unwrap_or_default())
    }
}

impl fmt::Debug for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciler")
            .field("name", &self.name)
            .field("quiet_period", &self.quiet_period)
            .finish_non_exhaustive()
    }
}

/// A reply that the record's callers could not read.
#[derive(Debug, thiserror::Error)]
#[error("the record needs {needed}, and the reply is {given}")]
pub(super) struct WrongReply {
    needed: Protocol,
    given: Protocol,
}

impl Resolution {
    /// `record` as this resolution settles it; `None` if it does not.
    pub(super) fn settle(self, record: &Record) -> Result<Option<Data>, WrongReply> {
        let mut data = record.data.clone();
        match self {
            Self::StillUnknown => return Ok(None),
            Self::NotApplied => data.fail(),
            Self::Applied(Reply { protocol, .. }) if protocol != data.request.protocol => {
                return Err(WrongReply { needed: data.request.protocol, given: protocol });
            }
            Self::Applied(reply) => {
                data.phase = Phase::Committed(reply.encoded);
                data.resource_id = reply.resource_id.or(data.resource_id);
            }
        }
        Ok(Some(data))
    }
}

impl Engine {
    /// The reconciler that a retry of `record` asks. A record from before there was one is adopted.
    fn reconciler_for(&self, record: &Record) -> Option<&Installed> {
        let installed = self.settings().reconciler.as_ref()?;
        record.reconciler().is_none_or(|name| name == installed.name).then_some(installed)
    }

    /// The answer for an unknown `record`, or for an attempt that has just become unknown.
    pub(super) fn reconcile_required(&self, record: Option<&Record>) -> Rejection {
        let quiet_left = match record {
            Some(record) => {
                self.reconciler_for(record).map(|installed| installed.quiet_left(record))
            }
            None => self.settings().reconciler.as_ref().map(|installed| installed.quiet_period),
        };
        answers::reconcile_required(quiet_left.map(|left| left.max(SOON)))
    }

    /// What is under the id after the reconciler, if any, has been asked about it.
    pub(super) async fn reconcile_for_retry(&self, sight: Sight) -> Result<Sight, Rejection> {
        let Some(record) = sight.record() else { return Ok(sight) };
        let Some(installed) = self.reconciler_for(record) else { return Ok(sight) };
        let _permit = self.permit()?;
        let Some(data) = self.ask(installed, record).await else { return Ok(sight) };
        let entry = self.write_resolution(record, &data).await;
        match entry.map_err(|error| answers::store_unavailable(&error))? {
            Ok(entry) => Sight::of(&record.id, Some(entry)),
            Err(changed) => Sight::of(&record.id, changed),
        }
    }

    /// `record` as the reconciler settles it; `None` if it stays unknown.
    pub(super) async fn ask(&self, installed: &Installed, record: &Record) -> Option<Data> {
        let asking = AssertUnwindSafe(Box::pin(async {
            installed.reconciler.reconcile(record.clone()).await
        }));
        let answer = match within(self.settings().reconciler_timeout, asking.catch_unwind()).await {
            None => Err("it timed out".into()),
            Some(Err(_)) => Err("it panicked".into()),
            Some(Ok(Ok(Resolution::NotApplied))) if !installed.quiet_left(record).is_zero() => {
                Ok(None)
            }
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
            tracing::error!(?id, reconciler = installed.name, cause, "the reconciler failed");
            None
        })
    }

    /// Writes `data` if the record is still the one that was examined. Gives the new entry, or else
    /// what is there instead.
    pub(super) async fn write_resolution(
        &self,
        examined: &Record,
        data: &Data,
    ) -> Result<Result<Entry, Option<Entry>>, StoreError> {
        let write = self.encode(data, Version::fresh());
        Ok(match self.put(&examined.id, Some(examined.version()), &write).await? {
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
}
