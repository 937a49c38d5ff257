//! Nested transactions that fail or are cancelled, where sqlx rolls back a level too many.

use std::sync::{Arc, OnceLock};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Connection, PgConnection};

use super::{Shop, at_first};
use crate::support::{Gate, created, eventually, keyed};

const ITEM: &str = "INSERT INTO orders VALUES ('item')";

async fn run(connection: &mut PgConnection, sql: &'static str) {
    let _ = sqlx::raw_sql(sql).execute(connection).await;
}

/// Writes each item in a savepoint of its own, and passes over those that fail.
async fn write_items(connection: &mut PgConnection, items: usize) {
    for _ in 0..items {
        if let Ok(mut item) = connection.begin().await {
            run(&mut item, ITEM).await;
            let _ = item.commit().await;
        }
    }
}

/// Drops a `begin` that has not been answered yet, as a timeout would.
async fn cancel_begin(connection: &mut PgConnection) {
    while let Some(Ok(answered)) = connection.begin().now_or_never() {
        let _ = answered.commit().await;
    }
}

/// The first run meets `mishap` and goes on to succeed, while a duplicate arrives. However the two
/// fare, the key ends with one run's order and nothing else.
async fn leaves_one_order(mishap: fn(&mut PgConnection) -> BoxFuture<'_, ()>) {
    for has_duplicate in [false, true] {
        let (shop, gate) = (Shop::open().await, Gate::new());
        let (held, observer, seen) =
            (gate.clone(), shop.observer.clone(), Arc::new(OnceLock::new()));
        let committed = seen.clone();
        let app = at_first(&shop.layer(), move |attempt| {
            let (held, observer, committed) = (held.clone(), observer.clone(), committed.clone());
            async move {
                mishap(&mut attempt.transaction().unwrap()).await;
                let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM orders");
                committed.set(count.fetch_one(&observer).await.unwrap()).unwrap();
                held.pass().await;
                created(1)
            }
        });
        let first = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        assert_eq!(seen.get(), Some(&0), "writes were committed without a record");
        if has_duplicate {
            app.send(keyed("k")).await;
        }
        gate.open();
        assert_eq!(first.await.unwrap().gist(), "503 STORE_UNAVAILABLE");
        let retry =
            async || Some(app.gist(keyed("k")).await).filter(|gist| gist != "429 IN_FLIGHT");
        assert!(eventually("the key free", retry).await.starts_with("201"));
        assert_eq!((shop.rows().await, app.runs()), ((1, 1), 2));
    }
}

#[tokio::test]
async fn a_begin_for_each_item_after_a_failed_statement_commits_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            run(connection, "SELECT 1 / 0").await;
            write_items(connection, 8).await;
        })
    })
    .await;
}

#[tokio::test]
async fn a_failed_statement_before_every_item_commits_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            for _ in 0..8 {
                run(connection, "SELECT 1 / 0").await;
                write_items(connection, 2).await;
                run(connection, ITEM).await;
            }
        })
    })
    .await;
}

#[tokio::test]
async fn the_same_inside_a_nested_transaction_commits_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            let mut outer = connection.begin().await.unwrap();
            run(&mut outer, "SELECT 1 / 0").await;
            write_items(&mut outer, 2).await;
            let _ = outer.commit().await;
            write_items(connection, 8).await;
        })
    })
    .await;
}

#[tokio::test]
async fn cancelled_begins_commit_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            for _ in 0..8 {
                cancel_begin(connection).await;
                run(connection, ITEM).await;
            }
        })
    })
    .await;
}

/// As when the database pauses under a loop that gives each item a time limit.
#[tokio::test]
async fn begins_that_are_cancelled_in_a_row_commit_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            for _ in 0..8 {
                cancel_begin(connection).await;
            }
            write_items(connection, 8).await;
        })
    })
    .await;
}

#[tokio::test]
async fn one_cancelled_begin_does_not_pass_for_a_success() {
    leaves_one_order(|connection| Box::pin(cancel_begin(connection))).await;
}

#[tokio::test]
async fn a_cancelled_commit_commits_nothing() {
    leaves_one_order(|connection| {
        Box::pin(async move {
            // Only a commit that has been sent, and not yet answered, loses its savepoint.
            loop {
                let item = connection.begin().await.unwrap();
                if item.commit().now_or_never().is_none() {
                    break;
                }
            }
            write_items(connection, 8).await;
        })
    })
    .await;
}

#[tokio::test]
async fn nested_transactions_that_end_in_order_disturb_nothing() {
    let shop = Shop::open().await;
    let app = at_first(&shop.layer(), async |attempt| {
        let mut transaction = attempt.transaction().unwrap();
        for sql in [ITEM, "SELECT 1 / 0", ITEM] {
            let mut outer = transaction.begin().await.unwrap();
            write_items(&mut outer, 1).await;
            if sqlx::raw_sql(sql).execute(&mut *outer).await.is_ok() {
                outer.commit().await.unwrap();
            }
        }
        created(1)
    });
    assert_eq!((&*app.gist(keyed("k")).await, shop.rows().await), ("201 ran", (5, 1)));
}
