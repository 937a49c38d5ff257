//! What the lists are made of: a short row for each record or late signal, sorted into piles.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{
    action::{Action, ReplyKind, Target, step_in_doubt},
    place::Place,
    words,
};
use crate::{
    Record,
    model::{request::Protocol, schedule::Group},
    operator::{LateSignal, Operator, OperatorError, State, Unreadable},
    timing::rfc3339,
};

/// The most records that a page reads of each of the store's groups.
pub(super) const MAX_READ: usize = 1000;

/// An undo that has failed this often in a row is shown as stuck, although it is still being tried.
const STUCK_AFTER: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Pile {
    Unknown,
    StuckUndo,
    Abandoned,
    LateSignal,
    Unreadable,
    Running,
    Waiting,
    Retrying,
    Finished,
    Failed,
    Cancelled,
}

impl Pile {
    pub(super) const FOR_A_PERSON: [Self; 5] =
        [Self::Unknown, Self::StuckUndo, Self::Abandoned, Self::LateSignal, Self::Unreadable];
    pub(super) const UNDER_WAY: [Self; 3] = [Self::Running, Self::Waiting, Self::Retrying];

    pub(super) fn of(record: &Record) -> Self {
        match record.state() {
            State::InFlight => Self::Running,
            State::Committed => Self::Finished,
            State::Failed => Self::Failed,
            State::Cancelled => Self::Cancelled,
            State::Unconfirmed if record.is_undoing() => Self::StuckUndo,
            State::Unconfirmed => Self::Unknown,
            _ if record.is_undoing()
                && (record.is_abandoned() || record.failures() >= STUCK_AFTER) =>
            {
                Self::StuckUndo
            }
            _ if record.is_abandoned() => Self::Abandoned,
            State::Waiting => Self::Waiting,
            State::Interrupted => Self::Retrying,
        }
    }

    /// Where a group's records are counted if they have not been read.
    fn of_group(group: Group) -> Self {
        match group {
            Group::InFlight | Group::Part => Self::Running,
            Group::Unknown => Self::Unknown,
            Group::Interrupted => Self::Retrying,
            Group::Abandoned => Self::Abandoned,
            Group::Waiting | Group::Signal => Self::Waiting,
            Group::LateSignal => Self::LateSignal,
        }
    }
}

/// What the rows that one cause has stopped have in common. Any part may be empty.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Trouble {
    pub(super) route: String,
    pub(super) step: String,
    pub(super) cause: String,
}

impl Trouble {
    pub(super) fn place_in(&self, pile: Pile) -> Place {
        let Self { route, step, cause } = self.clone();
        Place { route: Some(route), step: Some(step), cause: Some(cause), ..Place::of_pile(pile) }
    }

    pub(super) fn is_at(&self, place: &Place) -> bool {
        [(&place.route, &self.route), (&place.step, &self.step), (&place.cause, &self.cause)]
            .iter()
            .all(|(wanted, own)| wanted.as_ref().is_none_or(|wanted| wanted == *own))
    }
}

pub(super) struct Row {
    pub(super) pile: Pile,
    pub(super) target: Target,
    pub(super) trouble: Trouble,
    /// What to search for at the provider, if the record says.
    pub(super) reference: Option<String>,
    pub(super) since: Option<SystemTime>,
    pub(super) actions: Vec<Action>,
    pub(super) reply_kind: ReplyKind,
}

