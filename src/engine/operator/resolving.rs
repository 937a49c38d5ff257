//! Saying what became of an attempt or of a step.

use super::{Filter, Operator, OperatorError, State, StepState, Tally};
use crate::{
    engine::{reconciler::Resolution, record::Record},
    store::Version,
};

impl Operator {
    /// Settles an unconfirmed or interrupted record, if it is still at `version`.
    ///
    /// The quiet period does not apply: the operator vouches that no call can still land. For a
    /// resumable operation, [`Resolution::NotApplied`] speaks only of the steps that are in doubt. Its
    /// finished steps stand, and it goes on from them.
    pub async fn resolve(
        &self,
        scope: &str,
        key: &str,
        version: Version,
        resolution: Resolution,
    ) -> Result<(), OperatorError> {
        self.settle(&self.stopped_record(scope, key, version).await?, resolution).await.map(drop)
    }

    /// Settles one step of a resumable operation, if its record is still at `version`. A retry or the
    /// finisher then goes on.
    ///
    /// If the step happened, give what it would have returned, as a [`Reply::value`](crate::Reply::value).
    /// After [`Resolution::NotApplied`] it runs again.
    pub async fn resolve_step(
        &self,
        scope: &str,
        key: &str,
        version: Version,
        step: &str,
        resolution: Resolution,
    ) -> Result<(), OperatorError> {
        let record = self.stopped_record(scope, key, version).await?;
        let position = record.data.own_journal().and_then(|journal| journal.position(step));
        let position = position.ok_or_else(|| OperatorError::NoSuchStep(step.to_owned()))?;
        // A step that has had its effect may be given another value, but must never run again.
        if let StepState::Finished | StepState::ValueLost = record.steps()[position].state()
            && let Resolution::NotApplied = resolution
        {
            return Err(OperatorError::StepApplied(step.to_owned()));
        }
        let action = action_of(&resolution);
        let settled = resolution.settle_step(&record, position, self.actor());
        let Some(data) = settled.map_err(|e| OperatorError::WrongReply(e.into()))? else {
            return Ok(());
        };
        let mut event = self.event(action, Some(record.id()));
        event.step = Some(step);
        self.rewrite(event, &record, &data).await
    }

    /// Settles each unconfirmed record that matches `filter` as `resolution` says, on all its pages.
    /// Interrupted records are taken only if the filter asks for that state.
    ///
    /// ```
    /// use std::time::SystemTime;
    /// use tower_idempotency::{Resolution, operator::{Filter, Operator, OperatorError}};
    ///
    /// /// The provider has confirmed that it took no charge while it was down.
    /// async fn after_outage(operator: &Operator, from: SystemTime, until: SystemTime) -> Result<u64, OperatorError> {
    ///     let filter = Filter::new().path("/charges").recorded_from(from).updated_until(until);
    ///     let operator = operator.because("the provider was down");
    ///     Ok(operator.resolve_all(filter, |_| Resolution::NotApplied).await?.changed)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// At the first failure of the store, or reply that does not suit its record. The records that were
    /// settled until then stay so, and the call can be repeated.
    pub async fn resolve_all(
        &self,
        filter: Filter,
        mut resolution: impl FnMut(&Record) -> Resolution,
    ) -> Result<Tally, OperatorError> {
        let state = filter.state.unwrap_or(State::Unconfirmed);
        check_is_stopped(state)?;
        let (mut filter, mut tally) = (filter.state(state), Tally::default());
        loop {
            let page = self.records(filter.clone()).await?;
            tally.kept += page.unreadable().len() as u64;
            for record in page.records() {
                tally.add(self.settle(record, resolution(record)).await)?;
            }
            let Some(cursor) = page.next() else { return Ok(tally) };
            filter = filter.cursor(cursor);
        }
    }

    async fn stopped_record(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<Record, OperatorError> {
        let record = self.record(scope, key).await?.ok_or(OperatorError::NotFound)?;
        if record.version() != version {
            return Err(OperatorError::Changed);
        }
        check_is_stopped(record.state()).map(|()| record)
    }

    /// Gives whether `resolution` changed the record.
    async fn settle(&self, record: &Record, resolution: Resolution) -> Result<bool, OperatorError> {
        let action = action_of(&resolution);
        let settled = resolution.settle(record, self.actor());
        let Some(data) = settled.map_err(|e| OperatorError::WrongReply(e.into()))? else {
            return Ok(false);
        };
        self.rewrite(self.event(action, Some(record.id())), record, &data).await.map(|()| true)
    }
}

fn check_is_stopped(state: State) -> Result<(), OperatorError> {
    let is_stopped = matches!(state, State::Unconfirmed | State::Interrupted);
    is_stopped.then_some(()).ok_or(OperatorError::NotUnconfirmed)
}

fn action_of(resolution: &Resolution) -> &'static str {
    if let Resolution::Applied(_) = resolution { "applied" } else { "not_applied" }
}
