//! Takes a request to its verdict, and acts on it.
//!
//! All of this runs in the caller's own future and may be dropped at any point. Only a claim, and
//! what follows it, is detached.

use std::{mem, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;
use tracing::Span;

use super::{
    Engine,
    attempt::{Attempt, Origin},
    execution::{Execution, Reported, Work},
    limits::{Buffer, Permit},
    parts,
    recovery::reconciler,
    single_flight::{Leader, Role},
    telemetry,
    telemetry::audit::Event,
};
use crate::{
    decision::{Decision, Evidence, Reason, SOON, Verdict, decide},
    fingerprint::Fingerprinter,
    model::{
        data::{Data, Phase, Resumable},
        end::Outcome,
        parts::MAX_INLINE_REQUEST,
        record::{Reading, Record},
        rejections,
        request::Request,
        resolution::{Actor, Reply},
    },
    rejection::Rejection,
    store::{RecordId, Version, Written},
    timing::unix_millis,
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
    /// The attempt has undone its operation, and this is the encoded reply that its handler gave.
    Undone(Bytes),
    /// An earlier attempt's record, and its encoded reply.
    Replay(Box<Record>, Bytes),
}

/// Reads the record where that is nearly free, or where the content is large. This spares an identical retry
/// its fingerprint, and the part that would keep its request.
pub(super) async fn first_reading(
    engine: &Engine,
    id: &RecordId,
    content_size: usize,
) -> Result<Reading, Rejection> {
    if engine.records().reads_are_cheap() || content_size > MAX_INLINE_REQUEST {
        engine.records().read(id).await
    } else {
        Ok(Reading::NotRead)
    }
}

/// Runs `work` if the verdict allows it.
///
/// Each turn of the loop decides on the latest reading, and either ends or gets a newer one.
pub(super) async fn admit<W: Work>(
    engine: &Engine,
    mut operation: Operation<'_>,
    mut work: W,
) -> Result<Admitted<W::Output>, Rejection> {
    let (mut lost_races, mut wait_until, mut has_reconciled) = (0, None, false);
    let mut leader = Leader::NOBODY;
    // The span says more than a header does: it is also there if the client sent none.
    #[cfg(feature = "tracing-opentelemetry-0-34")]
    if engine.settings().is_resumable()
        && let Some(trace) = telemetry::spans::open_telemetry::place_of(operation.span)
    {
        operation.request.extras_mut().trace = Some(trace);
    }
    if let Reading::NotRead = operation.reading {
        match engine.0.first_calls.join(&operation.id) {
            Role::Leader(this) => leader = this,
            Role::Follower(shared) => {
                operation.reading = shared.await.unwrap_or(Ok(Reading::NotRead))?
            }
        }
    }
    let decision = loop {
        if let Some(version) = operation.resumes {
            Box::pin(operation.keep_to(version, engine)).await?;
        }
        if let Some(request) = operation.reading.request().and_then(|it| work.request_for(it)) {
            operation.request = request;
        }
        operation.reading.allow_correction(&operation.request);
        let decision =
            decide(&evidence(engine, &operation.id, &operation.request, &operation.reading));
        let is_unread = matches!(operation.reading, Reading::NotRead);
        operation.reading = match decision.verdict() {
            Verdict::ReplaySafe if lost_races == MAX_LOST_RACES => {
                return Err(rejections::in_flight());
            }
            Verdict::ReplaySafe if operation.reading.lacks_parts() => {
                let _permit = engine.permit(operation.id.scope())?;
                let reading = mem::replace(&mut operation.reading, Reading::NotRead);
                Box::pin(parts::complete(engine.records(), reading)).await?
            }
            Verdict::ReplaySafe => match engine.permit(operation.id.scope()) {
                Ok(permit) => {
                    match operation
                        .execution(engine, decision, permit, &mut leader)
                        .spawn(work)
                        .await
                    {
                        Some(Reported::Ran(output)) => return Ok(Admitted::Ran(output)),
                        Some(Reported::Undone(reply)) => return Ok(Admitted::Undone(reply)),
                        Some(Reported::Rejected(rejection)) => return Err(rejection),
                        Some(Reported::LostRace(lost)) => {
                            lost_races += 1;
                            work = lost.0;
                            lost.1
                        }
                        None => return Err(rejections::reconcile_required(None)),
                    }
                }
                // The key may have a response, and replays go on under overload.
                Err(_) if is_unread => read_for_all(engine, &operation.id, &mut leader).await?,
                Err(overloaded) => return Err(overloaded),
            },
            // Replays also go on once the scope's budget is spent.
            _ if is_unread => read_for_all(engine, &operation.id, &mut leader).await?,
            // Waiting and reconciling are boxed, to keep the future of every request small.
            Verdict::Brake if decision.reason() == Reason::InFlight => {
                let until = *wait_until.get_or_insert(Instant::now() + engine.settings().wait);
                if Instant::now() >= until {
                    break decision;
                }
                lost_races = 0;
                let _permit = engine.permit(operation.id.scope())?;
                let Operation { id, reading, .. } = &operation;
                match Box::pin(engine.0.waiters.wait(engine.records(), id, reading, until)).await {
                    Some(reading) => reading,
                    None => break decision,
                }
            }
            Verdict::ReconcileRequired if !has_reconciled => {
                has_reconciled = true;
                let reading = mem::replace(&mut operation.reading, Reading::NotRead);
                Box::pin(reconciler::for_retry(engine, reading)).await?
            }
            _ => break decision,
        };
    };
    telemetry::decided(operation.span, decision);
    operation.answer_without_running(engine, decision)
}

async fn read_for_all(
    engine: &Engine,
    id: &RecordId,
    leader: &mut Leader,
) -> Result<Reading, Rejection> {
    let reading = engine.records().read(id).await;
    leader.share(&reading);
    reading
}

/// All that `decide` needs to know about `request`.
pub(super) fn evidence(
    engine: &Engine,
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
    let limit = engine.settings().failure_limit;
    let evidence = evidence
        .failure_limit(limit.failures, limit.cool_down)
        .resumable(engine.settings().is_resumable());
    match engine.settings().budget {
        Some(budget) => engine.0.budgets.add_to(budget, id, evidence),
        None => evidence,
    }
}

impl Operation<'_> {
    /// The finisher's request stands for one reading of one record. It must never start an operation
    /// anew, as it would if that had ended and expired. And it is that record's request, even though a
    /// header that counts as content may not have been kept.
    async fn keep_to(&mut self, version: Version, engine: &Engine) -> Result<(), Rejection> {
        if let Reading::NotRead = self.reading {
            self.reading = engine.records().read(&self.id).await?;
        }
        let record = self.reading.record().filter(|record| record.version() == version);
        self.request = record.ok_or_else(rejections::in_flight)?.data.request.clone();
        Ok(())
    }

    fn execution(
        &self,
        engine: &Engine,
        decision: Decision,
        permit: Permit,
        leader: &mut Leader,
    ) -> Execution {
        let is_by_finisher = self.resumes.is_some();
        let resumable = Resumable { kept_request: self.kept_request.clone(), is_by_finisher };
        let (id, origin) = (self.id.clone(), self.origin.clone());
        let attempt = Attempt::new(engine, id, &self.request, &self.reading, resumable, origin);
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
        engine: &Engine,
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
                        let mut buffer = engine.buffer(self.id.scope());
                        buffer.grow_to(reply.len())?;
                        reply = buffer.hold(reply);
                    }
                    return Ok(Admitted::Replay(record, reply));
                }
                rejections::not_stored(&record, format_args!("it is {protocol}"))
            }
            _ if record.data.request.has_other_credentials(self.request.credentials) => {
                rejections::credentials_changed()
            }
            (Reason::KeyReused | Reason::FingerprintChanged, _)
                if record.is_hidden_from(self.request.extras().caller) =>
            {
                rejections::bound_to_another_caller()
            }
            (Reason::KeyReused, _) => rejections::key_reused(
                &self.request,
                &record,
                self.fingerprinter,
                engine.settings().max_differing_fields,
            ),
            (Reason::FingerprintChanged, _) => rejections::fingerprint_changed(&record),
            (Reason::Waiting, _) => rejections::waiting(&record.data, decision.retry_after()),
            (Reason::Cancelled, _) => rejections::cancelled(),
            (Reason::EffectUnconfirmed | Reason::LeaseLapsed, _) => {
                if let Some(step) = record.data.blocking_step() {
                    return Err(rejections::blocked_at(step));
                }
                let reconciler = engine.settings().reconciler_for(&record);
                rejections::reconcile_required(
                    reconciler.map(|it| it.quiet_left(&record).max(SOON)),
                )
            }
            _ => rejections::brake(decision)
                .of_accepted(record.data.is_accepted() && !record.is_abandoned()),
        })
    }
}

