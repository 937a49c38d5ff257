//! Asking a store for a page of entries.

use std::num::NonZeroUsize;

use super::{Entry, Group, RecordId};
use crate::key::InvalidName;

/// Which entries [`Store::list`](super::Store::list) returns.
#[derive(Clone, Debug)]
pub struct Query {
    prefix: String,
    unsettled_only: bool,
    group: Option<Group>,
    limit: NonZeroUsize,
    cursor: Option<Vec<u8>>,
}

impl Query {
    /// The first page, of at most `limit` entries, of a namespace or of one scope in it.
    ///
    /// # Errors
    ///
    /// If no [`RecordId`] can have that namespace or scope.
    pub fn new(
        namespace: &str,
        scope: Option<&str>,
        limit: NonZeroUsize,
    ) -> Result<Self, InvalidName> {
        let prefix = RecordId::prefix(namespace, scope, 0)?;
        Ok(Self { prefix, unsettled_only: false, group: None, limit, cursor: None })
    }

    /// Sets whether settled entries are left out.
    #[must_use]
    pub fn with_unsettled_only(mut self, unsettled_only: bool) -> Self {
        self.unsettled_only = unsettled_only;
        self
    }

    /// Asks only for the unsettled entries of one group.
    #[must_use]
    pub fn with_group(mut self, group: Group) -> Self {
        (self.unsettled_only, self.group) = (true, Some(group));
        self
    }

    /// Continues from [`Page::next`] or [`DuePage::next`].
    #[must_use]
    pub fn with_cursor(mut self, cursor: Option<Vec<u8>>) -> Self {
        self.cursor = cursor;
        self
    }

    /// What [`RecordId::as_str`] of every listed entry starts with. It ends in U+001F.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Whether settled entries are left out.
    pub fn unsettled_only(&self) -> bool {
        self.unsettled_only
    }

    /// The one group that is asked for. A store that keeps no groups lists all that is unsettled.
    pub fn group(&self) -> Option<Group> {
        self.group
    }

    /// The most entries that the page may have; at least 1.
    pub fn limit(&self) -> usize {
        self.limit.get()
    }

    /// Where the last page ended. It comes back through operators' hands, so it may be anything.
    pub fn cursor(&self) -> Option<&[u8]> {
        self.cursor.as_deref()
    }
}

/// One page of entries. It may be short, even empty, and still not be the last.
#[derive(Clone, Debug)]
pub struct Page {
    pub(crate) entries: Vec<(RecordId, Entry)>,
    pub(crate) next: Option<Vec<u8>>,
}

impl Page {
    /// A page, with the cursor of the next one unless it is the last.
    pub fn new(entries: Vec<(RecordId, Entry)>, next: Option<Vec<u8>>) -> Self {
        Self { entries, next }
    }

    /// The entries.
    pub fn entries(&self) -> &[(RecordId, Entry)] {
        &self.entries
    }

    /// The cursor of the next page, or `None` on the last.
    pub fn next(&self) -> Option<&[u8]> {
        self.next.as_deref()
    }
}

/// One page of the ids that are due. It may be short, even empty, and still not be the last.
#[derive(Clone, Debug)]
pub struct DuePage {
    pub(crate) ids: Vec<RecordId>,
    pub(crate) next: Option<Vec<u8>>,
}

impl DuePage {
    /// A page, with the cursor of the next one unless it is the last.
    pub fn new(ids: Vec<RecordId>, next: Option<Vec<u8>>) -> Self {
        Self { ids, next }
    }

    /// The ids.
    pub fn ids(&self) -> &[RecordId] {
        &self.ids
    }

    /// The cursor of the next page, or `None` on the last.
    pub fn next(&self) -> Option<&[u8]> {
        self.next.as_deref()
    }
}
