//! How many times a request waits for the database.

use std::time::Duration;

use sqlx::PgPool;
use tower_idempotency::{
    PostgresStore,
    store::{
        HandlerWrites::Keep, RecordId, TransactionalStore, Version, Write, conformance::Handler,
    },
};

use super::{
    ORDER,
    adapters::{Adapter, Deadpool, Diesel, SeaOrm, Sqlx},
    store_on, url,
};
use crate::{
    servers::{SlowLink, postgres_store_at},
    support::{App, PATIENCE, created, keyed, layer},
};

/// A URL whose schema has a table of orders, and a link to it.
async fn link() -> (String, SlowLink) {
    let url = url().await;
    let pool = PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql("CREATE TABLE orders ()").execute(&pool).await.unwrap();
    let link = SlowLink::to(&url, Duration::from_millis(10)).await;
    (url, link)
}

/// The fewest round trips of some runs. Preparing statements and work in the background only add some.
async fn fewest(link: &SlowLink, work: impl AsyncFn(String)) -> usize {
    let mut counts = Vec::new();
    for run in 0..8 {
        // A pool tests a connection that comes back, for which no request waits.
        tokio::time::sleep(Duration::from_millis(30)).await;
        let before = link.answers();
        work(run.to_string()).await;
        counts.push(link.answers() - before);
    }
    counts.into_iter().min().unwrap()
}

/// The round trips of a transactional request and of a step, each with one statement. The store's own
/// connections must not use the link.
async fn of_transactions<H: Handler + Copy>(
    link: &SlowLink,
    store: impl TransactionalStore + Clone,
    handler: H,
) -> (usize, usize) {
    let transactional = layer(store.clone()).store_timeout(PATIENCE).transactional();
    let app = App::with(&transactional, move |run, request| {
        let attempt = request.extensions().get::<tower_idempotency::Attempt>().unwrap().clone();
        async move {
            super::execute(handler, &attempt, ORDER).await;
            created(run)
        }
    });
    let request = async |key: String| assert_eq!(app.gist(keyed(&key)).await, "201 ran");
    let step = async |key: String| {
        let id = RecordId::new("", "steps", &key).unwrap();
        let [claim, record] = [1, 2].map(|n| Write::unsettled("".into(), Version::from_bits(n)));
        let _ = store.insert(&id, &claim).await.unwrap();
        let mut open = store.begin_transaction().await.unwrap().unwrap();
        handler.execute(open.connection().downcast_mut().unwrap(), ORDER).await.unwrap();
        open.commit(&id, claim.version(), &record, Keep).await.unwrap();
    };
    (fewest(link, request).await, fewest(link, step).await)
}

async fn on(adapter: impl Adapter) -> (usize, usize) {
    let (url, link) = link().await;
    let store = store_on(adapter.pool(&link.url(), 1).await).await;
    of_transactions(&link, store.own_connections(adapter.pool(&url, 1).await), adapter).await
}

async fn on_sqlx(set_up: fn(PostgresStore) -> PostgresStore) -> (usize, usize) {
    let (url, link) = link().await;
    let store = postgres_store_at(&link.url()).await.own_connections(url.parse().unwrap());
    of_transactions(&link, set_up(store), Sqlx).await
}

#[tokio::test]
async fn a_plain_request_takes_two() {
    let (_, link) = link().await;
    let app = App::new(&layer(postgres_store_at(&link.url()).await));
    let request = async |key: String| assert_eq!(app.gist(keyed(&key)).await, "201 ran");
    assert_eq!(fewest(&link, request).await, 2);
}

#[tokio::test]
async fn on_sqlx_with_a_pool_for_transactions() {
    assert_eq!(on_sqlx(|store| store.transaction_pool(1)).await, (5, 4));
}

/// One tests the connection, two enter sqlx's levels, and so `BEGIN` goes by itself.
#[tokio::test]
async fn on_sqlx_with_the_applications_pool() {
    assert_eq!(on_sqlx(|store| store).await, (9, 8));
}

/// The handler's statement takes two on these drivers, which prepare a text anew each time.
#[tokio::test]
async fn on_the_drivers_that_pipeline() {
    assert_eq!(on(Deadpool).await, (4 + 2, 4 + 2));
    assert_eq!(on(Diesel::<false>).await, (4 + 2, 4 + 2));
}

/// As on sqlx, and SeaORM leaves each level by itself.
#[tokio::test]
async fn on_sea_orm() {
    assert_eq!(on(SeaOrm).await, (12, 11));
}
