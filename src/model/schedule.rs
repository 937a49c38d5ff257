//! When recovery next looks at a record, and what it then has to do.
//!
//! A write that *changes* a record is an attempt's, or someone's word on a doubt. A *rewrite* changes no
//! outcome: recovery moves the due time, or an operator reseals. A rewrite carries the version and the
//! time of the last change with it, so leases, quiet periods and operators' versions are not disturbed.

use std::time::Duration;

use super::{
    data::{Data, Phase},
    record::{Record, State},
    request::Protocol,
};
use crate::store::{self, Version};

/// Pauses between tries grow up to this, unless the interval is longer.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// How a store sorts what is unsettled. The numbers are stored, and [`store::Group::COUNT`] bounds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Group {
    /// Also holds what recovery has yet to sort: lapsed claims, and the records of earlier releases.
    InFlight = 0,
    Unknown = 1,
    Interrupted = 2,
    /// Interrupted, and only its client or an operator will resume it.
    Abandoned = 3,
    Waiting = 4,
    /// Slots with a signal that their operation has not seen.
    Signal = 5,
    /// Slots with a signal that came after their wait had ended.
    LateSignal = 6,
    /// The parts of journals.
    Part = 7,
}

impl Group {
    pub(crate) fn of_number(number: u8) -> Option<Self> {
        let all =
            [Self::InFlight, Self::Unknown, Self::Interrupted, Self::Abandoned, Self::Waiting];
        all.into_iter().find(|&group| group as u8 == number)
    }
}

impl From<Group> for store::Group {
    fn from(group: Group) -> Self {
        Self::new(group as u8).expect("every group has a number that stores keep")
    }
}

/// What recovery can do for an operation that has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chore {
    /// Ask the reconciler that the record names.
    Reconcile,
    /// Send the kept request again.
    Resume,
}

/// Holds only for the one write that it was stored with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub(crate) group: Group,
    /// Counted from that write. `None` is never.
    pub(crate) due_in: Option<Duration>,
    /// How often recovery has asked the reconciler.
    pub(crate) asks: u32,
    /// Whether the next try goes without the pause that leaves a client time to come first.
    pub(crate) is_urgent: bool,
    /// `None` if that write was itself a change.
    pub(crate) last_change: Option<Change>,
}

/// The last write that was more than a rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub(crate) version: Version,
    /// In microseconds since the Unix epoch, by the store's clock.
    pub(crate) at: u64,
}

impl Schedule {
    /// The schedule of a change to `data`. The writer does not know recovery's interval, so whatever
    /// has a chore is due at once, and recovery puts it off.
    pub(crate) fn of(data: &Data) -> Self {
        match data.phase {
            Phase::InFlight { lease, .. } => Self::new(Group::InFlight, Some(lease)),
            _ if data.phase.is_unsettled() => Self::of_stopped(data),
            _ => Self::new(Group::InFlight, None),
        }
    }

    /// The schedule of a rewrite that leaves `record` where it belongs, and as due as it is.
    pub(crate) fn keeping(record: &Record) -> Self {
        let schedule = match (record.schedule, record.state()) {
            (Some(stored), _) => Self { due_in: due_in(record), ..stored },
            (None, State::Unconfirmed | State::Interrupted) => Self::of_stopped(&record.data),
            (None, _) => Self::of(&record.data),
        };
        Self { last_change: Some(record.last_change()), ..schedule }
    }

    /// The schedule by which an operator has `record` tried again now, even if it was abandoned.
    pub(crate) fn restarting(record: &Record) -> Option<Self> {
        chore(record)?;
        let last_change = Some(record.last_change());
        Some(Self {
            is_urgent: true,
            due_in: Some(Duration::ZERO),
            last_change,
            ..Self::of_stopped(&record.data)
        })
    }

    pub(crate) fn put_off(self, pause: Duration) -> Self {
        Self { due_in: Some(pause), is_urgent: false, ..self }
    }

