//! Takes a request to its verdict, and acts on it.
//!
//! All of this runs in the caller's own future and may be dropped at any point. Only a claim, and
//! what follows it, is detached.

use bytes::Bytes;
use tokio::time::Instant;
use tracing::Span;

use super::{
    Engine, Protocol, Record, Work, answers,
    record::{Phase, Request},
    register::Sight,
    telemetry,
    tracker::Permit,
    work::Report,
};
use crate::{
    decision::{Decision, Evidence, Reason, Verdict, decide},
    fingerprint::{Content, Fingerprint, Fingerprinter},
    key::InvalidName,
    rejection::Rejection,
    store::RecordId,
};

/// A request that loses this many races for one key in a row is braked.
const MAX_CLAIMS: u32 = 16;

/// A request that is ready to be decided.
pub(crate) struct Operation<'a> {
    pub(super) id: RecordId,
    pub(super) request: Request,
    pub(super) sight: Sight,
    pub(super) span: &'a Span,
    /// For a conflict to say what counts.
    fingerprinter: &'a Fingerprinter,
}

impl Operation<'_> {
    fn take_sight(&mut self) -> Sight {
        std::mem::replace(&mut self.sight, Sight::Unread)
    }
}

pub(crate) enum Admitted<T> {
    Ran(T),
    /// An earlier attempt's record, and its encoded reply.
    Replay(Box<Record>, Bytes),
}

/// What is known of a request before its fingerprint.
pub(crate) struct Arrival<'a> {
    pub(crate) id: RecordId,
    pub(crate) protocol: Protocol,
    pub(crate) fingerprinter: &'a Fingerprinter,
    pub(crate) span: &'a Span,
}

impl<'a> Arrival<'a> {
    pub(super) fn with_fingerprint(
        self,
        (method, path): (&str, &str),
        fingerprint: Fingerprint,
    ) -> Operation<'a> {
        let Self { id, protocol, fingerprinter, span } = self;
        let endpoint = [method, " ", path].concat();
        let request = Request { protocol, endpoint, fingerprint, raw: None, settings: 0 };
        Operation { id, request, sight: Sight::Unread, span, fingerprinter }
    }
}

impl Engine {
    pub(crate) fn id(&self, scope: &str, key: &str) -> Result<RecordId, InvalidName> {
        self.settings().id(scope, key)
    }

    /// Fingerprints a request. Where reads are nearly free, an identical retry is spared that.
    pub(crate) async fn identify<'a>(
        &self,
        arrival: Arrival<'a>,
        content: Content<'_>,
    ) -> Result<Operation<'a>, Rejection> {
        let fingerprinter = arrival.fingerprinter;
        let raw = fingerprinter.raw(content);
        let sight = if self.0.store.reads_are_cheap() {
            self.look(&arrival.id).await?
        } else {
            Sight::Unread
        };
        let fingerprint = match sight.record() {
            Some(record) if record.data.request.is_identical(Some(&raw)) => record.fingerprint(),
            _ => fingerprinter.fingerprint(content)?,
        };
        let mut operation = arrival.with_fingerprint(content.endpoint(), fingerprint);
        operation.request.raw = Some(raw);
        operation.request.settings = fingerprinter.settings();
        operation.sight = sight;
        Ok(operation)
    }

    /// Runs `work` if the verdict allows it.
    pub(crate) async fn admit<W: Work>(
        &self,
        operation: &mut Operation<'_>,
        mut work: W,
    ) -> Result<Admitted<W::Output>, Rejection> {
        let (mut claims, mut wait_until, mut has_reconciled) = (0, None, false);
        let decision = loop {
            let decision = decide(&self.evidence(operation));
            let is_unread = matches!(operation.sight, Sight::Unread);
            operation.sight = match decision.verdict() {
                Verdict::ReplaySafe if claims == MAX_CLAIMS => return Err(answers::in_flight()),
                Verdict::ReplaySafe => match self.permit() {
                    Ok(permit) => match self.start(operation, decision, work, permit).await {
                        Report::Answer(answer) => return answer.map(Admitted::Ran),
                        Report::Beaten(beaten) => {
                            claims += 1;
                            work = beaten.0;
                            beaten.1
                        }
                    },
                    // Replays go on under overload, and below, once a budget is spent.
                    Err(_) if is_unread => self.look(&operation.id).await?,
                    Err(overloaded) => return Err(overloaded),
                },
                _ if is_unread => self.look(&operation.id).await?,
                Verdict::Brake if decision.reason() == Reason::InFlight => {
                    let until = *wait_until.get_or_insert(Instant::now() + self.settings().wait);
                    claims = 0;
                    match Box::pin(self.wait_for(operation, until)).await? {
                        Some(sight) => sight,
                        None => break decision,
                    }
                }
                Verdict::ReconcileRequired if !has_reconciled => {
                    has_reconciled = true;
                    Box::pin(self.reconcile_for_retry(operation.take_sight())).await?
                }
                _ => break decision,
            };
        };
        telemetry::decided(operation.span, decision);
        self.conclude(operation, decision)
    }

    pub(super) fn permit(&self) -> Result<Permit, Rejection> {
        self.0.tracker.admit(self.settings().max_operations).ok_or_else(answers::overloaded)
    }

    fn evidence(&self, Operation { id, request, sight, .. }: &Operation<'_>) -> Evidence {
        let evidence = match sight {
            Sight::Unread | Sight::Vacant(_) => Evidence::new(request.fingerprint),
            // A transaction's content cannot be seen, and it holds the key for as long as it is open.
            Sight::Locked => Evidence::new(request.fingerprint)
                .in_flight(request.fingerprint, std::time::Duration::MAX),
            Sight::Found(record) => {
                let recorded = &record.data.request;
                let is_identical = recorded.is_identical(request.raw.as_ref());
                let submitted = if is_identical { recorded } else { request }.fingerprint;
                record
                    .testify(Evidence::new(submitted))
                    .settings_changed(recorded.may_differ_by_settings(request))
            }
        };
        let settings = self.settings();
        let limit = settings.failure_limit;
        let evidence = evidence.failure_limit(limit.failures, limit.cool_down);
        match settings.budget {
            Some(budget) => self.0.budgets.testify(budget, id, evidence),
            None => evidence,
        }
    }

    /// The answer to a request that does not run.
    fn conclude<T>(
        &self,
        operation: &mut Operation<'_>,
        decision: Decision,
    ) -> Result<Admitted<T>, Rejection> {
        let Sight::Found(record) = operation.take_sight() else {
            return Err(answers::brake(decision));
        };
        Err(match (decision.reason(), &record.data.phase) {
            (Reason::Committed, Phase::Committed(reply)) => {
                let (reply, protocol) = (reply.clone(), record.data.request.protocol);
                if protocol == operation.request.protocol {
                    return Ok(Admitted::Replay(record, reply));
                }
                answers::not_stored(&record, format_args!("it is {protocol}"))
            }
            (Reason::KeyReused, _) => {
                answers::key_reused(operation.request.fingerprint, &record, operation.fingerprinter)
            }
            (Reason::FingerprintChanged, _) => answers::fingerprint_changed(&record),
            (Reason::EffectUnconfirmed | Reason::LeaseLapsed, _) => {
                self.reconcile_required(Some(&record))
            }
            _ => answers::brake(decision),
        })
    }
}
