//! The PostgreSQL store's connections: when the pool is full, and when they go bad.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tokio::time::timeout;
use tower_idempotency::{PostgresStore, Store, store::Written};

use super::support::*;
use crate::{
    servers::{PostgresServer, Proxy, postgres_store_at, postgres_url},
    support::{App, PATIENCE, keyed, layer},
};

/// Claims and settles a new key, within a time limit as the engine's calls have.
async fn serves(store: &PostgresStore) -> bool {
    let (id, claim) = (id(fastrand::u64(..)), claim());
    let work = async {
        matches!(store.insert(&id, &claim).await, Ok(Written::Applied))
            && matches!(
                store.replace(&id, claim.version(), &done(None)).await,
                Ok(Written::Applied)
            )
    };
    timeout(Duration::from_secs(3), work).await.unwrap_or(false)
}

async fn all_served(store: &PostgresStore) -> bool {
    join_all((0..32).map(|_| serves(store))).await.into_iter().all(|served| served)
}

#[tokio::test]
async fn calls_go_on_while_the_application_has_the_whole_pool() {
    let store = postgres_store_at(&postgres_url().await).await;
    let version = insert(&store, &id("begun"), claim()).await;
    let size = store.pool().options().get_max_connections();
    let taken = join_all((0..size).map(|_| store.pool().acquire())).await;
    assert!(taken.iter().all(Result::is_ok));

    replace(&store, &id("begun"), version, done(None)).await;
    claim_and_settle(&store, &id("new")).await;
    assert_eq!(keys(&store).await, ["begun", "new"]);
}

#[tokio::test]
async fn its_connections_have_the_pools_hook_and_latest_options_and_close_with_it() {
    let (old, new) = (postgres_url().await, postgres_url().await);
    let observer = postgres_store_at(&new).await.table("hooked");
    observer.create_schema().await.unwrap();
    let pool = PgPoolOptions::new().after_connect(|connection, _| {
        let hook = "SET application_name = hooked; \
            CREATE TEMPORARY VIEW idempotency_records AS SELECT * FROM hooked";
        Box::pin(async move { sqlx::raw_sql(hook).execute(connection).await.map(drop) })
    });
    let store = PostgresStore::new(pool.connect_lazy(&old).unwrap());
    store.pool().set_connect_options(new.parse().unwrap());
    claim_and_settle(&observer, &id("k")).await;
    assert_eq!(keys(&store).await, ["k"]);

    store.pool().close().await;
    eventually("calls failed", async || store.read(&id("k")).await.is_err()).await;
    let open = "SELECT FROM pg_stat_activity WHERE application_name = 'hooked'";
    let closed = async || sqlx::query(open).fetch_all(observer.pool()).await.unwrap().is_empty();
    eventually("its connections closed", closed).await;
}

#[tokio::test]
async fn connections_that_go_silent_in_use_are_replaced() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let store = postgres_store_at(&proxy.url()).await;
    for _ in 0..2 {
        eventually("all were served", async || all_served(&store).await).await;
        let silence = async {
            tokio::task::yield_now().await;
            proxy.silence();
        };
        tokio::join!(all_served(&store), silence);
    }
    eventually("all were served", async || all_served(&store).await).await;
}

#[tokio::test]
async fn transactions_get_new_connections_when_the_pools_go_silent() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let pool = PgPoolOptions::new().max_connections(2).test_before_acquire(false);
    let store = PostgresStore::new(pool.connect(&proxy.url()).await.unwrap());
    store.create_schema().await.unwrap();
    let app = App::new(&layer(store).transactional().store_timeout(Duration::from_secs(1)));
    let runs = async |key| app.gist(keyed(key)).await.starts_with("201");
    eventually("a key ran", async || runs("before").await).await;
    proxy.silence();
    eventually("a key ran", async || runs("after").await).await;
}

#[tokio::test]
async fn connections_to_a_demoted_primary_are_replaced() {
    let old = PostgresServer::start(&[]);
    postgres_store_at(&old.url()).await;
    // To its clients, a standby is what a primary is after its demotion.
    let demoted = old.standby(&[]);
    let proxy = Proxy::to(&demoted.url()).await;
    let store = PostgresStore::new(PgPool::connect(&proxy.url()).await.unwrap());
    let app = App::new(&layer(store.clone()).transactional());
    assert!(!all_served(&store).await);
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
    assert!(store.read(&id("k")).await.unwrap().is_none());

    proxy.lead_to(&old.url());
    eventually("all were served", async || all_served(&store).await).await;
    eventually("a transaction ran", async || app.gist(keyed("k")).await == "201 ran").await;
    claim_and_settle(&store, &id("fresh")).await;
    assert!(store.read(&id("fresh")).await.unwrap().is_some());
}

#[tokio::test]
async fn callers_that_give_up_destroy_no_connection() {
    let url = format!("{}&application_name=impatient", postgres_url().await);
    let store = postgres_store_at(&url).await;
    claim_and_settle(&store, &id("first")).await;
    let sessions = async || -> Vec<i32> {
        let sql = "SELECT pid FROM pg_stat_activity WHERE application_name = 'impatient'";
        sqlx::query_scalar(sql).fetch_all(store.pool()).await.unwrap()
    };
    let before = sessions().await;
    for key in 0..200 {
        let (id, claim) = (id(key), claim());
        let mut call = store.insert(&id, &claim);
        for _ in 0..key % 8 {
            if futures_util::FutureExt::now_or_never(&mut call).is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
    }
    timeout(PATIENCE, claim_and_settle(&store, &id("last"))).await.unwrap();
    let after = sessions().await;
    assert!(before.iter().all(|pid| after.contains(pid)), "{before:?} became {after:?}");
}
