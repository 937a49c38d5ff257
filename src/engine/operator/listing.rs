//! Which records a listing takes, and its pages.

use std::time::SystemTime;

use super::error::Unreadable;
use crate::model::{
    data::Doubt,
    record::{Record, State},
    schedule::Group,
};

/// Which records [`Operator::records`](super::Operator::records) lists. By default all, 100 to a page.
#[derive(Clone, Debug)]
#[must_use]
pub struct Filter {
    pub(super) scope: Option<String>,
    pub(super) state: Option<State>,
    is_abandoned: bool,
    path: Option<String>,
    doubt: Option<Doubt>,
    recorded_from: Option<SystemTime>,
    updated_until: Option<SystemTime>,
    pub(super) limit: usize,
    pub(super) cursor: Option<String>,
}

impl Filter {
    /// The first page of all records.
    pub fn new() -> Self {
        Self {
            scope: None,
            state: None,
            is_abandoned: false,
            path: None,
            doubt: None,
            recorded_from: None,
            updated_until: None,
            limit: 100,
            cursor: None,
        }
    }

    /// Only this scope's records.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = Some(scope.into());
        self
    }

    /// Only records in this state. All but committed, failed and cancelled ones are found by an index.
    pub fn state(mut self, state: State) -> Self {
        self.state = Some(state);
        self
    }

    /// Only the interrupted records that are [abandoned](Record::is_abandoned).
    pub fn abandoned(mut self) -> Self {
        self.is_abandoned = true;
        self.state(State::Interrupted)
    }

    /// Only the records of this full path, or of the job with this name.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Only records that are unconfirmed for this cause.
    pub fn doubt(mut self, doubt: Doubt) -> Self {
        self.doubt = Some(doubt);
        self
    }

    /// Only records whose key was first claimed at `time` or later.
    pub fn recorded_from(mut self, time: SystemTime) -> Self {
        self.recorded_from = Some(time);
        self
    }

    /// Only records that nothing has written after `time`. An operation that has run again since then
    /// is left out, though its key is older.
    pub fn updated_until(mut self, time: SystemTime) -> Self {
        self.updated_until = Some(time);
        self
    }

    /// At most this many records to a page.
    ///
    /// # Panics
    ///
    /// If `limit` is zero.
    #[track_caller]
    pub fn limit(mut self, limit: usize) -> Self {
        assert!(limit > 0, "the page limit must not be zero");
        self.limit = limit;
        self
    }

    /// Continues from [`Listing::next`] of a page with the same scope and state.
    pub fn cursor(mut self, cursor: impl Into<String>) -> Self {
        self.cursor = Some(cursor.into());
        self
    }

    pub(super) fn matches(&self, record: &Record) -> bool {
        self.state.is_none_or(|state| record.state() == state)
            && (!self.is_abandoned || record.is_abandoned())
            && self.path.as_ref().is_none_or(|path| record.path() == path)
            && self.doubt.is_none_or(|doubt| record.doubt() == Some(doubt))
            && self.recorded_from.is_none_or(|time| record.recorded_at() >= time)
            && self.updated_until.is_none_or(|time| record.updated_at() <= time)
    }

    /// The groups that can hold a match, or `None` if a settled record can be one. Recovery moves
    /// records out of the first, so a listing in this order misses none.
    pub(super) fn groups(&self) -> Option<&'static [Group]> {
        Some(match self.state.or(self.doubt.map(|_| State::Unconfirmed))? {
            State::InFlight => &[Group::InFlight],
            State::Unconfirmed => &[Group::InFlight, Group::Unknown],
            State::Interrupted if self.is_abandoned => &[Group::InFlight, Group::Abandoned],
            State::Interrupted => &[Group::InFlight, Group::Interrupted, Group::Abandoned],
            State::Waiting => &[Group::Waiting],
            State::Committed | State::Failed | State::Cancelled => return None,
        })
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::new()
    }
}

/// One page of records, in no particular order. It may be short and still not be the last.
#[derive(Clone, Debug)]
pub struct Listing {
    pub(super) records: Vec<Record>,
    pub(super) unreadable: Vec<Unreadable>,
    pub(super) next: Option<String>,
}

impl Listing {
    /// The records that match.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The records that were met on this page and could not be decoded.
    pub fn unreadable(&self) -> &[Unreadable] {
        &self.unreadable
    }

    /// The cursor of the next page, or `None` on the last.
    pub fn next(&self) -> Option<&str> {
        self.next.as_deref()
    }
}
