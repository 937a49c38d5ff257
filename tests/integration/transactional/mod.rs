//! A record that commits in its handler's own PostgreSQL transaction.

mod commits;
mod escapes;
mod jobs;
mod races;
mod rollbacks;
mod savepoints;
mod sessions;
mod steps;

use axum::{extract::Request, response::IntoResponse};
use sqlx::{PgPool, postgres::PgPoolOptions};
use tower_idempotency::{Attempt, IdempotencyLayer, PostgresStore};

use crate::{
    servers::postgres_url,
    support::{App, Gate, PATIENCE, created, layer},
};

type Layer = IdempotencyLayer<PostgresStore>;

const LEVELS: [&str; 3] = ["read committed", "repeatable read", "serializable"];

/// A table of orders beside the records. It has no constraint that would stop a doubled order.
struct Shop {
    store: PostgresStore,
    /// Looks from outside the store's pool.
    observer: PgPool,
}

impl Shop {
    async fn open() -> Self {
        Self::at_level(LEVELS[0], 8).await
    }

    async fn at_level(level: &str, connections: u32) -> Self {
        let url = postgres_url().await;
        Self::at(&format!("{url}&options[default_transaction_isolation]={level}"), connections)
            .await
    }

    async fn at(url: &str, connections: u32) -> Self {
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(PATIENCE);
        let store = PostgresStore::new(pool.connect(url).await.unwrap());
        store.create_schema().await.unwrap();
        let shop = Self { store, observer: PgPool::connect(url).await.unwrap() };
        shop.run("CREATE TABLE orders (key text)").await;
        shop
    }

    fn leased(&self) -> Layer {
        layer(self.store.clone()).store_timeout(PATIENCE)
    }

    fn layer(&self) -> Layer {
        self.leased().transactional()
    }

    async fn run(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&self.observer).await.unwrap();
    }

    /// How many orders and how many records are committed.
    async fn rows(&self) -> (i64, i64) {
        let sql =
            "SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM idempotency_records)";
        sqlx::query_as(sql).fetch_one(&self.observer).await.unwrap()
    }
}

async fn execute(attempt: &Attempt, sql: &'static str) -> sqlx::Result<()> {
    sqlx::query(sql).execute(&mut *attempt.transaction().unwrap()).await.map(drop)
}

async fn order(attempt: &Attempt) {
    let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(attempt.key());
    insert.execute(&mut *attempt.transaction().unwrap()).await.unwrap();
}

/// Each run writes an order, and then goes on with `rest`.
fn ordering<F, Fut>(layer: &Layer, rest: F) -> App
where
    F: Fn(usize, Attempt) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    App::with(layer, move |run, request: Request| {
        let (attempt, rest) =
            (request.extensions().get::<Attempt>().unwrap().clone(), rest.clone());
        async move {
            order(&attempt).await;
            rest(run, attempt).await
        }
    })
}

/// Each run writes an order. The first goes on with `rest`, and later ones succeed.
fn at_first<F, Fut>(layer: &Layer, rest: F) -> App
where
    F: Fn(Attempt) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    ordering(layer, move |run, attempt| {
        let first = (run == 1).then(|| rest(attempt));
        async move {
            let Some(first) = first else { return created(run) };
            first.await.into_response()
        }
    })
}

/// Each run writes an order, waits at the gate and succeeds.
fn gated(layer: &Layer) -> (App, Gate) {
    let gate = Gate::new();
    let held = gate.clone();
    let app = ordering(layer, move |run, _| {
        let passed = held.pass();
        async move {
            passed.await;
            created(run)
        }
    });
    (app, gate)
}
