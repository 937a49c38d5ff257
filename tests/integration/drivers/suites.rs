//! sqlx and every adapter pass the conformance suites.

use std::sync::Arc;

use tower_idempotency::store::{
    TransactionalStore,
    conformance::{check, check_transactions},
};

use super::{adapters::Sqlx, store_on, url, url_at};
use crate::servers::postgres_store_at;

const LEVELS: [&str; 2] = ["read committed", "serializable"];

on_every_adapter! {
    async fn the_store_conforms(adapter) {
        check(store_on(adapter.pool(&url().await, 1).await).await).await;
    }

    async fn transactions_conform(adapter) {
        for level in LEVELS {
            let store = store_on(adapter.pool(&url_at(level).await, 2).await).await;
            check_transactions(store, adapter).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_conform_on_sqlx() {
    for level in LEVELS {
        check_transactions(postgres_store_at(&url_at(level).await).await, Sqlx).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_conform_on_a_pool_of_their_own() {
    for level in LEVELS {
        let store = postgres_store_at(&url_at(level).await).await;
        check_transactions(store.transaction_pool(2), Sqlx).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrapped_store_conforms_and_is_left_as_it_was_found() {
    let store = postgres_store_at(&url().await).await;
    let wrapped: Arc<dyn TransactionalStore> = Arc::new(store.clone());
    check_transactions(wrapped, Sqlx).await;
    // Removing records leaves a notice, whose id starts with U+FFFF.
    let left = r"SELECT (SELECT count(*) FROM idempotency_records WHERE id < '\xefbfbf'),
        (SELECT count(*) FROM pg_tables WHERE schemaname = current_schema())";
    let left: (i64, i64) = sqlx::query_as(left).fetch_one(store.pool()).await.unwrap();
    assert_eq!(left, (0, 1));
}