    pub(crate) fn abandoned(self) -> Self {
        Self { group: Group::Abandoned, due_in: None, is_urgent: false, ..self }
    }

    /// Whether a reader needs it. A claim's is its lease, so the plain case stores none.
    pub(crate) fn is_worth_storing(&self) -> bool {
        self.group != Group::InFlight || self.last_change.is_some()
    }

    fn of_stopped(data: &Data) -> Self {
        let chore = chore_once_stopped(data);
        let group = match chore {
            _ if !data.can_resume() => Group::Unknown,
            // A job's queue delivers it again.
            None if data.request.protocol != Protocol::Job => Group::Abandoned,
            _ if data.phase == Phase::Waiting => Group::Waiting,
            _ => Group::Interrupted,
        };
        let wakes_in = data.journal.as_ref().map_or(Duration::ZERO, |journal| journal.wakes_in());
        // Neither a wait nor a cancel is a failure, after which a client might come first.
        let is_urgent =
            data.phase == Phase::Waiting || data.course().is_back() && data.failures == 0;
        Self { is_urgent, ..Self::new(group, chore.map(|_| wakes_in)) }
    }

    fn new(group: Group, due_in: Option<Duration>) -> Self {
        Self { group, due_in, asks: 0, is_urgent: false, last_change: None }
    }
}

/// How long after its reading `record` is due; `None` is never.
pub(crate) fn due_in(record: &Record) -> Option<Duration> {
    let after_writing = match (record.schedule, &record.data.phase) {
        (Some(schedule), _) => schedule.due_in?,
        (None, Phase::InFlight { lease, .. }) => *lease,
        // An earlier release has written it, so nothing says when.
        (None, phase) => phase.is_unsettled().then_some(Duration::ZERO)?,
    };
    Some(after_writing.saturating_sub(record.entry.age()))
}

pub(crate) fn is_due(record: &Record) -> bool {
    due_in(record) == Some(Duration::ZERO)
}

/// What recovery could do for `record`, whether or not it is due.
pub(crate) fn chore(record: &Record) -> Option<Chore> {
    let has_stopped =
        matches!(record.state(), State::Unconfirmed | State::Interrupted | State::Waiting);
    chore_once_stopped(&record.data).filter(|_| has_stopped)
}

fn chore_once_stopped(data: &Data) -> Option<Chore> {
    match &data.journal {
        Some(journal) => (data.can_resume() && journal.has_kept_request()).then_some(Chore::Resume),
        // A record without a name may be any route's, and only a retry shows whose.
        None => data.reconciler.as_ref().map(|_| Chore::Reconcile),
    }
}

/// The pause before the finisher's next try. Even the first waits, so that a client that is still there
/// can come first.
pub(crate) fn pause_before_resuming(interval: Duration, tries: u32) -> Duration {
    interval.saturating_mul(2_u32.saturating_pow(tries)).min(LONGEST_PAUSE.max(interval))
}

/// The pause after the reconciler's answer number `asks` has settled nothing. It doubles up to 64
/// intervals, and then grows with the age of the doubt.
pub(crate) fn pause_before_asking(
    interval: Duration,
    asks: u32,
    unknown_for: Duration,
) -> Duration {
    let doubled = interval.saturating_mul(1 << asks.saturating_sub(1).min(6));
    if asks > 6 { doubled.max((unknown_for / 16).min(LONGEST_PAUSE)) } else { doubled }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn pauses_double_up_to_their_ceilings() {
        let resuming = |tries| pause_before_resuming(SECOND, tries).as_secs();
        assert_eq!([0, 1, 11, 12, u32::MAX].map(resuming), [1, 2, 2048, 3600, 3600]);

        let asking = |asks, age| pause_before_asking(SECOND, asks, SECOND * age).as_secs();
        assert_eq!([1, 2, 7, u32::MAX].map(|asks| asking(asks, 100)), [1, 2, 64, 64]);
        assert_eq!([asking(1, 16_000), asking(9, 16_000), asking(9, 999_999)], [1, 1000, 3600]);
    }
}
