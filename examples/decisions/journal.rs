//! The decisions, in SQLite.

use std::{path::Path, time::Duration};

use axum::BoxError;
use serde_json::value::RawValue;
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};

use crate::policy::Verbatim;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS decisions (
        sequence INTEGER PRIMARY KEY, id TEXT NOT NULL, tenant TEXT NOT NULL, key TEXT, json TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS decisions_by_key ON decisions (tenant, key);
    CREATE INDEX IF NOT EXISTS decisions_by_age ON decisions (tenant, sequence);";

#[derive(Clone)]
pub(crate) struct Journal(SqlitePool);

impl Journal {
    pub(crate) async fn open(path: &Path) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .busy_timeout(Duration::from_secs(60));
        let pool = SqlitePool::connect_with(options).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        Ok(Self(pool))
    }

    pub(crate) async fn append(
        &self,
        id: &str,
        tenant: &str,
        key: Option<&str>,
        decision: &RawValue,
    ) -> sqlx::Result<()> {
        // The lock is taken first, so a handler that is stopped while it waits leaves no insert queued.
        let mut transaction = self.0.begin_with("BEGIN IMMEDIATE").await?;
        let insert =
            sqlx::query("INSERT INTO decisions (id, tenant, key, json) VALUES (?, ?, ?, ?)");
        insert
            .bind(id)
            .bind(tenant)
            .bind(key)
            .bind(decision.get())
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await
    }

    /// The id and the decision under a key. It reads under the write lock, so it misses no commit
    /// that is on its way.
    pub(crate) async fn find(
        &self,
        tenant: &str,
        key: &str,
    ) -> Result<Option<(String, Verbatim)>, BoxError> {
        let mut transaction = self.0.begin_with("BEGIN IMMEDIATE").await?;
        let select = sqlx::query_as("SELECT id, json FROM decisions WHERE tenant = ? AND key = ?");
        let row = select.bind(tenant).bind(key).fetch_optional(&mut *transaction).await?;
        let Some((id, json)) = row else { return Ok(None) };
        Ok(Some((id, RawValue::from_string(json)?)))
    }

    pub(crate) async fn newest(&self, tenant: &str, limit: u32) -> Result<Vec<Verbatim>, BoxError> {
        let select = "SELECT json FROM decisions WHERE tenant = ? ORDER BY sequence DESC LIMIT ?";
        let rows = sqlx::query_scalar(select).bind(tenant).bind(limit).fetch_all(&self.0).await?;
        Ok(rows.into_iter().map(RawValue::from_string).collect::<Result<_, _>>()?)
    }
}
