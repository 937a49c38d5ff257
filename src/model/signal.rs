//! The place where a wait and its signals meet.
//!
//! A *slot* is an entry of its own, because a signal may come before its request. Every change to it is one
//! conditional write, so of a signal, a deadline and a cancel only one can end the wait.

use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{data::Retention, schedule::Group};
use crate::{
    key::{InvalidName, Part},
    store::{RecordId, Version, Write},
    wire::{Field, Malformed, Writer},
};

/// The largest value of a signal, as JSON.
pub(crate) const MAX_SIGNAL_BYTES: usize = 64 << 10;

/// How many different signals one slot holds.
pub(crate) const MAX_SIGNALS: usize = 16;

/// For how long a signal that nobody waits for is kept, and at least for how long a closed slot is.
const SLOT_LIFE: Duration = Duration::from_hours(7 * 24);

/// The longest wait or sleep.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_hours(366 * 24);

/// The result of a wait that no signal has ended. No JSON text is empty.
pub(crate) const TIMED_OUT: Bytes = Bytes::new();

const FORMAT: u8 = 4;
const ATTACHMENTS: [&str; 2] = ["signal", "signal-across-scopes"];

mod field {
    pub(super) const NAME: u64 = 1;
    pub(super) const TOPIC: u64 = 2;
    pub(super) const WAITER: u64 = 3;
    pub(super) const SIGNAL: u64 = 4;
    pub(super) const SEEN: u64 = 5;
    pub(super) const RESULT: u64 = 6;
    /// Written last, so that a slot that is cut short is unreadable.
    pub(super) const END: u64 = 7;
}

/// What became of a signal. In every case it has been stored, so its sender need not send it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signalled {
    /// It is the first that its wait has not seen, or a repeat of one that did no harm.
    Accepted,
    /// Another signal is ahead of it. If that one ends the wait, this one is listed for operators.
    Behind,
    /// Its wait has ended without it, and it is listed for operators. It may stand for money that was
    /// taken for an order that has been given up.
    TooLate,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) name: String,
    pub(crate) topic: String,
    /// The operation that waits here. It never changes, or one payment could confirm two orders.
    pub(crate) waiter: Option<RecordId>,
    /// Different values, in the order in which they came.
    signals: Vec<Bytes>,
    /// How many of them the wait has dealt with. Once it has ended, the others are late.
    seen: usize,
    result: Option<Bytes>,
}

/// What a wait finds in its slot.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Ended(Bytes),
    Nothing,
    /// Nothing that ends it, and a signal that it cannot read.
    Undecodable,
    AnotherWaiter,
}

impl Slot {
    pub(crate) fn new(name: &str, topic: &str) -> Self {
        let (waiter, signals, seen, result) = Default::default();
        Self { name: name.to_owned(), topic: topic.to_owned(), waiter, signals, seen, result }
    }

    /// Where the slot is kept. Without a `scope`, its topic is unique across scopes.
    pub(crate) fn id(&self, namespace: &str, scope: Option<&str>) -> Result<RecordId, InvalidName> {
        Part::Topic.check(&self.topic)?;
        // A topic holds no NUL, so the two cannot run together.
        let digest =
            Sha256::new().chain_update(&self.topic).chain_update([0]).chain_update(&self.name);
        let id =
            RecordId::new(namespace, scope.unwrap_or_default(), &hex::encode(digest.finalize()))?;
        id.attached(ATTACHMENTS[usize::from(scope.is_none())])
    }

    pub(crate) fn is_at(id: &RecordId) -> bool {
        id.attachment().is_some_and(|name| ATTACHMENTS.contains(&name))
    }

