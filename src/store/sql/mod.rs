//! What the PostgreSQL and SQLite stores share: one table, and all that is done to it but claiming.

mod row;
mod statements;

use std::{sync::Arc, time::Duration};

use sqlx::SqlStr;

pub(super) use self::{
    row::{Argument, Row, bind, entry, write_arguments},
    statements::{Dialect, Statements, statement},
};
use super::{
    Entry, Page, Query, RecordId, StoreError, Version, Written,
    reclaimer::{Reclaim, Reclaimer},
};

pub(super) const DEFAULT_TABLE: &str = "idempotency_records";

/// The most rows that one statement lists or purges, which keeps its locks and its reply small.
pub(super) const BATCH: usize = 1000;

/// Runs single statements, each in a transaction of its own.
pub(super) trait Database: Send + Sync + 'static {
    /// Runs a statement that only reads.
    fn fetch(
        &self,
        sql: &SqlStr,
        arguments: &[Argument<'_>],
    ) -> impl Future<Output = Result<Vec<Row>, StoreError>> + Send;

    /// Runs a statement that writes, and returns how many rows it changed.
    fn execute(
        &self,
        sql: &SqlStr,
        arguments: &[Argument<'_>],
    ) -> impl Future<Output = Result<u64, StoreError>> + Send;

    fn is_closed(&self) -> bool;
}

pub(super) struct Table<D> {
    pub(super) database: D,
    pub(super) statements: Statements,
    reclaimer: Reclaimer,
}

impl<D: Database> Table<D> {
    pub(super) fn new(database: D, dialect: &Dialect) -> Arc<Self> {
        Arc::new(Self {
            database,
            statements: Statements::new(dialect),
            reclaimer: Reclaimer::default(),
        })
    }

    pub(super) async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let mut rows = self.database.fetch(&self.statements.read, &[id.into()]).await?;
        rows.pop().map(entry).transpose()
    }

    #[cfg(feature = "sqlite")]
    pub(super) async fn replace(
        self: &Arc<Self>,
        id: &RecordId,
        expected: Version,
        write: &super::Write,
    ) -> Result<Written, StoreError> {
        self.keep_reclaiming();
        let arguments = write_arguments(id, write, &[expected.into()]);
        self.write_if(id, Some(expected), &self.statements.replace, &arguments).await
    }

    pub(super) async fn remove(
        &self,
        id: &RecordId,
        expected: Version,
    ) -> Result<Written, StoreError> {
        let arguments = [id.into(), expected.into()];
        self.write_if(id, Some(expected), &self.statements.remove, &arguments).await
    }

    /// Runs a conditional write, and reads what is there if it changed nothing.
    pub(super) async fn write_if(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        sql: &SqlStr,
        arguments: &[Argument<'_>],
    ) -> Result<Written, StoreError> {
        while self.database.execute(sql, arguments).await? == 0 {
            let current = self.read(id).await?;
            // If the condition has come to hold between the two statements, there is no mismatch
            // to show. A version never comes back, so only an insert can meet this twice.
            if current.as_ref().map(Entry::version) != expected {
                return Ok(Written::Mismatch(current));
            }
        }
        Ok(Written::Applied)
    }

    /// Lists by id. The cursor is the last id listed.
    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let (after, before) = query.id_range(query.cursor())?;
        let limit = query.limit().min(BATCH);
        let sql = match query.unsettled_only() {
            true => &self.statements.list_unsettled,
            false => &self.statements.list,
        };
        let arguments = [
            Argument::Bytes(after),
            Argument::Bytes(&before),
            Argument::Integer(Some(limit as i64)),
        ];
        let rows = self.database.fetch(sql, &arguments).await?;
        let next = rows.get(limit - 1).map(|(id, ..)| id.clone());
        let mut page = Page::new(Vec::with_capacity(rows.len()), next);
        for mut row in rows {
            page.push_stored(&std::mem::take(&mut row.0), entry(row));
        }
        Ok(page)
    }

    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        let mut total = 0;
        loop {
            let removed = self.database.execute(&self.statements.purge, &[]).await?;
            total += removed;
            if removed < BATCH as u64 {
                return Ok(total);
            }
        }
    }
}

impl<D: Database> Reclaim for Table<D> {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    /// A closed pool never opens again; the task then only waits for the store to be dropped.
    fn pause(&self) -> Duration {
        Duration::from_secs(if self.database.is_closed() { 3600 } else { 5 })
    }

    async fn reclaim(&self) {
        if let Err(error) = self.purge().await
            && !self.database.is_closed()
        {
            error.warn("expired idempotency records could not be purged");
        }
    }
}
