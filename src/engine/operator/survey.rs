//! A look at what is unsettled, whose cost has a bound.

use std::{collections::HashSet, num::NonZeroUsize, time::SystemTime};

use super::{Operator, OperatorError, Unreadable, listing::Walk};
use crate::{
    model::{record::Record, schedule::Group},
    store::Query,
};

/// Recovery moves records out of the first, so a survey in this order misses none that it sorts.
const GROUPS: [Group; 5] =
    [Group::InFlight, Group::Unknown, Group::Interrupted, Group::Abandoned, Group::Waiting];

/// A store stops counting a group here.
const MAX_COUNT: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

impl Operator {
    /// Shows `visit` up to `limit` records of each group, each with the time of its last write. Gives the
    /// groups that have more, and at least how many.
    pub(crate) async fn survey(
        &self,
        limit: usize,
        mut visit: impl FnMut(Result<Record, Unreadable>, SystemTime),
    ) -> Result<Vec<(Group, u64)>, OperatorError> {
        let (mut seen, mut unread) = (HashSet::new(), Vec::new());
        for group in GROUPS {
            let (mut walk, mut read) = (Walk::in_group(&self.engine, group, None)?, 0);
            while let Some(page) = walk.next(limit.saturating_sub(read)).await? {
                read += page.len();
                for (id, entry) in page {
                    let written_at = entry.written_at();
                    if seen.insert(id.clone())
                        && let Some(found) = self.decode(&id, entry).transpose()
                    {
                        visit(found, written_at);
                    }
                }
            }
            if walk.cursor().is_some() {
                let query = Query::new(&self.engine.settings().namespace, None, MAX_COUNT)?;
                let count = self.engine.records().count(&query.with_group(group.into())).await?;
                // A store that cannot count keeps no groups, and lists the same records for each.
                let Some(count) = count else { return Ok(vec![(group, 1)]) };
                unread.push((group, count.saturating_sub(read as u64)));
            }
        }
        Ok(unread)
    }
}
