//! Paging through records.

use std::{num::NonZeroUsize, time::SystemTime};

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

use super::{Operator, OperatorError, STORE_PAGE, State, Unreadable};
use crate::{
    engine::record::{Doubt, Record},
    store::Query,
};

/// A listing gives up filling its page after this many store calls, and returns it short.
const MAX_CALLS: usize = 128;

/// Which records [`Operator::records`] lists. By default all, 100 to a page.
#[derive(Clone, Debug)]
#[must_use]
pub struct Filter {
    scope: Option<String>,
    pub(super) state: Option<State>,
    path: Option<String>,
    doubt: Option<Doubt>,
    recorded_from: Option<SystemTime>,
    updated_until: Option<SystemTime>,
    limit: usize,
    cursor: Option<String>,
}

impl Filter {
    /// The first page of all records.
    pub fn new() -> Self {
        let (scope, state, path, doubt, recorded_from, updated_until, cursor) = Default::default();
        Self { scope, state, path, doubt, recorded_from, updated_until, limit: 100, cursor }
    }

    /// Only this scope's records.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = Some(scope.into());
        self
    }

    /// Only records in this state. In-flight and unconfirmed ones are found by an index.
    pub fn state(mut self, state: State) -> Self {
        self.state = Some(state);
        self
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

    fn matches(&self, record: &Record) -> bool {
        self.state.is_none_or(|state| record.state() == state)
            && self.path.as_ref().is_none_or(|path| record.path() == path)
            && self.doubt.is_none_or(|doubt| record.doubt() == Some(doubt))
            && self.recorded_from.is_none_or(|time| record.recorded_at() >= time)
            && self.updated_until.is_none_or(|time| record.updated_at() <= time)
    }

    /// A store would take a mangled cursor, or another listing's, for some other place and skip
    /// records. The check digits turn that into an error.
    fn check_digits(&self, position: &[u8]) -> [u8; 4] {
        let state = self.state.map_or(0, |state| state as u8 + 1);
        let digest = Sha256::new()
            .chain_update(self.scope.as_deref().unwrap_or("\u{1}"))
            .chain_update([0, state])
            .chain_update(position)
            .finalize();
        std::array::from_fn(|i| digest[i])
    }

    fn cursor_at(&self, position: &[u8]) -> String {
        BASE64_URL_SAFE_NO_PAD.encode([&self.check_digits(position), position].concat())
    }

    fn position_of(&self, cursor: &str) -> Option<Vec<u8>> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?;
        let (digits, position) = bytes.split_first_chunk()?;
        (*digits == self.check_digits(position)).then(|| position.to_vec())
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
    records: Vec<Record>,
    unreadable: Vec<Unreadable>,
    next: Option<String>,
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

impl Operator {
    /// One page of the records that match `filter`.
    pub async fn records(&self, filter: Filter) -> Result<Listing, OperatorError> {
        let unsettled_only =
            matches!(filter.state, Some(State::InFlight | State::Unconfirmed | State::Interrupted));
        let position = filter.cursor.as_ref().map(|cursor| filter.position_of(cursor));
        let mut position = position.map(|p| p.ok_or(OperatorError::InvalidCursor)).transpose()?;
        let (mut records, mut unreadable) = (Vec::new(), Vec::new());
        for _ in 0..MAX_CALLS {
            let room = filter.limit.saturating_sub(records.len() + unreadable.len());
            let Some(room) = NonZeroUsize::new(room) else { break };
            let query = Query::new(
                &self.context.settings.namespace,
                filter.scope.as_deref(),
                room.min(STORE_PAGE),
            )?
            .with_unsettled_only(unsettled_only)
            .with_cursor(position);
            let page = self.context.records.list(&query).await?;
            for (id, entry) in page.entries {
                match self.decode(&id, entry) {
                    Ok(record) => records.extend(
                        record.filter(|record| filter.matches(record)).map(Record::without_reply),
                    ),
                    Err(error) => unreadable.push(error),
                }
            }
            position = page.next;
            if position.is_none() {
                break;
            }
        }
        Ok(Listing {
            records,
            unreadable,
            next: position.map(|position| filter.cursor_at(&position)),
        })
    }
}