impl Row {
    pub(super) fn of_record(record: &Record) -> Self {
        let doubtful = step_in_doubt(record);
        let unfinished = || record.steps().iter().rfind(|step| step.finished_at().is_none());
        let step = doubtful.or_else(unfinished);
        let cause = record.doubt().map(words::doubt).or(record.stopped_because());
        let is_stopped = matches!(record.state(), State::Unconfirmed | State::Interrupted);
        Self {
            pile: Pile::of(record),
            target: Target {
                scope: record.scope().into(),
                key: record.key().into(),
                version: record.version().to_string(),
                step: doubtful.map(|step| step.name().into()),
            },
            trouble: Trouble {
                route: route(record),
                step: step.map(|step| step.name().into()).unwrap_or_default(),
                cause: cause.filter(|_| is_stopped).map(words::sentence).unwrap_or_default(),
            },
            reference: match step {
                Some(step) if step.kind.has_effect() => Some(record.step_key(step)),
                Some(step) => step.topic().map(Into::into),
                None => record.resource_id().map(Into::into),
            },
            since: Some(record.recorded_at()),
            actions: Action::open_to(record),
            reply_kind: match (doubtful, record.protocol()) {
                (Some(_), _) | (_, Protocol::Job) => ReplyKind::Value,
                (None, Protocol::Http) => ReplyKind::Http,
                (None, Protocol::Grpc) => ReplyKind::Grpc,
            },
        }
    }

    pub(super) fn of_unreadable(record: &Unreadable, since: Option<SystemTime>) -> Self {
        Self {
            pile: Pile::Unreadable,
            target: Target {
                scope: record.scope().into(),
                key: record.key().into(),
                version: record.version().to_string(),
                step: None,
            },
            trouble: Trouble { cause: words::sentence(&record.cause()), ..Trouble::default() },
            reference: None,
            since,
            actions: vec![Action::Free],
            reply_kind: ReplyKind::Value,
        }
    }

    pub(super) fn of_signal(signal: &LateSignal) -> Self {
        Self {
            pile: Pile::LateSignal,
            target: Target {
                scope: signal.scope().into(),
                key: signal.key().into(),
                // Another signal for the topic changes this time.
                version: rfc3339(signal.noticed_at()),
                step: Some(signal.wait().into()),
            },
            trouble: Trouble {
                route: String::new(),
                step: signal.wait().into(),
                cause: "Its wait had ended without it.".into(),
            },
            reference: Some(signal.topic().into()),
            since: Some(signal.noticed_at()),
            actions: vec![Action::Dismiss],
            reply_kind: ReplyKind::Value,
        }
    }
}

/// The method and the path, in which a segment with a digit is taken for an id unless it is like `v1`.
fn route(record: &Record) -> String {
    let is_id = |segment: &str| {
        let is_version = segment.strip_prefix('v').is_some_and(|it| it.parse::<u8>().is_ok());
        record.protocol() == Protocol::Http
            && segment.contains(|c: char| c.is_ascii_digit())
            && !is_version
    };
    let segments = record.path().split('/').map(|it| if is_id(it) { "{id}" } else { it });
    format!("{} {}", record.method(), segments.collect::<Vec<_>>().join("/"))
}

/// What is unsettled, oldest first. It reads no settled record.
pub(super) struct Survey {
    pub(super) rows: Vec<Row>,
    unread: Vec<(Group, u64)>,
}

impl Survey {
    pub(super) async fn take(operator: &Operator) -> Result<Self, OperatorError> {
        let mut rows = Vec::new();
        let add = |found: Result<Record, Unreadable>, written_at| {
            rows.push(match found {
                Ok(record) => Row::of_record(&record),
                Err(record) => Row::of_unreadable(&record, Some(written_at)),
            });
        };
        let mut unread = operator.survey(MAX_READ, add).await?;
        let signals = operator.late_signals(MAX_READ + 1).await?;
        unread.push((Group::LateSignal, signals.len().saturating_sub(MAX_READ) as u64));
        rows.extend(signals.iter().take(MAX_READ).map(Row::of_signal));
        rows.sort_by_key(|row| row.since);
        Ok(Self { rows, unread })
    }

    pub(super) fn rows_in(&self, pile: Pile) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.pile == pile)
    }

    /// At least how many of the pile have no row.
    pub(super) fn unread_in(&self, pile: Pile) -> u64 {
        let own = self.unread.iter().filter(|(group, _)| Pile::of_group(*group) == pile);
        own.map(|(_, count)| count).sum()
    }

    pub(super) fn count(&self, pile: Pile) -> u64 {
        self.rows_in(pile).count() as u64 + self.unread_in(pile)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.unread.iter().all(|(_, count)| *count == 0)
    }
}
