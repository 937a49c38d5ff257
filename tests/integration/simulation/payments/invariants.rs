//! What must hold of every history of payments.

use tower_idempotency::{Cancellation, Code};

use super::{
    Terms,
    terms::{CHARGE, REFUND, RELEASE, RESERVE, SHIP},
};
use crate::simulation::{
    history::{Answer, Event, Receipt},
    invariants::Invariant::{self, *},
    plan::{Key, MS, NAMES, Time},
    steps::{Kind, Step, StepEvent},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum PaymentEvent {
    /// The handler came to its wait.
    Waits,
    /// The wait told the handler whether the bank has paid, or gave nothing.
    WaitEnded(Option<bool>),
    /// The bank's verdict was acknowledged to its webhook.
    Signalled {
        is_late: bool,
    },
    /// The handler asked for an undo, which is to end with this response.
    DecidedToUndo(Receipt),
    CancelSent,
    CancelAnswered(Cancellation),
    /// The faults are over, and the key has no operation that anything would go on with.
    Idle,
    /// The faults are over, and the operation is unknown or abandoned.
    ListedForAPerson,
}

impl PaymentEvent {
    pub(in super::super) fn label(self) -> Option<&'static str> {
        Some(match self {
            Self::WaitEnded(Some(true)) => "wait: paid",
            Self::WaitEnded(Some(false)) => "wait: declined",
            Self::WaitEnded(None) => "wait: timed out or was closed",
            Self::Signalled { is_late: false } => "signal: in time",
            Self::Signalled { is_late: true } => "signal: late",
            Self::DecidedToUndo(_) => "payment: decides to undo",
            Self::CancelAnswered(Cancellation::Cancelled) => "cancel: cancelled",
            Self::CancelAnswered(Cancellation::Undoing) => "cancel: undoing",
            Self::CancelAnswered(_) => "cancel: too late",
            Self::ListedForAPerson => "payment: listed for a person",
            Self::Waits | Self::CancelSent | Self::Idle => return None,
        })
    }
}

pub(in super::super) struct Past {
    terms: Terms,
    payments: [Payment; NAMES.len()],
}

/// The past of one key.
#[derive(Default)]
struct Payment {
    steps: [Progress; REFUND + 1],
    /// The earliest that a deadline or a request to undo can have closed the wait.
    closes_from: Option<Time>,
    /// When the verdict's webhook was first acknowledged, and what its deliveries were told.
    signalled_at: Option<Time>,
    was_signal_taken: bool,
    was_signal_late: bool,
    wait_result: Option<Option<bool>>,
    /// The responses with which handlers have asked for an undo.
    declines: Vec<Receipt>,
    is_accepted: bool,
    /// Whether a cancel was taken before any handler had come to the shipment.
    is_cancelled_in_time: bool,
    was_cancel_late: bool,
    end: Option<End>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    is_reached: bool,
    has_begun: bool,
    /// For a reservation that is repeatable, this holds as soon as it begins, and for its release only
    /// once that returns.
    is_applied: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Whole,
    Declined,
    Cancelled,
}

impl Past {
    pub(in super::super) fn new(terms: Terms) -> Self {
        Self { terms, payments: Default::default() }
    }

    pub(in super::super) fn add(
        &mut self,
        now: Time,
        event: Event,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        let (terms, payments) = (&self.terms, &mut self.payments);
        match event {
            Event::Payment(key, event) => payments[key].add(terms, key, now, event, require),
            Event::Step(request, step, event) => {
                payments[request.key].add_step(terms, step, event, require);
            }
            Event::Started(request, _) => {
                let payment = &mut payments[request.key];
                require(NothingRunsAfterTheEnd, payment.end.is_none());
                terms.deadline.into_iter().for_each(|limit| payment.may_close(now, limit));
            }
            Event::Answered(request, Answer::Accepted) => payments[request.key].is_accepted = true,
            Event::Answered(request, Answer::Rejected(Code::Cancelled)) => {
                payments[request.key].end(End::Cancelled, require);
            }
            Event::Stored(key, Some(receipt)) => {
                let is_declined = payments[key].declines.contains(&receipt);
                payments[key].end(if is_declined { End::Declined } else { End::Whole }, require);
            }
            _ => {}
        }
    }
}

