//! The `production` example.

use std::process::Stdio;

use axum::body::Body;
use http::Request;
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{Database, from_alice};
use crate::{
    example::Example,
    support::{Answer, Edit, eventually, post},
};

fn order(key: &str, item: &str) -> Request<Body> {
    from_alice("/v1/orders", key, json!({"item": item}).to_string())
}

fn operator(route: &str) -> Request<Body> {
    post(&format!("/admin/{route}"), "").by("GET").with("authorization", "Bearer secret")
}

impl Database {
    async fn start_with_token(&self, token: &str) -> Example {
        let mut command = Example::command("production");
        command.args(["--database-url", &self.url]).env("ADMIN_TOKEN", token);
        Example::run(command.stderr(Stdio::null())).await
    }

    async fn run(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&self.pool).await.unwrap();
    }
}

async fn insist(server: &Example, key: &str) -> Answer {
    let retry = async || Some(server.client().send(order(key, "kettle")).await);
    eventually("an order", async || retry().await.filter(|answer| answer.status == 201)).await
}

async fn until_the_metrics_have(server: &Example, line: &str) {
    eventually(line, async || {
        let metrics = server.client().send(operator("metrics")).await.body;
        str::from_utf8(&metrics).unwrap().lines().any(|found| found == line).then_some(())
    })
    .await;
}

#[tokio::test]
async fn production_replays_across_replicas_through_its_outer_layers() {
    let database = Database::new().await;
    let (one, other) = (database.start("production").await, database.start("production").await);
    let first = one.client().send(order("k", "kettle").with("accept-encoding", "gzip")).await;
    assert_eq!(
        (first.gist().as_str(), first.header("content-encoding")),
        ("201 ran", Some("gzip"))
    );

    let retry = other.client().send(order("k", "kettle")).await;
    assert_eq!(retry.gist(), "201 replay");
    assert_eq!(retry.json(), json!({"id": 1, "account": "alice", "item": "kettle"}));
    assert_ne!(retry.header("x-request-id").unwrap(), first.header("x-request-id").unwrap());

    for (request, gist) in [
        (order("k", "kettle").without("authorization"), "401 ran"),
        (order("k", "kettle").with("authorization", "Bearer bob"), "201 ran"),
        (order("l", &"x".repeat(64 << 10)), "413 BODY_TOO_LARGE"),
        (order("l", "\0"), "422 ran"),
        (order("l", "toaster"), "201 ran"),
    ] {
        assert_eq!(other.client().send(request).await.gist(), gist);
    }
    assert_eq!(database.number("SELECT count(*) FROM orders").await, 3);
}

#[tokio::test]
async fn production_finishes_an_order_whose_client_left_before_it_stops() {
    let database = Database::new().await;
    let server = database.start("production").await;
    let lock = database.hold("LOCK orders").await;
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    let request = "POST /v1/orders HTTP/1.1\r\nhost: shop\r\nauthorization: Bearer alice\r\n\
                   idempotency-key: k\r\ncontent-type: application/json\r\ncontent-length: 17\r\n\r\n\
                   {\"item\":\"kettle\"}";
    socket.write_all(request.as_bytes()).await.unwrap();
    database.until_a_handler_waits_for("orders").await;
    drop(socket);
    server.signal("TERM");
    // Time enough for a server that does not drain to exit.
    let mut exit = Box::pin(server.exited());
    assert!(tokio::time::timeout(crate::support::secs(1), &mut exit).await.is_err());
    lock.rollback().await.unwrap();
    assert_eq!(exit.await.code(), Some(0));

    let server = database.start("production").await;
    assert_eq!(server.client().send(order("k", "kettle")).await.gist(), "201 replay");
    assert_eq!(database.number("SELECT count(*) FROM orders").await, 1);
}

#[tokio::test]
async fn production_frees_failed_orders_with_or_without_a_retry() {
    let database = Database::new().await;
    let server = database.start_with_token("secret").await;
    database.run("ALTER TABLE orders ADD CONSTRAINT closed CHECK (false)").await;
    for key in ["retried", "left"] {
        assert_eq!(server.client().send(order(key, "kettle")).await.gist(), "500 ran");
    }
    database.run("ALTER TABLE orders DROP CONSTRAINT closed").await;
    assert_eq!(insist(&server, "retried").await.gist(), "201 ran");
    eventually("the sweep", async || {
        let unknown = server.client().send(operator("records?state=unconfirmed")).await;
        (unknown.json()["items"] == json!([])).then_some(())
    })
    .await;
    until_the_metrics_have(&server, r#"idempotency_unknown_records{namespace=""} 0"#).await;
    assert_eq!(database.number("SELECT count(*) FROM orders").await, 1);
}

/// PostgreSQL carries out the dead server's insert once the lock is free.
#[tokio::test]
async fn production_killed_in_an_order_that_lands_gives_that_order_to_the_retry() {
    let database = Database::new().await;
    let (server, other) = (database.start("production").await, database.start("production").await);
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql \
        AS 'BEGIN LOCK gate IN SHARE MODE; RETURN NEW; END'; CREATE TABLE gate (); \
        CREATE TRIGGER slow AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION slow()";
    database.run(slow).await;
    let lock = database.hold("LOCK gate").await;
    let first = tokio::spawn(server.client().try_send(order("k", "kettle")));
    database.until_a_handler_waits_for("gate").await;
    server.kill().await;
    assert!(first.await.unwrap().is_err());
    lock.rollback().await.unwrap();

    // In place of waiting out the lease.
    database.run("UPDATE idempotency_records SET written_at = now() - interval '1 minute'").await;
    let retry = insist(&other, "k").await;
    assert_eq!(retry.gist(), "201 replay");
    assert_eq!(retry.json(), json!({"id": 1, "account": "alice", "item": "kettle"}));
    assert_eq!(database.number("SELECT count(*) FROM orders").await, 1);
}

#[tokio::test]
async fn production_opens_its_operator_routes_to_its_token_alone() {
    let database = Database::new().await;
    let (server, closed) =
        (database.start_with_token("secret").await, database.start_with_token("").await);
    for route in ["records", "metrics"] {
        assert_eq!(server.client().send(operator(route)).await.status, 200);
        for server in [&server, &closed] {
            for credentials in ["Bearer alice", "Bearer ", ""] {
                let request = operator(route).with("authorization", credentials);
                assert_eq!(server.client().send(request).await.status, 401);
            }
            let request = operator(route).without("authorization");
            assert_eq!(server.client().send(request).await.status, 401);
        }
    }
}

#[tokio::test]
async fn production_counts_a_store_that_has_lost_its_data() {
    let database = Database::new().await;
    let server = database.start_with_token("secret").await;
    insist(&server, "k").await;
    database.run("DELETE FROM idempotency_records").await;
    until_the_metrics_have(&server, r#"idempotency_lost_data_total{what="marker"} 1"#).await;
}
