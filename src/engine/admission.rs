//! Takes a request to its verdict, and acts on it.
//!
//! All of this runs in the caller's own future and may be dropped at any point. Only a claim, and
//! what follows it, is detached.

use std::{mem, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;
use tracing::Span;

use super::{
    attempt::{Attempt, Origin},
    buffers::Buffer,
    conflict,
    context::Context,
    execution::Execution,
    first_calls::{Leader, Role},
    hold::Hold,
    operations::Permit,
    reconciling,
    record::{Phase, Record, Request, Resumable},
    records::Reading,
    rejections, telemetry,
    work::{Answer, Work},
};
use crate::{
    decision::{Decision, Evidence, Reason, SOON, Verdict, decide},
    fingerprint::Fingerprinter,
    rejection::Rejection,
    store::{RecordId, Version},
};

/// A request that loses this many races for one key in a row is braked.
pub(super) const MAX_LOST_RACES: u32 = 16;

/// A request that is ready to be decided.
pub(crate) struct Operation<'a> {
    pub(crate) id: RecordId,
    pub(crate) request: Request,
    pub(crate) reading: Reading,
    /// Lets a conflict say what counts as content.
    pub(crate) fingerprinter: &'a Fingerprinter,
    pub(crate) span: &'a Span,
    pub(crate) origin: Origin,
    /// What a resumable claim keeps for the finisher.
    pub(crate) kept_request: Option<Bytes>,
    /// If the finisher has sent this request, the version of the record that it came for.
    pub(crate) resumes: Option<Version>,
}

pub(crate) enum Admitted<T> {
    Ran(T),
    /// An earlier attempt's record, and its encoded reply.
    Replay(Box<Record>, Bytes),
}

/// Reads the record where that is nearly free, which spares an identical retry its fingerprint.
pub(super) async fn first_reading(context: &Context, id: &RecordId) -> Result<Reading, Rejection> {
    if context.records.reads_are_cheap() {
        context.records.read(id).await
    } else {
        Ok(Reading::NotRead)
    }
}

/// Runs `work` if the verdict allows it.
///
/// Each turn of the loop decides on the latest reading, and either ends or gets a newer one.
pub(super) async fn admit<W: Work>(
    context: &Arc<Context>,
    mut operation: Operation<'_>,
    mut work: W,
) -> Result<Admitted<W::Output>, Rejection> {
    let (mut lost_races, mut wait_until, mut has_reconciled) = (0, None, false);
    let mut leader = Leader::NOBODY;
    if let Reading::NotRead = operation.reading {
        match context.first_calls.join(&operation.id) {
            Role::Leader(this) => leader = this,
            Role::Follower(shared) => {
                operation.reading = shared.await.unwrap_or(Ok(Reading::NotRead))?
            }
        }
    }
    let decision = loop {
        if let Some(version) = operation.resumes {
            Box::pin(operation.keep_to(version, context)).await?;
        }
        let decision =
            decide(&evidence(context, &operation.id, &operation.request, &operation.reading));
        let is_unread = matches!(operation.reading, Reading::NotRead);
        operation.reading = match decision.verdict() {
            Verdict::ReplaySafe if lost_races == MAX_LOST_RACES => {
                return Err(rejections::in_flight());
            }
            Verdict::ReplaySafe => match context.permit(&operation.id) {
                Ok(permit) => {
                    match operation
                        .execution(context, decision, permit, &mut leader)
                        .spawn(work)
                        .await
                    {
                        Some(Answer::Ran(output)) => return Ok(Admitted::Ran(output)),
                        Some(Answer::Rejected(rejection)) => return Err(rejection),
                        Some(Answer::LostRace(lost)) => {
                            lost_races += 1;
                            work = lost.0;
                            lost.1
                        }
                        None => return Err(rejections::reconcile_required(None)),
                    }
                }
                // The key may have a response, and replays go on under overload.
                Err(_) if is_unread => read_for_all(context, &operation.id, &mut leader).await?,
                Err(overloaded) => return Err(overloaded),
            },
            // Replays also go on once the scope's budget is spent.
            _ if is_unread => read_for_all(context, &operation.id, &mut leader).await?,
            // Waiting and reconciling are boxed, to keep the future of every request small.
            Verdict::Brake if decision.reason() == Reason::InFlight => {
                let until = *wait_until.get_or_insert(Instant::now() + context.settings.wait);
                if Instant::now() >= until {
                    break decision;
                }
                lost_races = 0;
                let _permit = context.permit(&operation.id)?;
                let Operation { id, reading, .. } = &operation;
                match Box::pin(context.waiters.wait(&context.records, id, reading, until)).await {
                    Some(reading) => reading,
                    None => break decision,
                }
            }
            Verdict::ReconcileRequired if !has_reconciled => {
                has_reconciled = true;
                let reading = mem::replace(&mut operation.reading, Reading::NotRead);
                Box::pin(reconciling::for_retry(context, reading)).await?
            }
            _ => break decision,
        };
    };
    telemetry::decided(operation.span, decision);
    operation.answer_without_running(context, decision)
}