/// Stores `reply` as the result of `request`, unless its key has a record. Gives whether it did.
pub(super) async fn import(
    engine: &Engine,
    id: &RecordId,
    request: Request,
    reply: Reply,
) -> Result<bool, Rejection> {
    if reply.protocol != request.protocol {
        let (needed, given) = (request.protocol, reply.protocol);
        return Err(telemetry::misconfigured(format_args!(
            "the imported request needs {needed}, and its reply is {given}"
        )));
    }
    let mut data = Data::unused(request, unix_millis());
    data.end(Outcome::COMMITTED, reply.encoded);
    (data.attempts, data.resource_id) = (1, reply.resource_id);
    data.settled_by = Some(Actor::Import.to_string().into());

    let mut event = Event::on(id, Actor::Import, "applied");
    let (records, mut expected) = (engine.records(), None);
    let write = records.encode(id, &data, Version::fresh());
    loop {
        let written = event.watch(records.put(id, expected, &write)).await;
        expected = match written.map_err(rejections::store_unavailable)? {
            Written::Applied => return Ok(true),
            lost => match records.reading_after(id, lost)? {
                Reading::Vacant(tombstone) => tombstone,
                Reading::Found(_) => return Ok(false),
                // That transaction may still roll back, and leave the key without a record.
                Reading::Locked | Reading::NotRead => return Err(rejections::in_flight()),
            },
        };
    }
}
