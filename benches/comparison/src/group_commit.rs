//! The SQL stores against a plain INSERT and UPDATE for each request, through sqlx.

use axum::{Router, routing::post};
use bytes::Bytes;
use http::HeaderMap;
use sqlx::{
    SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tower_idempotency::{PostgresStore, SqliteStore};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, application, created, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::postgres::PostgresServer,
};

const ROUNDS: usize = 9;

/// A handler that writes a row and then updates it, with records of the sizes that the layer's have.
macro_rules! plain {
    ($pool:expr, $now:literal) => {{
        let pool = $pool;
        let handler = async move |headers: HeaderMap, _: Bytes| {
            let id = [b"\x1facct_1042\x1f", headers["idempotency-key"].as_bytes()].concat();
            let insert = concat!(
                "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record) \
                 VALUES ($1, 1, true, ",
                $now,
                ", NULL, $2)"
            );
            let update = concat!(
                "UPDATE idempotency_records SET version = 2, unsettled = false, written_at = ",
                $now,
                ", record = $2 WHERE id = $1"
            );
            for (sql, record) in [(insert, &[1_u8; 120][..]), (update, &[1; 230])] {
                let done = sqlx::query(sql).bind(&id).bind(record).execute(&pool).await.unwrap();
                assert_eq!(done.rows_affected(), 1);
            }
            created()
        };
        Router::new().route(PATH, post(handler))
    }};
}

pub(crate) async fn postgres() {
    let server = PostgresServer::start(&[]);
    let pool = PgPoolOptions::new().max_connections(16).connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool.clone());
    store.create_schema().await.unwrap();
    compare("PostgreSQL", plain!(pool, "now()"), application().layer(our_layer(store))).await;
}

pub(crate) async fn sqlite() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("records.db");
    let store = SqliteStore::open(&path).await.unwrap();
    let options = SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full);
    // Several connections would sleep on each other's lock, which is slower than taking turns.
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
    let pool: SqlitePool = pool.connect_with(options).await.unwrap();
    compare("SQLite", plain!(pool, "unixepoch()"), application().layer(our_layer(store))).await;
}

async fn compare(name: &str, plain: Router, ours: Router) {
    let (apps, body) = ([plain, ours].map(|app| app.with_state(())), payment_json(200));
    for (callers, keys) in [(64, 1_920), (1, 200)] {
        let mut times = <[Times; 2]>::default();
        for side in interleaved(ROUNDS, apps.len()) {
            let keys = fresh_keys(keys);
            times[side].push(drive(&apps[side], Kind::FirstRun, keys, &body, callers).await);
        }
        let work = format!("{name}, {callers} at once, throughput");
        report(&work, ("plain", &times[0]), ("ours", &times[1]));
    }
}
