//! PostgreSQL against a store without batches, and transactional mode against lease mode.

use axum::{Router, extract::State, response::Response, routing::post};
use bytes::Bytes;
use http::HeaderMap;
use sqlx::{PgExecutor, PgPool, Row, postgres::PgPoolOptions};
use tower_idempotency::{PostgresStore, Transaction};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, application, created, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::postgres::PostgresServer,
};

const ROUNDS: usize = 9;

pub(crate) async fn postgres() {
    let server = PostgresServer::start(&[]);
    let pool = PgPoolOptions::new().max_connections(16).connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool.clone());
    store.create_schema().await.unwrap();
    let payments = "CREATE TABLE payments (id bigserial PRIMARY KEY, amount bigint NOT NULL)";
    sqlx::raw_sql(payments).execute(&pool).await.unwrap();

    let on_pool = async |State(pool): State<PgPool>, _: Bytes| pay(&pool).await;
    let in_transaction =
        async |mut transaction: Transaction, _: Bytes| pay(&mut *transaction).await;
    let layer = our_layer(store);
    let apps = [
        Router::new().route(PATH, post(unbatched)).with_state(pool.clone()),
        application().layer(layer.clone()).with_state(()),
        Router::new().route(PATH, post(on_pool)).layer(layer.clone()).with_state(pool.clone()),
        Router::new().route(PATH, post(in_transaction)).layer(layer.transactional()).with_state(()),
    ];
    let body = payment_json(200);
    for (callers, keys) in [(16, 1_600), (1, 200)] {
        let mut times = <[Times; 4]>::default();
        for side in interleaved(ROUNDS, apps.len()) {
            let keys = fresh_keys(keys);
            times[side].push(drive(&apps[side], Kind::FirstRun, keys, &body, callers).await);
        }
        let work = format!("PostgreSQL, {callers} at once, throughput");
        report(&work, ("unbatched", &times[0]), ("ours", &times[1]));
        report(&work, ("lease mode", &times[2]), ("transactional", &times[3]));
    }
}

async fn pay(executor: impl PgExecutor<'_>) -> Response {
    sqlx::query("INSERT INTO payments (amount) VALUES (4200)").execute(executor).await.unwrap();
    created()
}

/// The first release's claim and settlement, with records of about the same sizes, and nothing else.
async fn unbatched(State(pool): State<PgPool>, headers: HeaderMap, _: Bytes) -> Response {
    let id = [b"\x1facct_1042\x1f", headers["idempotency-key"].as_bytes()].concat();
    let (claim, settled) = (fastrand::i64(..), fastrand::i64(..));
    let write = |sql, version: i64, record: &'static [u8]| {
        sqlx::query(sql)
            .bind(&id)
            .bind(version)
            .bind(version == claim)
            .bind(None::<i64>)
            .bind(record)
    };
    let row = write(CLAIM, claim, &[1; 120]).bind(claim).fetch_one(&pool).await.unwrap();
    assert!(row.get::<Option<i64>, _>("applied").is_some());
    let done = write(SETTLE, settled, &[1; 230]).bind(claim).execute(&pool).await.unwrap();
    assert_eq!(done.rows_affected(), 1);
    created()
}

const CLAIM: &str = "
    WITH found AS (
        SELECT id, version, unsettled, date_part('epoch', written_at), date_part('epoch', expires_at),
               date_part('epoch', statement_timestamp()), record
        FROM idempotency_records AS r
        WHERE id = $1 AND (r.expires_at IS NULL OR r.expires_at > statement_timestamp())),
    lock AS (SELECT pg_try_advisory_xact_lock_shared($6) AS free WHERE NOT EXISTS (SELECT FROM found)),
    put AS (
        INSERT INTO idempotency_records AS r (id, version, unsettled, written_at, expires_at, record)
        SELECT $1, $2, $3, statement_timestamp(), statement_timestamp() + $4 * interval '1 ms', $5
        WHERE (SELECT free FROM lock)
        ON CONFLICT (id) DO UPDATE SET version = $2, unsettled = $3, written_at = statement_timestamp(),
            expires_at = statement_timestamp() + $4 * interval '1 ms', record = $5
        WHERE NOT (r.expires_at IS NULL OR r.expires_at > statement_timestamp())
        RETURNING txid_current() AS id)
    SELECT found.*, (SELECT free FROM lock) AS free, (SELECT id FROM put) AS applied
    FROM (SELECT) AS one LEFT JOIN found ON true";

const SETTLE: &str = "
    UPDATE idempotency_records AS r SET version = $2, unsettled = $3, written_at = statement_timestamp(),
        expires_at = statement_timestamp() + $4 * interval '1 ms', record = $5
    WHERE id = $1 AND version = $6 AND (r.expires_at IS NULL OR r.expires_at > statement_timestamp())";
