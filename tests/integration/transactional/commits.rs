//! What commits, and what a caller is told when COMMIT fails.

use axum::{Router, routing::post};
use http::StatusCode;
use tower_idempotency::{Attempt, Effect, NoteError, Transaction};

use super::{LEVELS, Shop, at_first, execute, gated};
use crate::{
    servers::{Proxy, postgres_url},
    support::{Client, Edit, Gate, created, keyed, secs, send, serve},
};

#[tokio::test]
async fn the_order_and_the_record_appear_together_at_every_level() {
    for level in LEVELS {
        let shop = Shop::at_level(level, 8).await;
        let (app, gate) = gated(&shop.layer());
        let first = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        assert_eq!(shop.rows().await, (0, 0));
        assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        assert_eq!(app.gist(keyed("k").carrying("{}")).await, "429 IN_FLIGHT");
        gate.open();
        let first = first.await.unwrap();
        assert_eq!(shop.rows().await, (1, 1));

        let replay = app.send(keyed("k")).await;
        assert_eq!([first.gist(), replay.gist()], ["201 ran", "201 replay"]);
        assert_eq!(replay.body, first.body);
        assert_eq!(app.gist(keyed("k").carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!(shop.rows().await, (1, 1));
    }
}

#[tokio::test]
async fn the_extractor_lends_the_transaction_and_needs_the_mode_and_a_key() {
    async fn pay(mut transaction: Transaction, attempt: Attempt) -> StatusCode {
        assert!(attempt.transaction().is_err(), "it is borrowed");
        assert!(matches!(attempt.save_note("").await, Err(NoteError::InTransaction)));
        sqlx::query("INSERT INTO orders VALUES ('k')").execute(&mut *transaction).await.unwrap();
        StatusCode::CREATED
    }
    let shop = Shop::open().await;
    let [leased, shared] = [shop.leased(), shop.layer()]
        .map(|layer| Router::new().route("/v1/charges", post(pay)).layer(layer));
    assert_eq!(send(&shared, keyed("k").without("idempotency-key")).await.status, 500);
    assert_eq!(send(&leased, keyed("k")).await.status, 500);
    assert_eq!(send(&shared, keyed("k")).await.gist(), "201 ran");
    assert_eq!(shop.rows().await, (1, 1));
}

#[tokio::test]
async fn a_declined_payment_is_recorded_without_its_writes_even_after_a_failed_statement() {
    for (sql, fails) in [("SELECT 1", false), ("SELECT 1 / 0", true)] {
        let shop = Shop::open().await;
        let app = at_first(&shop.layer(), move |attempt| async move {
            assert_eq!(execute(&attempt, sql).await.is_err(), fails);
            StatusCode::PAYMENT_REQUIRED
        });
        assert_eq!(app.gist(keyed("k")).await, "402 ran");
        assert_eq!(app.gist(keyed("k")).await, "402 replay");
        assert_eq!(shop.rows().await, (0, 1));
    }
}

#[tokio::test]
async fn an_error_that_is_said_to_be_committed_keeps_its_writes() {
    for status in [StatusCode::PAYMENT_REQUIRED, StatusCode::BAD_GATEWAY] {
        let shop = Shop::open().await;
        let app = at_first(&shop.layer(), move |_| async move { (status, Effect::Committed, "") });
        assert_eq!(app.send(keyed("k")).await.status, status);
        assert!(app.send(keyed("k")).await.is_replay());
        assert_eq!(shop.rows().await, (1, 1));
    }
}

#[tokio::test]
async fn a_success_after_a_swallowed_failure_is_not_passed_on() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |attempt| {
        execute(&attempt, "SELECT 1 / 0").await.unwrap_err();
        created(1)
    });
    let first = app.send(keyed("k")).await;
    assert_eq!((&*first.gist(), shop.rows().await), ("503 STORE_UNAVAILABLE", (0, 0)));
    assert!(first.message().contains("had no effect"));
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 ran", (1, 1)));
}

#[tokio::test]
async fn a_failed_commit_spends_the_scopes_budget() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer().budget(1, secs(3600)), async |attempt| {
        execute(&attempt, "SELECT 1 / 0").await.unwrap_err();
    });
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
    assert_eq!(app.gist(keyed("other")).await, "429 LIMIT_REACHED");
}

#[tokio::test]
async fn a_deferred_constraint_that_fails_the_commit_is_not_a_success() {
    let shop = Shop::open().await;
    shop.run("ALTER TABLE orders ADD UNIQUE (key) INITIALLY DEFERRED").await;
    let app = at_first(&shop.layer(), async |attempt| {
        execute(&attempt, "INSERT INTO orders VALUES ('k')").await.unwrap();
        created(1)
    });
    let first = app.send(keyed("k")).await;
    assert_eq!((&*first.gist(), shop.rows().await), ("503 STORE_UNAVAILABLE", (0, 0)));
    assert!(first.message().contains("had no effect") && first.header("retry-after").is_some());
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 ran", (1, 1)));
}

#[tokio::test]
async fn a_serialization_failure_is_not_a_success_and_its_retry_runs() {
    let shop = Shop::at_level("serializable", 8).await;
    let gate = Gate::new();
    let held = gate.clone();
    let app = at_first(&shop.layer(), move |attempt| {
        let passed = held.pass();
        async move {
            execute(&attempt, "SELECT count(*) FROM orders").await.unwrap();
            passed.await;
            created(1)
        }
    });
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    // Each of the two has counted the orders without the other's.
    shop.run("INSERT INTO orders SELECT count(*) FROM orders").await;
    gate.open();
    let first = first.await.unwrap();
    assert_eq!((&*first.gist(), shop.rows().await), ("503 STORE_UNAVAILABLE", (1, 0)));
    assert!(first.message().contains("had no effect"));
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 ran", (2, 1)));
}

#[tokio::test]
async fn a_lost_reply_to_commit_says_may_have_run_and_the_retry_replays() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let shop = Shop::at(&proxy.url(), 8).await;
    let app = at_first(&shop.layer(), async |_| created(1));
    proxy.drop_reply_to("COMMIT\0");
    let first = app.send(keyed("k")).await;
    assert_eq!((&*first.gist(), proxy.dropped_replies()), ("503 STORE_UNAVAILABLE", 1));
    assert!(first.message().contains("may have run") && first.header("retry-after").is_some());
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 replay", (1, 1)));
}

#[tokio::test]
async fn a_client_that_disconnects_does_not_stop_the_commit() {
    let shop = Shop::open().await;
    let layer = shop.layer();
    let (app, gate) = gated(&layer);
    let address = serve(app.router.clone()).await;
    let first = tokio::spawn(Client::http1(address).send(keyed("k")));
    gate.reached_by(1).await;
    first.abort();
    assert_eq!(Client::http1(address).send(keyed("k")).await.gist(), "429 IN_FLIGHT");
    gate.open();
    layer.drain().await;
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 replay", (1, 1)));
}
