//! Claims, runs and settles one attempt, in a task that outlives its caller.

use std::{pin::pin, sync::Arc};

use tracing::{Instrument, Span};

use super::{
    Attempt, Caller, Doubt, Engine, Finished, Outcome, Work,
    admission::Operation,
    answers,
    claim::{Claim, WriteError},
    register::Sight,
    telemetry,
    tracker::Permit,
    work::Report,
};
use crate::{
    decision::Decision,
    store::{StoreError, Written},
};

/// What a detached task needs besides its work.
pub(super) struct Execution<W: Work> {
    pub(super) claim: Arc<Claim>,
    pub(super) caller: Caller<W>,
    /// Reported only if the claim is won.
    pub(super) decision: Decision,
    pub(super) span: Span,
    pub(super) permit: Permit,
}

impl Engine {
    /// Starts an attempt, and waits for what it reports.
    ///
    /// Servers drop a request's future when its client goes, which between a claim and its outcome
    /// would leave the effect half done. Hence the task.
    pub(super) fn start<W: Work>(
        &self,
        operation: &Operation<'_>,
        decision: Decision,
        work: W,
        permit: Permit,
    ) -> impl Future<Output = Report<W>> {
        let (caller, report) = Caller::new();
        let (claim, span) = (Arc::new(Claim::new(self, operation)), operation.span.clone());
        self.spawn(Execution { claim, caller, decision, span, permit }, work);
        // The task ends without a word only if its runtime shuts down or the store panics.
        async {
            report.await.unwrap_or_else(|_| Report::Answer(Err(self.reconcile_required(None))))
        }
    }

    fn spawn<W: Work>(&self, execution: Execution<W>, work: W) {
        if let Some(store) = &self.settings().transactional {
            tokio::spawn(execution.in_transaction(store.clone(), work).in_current_span());
            return;
        }
        tokio::spawn(execution.under_lease(work).in_current_span());
    }
}

impl<W: Work> Execution<W> {
    async fn under_lease(self, work: W) {
        let Self { claim, mut caller, decision, span, permit } = self;
        match claim.open().await {
            Ok(Written::Applied) => telemetry::decided(&span, decision),
            Ok(lost) => {
                drop(permit);
                return caller.give_back(work, Sight::after(&claim.id, lost));
            }
            Err(error) => return Box::pin(give_up(&claim, caller, work, error)).await,
        }
        let finished = {
            let handler = pin!(work.run(Attempt::new(claim.clone()), &mut caller));
            claim.supervise(handler).await
        };
        settle(&claim, caller, finished).await;
    }
}

/// Answers a caller whose handler never started, and frees the claim in case it landed.
async fn give_up<W: Work>(claim: &Claim, mut caller: Caller<W>, work: W, error: StoreError) {
    // The work holds the request and the inner service's readiness, which the retries do not need.
    drop(work);
    caller.reject(answers::store_unavailable(&error));
    if !error.is_full() {
        claim.withdraw().await;
    }
}

/// Records the outcome, and only then lets the caller see it.
async fn settle<W: Work>(
    claim: &Claim,
    mut caller: Caller<W>,
    finished: Result<Finished<W::Output>, Doubt>,
) {
    let was_stopped = matches!(finished, Err(Doubt::LeaseLapsed));
    let (outcome, delivery) = match finished {
        Ok(Finished { outcome, delivery }) => (outcome, Some(delivery)),
        Err(doubt) => (Outcome::Unknown(doubt), None),
    };
    let mut held = claim.held.lock().await;
    let mut write = claim.close(&mut held, outcome);
    let written = claim.write(&mut held, &mut write).await;

    let is_lost = matches!(written, Err(WriteError::Lost));
    if is_lost || was_stopped {
        telemetry::lease_lost(&claim.id);
    }
    match delivery.filter(|_| !is_lost) {
        Some(delivery) => caller.deliver(delivery),
        None => caller.reject(claim.engine.reconcile_required(None)),
    }
    if let Err(WriteError::Store(_)) = written {
        Box::pin(claim.keep_writing(&mut held, &mut write)).await;
    }
}
