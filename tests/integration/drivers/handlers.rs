//! Handlers behind the layer, and what each driver lets them leave behind.

use std::sync::{Arc, Mutex};

use axum::{Router, routing::post};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use sea_orm::{ConnectionTrait, DatabaseTransaction, TransactionTrait};
use tokio::sync::Notify;
use tower_idempotency::{SharedTransaction, store::TransactionalStore};

use super::{
    ORDER, Shop,
    adapters::{Adapter, Diesel, SeaOrm},
    url,
};
use crate::support::{App, PATIENCE, created, eventually, keyed, layer, send};

/// Retries while an earlier attempt's session is still ending.
async fn retry(app: &App) -> String {
    let ask = async || Some(app.gist(keyed("k")).await).filter(|gist| gist != "429 IN_FLIGHT");
    eventually("the key free", ask).await
}

fn extracting<A: Adapter>(adapter: A) -> Router {
    Router::new().fallback(post(move |mut transaction: SharedTransaction<A::Lent>| async move {
        adapter.execute(&mut transaction, ORDER).await.unwrap();
        created(1)
    }))
}

on_every_adapter! {
    async fn a_wrapped_store_lends_the_drivers_transaction(adapter) {
        let url = url().await;
        let shop = Shop::open(&url, adapter.pool(&url, 1).await).await;
        let store: Arc<dyn TransactionalStore> = Arc::new(shop.store.clone());
        let app = extracting(adapter).layer(layer(store).store_timeout(PATIENCE).transactional());
        assert_eq!(send(&app, keyed("k")).await.gist(), "201 ran");
        assert_eq!(send(&app, keyed("k")).await.gist(), "201 replay");
        assert_eq!(shop.orders().await, 1);
    }
}

#[tokio::test]
async fn diesel_commits_nothing_after_a_nested_transaction_was_dropped() {
    let url = url().await;
    let shop = Shop::open(&url, Diesel::<false>.pool(&url, 1).await).await;
    let app = shop.ordering(Diesel::<false>, |_, run, attempt| async move {
        let mut connection = attempt.shared_transaction::<AsyncPgConnection>().unwrap();
        let halfway = Notify::new();
        let nested = connection.transaction(async |nested| {
            nested.batch_execute(ORDER).await?;
            halfway.notify_one();
            std::future::pending::<diesel::QueryResult<()>>().await
        });
        if run == 1 {
            tokio::select! { _ = nested => (), () = halfway.notified() => () }
        }
        201
    });
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
    assert_eq!((&*app.gist(keyed("k")).await, shop.orders().await), ("201 ran", 1));
}

#[tokio::test]
async fn sea_orm_commits_nothing_while_a_nested_transaction_outlives_its_handler() {
    for (status, gist) in [(201, "503 STORE_UNAVAILABLE"), (422, "422 ran")] {
        let url = url().await;
        let shop = Shop::open(&url, SeaOrm.pool(&url, 2).await).await;
        let kept = Arc::new(Mutex::new(None));
        let keeper = kept.clone();
        let app = App::with(&shop.leased().transactional(), move |run, request| {
            let attempt = request.extensions().get::<tower_idempotency::Attempt>().unwrap();
            let transaction = attempt.shared_transaction::<DatabaseTransaction>().unwrap();
            let keeper = keeper.clone();
            async move {
                transaction.execute_unprepared(ORDER).await.unwrap();
                if run > 1 {
                    return http::StatusCode::CREATED;
                }
                let nested = transaction.begin().await.unwrap();
                *keeper.lock().unwrap() = Some(nested);
                http::StatusCode::from_u16(status).unwrap()
            }
        });
        assert_eq!(app.gist(keyed("k")).await, gist);
        assert_eq!(retry(&app).await, "201 ran");
        let nested = kept.lock().unwrap().take().unwrap();
        nested.execute_unprepared(ORDER).await.unwrap_err();
        nested.commit().await.unwrap_err();
        assert_eq!(shop.orders().await, 1);
    }
}
