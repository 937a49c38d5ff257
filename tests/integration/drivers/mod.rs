//! The PostgreSQL store on each driver that has an adapter.

/// Makes one test for each adapter out of `async fn name(adapter)`.
macro_rules! on_every_adapter {
    ($(async fn $name:ident($adapter:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            use crate::drivers::adapters::{Adapter, Deadpool, Diesel, SeaOrm};

            async fn run($adapter: impl Adapter) $body

            on_every_adapter!(
                deadpool: Deadpool,
                diesel_on_deadpool: Diesel::<false>,
                diesel_on_bb8: Diesel::<true>,
                sea_orm: SeaOrm
            );
        }
    )*};
    ($($name:ident: $adapter:expr),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            run($adapter).await;
        }
    )*};
}

mod adapters;
mod broken;
mod connections;
mod handlers;
mod round_trips;
mod suites;

use sqlx::{AssertSqlSafe, PgPool};
use tower_idempotency::{
    Attempt, IdempotencyLayer,
    store::{
        conformance::Handler,
        postgres::{Driver, DriverStore},
    },
};

use crate::{
    servers::postgres_url,
    support::{App, PATIENCE, created, layer},
};

/// An empty schema, in a URL that every driver reads.
async fn url_at(level: &str) -> String {
    let url = postgres_url().await;
    format!("{url}%20-cdefault_transaction_isolation%3D{}", level.replace(' ', "%5C%20"))
}

async fn url() -> String {
    url_at("read committed").await
}

async fn store_on(driver: impl Driver) -> DriverStore {
    let store = DriverStore::new(driver);
    store.create_schema().await.unwrap();
    store
}

const ORDER: &str = "INSERT INTO orders DEFAULT VALUES";

/// A table of orders beside the records. Each order has the session that wrote it.
struct Shop {
    store: DriverStore,
    observer: PgPool,
}

impl Shop {
    async fn open(url: &str, driver: impl Driver) -> Self {
        let observer = PgPool::connect(url).await.unwrap();
        let shop = Self { store: store_on(driver).await, observer };
        shop.run("CREATE TABLE orders (session int DEFAULT pg_backend_pid())").await;
        shop
    }

    async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.observer).await.unwrap();
    }

    async fn count(&self, what: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT {what}")));
        count.fetch_one(&self.observer).await.unwrap()
    }

    async fn orders(&self) -> i64 {
        self.count("count(*) FROM orders").await
    }

    fn leased(&self) -> IdempotencyLayer<DriverStore> {
        layer(self.store.clone()).store_timeout(PATIENCE)
    }

    /// Each run writes an order in transactional mode, and then goes on with `rest`.
    fn ordering<H, F>(&self, handler: H, rest: fn(H, usize, Attempt) -> F) -> App
    where
        H: Handler + Copy,
        F: Future<Output = u16> + Send + 'static,
    {
        App::with(&self.leased().transactional(), move |run, request| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            async move {
                execute(handler, &attempt, ORDER).await;
                let status = http::StatusCode::from_u16(rest(handler, run, attempt).await);
                (status.unwrap(), created(run))
            }
        })
    }
}

async fn execute(handler: impl Handler, attempt: &Attempt, sql: &str) {
    handler.execute(&mut attempt.shared_transaction().unwrap(), sql).await.unwrap();
}
