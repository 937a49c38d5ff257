//! The store's SQL, each statement with what it binds and gives.

use sqlx::{FromRow, SqliteConnection};

use crate::store::{
    Entry, RecordId, StoreError, Version, Write,
    sql::{self, MAX_ROWS, Range, signed},
};

pub(super) const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BLOB PRIMARY KEY,
    version    INTEGER NOT NULL,
    unsettled  INTEGER NOT NULL,
    written_at INTEGER NOT NULL,
    expires_at INTEGER,
    record     BLOB NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS idempotency_records_unsettled ON idempotency_records (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS idempotency_records_expiry ON idempotency_records (expires_at) WHERE expires_at IS NOT NULL;
";

/// Joins literals and the words `NOW`, `LIVE`, `SELECT` and `SET` into a statement.
macro_rules! sql {
    (NOW) => { "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)" };
    (LIVE) => { sql!("(expires_at IS NULL OR expires_at > " NOW ")") };
    (SELECT) => {
        sql!("SELECT r.id, version, unsettled, written_at, expires_at, " NOW " AS now, record ")
    };
    (SET) => {
        sql!("SET version = $2, unsettled = $3, written_at = " NOW ", expires_at = " NOW " + $4, \
              record = $5")
    };
    ($text:literal) => { $text };
    ($($part:tt)+) => { concat!($(sql!($part)),+) };
}

type Columns = (Vec<u8>, i64, bool, i64, Option<i64>, i64, Vec<u8>);

/// An id, and its entry unless that cannot be read.
pub(super) type Row = (Vec<u8>, Result<Entry, StoreError>);

fn entry(row: &sqlx::sqlite::SqliteRow) -> Result<Entry, StoreError> {
    let (_, version, unsettled, written_at, expires_at, now, record) =
        Columns::from_row(row).map_err(StoreError::unavailable)?;
    let time = |millis: i64| sql::time(millis.saturating_mul(1000));
    let version = Version::from_bits(version.cast_unsigned());
    Ok(Entry::new(record.into(), version, time(written_at)?, time(now)?)
        .with_unsettled(unsettled)
        .with_expiry(expires_at.map(time).transpose()?))
}

/// What is under each id, in order.
pub(super) async fn read(
    connection: &mut SqliteConnection,
    ids: &[&RecordId],
) -> sqlx::Result<Vec<Result<Option<Entry>, StoreError>>> {
    const READ: &str = sql!(SELECT ", wanted.key FROM json_each($1) AS wanted \
        CROSS JOIN idempotency_records AS r ON r.id = unhex(wanted.value) WHERE " LIVE);
    let wanted: serde_json::Value = ids.iter().map(|id| hex::encode(id.as_str())).collect();
    let mut found: Vec<_> = ids.iter().map(|_| Ok(None)).collect();
    for row in sqlx::query(READ).bind(wanted.to_string()).fetch_all(connection).await? {
        found[sqlx::Row::try_get::<u32, _>(&row, "key")? as usize] = entry(&row).map(Some);
    }
    Ok(found)
}

pub(super) async fn list(
    connection: &mut SqliteConnection,
    range: &Range,
) -> sqlx::Result<Vec<Row>> {
    const ALL: &str = sql!(SELECT "FROM idempotency_records AS r \
        WHERE id > $1 AND id < $2 AND " LIVE " ORDER BY id LIMIT $3");
    const UNSETTLED: &str = sql!(SELECT "FROM idempotency_records AS r \
        WHERE id > $1 AND id < $2 AND unsettled AND " LIVE " ORDER BY id LIMIT $3");
    let list = sqlx::query(if range.unsettled_only { UNSETTLED } else { ALL });
    let list = list.bind(&range.after).bind(&range.before).bind(range.limit as i64);
    let rows = list.fetch_all(connection).await?;
    rows.iter().map(|row| Ok((sqlx::Row::try_get(row, 0)?, entry(row)))).collect()
}

/// Writes over the `expected` version, or where there is no live row, and tells whether it did.
pub(super) async fn put(
    connection: &mut SqliteConnection,
    id: &RecordId,
    expected: Option<Version>,
    write: &Write,
) -> sqlx::Result<bool> {
    const INSERT: &str = sql!(
        "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record) \
         VALUES ($1, $2, $3, " NOW ", " NOW " + $4, $5) \
         ON CONFLICT (id) DO UPDATE " SET " WHERE NOT " LIVE);
    const REPLACE: &str =
        sql!("UPDATE idempotency_records " SET " WHERE id = $1 AND version = $6 AND " LIVE);
    let put = sqlx::query(if expected.is_some() { REPLACE } else { INSERT })
        .bind(id.as_str().as_bytes())
        .bind(signed(write.version()))
        .bind(write.is_unsettled())
        .bind(write.millis_to_live())
        .bind(&write.bytes()[..])
        .bind(expected.map(signed));
    Ok(put.execute(connection).await?.rows_affected() == 1)
}

/// The same as [`put`] for writes to different ids, in one statement. Gives the ids that were written.
///
/// sqlx hands each statement to a thread and back, which takes longer than SQLite needs for a row.
pub(super) async fn put_all(
    connection: &mut SqliteConnection,
    puts: &[(&RecordId, Option<Version>, &Write)],
) -> sqlx::Result<Vec<Vec<u8>>> {
    const PUT_ALL: &str = sql!(
        "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record) \
         SELECT unhex(value ->> 0), value ->> 1, value ->> 2, " NOW ", " NOW " + (value ->> 3), \
                unhex(value ->> 4) \
         FROM json_each($1) \
         WHERE value ->> 5 IS \
               (SELECT version FROM idempotency_records AS r WHERE r.id = unhex(value ->> 0) AND " LIVE ") \
         ON CONFLICT (id) DO UPDATE SET version = excluded.version, unsettled = excluded.unsettled, \
            written_at = excluded.written_at, expires_at = excluded.expires_at, record = excluded.record \
         RETURNING id");
    let rows = puts.iter().map(|(id, expected, write)| {
        let (id, record) = (hex::encode(id.as_str()), hex::encode(write.bytes()));
        let (version, expected) = (signed(write.version()), expected.map(signed));
        (id, version, write.is_unsettled(), write.millis_to_live(), record, expected)
    });
    let rows = serde_json::to_string(&rows.collect::<Vec<_>>()).expect("they are text and numbers");
    sqlx::query_scalar(PUT_ALL).bind(rows).fetch_all(connection).await
}

pub(super) async fn remove(
    connection: &mut SqliteConnection,
    id: &RecordId,
    expected: Version,
) -> sqlx::Result<bool> {
    const REMOVE: &str =
        sql!("DELETE FROM idempotency_records WHERE id = $1 AND version = $2 AND " LIVE);
    let remove = sqlx::query(REMOVE).bind(id.as_str().as_bytes()).bind(signed(expected));
    Ok(remove.execute(connection).await?.rows_affected() == 1)
}

pub(super) async fn purge(connection: &mut SqliteConnection) -> sqlx::Result<u64> {
    const PURGE: &str = sql!("DELETE FROM idempotency_records WHERE rowid IN \
        (SELECT rowid FROM idempotency_records WHERE expires_at <= " NOW " ORDER BY expires_at LIMIT $1)");
    Ok(sqlx::query(PURGE).bind(MAX_ROWS as i64).execute(connection).await?.rows_affected())
}
