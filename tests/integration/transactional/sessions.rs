//! Handlers that change their session's settings, and sessions that are not ours.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tower_idempotency::Attempt;

use super::{Shop, at_first, execute, gated};
use crate::{
    servers::PostgresServer,
    support::{created, keyed},
};

async fn run(attempt: &Attempt, script: &str) {
    let mut transaction = attempt.transaction().unwrap();
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *transaction).await.unwrap();
}

#[tokio::test]
async fn the_record_commits_whatever_the_handler_has_set() {
    // The built-in role has no right to the store's table.
    for setting in [
        "SET LOCAL ROLE pg_monitor",
        "SET LOCAL SESSION AUTHORIZATION pg_monitor",
        "SET LOCAL search_path = pg_catalog",
        "SET LOCAL search_path = ''",
        "SET TRANSACTION READ ONLY",
        "RESET ALL",
    ] {
        for (status, orders) in [(201, 1), (402, 0)] {
            let shop = Shop::open().await;
            let app = at_first(&shop.layer(), move |attempt| async move {
                run(&attempt, setting).await;
                http::StatusCode::from_u16(status).unwrap()
            });
            assert_eq!(app.gist(keyed("k")).await, format!("{status} ran"), "{setting}");
            assert_eq!(app.gist(keyed("k")).await, format!("{status} replay"), "{setting}");
            assert_eq!(shop.rows().await, (orders, 1), "{setting}");
        }
    }
}

#[tokio::test]
async fn a_tenants_schema_gets_no_record_and_its_deferred_triggers_keep_their_settings() {
    let shop = Shop::open().await;
    shop.run(
        "CREATE SCHEMA tenant; CREATE ROLE tenant;
         CREATE TABLE tenant.idempotency_records (LIKE idempotency_records INCLUDING ALL);
         CREATE TABLE tenant.invoices (); CREATE TABLE tenant.audit (who text);
         CREATE FUNCTION tenant.audit() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO audit VALUES (current_user); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON tenant.invoices INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION tenant.audit();
         GRANT ALL ON SCHEMA tenant TO tenant; GRANT ALL ON ALL TABLES IN SCHEMA tenant TO tenant",
    )
    .await;
    let app = at_first(&shop.layer(), async |attempt| {
        run(&attempt, "SET LOCAL ROLE tenant; SET LOCAL search_path = tenant").await;
        execute(&attempt, "INSERT INTO invoices DEFAULT VALUES").await.unwrap();
        created(1)
    });
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 replay", (1, 1)));
    let tenants = "SELECT who, (SELECT count(*) FROM tenant.idempotency_records) FROM tenant.audit";
    let tenants: (String, i64) = sqlx::query_as(tenants).fetch_one(&shop.observer).await.unwrap();
    assert_eq!(tenants, ("tenant".to_owned(), 0));
}

#[tokio::test]
async fn a_session_that_got_our_transaction_id_after_a_crash_is_left_alone() {
    // Nothing writes the open transaction to the log, so its id is given out again.
    let server =
        PostgresServer::start(&["wal_level=minimal", "max_wal_senders=0", "autovacuum=off"]);
    let shop = Shop::at(&server.url(), 2).await;
    shop.run("CHECKPOINT").await;
    let (app, gate) = gated(&shop.layer());
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    let ours = "SELECT backend_xid::text::bigint FROM pg_stat_activity \
        WHERE state = 'idle in transaction'";
    let ours: i64 = sqlx::query_scalar(ours).fetch_one(&shop.observer).await.unwrap();
    server.restart();

    let mut other = PgConnection::connect(&server.url()).await.unwrap();
    let mut theirs = 0;
    while theirs < ours {
        sqlx::raw_sql("ROLLBACK; BEGIN").execute(&mut other).await.unwrap();
        theirs = sqlx::query_scalar("SELECT txid_current()").fetch_one(&mut other).await.unwrap();
    }
    assert_eq!(theirs, ours, "the id was not given out again");
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "503 STORE_UNAVAILABLE");
    sqlx::raw_sql("SELECT pg_sleep(0.2); COMMIT").execute(&mut other).await.unwrap();
}
