//! Stores as versions 0.1.0 and 0.1.1 laid them out, written without any of today's code.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::Deserialize;
use sha2::{Digest, Sha256};
use sqlx::{ConnectOptions, Connection, PgConnection, sqlite::SqliteConnectOptions};
use tower_idempotency::SqliteStore;

use crate::{servers::*, support::AnyStore};

const POSTGRES_SCHEMA: &str = include_str!("../data/postgres-0.1.sql");

const SQLITE_SCHEMA: &str =
    concat!("PRAGMA journal_mode = WAL;", include_str!("../data/sqlite-0.1.sql"));

/// How long ago each entry was written, which is longer than any lease among them.
const AGE: Duration = Duration::from_hours(1);

/// What a release left in its store under one key of the tenant `acme`.
#[derive(Deserialize)]
pub(super) struct Entry {
    version: u64,
    pub(super) unsettled: bool,
    lives_ms: Option<i64>,
    record: String,
    /// The key that its step `charge` had.
    pub(super) charge_key: Option<String>,
}

pub(super) type Entries = BTreeMap<String, Entry>;

/// The golden entries whose keys start with one of `prefixes`.
pub(super) fn golden(prefixes: &[&str]) -> Entries {
    let mut entries: Entries =
        serde_json::from_str(include_str!("../data/entries-0.1.json")).unwrap();
    entries.retain(|key, _| prefixes.iter().any(|prefix| key.starts_with(prefix)));
    entries
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Postgres,
    Redis,
    Sqlite,
}

impl Layout {
    /// Writes the entries into a new database, and opens that as an upgraded application would.
    pub(super) async fn upgrade(self, entries: &Entries) -> AnyStore {
        let written_at = SystemTime::UNIX_EPOCH.elapsed().unwrap() - AGE;
        let rows = entries.iter().map(|(key, entry)| Row::new(key, entry, written_at));
        match self {
            Self::Postgres => postgres(rows).await,
            Self::Redis => redis(rows).await,
            Self::Sqlite => sqlite(rows).await,
        }
    }
}

/// Its times are milliseconds since the Unix epoch.
struct Row {
    id: Vec<u8>,
    version: i64,
    unsettled: bool,
    written_at: i64,
    expires_at: Option<i64>,
    record: Vec<u8>,
}

impl Row {
    fn new(key: &str, entry: &Entry, written_at: Duration) -> Self {
        let written_at = written_at.as_millis().try_into().unwrap();
        Self {
            id: format!("\x1facme\x1f{key}").into(),
            version: entry.version.cast_signed(),
            unsettled: entry.unsettled,
            written_at,
            expires_at: entry.lives_ms.map(|life| written_at + life),
            record: hex::decode(&entry.record).unwrap(),
        }
    }
}

async fn postgres(rows: impl Iterator<Item = Row>) -> AnyStore {
    const INSERT: &str = "INSERT INTO idempotency_records \
        VALUES ($1, $2, $3, to_timestamp($4 / 1000.0), to_timestamp($5 / 1000.0), $6)";
    let url = postgres_url().await;
    let mut database = PgConnection::connect(&url).await.unwrap();
    sqlx::raw_sql(POSTGRES_SCHEMA).execute(&mut database).await.unwrap();
    for row in rows {
        let insert = sqlx::query(INSERT).bind(row.id).bind(row.version).bind(row.unsettled);
        let insert = insert.bind(row.written_at).bind(row.expires_at).bind(row.record);
        insert.execute(&mut database).await.unwrap();
    }
    Arc::new(postgres_store_at(&url).await)
}

async fn sqlite(rows: impl Iterator<Item = Row>) -> AnyStore {
    const INSERT: &str = "INSERT INTO idempotency_records VALUES ($1, $2, $3, $4, $5, $6)";
    let path = sqlite_path();
    let options = SqliteConnectOptions::new().filename(&path).create_if_missing(true);
    let mut database = options.connect().await.unwrap();
    sqlx::raw_sql(SQLITE_SCHEMA).execute(&mut database).await.unwrap();
    for row in rows {
        let insert = sqlx::query(INSERT).bind(row.id).bind(row.version).bind(row.unsettled);
        let insert = insert.bind(row.written_at).bind(row.expires_at).bind(row.record);
        insert.execute(&mut database).await.unwrap();
    }
    database.close().await.unwrap();
    Arc::new(SqliteStore::open(path).await.unwrap())
}

async fn redis(rows: impl Iterator<Item = Row>) -> AnyStore {
    let url = redis_url().await;
    let mut commands = redis::pipe();
    for row in rows {
        let bucket = format!("idempotency:{{{:02x}}}", Sha256::digest(&row.id)[0]);
        let key = [format!("{bucket}:r:").as_bytes(), &row.id].concat();
        let value = [
            &b"idm1"[..],
            &row.version.to_be_bytes(),
            &[row.unsettled.into()],
            &(row.written_at * 1000).to_be_bytes(),
            &row.expires_at.unwrap_or(0).to_be_bytes(),
            &row.record,
        ];
        let index = if row.unsettled { "unsettled" } else { "settled" };
        commands.set(&key, value.concat()).zadd(format!("{bucket}:{index}"), &row.id, 0);
        if let Some(expiry) = row.expires_at {
            commands.pexpire_at(&key, expiry).zadd(format!("{bucket}:expiring"), &row.id, expiry);
        }
    }
    commands.exec_async(&mut redis_connection(&url).await).await.unwrap();
    Arc::new(redis_store_at(&url).await)
}