    /// Adds a signal. Gives `None` if there is no room.
    pub(crate) fn add(&mut self, value: &Bytes) -> Option<Signalled> {
        if self.result.as_ref().is_some_and(|result| is_same(result, value)) {
            return Some(Signalled::Accepted);
        }
        let known = self.signals.iter().position(|signal| is_same(signal, value));
        if known.is_none() && self.signals.len() == MAX_SIGNALS {
            self.seen = self.seen.checked_sub(1)?;
            self.signals.remove(0);
        }
        let position = known.unwrap_or_else(|| {
            self.signals.push(value.clone());
            self.signals.len() - 1
        });
        Some(match self.result {
            _ if position < self.seen => Signalled::Accepted,
            Some(_) => Signalled::TooLate,
            None if position == self.seen => Signalled::Accepted,
            None => Signalled::Behind,
        })
    }

    /// Lets `waiter` look. `ends` says whether a value ends its wait, or gives `None` if it cannot read it.
    /// If no signal does, the wait ends with `otherwise`, or goes on.
    pub(crate) fn visit(
        &mut self,
        waiter: &RecordId,
        ends: impl Fn(&[u8]) -> Option<bool>,
        otherwise: Option<&Bytes>,
    ) -> Found {
        if self.waiter.get_or_insert_with(|| waiter.clone()) != waiter {
            return Found::AnotherWaiter;
        }
        if let Some(result) = &self.result {
            return Found::Ended(result.clone());
        }
        let winner = self.signals.iter().find(|signal| ends(signal) == Some(true));
        let Some(result) = winner.or(otherwise).cloned() else {
            self.seen = self.signals.len();
            let is_readable = self.signals.iter().all(|signal| ends(signal).is_some());
            return if is_readable { Found::Nothing } else { Found::Undecodable };
        };
        self.signals.retain(|signal| !is_same(signal, &result));
        self.signals.sort_by_key(|signal| ends(signal) != Some(false));
        self.seen = self.signals.partition_point(|signal| ends(signal) == Some(false));
        Found::Ended(self.result.insert(result).clone())
    }

    /// Takes note that the operation has ended without coming back to its wait.
    pub(crate) fn close(&mut self) {
        self.result.get_or_insert(TIMED_OUT);
    }

    /// Takes note that a person has dealt with the late signals.
    pub(crate) fn dismiss(&mut self) {
        if self.result.is_some() {
            self.seen = self.signals.len();
        }
    }

    /// Drops the values of a wait that has ended. Call it only once its operation has.
    pub(crate) fn redact(&mut self) {
        if self.result.is_some() && self.late_signals() == 0 {
            (self.result, self.signals, self.seen) = (Some(TIMED_OUT), Vec::new(), 0);
        }
    }

    /// The operation that has a signal here which it has not seen.
    pub(crate) fn to_wake(&self) -> Option<&RecordId> {
        self.waiter.as_ref().filter(|_| self.result.is_none() && self.seen < self.signals.len())
    }

    pub(crate) fn late_signals(&self) -> usize {
        if self.result.is_some() { self.signals.len() - self.seen } else { 0 }
    }

    /// The write of this slot as `bytes`. A signal stays due, `due_in` from now, until its operation has
    /// seen it, and a late one stays until a person has.
    pub(crate) fn write(&self, bytes: Bytes, retention: Retention, due_in: Duration) -> Write {
        let version = Version::fresh();
        let life = match (&self.result, &self.waiter) {
            _ if self.to_wake().is_some() => {
                return Write::scheduled(bytes, version, Group::Signal.into(), Some(due_in));
            }
            _ if self.late_signals() > 0 => {
                return Write::scheduled(bytes, version, Group::LateSignal.into(), None);
            }
            (Some(_), _) => retention.map(|retention| retention.max(SLOT_LIFE)),
            (None, Some(_)) => Some(LONGEST_WAIT + SLOT_LIFE),
            (None, None) => Some(SLOT_LIFE),
        };
        Write::settled(bytes, version, life)
    }

