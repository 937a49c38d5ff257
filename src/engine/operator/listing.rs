//! Which records a listing takes, and how it goes through them page by page.

use std::{num::NonZeroUsize, time::SystemTime};

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

use super::{OperatorError, error::Unreadable};
use crate::{
    engine::{Engine, observing::shadow_namespace},
    model::{
        data::Doubt,
        record::{Record, State},
        schedule::Group,
    },
    store::{Entry, Query, RecordId},
};

/// Which records [`Operator::records`](super::Operator::records) lists. By default all, 100 to a page.
#[derive(Clone, Debug)]
#[must_use]
pub struct Filter {
    scope: Option<String>,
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
    fn groups(&self) -> Option<&'static [Group]> {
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

/// Entries come with their stored responses, so a page is long only after one of small entries.
const SHORT_PAGE: usize = 32;
const LONG_PAGE: usize = 256;
const SMALL_ENTRY: usize = 32 << 10;

/// Goes through entries page by page, from a cursor that an operator can keep.
pub(super) struct Walk<'a> {
    engine: &'a Engine,
    scope: Option<String>,
    legs: Vec<Leg>,
    /// The current leg, and the store's cursor within it.
    leg: u8,
    position: Option<Vec<u8>>,
    page_size: usize,
}

/// One query of the store, which a walk follows to its last page.
#[derive(Clone, Copy)]
enum Leg {
    All,
    /// What observing layers have stored.
    Shadows,
    Unsettled,
    Group(Group),
}

impl<'a> Walk<'a> {
    /// Through every entry that could match `filter`.
    pub(super) async fn for_filter(
        engine: &'a Engine,
        filter: &Filter,
        cursor: Option<&str>,
    ) -> Result<Self, OperatorError> {
        let legs = match filter.groups() {
            None => vec![Leg::All],
            Some(groups) if keeps_groups(engine).await? => {
                groups.iter().copied().map(Leg::Group).collect()
            }
            Some(_) => vec![Leg::Unsettled],
        };
        Self::new(engine, filter.scope.as_deref(), legs, cursor)
    }

    /// Through the entries of `group`, and through others if the store keeps no groups.
    pub(super) fn in_group(
        engine: &'a Engine,
        group: Group,
        cursor: Option<&str>,
    ) -> Result<Self, OperatorError> {
        Self::new(engine, None, vec![Leg::Group(group)], cursor)
    }

    pub(super) fn over_all(
        engine: &'a Engine,
        scope: Option<&str>,
        cursor: Option<&str>,
    ) -> Result<Self, OperatorError> {
        Self::new(engine, scope, vec![Leg::All], cursor)
    }

    pub(super) fn with_shadows(
        engine: &'a Engine,
        scope: &str,
        cursor: Option<&str>,
    ) -> Result<Self, OperatorError> {
        Self::new(engine, Some(scope), vec![Leg::All, Leg::Shadows], cursor)
    }

    fn new(
        engine: &'a Engine,
        scope: Option<&str>,
        legs: Vec<Leg>,
        cursor: Option<&str>,
    ) -> Result<Self, OperatorError> {
        let scope = scope.map(str::to_owned);
        let mut walk = Self { engine, scope, legs, leg: 0, position: None, page_size: SHORT_PAGE };
        if let Some(cursor) = cursor {
            walk.seek(cursor).ok_or(OperatorError::InvalidCursor)?;
        }
        Ok(walk)
    }

    /// The next page, of at most `room` entries. `None` at the end, or without room.
    pub(super) async fn next(
        &mut self,
        room: usize,
    ) -> Result<Option<Vec<(RecordId, Entry)>>, OperatorError> {
        let limit = NonZeroUsize::new(room.min(self.page_size));
        let (Some(leg), Some(limit)) = (self.legs.get(usize::from(self.leg)), limit) else {
            return Ok(None);
        };
        let (namespace, scope) = (&self.engine.settings().namespace, self.scope.as_deref());
        let query = match *leg {
            Leg::All => Query::new(namespace, scope, limit)?,
            Leg::Shadows => Query::new(&shadow_namespace(namespace), scope, limit)?,
            Leg::Unsettled => Query::new(namespace, scope, limit)?.with_unsettled_only(true),
            Leg::Group(group) => Query::new(namespace, scope, limit)?.with_group(group.into()),
        };
        let page = self.engine.records().list(&query.with_cursor(self.position.take())).await?;
        self.leg += u8::from(page.next.is_none());
        self.position = page.next;
        if let Some(largest) = page.entries.iter().map(|(_, entry)| entry.bytes().len()).max() {
            self.page_size = if largest <= SMALL_ENTRY { LONG_PAGE } else { SHORT_PAGE };
        }
        Ok(Some(page.entries))
    }

    /// Where the next page starts, or `None` at the end.
    pub(super) fn cursor(&self) -> Option<String> {
        self.legs.get(usize::from(self.leg))?;
        let mut place = vec![self.leg, self.position.is_some().into()];
        place.extend(self.position.iter().flatten());
        Some(BASE64_URL_SAFE_NO_PAD.encode([&self.check_digits(&place), &place[..]].concat()))
    }

    fn seek(&mut self, cursor: &str) -> Option<()> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor.trim()).ok()?;
        let (digits, place) = bytes.split_first_chunk()?;
        let (&[leg, has_position], position) = place.split_first_chunk()?;
        (self.leg, self.position) = (leg, (has_position != 0).then(|| position.to_vec()));
        (*digits == self.check_digits(place)).then_some(())
    }

    /// A store would take a mangled cursor, or another walk's, for some other place and skip records.
    /// The check digits turn that into an error.
    fn check_digits(&self, place: &[u8]) -> [u8; 4] {
        let legs = self.legs.iter().map(|leg| match *leg {
            Leg::All => 1,
            Leg::Shadows => 2,
            Leg::Unsettled => 3,
            Leg::Group(group) => 4 + group as u8,
        });
        let digest = Sha256::new()
            .chain_update(self.scope.as_deref().unwrap_or("\u{1}"))
            .chain_update([0].into_iter().chain(legs).chain([0]).collect::<Vec<_>>())
            .chain_update(place)
            .finalize();
        std::array::from_fn(|i| digest[i])
    }
}

/// A store without groups would list all that is unsettled once for each.
async fn keeps_groups(engine: &Engine) -> Result<bool, OperatorError> {
    let query = Query::new(&engine.settings().namespace, None, NonZeroUsize::MIN)?;
    Ok(engine.records().count(&query.with_group(Group::Unknown.into())).await?.is_some())
}