async fn read_for_all(
    context: &Context,
    id: &RecordId,
    leader: &mut Leader,
) -> Result<Reading, Rejection> {
    let reading = context.records.read(id).await;
    leader.share(&reading);
    reading
}

/// All that `decide` needs to know about `request`.
pub(super) fn evidence(
    context: &Context,
    id: &RecordId,
    request: &Request,
    reading: &Reading,
) -> Evidence {
    let submitted = request.fingerprint;
    let evidence = match reading {
        Reading::NotRead | Reading::Vacant(_) => Evidence::new(submitted),
        // A transaction's content cannot be seen, and it holds the key for as long as it is open.
        Reading::Locked => Evidence::new(submitted).in_flight(submitted, Duration::MAX),
        Reading::Found(record) => record.add_to(record.data.request.compare(request)),
    };
    let limit = context.settings.failure_limit;
    let evidence = evidence
        .failure_limit(limit.failures, limit.cool_down)
        .resumable(context.settings.is_resumable());
    match context.settings.budget {
        Some(budget) => context.budgets.add_to(budget, id, evidence),
        None => evidence,
    }
}

impl Operation<'_> {
    /// The finisher's request stands for one reading of one record. It must never start an operation
    /// anew, as it would if that had ended and expired. And it is that record's request, even though a
    /// header that counts as content may not have been kept.
    async fn keep_to(&mut self, version: Version, context: &Context) -> Result<(), Rejection> {
        if let Reading::NotRead = self.reading {
            self.reading = context.records.read(&self.id).await?;
        }
        let record = self.reading.record().filter(|record| record.version() == version);
        self.request = record.ok_or_else(rejections::in_flight)?.data.request.clone();
        Ok(())
    }

    fn execution(
        &self,
        context: &Arc<Context>,
        decision: Decision,
        permit: Permit,
        leader: &mut Leader,
    ) -> Execution {
        let is_by_finisher = self.resumes.is_some();
        let resumable = Resumable { kept_request: self.kept_request.clone(), is_by_finisher };
        let hold =
            Hold::new(context.clone(), self.id.clone(), &self.request, &self.reading, resumable);
        let attempt = Attempt::new(hold, self.origin.clone());
        Execution {
            attempt,
            decision,
            is_by_finisher,
            span: self.span.clone(),
            permit,
            leader: mem::replace(leader, Leader::NOBODY),
        }
    }

    fn answer_without_running<T>(
        self,
        context: &Context,
        decision: Decision,
    ) -> Result<Admitted<T>, Rejection> {
        let Reading::Found(record) = self.reading else {
            return Err(rejections::brake(decision));
        };
        Err(match (decision.reason(), &record.data.phase) {
            (Reason::Committed, _) if record.is_redacted() => {
                rejections::not_stored(&record, "it has been erased")
            }
            (Reason::Committed, Phase::Committed(reply)) => {
                let (mut reply, protocol) = (reply.clone(), record.protocol());
                if protocol == self.request.protocol {
                    if Buffer::is_needed_for(reply.len()) {
                        let mut buffer = context.buffer(self.id.scope());
                        buffer.grow_to(reply.len())?;
                        reply = buffer.hold(reply);
                    }
                    return Ok(Admitted::Replay(record, reply));
                }
                rejections::not_stored(&record, format_args!("it is {protocol}"))
            }
            (Reason::KeyReused | Reason::FingerprintChanged, _)
                if record.is_hidden_from(self.request.extras().caller) =>
            {
                conflict::bound_to_another_caller()
            }
            (Reason::KeyReused, _) => {
                conflict::key_reused(context, &self.request, &record, self.fingerprinter)
            }
            (Reason::FingerprintChanged, _) => conflict::fingerprint_changed(&record),
            (Reason::EffectUnconfirmed | Reason::LeaseLapsed, _) => {
                if let Some(step) = record.data.blocking_step() {
                    return Err(rejections::blocked_at(step));
                }
                let reconciler = context.settings.reconciler_for(&record);
                rejections::reconcile_required(
                    reconciler.map(|it| it.quiet_left(&record).max(SOON)),
                )
            }
            _ => rejections::brake(decision),
        })
    }
}
