//! What happened in a run, as clients, handlers, the provider and the store's door saw it.
//!
//! None of it comes from the engine's own account of itself.

use tower_idempotency::Code;

use super::{
    payments::PaymentEvent,
    plan::{Key, Time},
    steps::{Finding, Step, StepEvent},
};

pub(super) type History = Vec<(Time, Event)>;

/// One sending of an operation. Its handler runs at most once, so it also names that attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) id: u32,
    pub(super) key: Key,
    /// Two requests have the same content exactly if this is equal.
    pub(super) amount: u32,
}

/// The body of a final response. No two are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Receipt(pub(super) u32);

impl Receipt {
    const PREFIX: &str = "receipt-";

    pub(super) fn text(self) -> String {
        format!("{}{:06}", Self::PREFIX, self.0)
    }

    /// Finds one in a body or in a stored record.
    pub(super) fn within(bytes: &[u8]) -> Option<Self> {
        let at = memchr::memmem::find(bytes, Self::PREFIX.as_bytes())? + Self::PREFIX.len();
        str::from_utf8(bytes.get(at..at + 6)?).ok()?.parse().ok().map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Fresh(Receipt),
    Replayed(Receipt),
    /// A 202, which says that the operation will end without its client.
    Accepted,
    /// The handler's own refusal or failure.
    Failed,
    Rejected(Code),
    /// It ran in a transaction, and the caller was told that it had no effect.
    RolledBack,
    /// It ran in a transaction, and the caller was told that it may have committed.
    InDoubt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Sent(Request),
    Answered(Request, Answer),
    /// A resumable handler, which runs for this owner, is about to refuse with a bare status.
    Refusing(Request, usize),
    /// The answer that the client is about to read is a 4xx from this request's own handler.
    Refused(Request),
    /// The handler began, under a lease or in the transaction of this number.
    Started(Request, Option<u32>),
    /// The provider took the money.
    Charged(Request),
    /// The database committed the handler's rows.
    Wrote(Request),
    /// The database ended this transaction without committing it.
    RolledBack(u32),
    /// The handler said that its attempt had no effect, or refused before it waited for anything.
    Disowned(Request),
    /// A reconciler or an operator said that the key's latest attempt had no effect.
    Cleared(Key),
    /// A handler, a reconciler or an operator made a response for this request's attempt.
    Issued(Request, Receipt),
    /// The response that this request's handler is about to issue turns the request down, by its status
    /// alone.
    Declined(Request),
    /// The store applied a write, with or without a response in it.
    Stored(Key, Option<Receipt>),
    /// A write of this response ended in an error or a timeout.
    WriteFailed(Receipt),
    /// `owner` sent its first write.
    Claiming {
        owner: usize,
        node: usize,
    },
    /// The store applied the first write of `owner`, this long after it was sent.
    Claimed {
        owner: usize,
        key: Key,
        /// Whether the key had no unsettled record.
        is_first: bool,
        delay: Time,
        /// Whether another of its writes, or a copy of this one, had arrived before.
        is_straggler: bool,
    },
    /// This owner called its handler, or a layer further in.
    Entered(usize),
    /// This owner's handler returned, and said what its effect was.
    Concluded(usize),
    /// Every node has drained, the store is back, and the record is still this owner's.
    LeftUnsettled(usize),
    /// The reconciler was asked about this key.
    Asked(Key),
    Crashed(usize),
    /// `owner` sent a write that ends its claim.
    Releasing {
        owner: usize,
    },
    /// That write was answered. Unless `owner` sends another at once, it takes its claim for ended.
    Released {
        owner: usize,
    },
    Step(Request, Step, StepEvent),
    Found(Key, Step, Finding),
    Payment(Key, PaymentEvent),
    /// Every node has drained, the store is back, and no attempt can go on with this key.
    NeedsOperator(Key),
    /// The finishers have nothing more to do for this key.
    LeftByFinishers(Key),
    /// Recovery has had its time, and a part of this key's journal has outlasted its operation.
    PartLeft(Key),
    /// A handler met a panic that was not its own.
    Panicked,
    /// The faults are over, every key has a final response, and nothing is unsettled.
    Settled,
    /// Something that is only counted, on this node.
    Saw(usize, &'static str),
}

impl Event {
    /// What this counts as in the totals.
    pub(super) fn label(self) -> Option<&'static str> {
        Some(match self {
            Self::Sent(_) => "requests",
            Self::Started(_, None) => "attempts under a lease",
            Self::Started(_, Some(_)) => "attempts in a transaction",
            Self::Charged(_) => "effects: charges",
            Self::Wrote(_) => "effects: rows",
            Self::Answered(_, Answer::Fresh(_)) => "answer: fresh",
            Self::Answered(_, Answer::Replayed(_)) => "answer: replayed",
            Self::Answered(_, Answer::Accepted) => "answer: accepted",
            Self::Answered(_, Answer::Failed) => "answer: the handler's failure",
            Self::Answered(_, Answer::Rejected(code)) => code.as_str(),
            Self::Answered(_, Answer::RolledBack) => "answer: rolled back",
            Self::Answered(_, Answer::InDoubt) => "answer: the commit is in doubt",
            Self::WriteFailed(_) => "store: a response's write failed",
            Self::Crashed(_) => "node: crashed",
            Self::Asked(_) => "reconciliations",
            Self::Step(.., StepEvent::Applied) => "effects: once and transaction steps",
            Self::Step(.., StepEvent::Unsent) => "once: failed with no effect",
            Self::Step(.., StepEvent::Unstorable) => "step: its value cannot be stored",
            Self::Found(.., Finding::AbsentAtLookUp) => "look-up: absent",
            Self::LeftByFinishers(_) => "keys left to finishers",
            Self::Payment(_, event) => event.label()?,
            Self::Saw(_, label) => label,
            _ => return None,
        })
    }
}
