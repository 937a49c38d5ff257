//! Steps whose writes commit with their entry in the journal.

use tower_idempotency::{
    PostgresStore,
    store::sqlx::{self, PgConnection},
};

use super::*;

async fn shop() -> IdempotencyLayer<PostgresStore> {
    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE orders (id serial)").execute(store.pool()).await.unwrap();
    layer(store).resumable()
}

async fn insert_order(connection: &mut PgConnection) -> Outcome<i32> {
    let insert = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id");
    insert.fetch_one(connection).await.map_err(|_| FAILED)
}

async fn orders(layer: &IdempotencyLayer<PostgresStore>) -> i64 {
    sqlx::query_scalar("SELECT count(*) FROM orders").fetch_one(layer.store().pool()).await.unwrap()
}

#[tokio::test]
async fn an_error_rolls_the_step_back_and_a_commit_is_never_repeated() {
    let layer = shop().await;
    let app = app(&layer, &Calls::default(), async |run, steps, calls| {
        let order = steps.transaction("order", async |tx| {
            let id = insert_order(tx).await?;
            fail_if(run == 1).map(|()| id)
        });
        let (order, _) = tokio::try_join!(order, repeatable(&steps, &calls, "beside"))?;
        fail_if(run == 2).map(|()| order.to_string())
    });
    assert_eq!((app.send(keyed("k")).await.status, orders(&layer).await), (500, 0));
    assert_eq!((app.send(keyed("k")).await.status, orders(&layer).await), (500, 1));
    assert_eq!((app.send(keyed("k")).await.body, orders(&layer).await), ("2".into(), 1));
}

#[tokio::test]
async fn a_step_that_commits_by_itself_is_not_run_again() {
    let layer = shop().await;
    let app = app(&layer, &Calls::default(), async |_, steps, _| {
        let escape = async |tx: &mut PgConnection| {
            insert_order(tx).await?;
            sqlx::raw_sql("COMMIT").execute(tx).await.unwrap();
            fail_if(true)
        };
        steps.transaction("order", escape).await
    });
    assert_names(
        &app.send(keyed("k")).await,
        "500 RECONCILE_REQUIRED",
        "order",
        "its own transaction",
    );
    assert_names(&app.send(keyed("k")).await, "500 RECONCILE_REQUIRED", "order", "");
    assert_eq!(orders(&layer).await, 1);
}

#[tokio::test]
async fn a_value_that_does_not_fit_or_another_drivers_type_commits_nothing() {
    let layer = shop().await.journal_limits(9, 20);
    let large = app(&layer, &Calls::default(), async |_, steps, _| {
        steps.transaction("order", async |tx| insert_order(tx).await.map(|_| "x".repeat(20))).await
    });
    assert_names(&large.send(keyed("k")).await, "500 INTERRUPTED", "order", "rolled back");
    let other = app(&layer, &Calls::default(), async |_, steps, _| {
        steps.transaction("order", async |_: &mut String| Outcome::Ok(())).await
    });
    assert_names(&other.send(keyed("k")).await, "500 INTERRUPTED", "order", "String");
    assert_eq!(orders(&layer).await, 0);
}
