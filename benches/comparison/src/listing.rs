//! Listing the unknown records, as settled ones pile up around them.

use std::{ops::Range, time::Instant};

use axum::{Router, routing::post};
use bytes::Bytes;
use http::StatusCode;
use sqlx::{PgPool, SqlitePool};
use tokio::task::JoinSet;
use tower::ServiceExt;
use tower_idempotency::{
    MemoryStore, PostgresStore, SqliteStore, Store,
    operator::{Filter, Operator, State},
    store::{RecordId, Version, Write},
};

use crate::{
    load::{Kind, PATH, fresh_keys, our_layer, request},
    rounds::{Times, report},
    servers::{
        postgres::PostgresServer,
        redis::{RedisServer, redis_store_at},
    },
};

const UNKNOWN: u64 = 100;
const SETTLED: u64 = 1_000_000;

pub(crate) async fn compare() {
    let memory = MemoryStore::new();
    let backlog = Backlog::in_store(memory.clone()).await;
    fill(memory).await;
    backlog.report("memory, listing").await;

    let server = RedisServer::start(&["--appendonly", "no"]);
    let redis = redis_store_at(&server.url()).await;
    let backlog = Backlog::in_store(redis.clone()).await;
    fill(redis).await;
    backlog.report("Redis, listing").await;
    drop((backlog, server));

    // A million commits would take minutes, so the SQL stores are filled by one statement.
    let server = PostgresServer::start(&[]);
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let postgres = PostgresStore::new(pool.clone());
    postgres.create_schema().await.unwrap();
    let backlog = Backlog::in_store(postgres).await;
    sqlx::query(POSTGRES_ROWS).bind(SETTLED as i64).execute(&pool).await.unwrap();
    // A connection keeps the small table's plan until autovacuum analyzes the large one.
    backlog.report("PostgreSQL, listing, stale plan").await;
    sqlx::raw_sql("ANALYZE").execute(&pool).await.unwrap();
    backlog.report("PostgreSQL, listing, analyzed").await;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("records.db");
    let backlog = Backlog::in_store(SqliteStore::open(&path).await.unwrap()).await;
    let pool = SqlitePool::connect(path.to_str().unwrap()).await.unwrap();
    sqlx::query(SQLITE_ROWS).bind(SETTLED as i64).execute(&pool).await.unwrap();
    backlog.report("SQLite, listing").await;
}

/// Unknown records, and how long they took to list in an otherwise empty store.
struct Backlog {
    operator: Operator,
    alone: Times,
}

impl Backlog {
    async fn in_store(store: impl Store) -> Self {
        let layer = our_layer(store);
        let operator = layer.engine().operator();
        let app = Router::new().route(PATH, post(async || StatusCode::BAD_GATEWAY)).layer(layer);
        for number in fresh_keys(UNKNOWN) {
            app.clone().oneshot(request(Kind::FirstRun, number, &Bytes::new())).await.unwrap();
        }
        Self { alone: list(&operator).await, operator }
    }

    async fn report(&self, work: &str) {
        report(work, ("among a million", &list(&self.operator).await), ("alone", &self.alone));
    }
}

async fn list(operator: &Operator) -> Times {
    let mut times = Times::default();
    for _ in 0..21 {
        let started = Instant::now();
        let page = operator.records(Filter::new().state(State::Unconfirmed)).await.unwrap();
        times.push(started.elapsed().as_nanos() as f64);
        assert_eq!(page.records().len() as u64, UNKNOWN);
    }
    times
}

async fn fill(store: impl Store + Clone) {
    let insert = |numbers: Range<u64>| {
        let store = store.clone();
        async move {
            let write = Write::settled(vec![0; 230].into(), Version::from_bits(1), None);
            for number in numbers {
                let id = RecordId::new("", "acct_1042", &number.to_string()).unwrap();
                _ = store.insert(&id, &write).await.unwrap();
            }
        }
    };
    let share = SETTLED / 64;
    JoinSet::from_iter((0..64).map(|task| insert(task * share..(task + 1) * share)))
        .join_all()
        .await;
}

const POSTGRES_ROWS: &str = r"
    INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
    SELECT (E'\x1facct_1042\x1f' || n)::bytea, 1, false, now(), NULL, repeat('x', 230)::bytea
    FROM generate_series(1, $1) AS n";

const SQLITE_ROWS: &str = "
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < $1)
    INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
    SELECT CAST(char(31) || 'acct_1042' || char(31) || n AS BLOB), 1, 0, 0, NULL, zeroblob(230)
    FROM numbers";
