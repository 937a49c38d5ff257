//! The `production` and `transactional` examples.

mod production;

use axum::body::Body;
use http::Request;
use serde_json::json;
use sqlx::{PgPool, PgTransaction};

use super::stop_cleanly;
use crate::{
    example::Example,
    servers::postgres_url,
    support::{Edit, eventually, post},
};

struct Database {
    url: String,
    pool: PgPool,
}

impl Database {
    async fn new() -> Self {
        let url = postgres_url().await;
        Self { pool: PgPool::connect(&url).await.unwrap(), url }
    }

    async fn start(&self, example: &str) -> Example {
        Example::start(example, &["--database-url", &self.url]).await
    }

    async fn number(&self, select: &'static str) -> i64 {
        sqlx::query_scalar(select).fetch_one(&self.pool).await.unwrap()
    }

    async fn hold(&self, lock: &'static str) -> PgTransaction<'static> {
        let mut transaction = self.pool.begin().await.unwrap();
        sqlx::raw_sql(lock).execute(&mut *transaction).await.unwrap();
        transaction
    }

    async fn until_a_handler_waits_for(&self, table: &str) {
        let select = "SELECT true FROM pg_locks WHERE relation = to_regclass($1) AND NOT granted";
        let waits = || sqlx::query_scalar::<_, bool>(select).bind(table).fetch_optional(&self.pool);
        eventually("a blocked handler", async || waits().await.unwrap()).await;
    }
}

fn from_alice(path: &str, key: &str, body: String) -> Request<Body> {
    post(path, body).with("authorization", "Bearer alice").with("idempotency-key", key)
}

fn payment(key: &str, amount: i64) -> Request<Body> {
    from_alice("/v1/payments", key, json!({"amount": amount}).to_string())
}

#[tokio::test]
async fn without_a_database_both_say_what_they_need() {
    for name in ["production", "transactional"] {
        let output = Example::command(name).env_remove("DATABASE_URL").output().await.unwrap();
        assert!(!output.status.success());
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains("pass --database-url or set DATABASE_URL"), "{message}");
    }
}

#[tokio::test]
async fn transactional_pays_once_and_rolls_a_declined_payment_back() {
    let database = Database::new().await;
    let server = database.start("transactional").await;
    for (request, gist) in [
        (payment("a", -5), "422 ran"),
        (payment("a", 600), "201 ran"),
        (payment("a", 600), "201 replay"),
        (payment("b", 600), "402 ran"),
        (payment("b", 600), "402 replay"),
        (payment("c", 1).without("idempotency-key"), "400 KEY_MISSING"),
    ] {
        assert_eq!(server.client().send(request).await.gist(), gist);
    }
    assert_eq!(database.number("SELECT count(*) FROM payments").await, 1);
    assert_eq!(database.number("SELECT balance FROM wallets WHERE account = 'alice'").await, 400);
    stop_cleanly(server).await;
}

#[tokio::test]
async fn transactional_killed_between_its_two_writes_leaves_nothing_and_the_retry_runs() {
    let database = Database::new().await;
    let server = database.start("transactional").await;
    let lock = database.hold("LOCK wallets").await;
    let first = tokio::spawn(server.client().try_send(payment("k", 100)));
    database.until_a_handler_waits_for("wallets").await;
    server.kill().await;
    assert!(first.await.unwrap().is_err());
    lock.rollback().await.unwrap();

    let server = database.start("transactional").await;
    // The key is held until PostgreSQL notices that its session has gone.
    let retry =
        async || Some(server.client().send(payment("k", 100)).await).filter(|a| a.status != 429);
    let retry = eventually("the key free", retry).await;
    assert_eq!((retry.gist().as_str(), &retry.json()["balance"]), ("201 ran", &json!(900)));
    assert_eq!(database.number("SELECT count(*) FROM payments").await, 1);
}