    pub(crate) fn encode(&self) -> Bytes {
        let mut out = Writer::with_capacity(128);
        out.raw(&[FORMAT]).bytes(field::NAME, &self.name).bytes(field::TOPIC, &self.topic);
        if let Some(waiter) = &self.waiter {
            out.bytes(field::WAITER, waiter.as_str());
        }
        for signal in &self.signals {
            out.bytes(field::SIGNAL, signal);
        }
        if let Some(result) = &self.result {
            out.bytes(field::RESULT, result);
        }
        out.number(field::SEEN, self.seen as u64).number(field::END, 1);
        out.finish()
    }

    pub(crate) fn decode(bytes: &Bytes) -> Result<Self, Malformed> {
        let Some((&FORMAT, mut input)) = bytes.split_first() else {
            return Err(Malformed("it is not the slot of a signal"));
        };
        let (mut slot, mut is_whole) = (Self::new("", ""), false);
        while let Some(next) = Field::next(&mut input)? {
            match next.number {
                field::NAME => slot.name = next.as_str()?.to_owned(),
                field::TOPIC => slot.topic = next.as_str()?.to_owned(),
                field::WAITER => {
                    let waiter = next.as_str()?.parse();
                    slot.waiter = Some(waiter.map_err(|_| Malformed("its waiter is no id"))?);
                }
                field::SIGNAL => slot.signals.push(bytes.slice_ref(next.as_bytes()?)),
                field::SEEN => slot.seen = next.as_number()?,
                field::RESULT => slot.result = Some(bytes.slice_ref(next.as_bytes()?)),
                field::END => is_whole = true,
                _ => return Err(Malformed("its slot has an unknown field")),
            }
        }
        let is_sound = is_whole && slot.seen <= slot.signals.len();
        is_sound.then_some(slot).ok_or(Malformed("its slot is cut short"))
    }
}

/// A map may come in another order each time that it is sent.
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let parse = |json| serde_json::from_slice::<Value>(json).ok();
    a == b || a.len() == b.len() && parse(a).is_some_and(|a| Some(a) == parse(b))
}

#[cfg(test)]
mod tests {
    use super::{Signalled::*, *};

    fn ends(value: &[u8]) -> Option<bool> {
        serde_json::from_slice::<u8>(value).ok().map(|number| number > 0)
    }

    fn add<const N: usize>(slot: &mut Slot, values: [&'static str; N]) -> [Signalled; N] {
        values.map(|value| slot.add(&value.into()).unwrap())
    }

    #[test]
    fn the_first_signal_that_ends_the_wait_wins_and_only_rivals_are_late() {
        let (mut slot, id) = (Slot::new("confirm", "ch_1"), RecordId::new("", "a", "k").unwrap());
        assert_eq!(
            add(&mut slot, ["0", "0", "true", "1", "2"]),
            [Accepted, Accepted, Behind, Behind, Behind]
        );
        assert_eq!(slot.visit(&id, ends, Some(&TIMED_OUT)), Found::Ended("1".into()));
        assert_eq!(slot.late_signals(), 2);
        assert_eq!(add(&mut slot, ["1", "0", "2", "3"]), [Accepted, Accepted, TooLate, TooLate]);
        let other = RecordId::new("", "a", "other").unwrap();
        assert_eq!(slot.visit(&other, ends, None), Found::AnotherWaiter);

        let encoded = slot.encode();
        assert!(Slot::decode(&encoded).unwrap() == slot);
        assert!((0..encoded.len()).all(|length| Slot::decode(&encoded.slice(..length)).is_err()));
    }

    #[test]
    fn a_full_slot_makes_room_only_from_what_its_wait_has_seen() {
        let (mut slot, id) = (Slot::new("confirm", "ch_1"), RecordId::new("", "a", "k").unwrap());
        let added = (0..20).filter_map(|n| slot.add(&format!("[{n}]").into())).count();
        assert_eq!(added, MAX_SIGNALS);
        assert_eq!(slot.visit(&id, ends, None), Found::Undecodable);
        assert_eq!((slot.to_wake().is_some(), add(&mut slot, ["1"])), (false, [Accepted]));
        assert_eq!(slot.to_wake(), Some(&id));
    }
}
