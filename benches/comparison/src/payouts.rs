//! What many items and a large request cost each durable store, in time and in bytes of its log.

use std::{convert::Infallible, path::PathBuf};

use axum::{Router, response::Response, routing::post};
use bytes::Bytes;
use sqlx::{PgPool, SqlitePool};
use tower_idempotency::{KeepRequests, PostgresStore, SqliteStore, Steps, Store};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, created, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::{
        postgres::PostgresServer,
        redis::{RedisServer, redis_call, redis_store_at},
    },
};

const ROUNDS: usize = 5;
const AT_ONCE: usize = 32;

pub(crate) async fn compare() {
    // Whole pages are logged once after each checkpoint, whatever the work is.
    let server = PostgresServer::start(&["full_page_writes=off"]);
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool.clone());
    store.create_schema().await.unwrap();
    measure("PostgreSQL", store, Log::Postgres(pool)).await;

    let server = RedisServer::start(&["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0"]);
    measure("Redis", redis_store_at(&server.url()).await, Log::Redis(server.url())).await;

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("records.db");
    let store = SqliteStore::open(&path).await.unwrap();
    // An open reading keeps the log from starting over, so its length is all that was logged.
    let pool = SqlitePool::connect(&format!("sqlite://{}", path.display())).await.unwrap();
    let mut reading = pool.begin().await.unwrap();
    sqlx::query("SELECT count(*) FROM idempotency_records").execute(&mut *reading).await.unwrap();
    measure("SQLite", store, Log::File(format!("{}-wal", path.display()).into())).await;
}

enum Log {
    Postgres(PgPool),
    Redis(String),
    File(PathBuf),
}

impl Log {
    async fn length(&self) -> i64 {
        match self {
            Self::Postgres(pool) => {
                let position = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint";
                sqlx::query_scalar(position).fetch_one(pool).await.unwrap()
            }
            Self::Redis(url) => {
                let info: String = redis_call(url, &["INFO", "persistence"]).await;
                let size = info.lines().find_map(|line| line.strip_prefix("aof_current_size:"));
                size.unwrap().parse().unwrap()
            }
            Self::File(path) => path.metadata().unwrap().len() as i64,
        }
    }

    /// Gives the nanoseconds that one new request takes, and the bytes that it adds to this log.
    async fn cost(&self, app: &Router, body: &Bytes) -> (f64, i64) {
        let before = self.length().await;
        let time = drive(app, Kind::FirstRun, fresh_keys(1), body, 1).await;
        (time, self.length().await - before)
    }
}

async fn measure(name: &str, store: impl Store, log: Log) {
    let layer = our_layer(store).resumable().takes_steps(&format!("POST {PATH}"));
    let layer = layer.keep_requests(KeepRequests::new());
    let paying = |items: u32, at_once: usize| {
        let handler = async move |steps: Steps, _: Bytes| pay(steps, items, at_once).await;
        Router::new().route(PATH, post(handler)).layer(layer.clone()).with_state(())
    };

    let (apps, small) = ([paying(10_000, AT_ONCE), paying(1_000, AT_ONCE)], payment_json(200));
    let (mut times, mut bytes) = (<[Times; 2]>::default(), [0; 2]);
    for side in interleaved(ROUNDS, apps.len()) {
        let (time, logged) = log.cost(&apps[side], &small).await;
        times[side].push(time);
        bytes[side] += logged / ROUNDS as i64;
    }
    report(&format!("{name}, items"), ("10,000", &times[0]), ("1,000", &times[1]));
    let ratio = bytes[0] as f64 / bytes[1] as f64;
    println!("{name}, items, log: {} B / {} B = {ratio:.2}", bytes[0], bytes[1]);

    // Random, so that the store cannot compress it.
    let text: String = (0..60_000).map(|_| fastrand::alphanumeric()).collect();
    let (app, large) = (paying(20, 1), Bytes::from(format!("{text:?}")));
    let mut more = 0;
    for _ in 0..ROUNDS {
        more += log.cost(&app, &large).await.1 - log.cost(&app, &small).await.1;
    }
    let times = more as f64 / (ROUNDS * large.len()) as f64;
    println!("{name}, a kept request of 60 kB in 20 steps: logged {times:.2} times");

    let (app, body) = (paying(0, 1), payment_json(1 << 20));
    let respelled = Bytes::from([&body[..], b" "].concat());
    let (keys, mut times) = (fresh_keys(10), <[Times; 2]>::default());
    drive(&app, Kind::FirstRun, keys.clone(), &body, 1).await;
    for side in interleaved(2 * ROUNDS, 2) {
        let body = [&body, &respelled][side];
        times[side].push(drive(&app, Kind::Retry, keys.clone(), body, 1).await);
    }
    report(&format!("{name}, retry of 1 MiB"), ("identical", &times[0]), ("respelled", &times[1]));
}

async fn pay(steps: Steps, items: u32, at_once: usize) -> Response {
    let pay = async |steps: Steps, (seller, ()): (u32, ())| {
        steps.once("transfer", async |_| Ok::<_, Infallible>(format!("tr_{seller:024}"))).await
    };
    let Ok(paid) = steps.each("pay", (0..items).map(|seller| (seller, ())), at_once, pay).await;
    assert_eq!(paid.len(), items as usize);
    created()
}
