//! The PostgreSQL store on each driver, and a payment's row in that driver's own style.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, PgConnection, PgPool};
use tower_idempotency::{Attempt, PostgresStore, store::TransactionalStore};

use crate::{
    Result,
    flags::DriverFlag,
    ledger::Line,
    orders::Order,
    table::{CREATE, INSERT, Inserts, order_step},
};

#[derive(Clone)]
pub(crate) struct Database {
    pub(crate) store: Arc<dyn TransactionalStore>,
    driver: DriverFlag,
    /// For payments without a key, which have no transaction of the store's.
    pool: PgPool,
}

/// The transaction that a row is written in.
#[derive(Clone, Copy)]
pub(crate) enum Within<'a> {
    Nothing,
    Attempt(&'a Attempt),
    StepOf(&'a Order),
}

impl Database {
    pub(crate) async fn connect(url: &str, driver: DriverFlag) -> Result<Self> {
        macro_rules! ready {
            ($store:expr) => {{
                let store = $store;
                store.create_schema().await?;
                Arc::new(store)
            }};
        }
        let pool = PgPool::connect(url).await?;
        let store: Arc<dyn TransactionalStore> = match driver {
            DriverFlag::Sqlx => {
                ready!(PostgresStore::new(pool.clone()).transaction_pool(POOL_SIZE as u32))
            }
            #[cfg(feature = "deadpool-postgres-0-15")]
            DriverFlag::Deadpool => ready!(on_deadpool::store(url)?),
            #[cfg(feature = "diesel-async-0-10")]
            DriverFlag::Diesel => ready!(on_diesel::store(url)?),
            #[cfg(feature = "sea-orm-2")]
            DriverFlag::SeaOrm => ready!(on_sea_orm::store(url).await?),
            #[allow(unreachable_patterns)]
            _ => return Err("--driver: that driver's cargo feature is off".into()),
        };
        // The lock lets several servers start at once.
        let create = AssertSqlSafe(format!("SELECT pg_advisory_xact_lock(1); {CREATE}"));
        sqlx::raw_sql(create).execute(&pool).await?;
        Ok(Self { store, driver, pool })
    }

    /// Inserts a row of `sandbox_payments`, through the driver that lends the transaction.
    pub(crate) async fn insert(&self, within: Within<'_>, line: &Line) -> Result<()> {
        match self.driver {
            #[cfg(feature = "deadpool-postgres-0-15")]
            DriverFlag::Deadpool => self.insert_on::<on_deadpool::Lent>(within, line).await,
            #[cfg(feature = "diesel-async-0-10")]
            DriverFlag::Diesel => self.insert_on::<on_diesel::Lent>(within, line).await,
            #[cfg(feature = "sea-orm-2")]
            DriverFlag::SeaOrm => self.insert_on::<on_sea_orm::Lent>(within, line).await,
            _ => self.insert_on::<PgConnection>(within, line).await,
        }
    }

    async fn insert_on<C: Inserts>(&self, within: Within<'_>, line: &Line) -> Result<()> {
        match within {
            Within::Nothing => self.pool.acquire().await?.insert(line).await,
            Within::Attempt(attempt) => attempt.shared_transaction::<C>()?.insert(line).await,
            Within::StepOf(order) => order_step::<C>(order, line).await,
        }
    }
}

impl Inserts for PgConnection {
    async fn insert(&mut self, line: &Line) -> Result<()> {
        sqlx::query(INSERT).bind(&line.id).bind(&line.tenant).bind(&line.key).execute(self).await?;
        Ok(())
    }
}

/// sqlx's default, for the pools whose own depends on the machine.
const POOL_SIZE: usize = 10;

#[cfg(feature = "deadpool-postgres-0-15")]
mod on_deadpool {
    use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};
    use tower_idempotency::store::postgres::DriverStore;
    pub(super) use tower_idempotency::store::postgres::deadpool_postgres_0_15::OwnedTransaction as Lent;

    use super::{INSERT, Inserts, Line, POOL_SIZE, Result};

    pub(super) fn store(url: &str) -> Result<DriverStore> {
        let manager = Manager::new(url.parse()?, NoTls);
        Ok(DriverStore::new(Pool::builder(manager).max_size(POOL_SIZE).build()?))
    }

    impl Inserts for Lent {
        async fn insert(&mut self, line: &Line) -> Result<()> {
            let insert = self.get().prepare_cached(INSERT).await?;
            self.get().execute(&insert, &[&line.id, &line.tenant, &line.key]).await?;
            Ok(())
        }
    }
}

#[cfg(feature = "diesel-async-0-10")]
mod on_diesel {
    use diesel::ExpressionMethods;
    pub(super) use diesel_async::AsyncPgConnection as Lent;
    use diesel_async::{
        RunQueryDsl,
        pooled_connection::{AsyncDieselConnectionManager, deadpool::Pool},
    };
    use tower_idempotency::store::postgres::DriverStore;

    use super::{Inserts, Line, POOL_SIZE, Result};

    diesel::table! {
        sandbox_payments { id -> Text, tenant -> Text, key -> Nullable<Text>, }
    }

    pub(super) fn store(url: &str) -> Result<DriverStore> {
        let manager = AsyncDieselConnectionManager::<Lent>::new(url);
        Ok(DriverStore::new(Pool::builder(manager).max_size(POOL_SIZE).build()?))
    }

    impl Inserts for Lent {
        async fn insert(&mut self, line: &Line) -> Result<()> {
            use sandbox_payments::{id, key, table, tenant};
            let row = (id.eq(&line.id), tenant.eq(&line.tenant), key.eq(&line.key));
            diesel::insert_into(table).values(row).execute(self).await?;
            Ok(())
        }
    }
}

#[cfg(feature = "sea-orm-2")]
mod on_sea_orm {
    pub(super) use sea_orm::DatabaseTransaction as Lent;
    use sea_orm::{ConnectOptions, ConnectionTrait, DbBackend, Statement};
    use tower_idempotency::store::postgres::DriverStore;

    use super::{INSERT, Inserts, Line, Result};

    pub(super) async fn store(url: &str) -> Result<DriverStore> {
        let mut options = ConnectOptions::new(url);
        options.sqlx_logging(false);
        Ok(DriverStore::new(sea_orm::Database::connect(options).await?))
    }

    impl Inserts for Lent {
        async fn insert(&mut self, line: &Line) -> Result<()> {
            let row = [(&line.id).into(), (&line.tenant).into(), line.key.clone().into()];
            self.execute_raw(Statement::from_sql_and_values(DbBackend::Postgres, INSERT, row))
                .await?;
            Ok(())
        }
    }
}
