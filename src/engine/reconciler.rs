//! What an application implements to find out whether an unknown effect happened.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{
    audit::Actor,
    record::{Change, Data, Protocol, Record},
    reply::Reply,
    timing::unix_millis,
};
use crate::BoxError;

/// Finds out whether an attempt whose outcome is unknown had its effect.
///
/// It is asked when a retry arrives and by [`Engine::sweep`](crate::Engine::sweep), perhaps by several replicas at once, so
/// it should look and not act. If it errors, panics or times out, the record stays unknown.
///
/// Make one of an async closure with [`reconciler_fn`](crate::reconciler_fn), or implement this trait.
/// A closure that borrows nothing and fails with a boxed error is also one as it is.
#[async_trait]
#[diagnostic::on_unimplemented(
    note = "wrap a closure in `reconciler_fn`, and bind it to its endpoints"
)]
pub trait Reconciler: Send + Sync + 'static {
    /// Says what became of `record`'s latest attempt.
    async fn reconcile(&self, record: Record) -> Result<Resolution, BoxError>;

    /// Whether it can find the effects of this endpoint: a method and a full path, or `JOB` and a
    /// job's name. It is never asked about others. By default it answers for all that its engine runs.
    fn answers_for(&self, method: &str, path: &str) -> bool {
        let _ = (method, path);
        true
    }

    /// Whether a retry also asks it about a record that was claimed before its route had a reconciler.
    ///
    /// The default is no, because that handler may not have left the trail that this one looks for.
    fn adopts_older_records(&self) -> bool {
        false
    }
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

/// An engine's reconciler, with the name that its records carry.
#[derive(Clone)]
pub(super) struct NamedReconciler {
    pub(super) name: String,
    pub(super) quiet_period: Duration,
    pub(super) reconciler: Arc<dyn Reconciler>,
}

impl NamedReconciler {
    /// What was left of the quiet period when `record` was read, which is before the reconciler looks.
    pub(super) fn quiet_left(&self, record: &Record) -> Duration {
        self.quiet_period.saturating_sub(record.unknown_for().unwrap_or_default())
    }
}

impl fmt::Debug for NamedReconciler {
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
    pub(super) fn settle(self, record: &Record, by: Actor<'_>) -> Result<Option<Data>, WrongReply> {
        let mut data = record.stopped_data();
        match self {
            Self::StillUnknown => return Ok(None),
            Self::NotApplied if data.own_journal().is_some() => data.clear_doubts(),
            Self::NotApplied => data.apply(Change::Fail),
            Self::Applied(Reply { protocol, .. }) if protocol != data.request.protocol => {
                return Err(WrongReply { needed: data.request.protocol, given: protocol });
            }
            Self::Applied(reply) => {
                data.apply(Change::Commit(reply.encoded));
                data.resource_id = reply.resource_id.or(data.resource_id);
            }
        }
        data.settled_by = Some(by.to_string().into());
        Ok(Some(data))
    }

    /// `record` as this resolution of its step at `position` leaves it; `None` if that changes nothing.
    pub(super) fn settle_step(
        self,
        record: &Record,
        position: usize,
        by: Actor<'_>,
    ) -> Result<Option<Data>, WrongReply> {
        let value = match self {
            Self::StillUnknown => return Ok(None),
            Self::NotApplied => None,
            Self::Applied(Reply { protocol: Protocol::Job, encoded, .. }) => Some(encoded),
            Self::Applied(Reply { protocol: given, .. }) => {
                return Err(WrongReply { needed: Protocol::Job, given });
            }
        };
        let mut data = record.stopped_data();
        data.settle_step(position, value, unix_millis());
        data.settled_by = Some(by.to_string().into());
        Ok(Some(data))
    }
}
