//! PostgreSQL a network away, where round trips are the cost, against the same work in hand-written sqlx.

use std::time::Duration;

use axum::{BoxError, Router, extract::State, response::Response, routing::post};
use bytes::Bytes;
use http::HeaderMap;
use sqlx::{PgConnection, PgExecutor, PgPool, postgres::PgPoolOptions};
use tower_idempotency::{Attempt, PostgresStore, Transaction};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, application, created, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::{postgres::PostgresServer, slow_link::SlowLink},
};

const DELAY: Duration = Duration::from_millis(20);
const ROUNDS: usize = 5;
const POOL_SIZE: u32 = 16;

const TABLES: &str = "CREATE TABLE payments (id bigserial PRIMARY KEY, amount bigint NOT NULL);
    CREATE TABLE keys (id bytea PRIMARY KEY, record bytea NOT NULL)";

pub(crate) async fn compare() {
    let server = PostgresServer::start(&["max_connections=200"]);
    let link = SlowLink::to(&server.url(), DELAY).await;
    let pool = |is_tested| {
        let options = PgPoolOptions::new().max_connections(POOL_SIZE);
        options.test_before_acquire(is_tested).connect_lazy(&link.url()).unwrap()
    };
    let (tested, untested) = (pool(true), pool(false));
    let shared = PostgresStore::new(tested.clone());
    shared.create_schema().await.unwrap();
    sqlx::raw_sql(TABLES).execute(&tested).await.unwrap();
    let dedicated = shared.clone().transaction_pool(POOL_SIZE);

    let transactional = |store: &PostgresStore| {
        let handler = async |mut transaction: Transaction, _: Bytes| {
            pay(&mut *transaction).await.unwrap();
            created()
        };
        Router::new().route(PATH, post(handler)).layer(our_layer(store.clone()).transactional())
    };
    let orders = |store: &PostgresStore| {
        Router::new().route(PATH, post(order)).layer(our_layer(store.clone()).resumable())
    };
    let by_hand =
        |pool: &PgPool| Router::new().route(PATH, post(in_transaction)).with_state(pool.clone());

    // Each store is held against a pool that tests its connections only if the store's does.
    let plain = Router::new().route(PATH, post(two_statements)).with_state(untested.clone());
    let ours = application().layer(our_layer(shared.clone()));
    measure(&link, "plain", [("by hand", plain), ("ours", ours)]).await;
    let sides = [("by hand", by_hand(&tested)), ("ours", transactional(&shared))];
    measure(&link, "transactional, shared pool", sides).await;
    let sides = [("by hand", by_hand(&untested)), ("ours", transactional(&dedicated))];
    measure(&link, "transactional, own pool", sides).await;
    measure(&link, "order", [("shared pool", orders(&shared)), ("own pool", orders(&dedicated))])
        .await;
}

async fn measure(link: &SlowLink, work: &str, sides: [(&str, Router); 2]) {
    let body = payment_json(200);
    let run = async |app: &Router, keys, callers| {
        drive(app, Kind::FirstRun, fresh_keys(keys), &body, callers).await
    };
    for (name, app) in &sides {
        // Opens the connections and prepares their statements.
        run(app, 128, 64).await;
        // The pause leaves out a pool's test of a returned connection, which nobody waits for. An
        // order's count has it, because the order goes on after its transaction.
        let mut counts = Vec::new();
        for _ in 0..9 {
            tokio::time::sleep(2 * DELAY).await;
            let before = link.answers();
            run(app, 1, 1).await;
            counts.push(link.answers() - before);
        }
        counts.sort_unstable();
        println!("{work}, {name}: {} round trips", counts[counts.len() / 2]);
    }
    for (callers, keys) in [(64, 256), (1, 8)] {
        let mut times = <[Times; 2]>::default();
        for side in interleaved(ROUNDS, sides.len()) {
            times[side].push(run(&sides[side].1, keys, callers).await);
        }
        let work = format!("{work}, {callers} at once, throughput");
        report(&work, (sides[0].0, &times[0]), (sides[1].0, &times[1]));
    }
}

/// The sandbox's order, which has a step of each kind.
async fn order(attempt: Attempt, _: Bytes) -> Response {
    let (steps, call) = (attempt.steps(), async |_: &str| Ok::<_, BoxError>(()));
    steps.repeatable("reserve", call).await.unwrap();
    steps.once("charge", call).await.unwrap();
    steps.transaction("order", async |open: &mut PgConnection| pay(open).await).await.unwrap();
    steps.repeatable("receipt", call).await.unwrap();
    created()
}

async fn two_statements(State(pool): State<PgPool>, headers: HeaderMap, _: Bytes) -> Response {
    claim(&pool, &headers).await;
    settle(&pool, &headers).await;
    created()
}

async fn in_transaction(State(pool): State<PgPool>, headers: HeaderMap, _: Bytes) -> Response {
    let mut transaction = pool.begin().await.unwrap();
    claim(&mut *transaction, &headers).await;
    pay(&mut *transaction).await.unwrap();
    settle(&mut *transaction, &headers).await;
    transaction.commit().await.unwrap();
    created()
}

async fn claim(executor: impl PgExecutor<'_>, headers: &HeaderMap) {
    let claim = sqlx::query("INSERT INTO keys VALUES ($1, $2) ON CONFLICT DO NOTHING");
    let claim = claim.bind(headers["idempotency-key"].as_bytes()).bind(&[1_u8; 120][..]);
    assert_eq!(claim.execute(executor).await.unwrap().rows_affected(), 1);
}

async fn settle(executor: impl PgExecutor<'_>, headers: &HeaderMap) {
    let settle = sqlx::query("UPDATE keys SET record = $2 WHERE id = $1");
    let settle = settle.bind(headers["idempotency-key"].as_bytes()).bind(&[1_u8; 230][..]);
    assert_eq!(settle.execute(executor).await.unwrap().rows_affected(), 1);
}

async fn pay(executor: impl PgExecutor<'_>) -> Result<(), BoxError> {
    sqlx::query("INSERT INTO payments (amount) VALUES (4200)").execute(executor).await?;
    Ok(())
}
