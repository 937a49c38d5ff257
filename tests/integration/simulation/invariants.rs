//! What must hold of every history.

use tower_idempotency::Code;

use super::{
    history::{Answer, Event, Receipt, Request},
    payments,
    plan::{Key, MS, Nesting, Plan, STORE_TIMEOUT, TOMBSTONE_LIFE, Time, inner_key},
    steps,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Invariant {
    /// A key has at most one effect, until its response has been kept for the whole retention.
    OneEffect,
    /// An attempt starts only if the one before was rolled back or someone has said that it had no
    /// effect, and none before it had one. So a key whose final write failed is unknown, never free.
    NoBlindRerun,
    /// A final response was stored before any client saw it, unless its own write failed
    /// under a lease.
    StoredBeforeSeen,
    /// Nothing is written over a stored response within its retention.
    ResponseKept,
    /// A response goes only to requests with the scope, key and content that it was made for.
    NoCrossing,
    /// A conflict is answered only where the key was sent with other content.
    NoFalseConflict,
    /// A request that is told that it did not run never does.
    RejectedNeverRuns,
    /// A transaction's rows are committed if its response is a success, and never if its caller got
    /// a failure or was told that it had no effect.
    RowsMatchAnswer,
    /// Transactions alone never leave a key unknown.
    TransactionsLeaveNoDoubt,
    /// A claim that its owner has given up does not land afterwards, within a tombstone's life.
    NoClaimAfterRelease,
    /// However long the store was away, no key is left unknown whose owner is alive and has either
    /// its handler's result or never called it.
    NothingKnownIsLost,
    /// A reconciler is asked only about the routes and jobs that it is bound to, and never about steps.
    ReconcilerKeepsToItsRoutes,
    /// Once the faults end, every node drains and every key gets a final response.
    EveryKeySettles,
    /// The engine does not panic in a step.
    NoPanic,
    /// A once or transaction step has at most one effect, whatever a deploy calls it.
    StepAppliedOnce,
    /// A once step runs again only after its error, a look-up or an operator has said that it had
    /// no effect.
    NoBlindStep,
    /// No response is stored while a once step is in doubt, or by a handler that does not know that
    /// its transaction committed. No effect comes after it.
    NoEffectIsOverlooked,
    /// No response is stored by a handler that has not reached every step with an effect. A repeatable
    /// step has one as soon as it begins.
    NoStepIsSkipped,
    /// Once there is an effect, a step's error that is only passed on does not end the operation.
    ErrorIsNoDecision,
    /// A step and the one that its handler falls back to do not both have an effect.
    OneProvider,
    /// A race has the same winner in every attempt, once anything is built on it.
    SameWinner,
    /// When a client gets its handler's 4xx, the operation goes no further until someone asks anew. If
    /// that answer is not a stored one, the operation has had no effect either.
    NothingRefusedIsDone,
    /// A refusal after nothing but reads ends its claim.
    HarmlessRefusalStands,
    /// A step gives only a value that one of its runs made, with that run's effect.
    ValueIsReal,
    /// A step's value does not change once a later step or a stored response is built on it.
    UsedValueStays,
    /// A step has the same key in every attempt, and no other step has that key.
    StepKeepsItsKey,
    /// Once a step has begun, no attempt starts with other content.
    BegunStaysBound,
    /// Finishers bring every request that has begun a step to its response, without its client.
    BegunIsFinished,
    /// Only these leave an operation to an operator: an interrupted once step without a look-up, a
    /// value that cannot be stored, and a response that ignores a once step. For a payment: a decision to
    /// undo after the shipment, and an undo that a deploy has removed.
    OperatorOnlyByDesign,
    /// A payment ends in one way: with every effect, or with each that happened undone.
    WholeOrUndone,
    /// An undo takes back only what has happened, the last first, and then nothing goes forward.
    UndoneInReverse,
    /// Nothing of a payment runs or arrives once its response is stored, or anyone is told `cancelled`.
    NothingRunsAfterTheEnd,
    /// A cancel that is taken in time keeps the shipment from running, and one that is too late is.
    CancelIsTrue,
    /// A wait gives every attempt the same result, and no verdict but the bank's.
    OneWaitResult,
    /// A wait gives nothing only once its time is up or an undo is asked for, and only if neither its
    /// look-up nor a signal could have told it the verdict by then.
    NoFalseTimeout,
    /// A verdict's sender is told that it was late exactly if the wait ends without it.
    NoSignalIsLost,
    /// An operation that was answered 202 ends without its client.
    AcceptedEnds,
    /// Once the faults end, recovery removes every part of a journal whose operation has ended.
    NoPartIsLeft,
}

/// The invariants that `history` breaks, each with the index of the event that does so.
pub(super) fn check(plan: &Plan, history: &[(Time, Event)]) -> Vec<(Invariant, usize)> {
    let mut past = Past {
        retention: plan.retention.map(|time| time * MS),
        has_leases: plan.transactions < 100
            || plan.ignores_mode
            || plan.nesting == Some(Nesting::OwnKey),
        refund: plan.refund,
        is_resumable: plan.is_resumable(),
        has_steps: plan.has_steps(),
        ..Past::default()
    };
    let mut steps = plan.program.map(steps::Past::new);
    let mut payments = plan.payments.map(payments::Past::new);
    let mut broken = Vec::new();
    for (index, &(time, event)) in history.iter().enumerate() {
        let mut require = |invariant, holds: bool| {
            if !holds {
                broken.push((invariant, index));
            }
        };
        past.add(time, event, &mut require);
        steps.iter_mut().for_each(|steps| steps.add(event, &mut require));
        payments.iter_mut().for_each(|payments| payments.add(time, event, &mut require));
    }
    if !past.is_settled {
        broken.push((Invariant::EveryKeySettles, history.len().saturating_sub(1)));
    }
    broken
}

#[derive(Default)]
struct Past {
    retention: Option<Time>,
    has_leases: bool,
    refund: Option<Key>,
    is_resumable: bool,
    has_steps: bool,
    /// The owners who can answer for their claims, each with its node.
    living: Vec<(usize, usize)>,
    /// The owners who cannot know their effect.
    in_doubt: Vec<usize>,
    sent: Vec<Request>,
    rolled_back: Vec<u32>,
    told_not_run: Vec<Request>,
    attempts: Vec<Attempt>,
    issued: Vec<(Request, Receipt)>,
    stored: Vec<(Time, Key, Receipt)>,
    failed_writes: Vec<Receipt>,
    released: Vec<usize>,
    is_settled: bool,
}

struct Attempt {
    request: Request,
    started_at: Time,
    transaction: Option<u32>,
    has_effect: bool,
    is_cleared: bool,
    /// Whether its response, or what its caller was told, says that it had no effect.
    is_denied: bool,
}

impl Past {
    fn add(&mut self, now: Time, event: Event, mut require: impl FnMut(Invariant, bool)) {
        use Invariant::*;
        match event {
            Event::Sent(request) => self.sent.push(request),
            Event::Started(request, transaction) => {
                // A handler whose session is already lost can do no harm.
                let is_cleared = transaction.is_some_and(|it| self.rolled_back.contains(&it));
                let is_safe = |earlier: &Attempt| earlier.is_cleared && !earlier.has_effect;
                require(
                    NoBlindRerun,
                    self.has_steps || is_cleared || self.rivals(request, now).all(is_safe),
                );
                require(RejectedNeverRuns, !self.told_not_run.contains(&request));
                self.attempts.push(Attempt {
                    request,
                    started_at: now,
                    transaction,
                    has_effect: false,
                    is_cleared,
                    is_denied: false,
                });
            }
            Event::Charged(request) | Event::Wrote(request) => {
                let attempt = self.attempt(request).expect("only attempts have effects");
                require(RowsMatchAnswer, !attempt.is_denied);
                attempt.has_effect = true;
                let started_at = attempt.started_at;
                require(OneEffect, !self.rivals(request, started_at).any(|a| a.has_effect));
            }
            Event::Disowned(request) => {
                let attempt = self.attempt(request).expect("only attempts disown");
                attempt.is_cleared |= attempt.transaction.is_none();
            }
            Event::RolledBack(number) => {
                self.rolled_back.push(number);
                let attempts = self.attempts.iter_mut().filter(|a| a.transaction == Some(number));
                attempts.for_each(|attempt| attempt.is_cleared = true);
            }
            Event::Declined(request)
            | Event::Answered(request, Answer::Failed | Answer::RolledBack) => {
                if let Some(attempt) = self.attempt(request).filter(|a| a.transaction.is_some()) {
                    attempt.is_denied = true;
                    require(RowsMatchAnswer, !attempt.has_effect);
                }
            }
            Event::Cleared(key) => {
                let attempts = self.attempts.iter_mut().filter(|a| a.request.key == key);
                attempts.for_each(|attempt| attempt.is_cleared |= attempt.transaction.is_none());
            }
            Event::Issued(request, receipt) => self.issued.push((request, receipt)),
            Event::Stored(key, receipt) => {
                let last = self.stored.iter().rfind(|stored| stored.1 == key);
                require(ResponseKept, last.is_none_or(|&(at, ..)| self.has_expired(at, now)));
                self.stored.extend(receipt.map(|receipt| (now, key, receipt)));
            }
            Event::WriteFailed(receipt) => self.failed_writes.push(receipt),
            Event::Answered(request, answer @ (Answer::Fresh(seen) | Answer::Replayed(seen))) => {
                let is_stored = self.stored.iter().any(|stored| stored.2 == seen);
                let is_excused =
                    answer == Answer::Fresh(seen) && self.failed_writes.contains(&seen);
                require(StoredBeforeSeen, is_stored || is_excused);
                let origin = self.issued.iter().find(|issued| issued.1 == seen).map(|it| it.0);
                let is_its_own = |it: Request| (it.key, it.amount) == (request.key, request.amount);
                require(NoCrossing, origin.is_some_and(is_its_own));
                let attempt = origin.and_then(|origin| self.attempt(origin));
                if let Some(attempt) = attempt.filter(|a| a.transaction.is_some()) {
                    require(RowsMatchAnswer, attempt.has_effect != attempt.is_denied);
                }
            }
            Event::Answered(_, Answer::Rejected(Code::ReconcileRequired)) => {
                require(TransactionsLeaveNoDoubt, self.has_leases);
            }
            Event::Answered(
                _,
                Answer::Rejected(Code::Interrupted | Code::Waiting | Code::Cancelled),
            ) if self.is_resumable => {}
            Event::Answered(request, Answer::Rejected(code)) => {
                let differs = |r: &Request| r.key == request.key && r.amount != request.amount;
                require(NoFalseConflict, code != Code::KeyReused || self.sent.iter().any(differs));
                require(RejectedNeverRuns, self.attempt(request).is_none());
                self.told_not_run.push(request);
            }
            Event::Claiming { owner, node } => self.living.push((owner, node)),
            Event::Crashed(node) => self.living.retain(|living| living.1 != node),
            Event::Entered(owner) => self.in_doubt.push(owner),
            Event::Concluded(owner) => self.in_doubt.retain(|&other| other != owner),
            Event::LeftUnsettled(owner) => {
                let is_alive = self.living.iter().any(|living| living.0 == owner);
                require(NothingKnownIsLost, !is_alive || self.in_doubt.contains(&owner));
            }
            Event::Asked(key) => require(
                ReconcilerKeepsToItsRoutes,
                !self.has_steps && self.refund != Some(inner_key(key)),
            ),
            Event::Claimed { owner, delay, is_straggler, .. } => {
                // Its owner may have had an answer, and then has no reason to look again.
                if is_straggler {
                    self.living.retain(|living| living.0 != owner);
                }
                // An owner relies on another's tombstone that is up to one store timeout old.
                let is_fenced =
                    self.released.contains(&owner) && delay < (TOMBSTONE_LIFE - STORE_TIMEOUT) * MS;
                require(NoClaimAfterRelease, !is_fenced);
            }
            Event::Releasing { owner } => self.released.retain(|&other| other != owner),
            Event::Released { owner } => self.released.push(owner),
            Event::Settled => self.is_settled = true,
            Event::PartLeft(_) => require(NoPartIsLeft, false),
            Event::Panicked => require(NoPanic, false),
            Event::Answered(_, Answer::InDoubt | Answer::Accepted) | Event::Saw(..) => {}
            Event::Step(..)
            | Event::Refusing(..)
            | Event::Refused(_)
            | Event::Found(..)
            | Event::Payment(..)
            | Event::NeedsOperator(_)
            | Event::LeftByFinishers(_) => {}
        }
    }

    fn attempt(&mut self, request: Request) -> Option<&mut Attempt> {
        self.attempts.iter_mut().find(|attempt| attempt.request == request)
    }

    /// The key's other attempts, but for those that a whole retention separates from this one.
    fn rivals(&self, request: Request, started_at: Time) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(move |other| {
            let (from, to) = (other.started_at.min(started_at), other.started_at.max(started_at));
            let separates = |&(at, key, _): &(Time, Key, Receipt)| {
                key == request.key && at >= from && self.has_expired(at, to)
            };
            other.request.key == request.key
                && other.request != request
                && !self.stored.iter().any(separates)
        })
    }

    fn has_expired(&self, stored_at: Time, now: Time) -> bool {
        self.retention.is_some_and(|retention| stored_at + retention <= now)
    }
}
