//! The store's SQL, each statement with what it binds and gives.

use sqlx::{AssertSqlSafe, FromRow, SqliteConnection};

use crate::store::{
    Entry, Group, RecordId, StoreError, Version, Write,
    sql::{self, MAX_ROWS, Range, signed},
};

pub(super) const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BLOB PRIMARY KEY,
    version    INTEGER NOT NULL,
    unsettled  INTEGER NOT NULL,
    written_at INTEGER NOT NULL,
    expires_at INTEGER,
    record     BLOB NOT NULL,
    group_number INTEGER NOT NULL DEFAULT 0,
    due_at       INTEGER,
    due_version  INTEGER
) STRICT;
CREATE INDEX IF NOT EXISTS idempotency_records_unsettled ON idempotency_records (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS idempotency_records_expiry ON idempotency_records (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS idempotency_records_due ON idempotency_records (substr(id, 1, instr(id, x'1f')), iif(due_version = version, due_at, written_at), id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS idempotency_records_group ON idempotency_records (group_number, id) WHERE unsettled;
";

/// The columns that an earlier table lacks, and their types.
const SCHEDULE_COLUMNS: [(&str, &str); 3] = [
    ("group_number", "INTEGER NOT NULL DEFAULT 0"),
    ("due_at", "INTEGER"),
    ("due_version", "INTEGER"),
];

/// Joins literals and the words below into a statement.
macro_rules! sql {
    // A writer that knows no due times changes the version alone, and so makes the row due.
    (DUE) => { "iif(due_version = version, due_at, written_at)" };
    (NOW) => { "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)" };
    (LIVE) => { sql!("(expires_at IS NULL OR expires_at > " NOW ")") };
    (SELECT) => {
        sql!("SELECT r.id, version, unsettled, written_at, expires_at, " NOW " AS now, record ")
    };
    (SELECT_DUE) => {
        sql!("SELECT " DUE ", id FROM idempotency_records INDEXED BY idempotency_records_due \
              WHERE unsettled AND substr(id, 1, instr(id, x'1f')) = substr($2, 1, instr($2, x'1f')) \
              AND substr(id, 1, length($2)) = $2")
    };
    (COLUMNS) => {
        "version, unsettled, written_at, expires_at, record, group_number, due_at, due_version"
    };
    // Their values, from a version, a group that is null if settled, a life and a record.
    (($version:literal, $group:literal, $life:literal, $record:literal)) => {
        sql!($version ", " $group " IS NOT NULL, " NOW ", iif(" $group " IS NULL, " NOW " + " $life ", NULL), "
             $record ", coalesce(" $group ", 0), iif(" $group " IS NULL, NULL, " NOW " + " $life "), \
             iif(" $group " IS NULL, NULL, " $version ")")
    };
    (OVERWRITE) => {
        sql!(" ON CONFLICT (id) DO UPDATE SET (" COLUMNS ") = (excluded.version, excluded.unsettled, \
              excluded.written_at, excluded.expires_at, excluded.record, excluded.group_number, \
              excluded.due_at, excluded.due_version)")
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

/// Gives an earlier table the columns and indexes for due times, and tells whether there is a table.
///
/// Each statement reads the table once and commits by itself, so other writers get turns in between.
pub(super) async fn upgrade(connection: &mut SqliteConnection) -> sqlx::Result<bool> {
    if !has_column(connection, "id").await? {
        return Ok(false);
    }
    for (name, kind) in SCHEDULE_COLUMNS {
        if !has_column(connection, name).await? {
            let add = format!("ALTER TABLE idempotency_records ADD COLUMN {name} {kind}");
            let added = sqlx::raw_sql(AssertSqlSafe(add)).execute(&mut *connection).await;
            // Another process may have been first.
            if added.is_err() && !has_column(connection, name).await? {
                added?;
            }
        }
    }
    sqlx::raw_sql(SCHEMA).execute(connection).await.map(|_| true)
}

async fn has_column(connection: &mut SqliteConnection, name: &str) -> sqlx::Result<bool> {
    const HAS: &str =
        "SELECT count(*) FROM pragma_table_info('idempotency_records') WHERE name = $1";
    sqlx::query_scalar(HAS).bind(name).fetch_one(connection).await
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
    const GROUP: &str = sql!(SELECT "FROM idempotency_records AS r INDEXED BY idempotency_records_group \
        WHERE group_number = $4 AND id > $1 AND id < $2 AND unsettled ORDER BY id LIMIT $3");
    let list = sqlx::query(match range.group {
        Some(_) => GROUP,
        None if range.unsettled_only => UNSETTLED,
        None => ALL,
    });
    let list = list.bind(&range.after).bind(&range.before).bind(range.limit);
    let list = list.bind(range.group.map(Group::number));
    let rows = list.fetch_all(connection).await?;
    rows.iter().map(|row| Ok((sqlx::Row::try_get(row, 0)?, entry(row)))).collect()
}

pub(super) async fn count(connection: &mut SqliteConnection, range: &Range) -> sqlx::Result<u64> {
    const UNSETTLED: &str = "SELECT count(*) FROM (SELECT 1 FROM idempotency_records \
        INDEXED BY idempotency_records_unsettled WHERE id > $1 AND id < $2 AND unsettled LIMIT $3)";
    const GROUP: &str = "SELECT count(*) FROM (SELECT 1 FROM idempotency_records \
        INDEXED BY idempotency_records_group \
        WHERE group_number = $4 AND id > $1 AND id < $2 AND unsettled LIMIT $3)";
    let count = sqlx::query_scalar(if range.group.is_some() { GROUP } else { UNSETTLED });
    let count = count.bind(&range.after).bind(&range.before).bind(range.limit);
    count.bind(range.group.map(Group::number)).fetch_one(connection).await
}

/// Gives the cursor of each row that is due.
///
/// SQLite seeks by no row value that has an expression in it, so the rest of the last page's millisecond
/// is a search of its own. Nor does it by a value with a cast's affinity, which the `+` removes.
pub(super) async fn due(
    connection: &mut SqliteConnection,
    range: &Range,
) -> sqlx::Result<Vec<Vec<u8>>> {
    const PAGE: &str = sql!(
        "SELECT * FROM (" SELECT_DUE " AND " DUE " = $4 AND id > $1 ORDER BY id LIMIT $3) UNION ALL \
         SELECT * FROM (" SELECT_DUE " AND " DUE " > $4 AND " DUE " <= +" NOW " ORDER BY " DUE ", id LIMIT $3) \
         ORDER BY 1, 2 LIMIT $3");
    let page = sqlx::query_as(PAGE).bind(&range.after).bind(&range.prefix).bind(range.limit);
    let rows: Vec<(i64, Vec<u8>)> = page.bind(range.due_from).fetch_all(connection).await?;
    Ok(rows.iter().map(|(time, id)| [&time.to_be_bytes(), &id[..]].concat()).collect())
}

/// Writes over the `expected` version, or where there is no live row, and tells whether it did.
pub(super) async fn put(
    connection: &mut SqliteConnection,
    id: &RecordId,
    expected: Option<Version>,
    write: &Write,
) -> sqlx::Result<bool> {
    const INSERT: &str = sql!("INSERT INTO idempotency_records (id, " COLUMNS ") \
        VALUES ($1, " ("$2", "$3", "$4", "$5") ")" OVERWRITE " WHERE NOT " LIVE);
    const REPLACE: &str = sql!("UPDATE idempotency_records SET (" COLUMNS ") \
        = (" ("$2", "$3", "$4", "$5") ") WHERE id = $1 AND version = $6 AND " LIVE);
    let put = sqlx::query(if expected.is_some() { REPLACE } else { INSERT })
        .bind(id.as_str().as_bytes())
        .bind(signed(write.version()))
        .bind(write.group().map(Group::number))
        .bind(sql::life(write))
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
        "INSERT INTO idempotency_records (id, " COLUMNS ") SELECT unhex(value ->> 0), "
         ("value ->> 1", "(value ->> 2)", "(value ->> 3)", "unhex(value ->> 4)")
        " FROM json_each($1) WHERE value ->> 5 IS \
          (SELECT version FROM idempotency_records AS r WHERE r.id = unhex(value ->> 0) AND " LIVE ")"
         OVERWRITE " RETURNING id");
    let rows = puts.iter().map(|(id, expected, write)| {
        let (id, record) = (hex::encode(id.as_str()), hex::encode(write.bytes()));
        let (version, expected) = (signed(write.version()), expected.map(signed));
        (id, version, write.group().map(Group::number), sql::life(write), record, expected)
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
