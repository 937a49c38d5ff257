//! Looking at records, and settling by hand those that no reconciler can.
//!
//! Nothing here shows a stored response or touches a live claim. A key is resolved or forgotten only
//! at the version that the operator saw.

mod error;
mod listing;
mod removing;
mod resolving;
mod rewriting;

use std::{num::NonZeroUsize, sync::Arc};

pub use self::{
    error::{OperatorError, Unreadable},
    listing::{Filter, Listing},
    removing::Erased,
};
pub use super::record::{State, Step, StepState};
use super::{
    audit::{Actor, Event, Impact},
    context::Context,
    record::{Data, Record},
    records::Pages,
};
use crate::store::{Entry, Query, RecordId, Version, Written};

/// The most entries that one store call lists. Each comes with its stored response.
const STORE_PAGE: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// The operator API over one engine's store and namespace.
///
/// In a single-tenant application the scope is the empty string. Each change is logged as an event with
/// the target `tower_idempotency::audit`.
///
/// ```
/// use tower_idempotency::{
///     Engine, MemoryStore, Resolution,
///     operator::{Filter, State},
/// };
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_idempotency::operator::OperatorError> {
/// let operator = Engine::new(MemoryStore::new()).operator().acting_as("on-call");
/// let unknown = operator.records(Filter::new().scope("acme").state(State::Unconfirmed)).await?;
/// for record in unknown.records() {
///     // Only once the provider has confirmed that it has no such charge:
///     operator.resolve("acme", record.key(), record.version(), Resolution::NotApplied).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Operator {
    context: Arc<Context>,
    name: Option<Arc<str>>,
    reason: Option<Arc<str>>,
}

/// What a call on many records did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// How many records were changed.
    pub changed: u64,
    /// How many needed the change and were left: they were running, unreadable, or changed meanwhile.
    pub kept: u64,
}

impl Tally {
    /// Counts the result of one record. Only a failure of the store or of the caller ends the call.
    fn add(&mut self, is_changed: Result<bool, OperatorError>) -> Result<(), OperatorError> {
        match is_changed {
            Ok(is_changed) => self.changed += u64::from(is_changed),
            Err(error @ (OperatorError::Store(_) | OperatorError::WrongReply(_))) => {
                return Err(error);
            }
            Err(_) => self.kept += 1,
        }
        Ok(())
    }
}

impl Operator {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, name: None, reason: None }
    }

    /// The same API, whose changes name this person or program in the audit trail and in
    /// [`Record::settled_by`].
    #[must_use]
    pub fn acting_as(&self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into().into()), ..self.clone() }
    }

    /// The same API, whose changes give this reason in the audit trail.
    #[must_use]
    pub fn because(&self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into().into()), ..self.clone() }
    }

    /// The record of one key, if it has one.
    pub async fn record(&self, scope: &str, key: &str) -> Result<Option<Record>, OperatorError> {
        Ok(self.whole_record(scope, key).await?.map(Record::without_reply))
    }

    async fn whole_record(&self, scope: &str, key: &str) -> Result<Option<Record>, OperatorError> {
        let id = self.context.id(scope, key)?;
        let Some(entry) = self.context.records.entry(&id).await? else { return Ok(None) };
        Ok(self.decode(&id, entry)?)
    }

    /// The entries of one scope or of all, page by page.
    fn pages(&self, namespace: &str, scope: Option<&str>) -> Result<Pages<'_>, OperatorError> {
        Ok(self.context.records.pages(Query::new(namespace, scope, STORE_PAGE)?))
    }

    fn decode(&self, id: &RecordId, entry: Entry) -> Result<Option<Record>, Unreadable> {
        let version = entry.version();
        self.context.records.decode(id, entry).map_err(|cause| Unreadable::new(id, version, cause))
    }

    /// Writes `data`, if the record is still the one that was examined.
    async fn rewrite(
        &self,
        mut event: Event<'_>,
        examined: &Record,
        data: &Data,
    ) -> Result<(), OperatorError> {
        let (records, id) = (&self.context.records, examined.id());
        let write = records.encode(id, data, Version::fresh());
        match event.watch(records.put(id, Some(examined.version()), &write)).await? {
            Written::Applied => Ok(()),
            _ => Err(OperatorError::Changed),
        }
    }

    fn actor(&self) -> Actor<'_> {
        Actor::Operator(self.name.as_deref())
    }

    fn event<'a>(&'a self, action: &'static str, id: Option<&'a RecordId>) -> Event<'a> {
        Event {
            actor: self.actor(),
            reason: self.reason.as_deref(),
            action,
            namespace: &self.context.settings.namespace,
            scope: id.map(RecordId::scope),
            key: id.map(RecordId::key),
            step: None,
            impact: Impact::Unchanged,
        }
    }
}