impl Payment {
    fn add(
        &mut self,
        terms: &Terms,
        key: Key,
        now: Time,
        event: PaymentEvent,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        match event {
            PaymentEvent::Waits => self.may_close(now, terms.wait_limit),
            PaymentEvent::WaitEnded(result) => {
                let verdict = terms.verdicts[key];
                require(OneWaitResult, *self.wait_result.get_or_insert(result) == result);
                if let Some(is_paid) = result {
                    let is_true = verdict.is_some_and(|it| it.is_paid == is_paid && it.at <= now);
                    require(OneWaitResult, is_true && !self.was_signal_late);
                } else {
                    let known_at = terms.poll.map_or(self.signalled_at, |_| Some(verdict?.at));
                    let closes_from = self.closes_from.expect("the handler has waited");
                    let was_known = known_at.is_some_and(|at| at < closes_from);
                    require(NoFalseTimeout, closes_from <= now && !was_known);
                    require(NoSignalIsLost, !self.was_signal_taken);
                }
            }
            PaymentEvent::Signalled { is_late } => {
                // It was in time if the wait ends with it, and late if the wait has ended without.
                let is_wrong = self.wait_result.is_some_and(|result| result.is_some() == is_late);
                require(NoSignalIsLost, !is_wrong);
                self.signalled_at.get_or_insert(now);
                self.was_signal_taken |= !is_late;
                self.was_signal_late |= is_late;
            }
            PaymentEvent::DecidedToUndo(receipt) => {
                self.declines.push(receipt);
                self.may_close(now, 0);
            }
            PaymentEvent::CancelSent => self.may_close(now, 0),
            PaymentEvent::CancelAnswered(Cancellation::Cancelled) => {
                self.end(End::Cancelled, require)
            }
            PaymentEvent::CancelAnswered(Cancellation::Undoing) => {
                self.is_cancelled_in_time |= !self.steps[SHIP].is_reached && !terms.removes_undo();
            }
            PaymentEvent::CancelAnswered(_) => {
                self.was_cancel_late = true;
                require(CancelIsTrue, self.end != Some(End::Cancelled));
            }
            PaymentEvent::Idle => {
                require(AcceptedEnds, !self.is_accepted);
                require(WholeOrUndone, self.steps.iter().all(|step| !step.is_applied));
            }
            PaymentEvent::ListedForAPerson => {
                let is_past_return = !self.declines.is_empty() && self.steps[SHIP].is_applied;
                require(OperatorOnlyByDesign, is_past_return || terms.removes_undo());
            }
        }
    }

    fn add_step(
        &mut self,
        terms: &Terms,
        step: Step,
        event: StepEvent,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        let is_repeatable = terms.kind(step) == Kind::Repeatable;
        let is_applied = |step: Step| self.steps[step].is_applied;
        match event {
            StepEvent::Reached { .. } => self.steps[step].is_reached = true,
            StepEvent::Began { .. } => {
                require(NothingRunsAfterTheEnd, self.end.is_none());
                let is_in_order = match step {
                    REFUND => is_applied(CHARGE) && !is_applied(SHIP),
                    RELEASE => is_applied(RESERVE) && is_applied(CHARGE) == is_applied(REFUND),
                    _ => !self.steps[REFUND].has_begun && !self.steps[RELEASE].has_begun,
                };
                require(UndoneInReverse, is_in_order);
                require(CancelIsTrue, step != SHIP || !self.is_cancelled_in_time);
                self.steps[step].has_begun = true;
                self.steps[step].is_applied |= is_repeatable && step == RESERVE;
            }
            StepEvent::Applied => {
                require(NothingRunsAfterTheEnd, self.end.is_none());
                require(StepAppliedOnce, !is_applied(step));
                self.steps[step].is_applied = true;
            }
            StepEvent::Gave(_) => self.steps[step].is_applied |= is_repeatable,
            _ => {}
        }
    }

    fn end(&mut self, end: End, require: &mut impl FnMut(Invariant, bool)) {
        let [reserve, charge, ship, release, refund] = self.steps.map(|step| step.is_applied);
        let is_paid = self.wait_result == Some(Some(true));
        let is_balanced = match end {
            End::Whole => reserve && charge && is_paid && ship && !release && !refund,
            End::Declined | End::Cancelled => reserve == release && charge == refund && !ship,
        };
        require(WholeOrUndone, is_balanced && *self.end.get_or_insert(end) == end);
        require(CancelIsTrue, end != End::Cancelled || !self.was_cancel_late);
    }

    /// Notes that the wait may be closed `milliseconds` from `now`, by a clock that runs a tenth fast.
    fn may_close(&mut self, now: Time, milliseconds: u64) {
        let at = now + milliseconds.saturating_sub(2) * MS / 10 * 9;
        self.closes_from = Some(self.closes_from.map_or(at, |earlier| earlier.min(at)));
    }
}
