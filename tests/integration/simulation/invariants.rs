//! What must hold of every history.

use tower_idempotency::Code;

use super::{
    history::{Answer, Event, Receipt, Request},
    plan::{Key, MS, Plan, STORE_TIMEOUT, TOMBSTONE_LIFE, Time},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Invariant {
    /// A key has at most one effect, until its response has been kept for the whole retention.
    OneEffect,
    /// An attempt starts only if someone has said of the one before that it had no effect, and
    /// none before it had one. So a key whose final write failed is unknown, never free.
    NoBlindRerun,
    /// A final response was stored before any client saw it, unless its own write failed.
    StoredBeforeSeen,
    /// Nothing is written over a stored response within its retention.
    ResponseKept,
    /// A response goes only to requests with the scope, key and content that it was made for.
    NoCrossing,
    /// A conflict is answered only where the key was sent with other content.
    NoFalseConflict,
    /// A request that is told that it did not run never does.
    RejectedNeverRuns,
    /// A claim that its owner has given up does not land afterwards, within a tombstone's life.
    NoClaimAfterRelease,
    /// Once the faults end, every node drains and every key gets a final response.
    EveryKeySettles,
}

/// The invariants that `history` breaks, each with the index of the event that does so.
pub(super) fn check(plan: &Plan, history: &[(Time, Event)]) -> Vec<(Invariant, usize)> {
    let mut past = Past { retention: plan.retention.map(|time| time * MS), ..Past::default() };
    let mut broken = Vec::new();
    for (index, &(time, event)) in history.iter().enumerate() {
        past.add(time, event, |invariant, holds| {
            if !holds {
                broken.push((invariant, index));
            }
        });
    }
    if !past.is_settled {
        broken.push((Invariant::EveryKeySettles, history.len().saturating_sub(1)));
    }
    broken
}

#[derive(Default)]
struct Past {
    retention: Option<Time>,
    sent: Vec<Request>,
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
    has_charged: bool,
    is_cleared: bool,
}

impl Past {
    fn add(&mut self, now: Time, event: Event, mut require: impl FnMut(Invariant, bool)) {
        use Invariant::*;
        match event {
            Event::Sent(request) => self.sent.push(request),
            Event::Started(request) => {
                let is_safe = |earlier: &Attempt| earlier.is_cleared && !earlier.has_charged;
                require(NoBlindRerun, self.rivals(request, now).all(is_safe));
                require(RejectedNeverRuns, !self.told_not_run.contains(&request));
                let (has_charged, is_cleared) = (false, false);
                self.attempts.push(Attempt { request, started_at: now, has_charged, is_cleared });
            }
            Event::Charged(request) => {
                let attempt = self.attempt(request).expect("only attempts charge");
                attempt.has_charged = true;
                let started_at = attempt.started_at;
                require(OneEffect, !self.rivals(request, started_at).any(|a| a.has_charged));
            }
            Event::Disowned(request) => {
                self.attempt(request).expect("only attempts disown").is_cleared = true;
            }
            Event::Cleared(key) => {
                let attempts = self.attempts.iter_mut().filter(|a| a.request.key == key);
                attempts.for_each(|attempt| attempt.is_cleared = true);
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
                let is_its_own = |&(origin, receipt): &(Request, Receipt)| {
                    (receipt, origin.key, origin.amount) == (seen, request.key, request.amount)
                };
                require(NoCrossing, self.issued.iter().any(is_its_own));
            }
            Event::Answered(_, Answer::Failed | Answer::Rejected(Code::ReconcileRequired)) => {}
            Event::Answered(request, Answer::Rejected(code)) => {
                let differs = |r: &Request| r.key == request.key && r.amount != request.amount;
                require(NoFalseConflict, code != Code::KeyReused || self.sent.iter().any(differs));
                require(RejectedNeverRuns, self.attempt(request).is_none());
                self.told_not_run.push(request);
            }
            Event::Claimed { owner, delay } => {
                // An owner relies on another's tombstone that is up to one store timeout old.
                let is_fenced =
                    self.released.contains(&owner) && delay < (TOMBSTONE_LIFE - STORE_TIMEOUT) * MS;
                require(NoClaimAfterRelease, !is_fenced);
            }
            Event::Releasing { owner } => self.released.retain(|&other| other != owner),
            Event::Released { owner } => self.released.push(owner),
            Event::Settled => self.is_settled = true,
            Event::Saw(..) => {}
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
