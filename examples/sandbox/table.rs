//! The table `sandbox_payments`, and the step that writes an order into it.

// Without a SQL store there is no table.
#![cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code, unused_variables))]

use std::any::Any;

#[cfg(feature = "postgres")]
use crate::drivers::{Database, Within};
use crate::{Result, ledger::Line, orders::Order, step_switches::Side};

/// The key has no unique constraint, so only the layer keeps a row from being doubled.
pub(crate) const CREATE: &str = "CREATE TABLE IF NOT EXISTS sandbox_payments \
    (id text PRIMARY KEY, tenant text NOT NULL, key text)";

pub(crate) const INSERT: &str =
    "INSERT INTO sandbox_payments (id, tenant, key) VALUES ($1, $2, $3)";

/// Where the table is, if the store's database can have one.
#[derive(Clone)]
pub(crate) enum Table {
    None,
    #[cfg(feature = "postgres")]
    Postgres(Database),
    #[cfg(feature = "sqlite")]
    Sqlite,
}

impl Table {
    /// Creates the table in the store's file.
    #[cfg(feature = "sqlite")]
    pub(crate) async fn beside(store: &tower_idempotency::SqliteStore) -> Result<Self> {
        use sqlx::ConnectOptions;
        // Another server may be writing, and the pool's own connections hardly wait for its lock.
        let options = (*store.pool().connect_options()).clone();
        let options = options.busy_timeout(std::time::Duration::from_secs(30));
        sqlx::raw_sql(CREATE).execute(&mut options.connect().await?).await?;
        Ok(Self::Sqlite)
    }

    /// Runs the step `order`, if there is a table.
    pub(crate) async fn write(&self, order: &Order, line: &Line) -> Result<()> {
        match self {
            Self::None => Ok(()),
            #[cfg(feature = "postgres")]
            Self::Postgres(database) => database.insert(Within::StepOf(order), line).await,
            #[cfg(feature = "sqlite")]
            Self::Sqlite => order_step::<sqlx::SqliteConnection>(order, line).await,
        }
    }
}

/// What a driver lends.
pub(crate) trait Inserts: Any + Send {
    fn insert(&mut self, line: &Line) -> impl Future<Output = Result<()>> + Send;
}

pub(crate) async fn order_step<C: Inserts>(order: &Order, line: &Line) -> Result<()> {
    let write = async |transaction: &mut C| {
        order.obey(Side::Before, "order").await?;
        transaction.insert(line).await?;
        order.obey(Side::After, "order").await
    };
    order.steps.transaction("order", write).await
}

#[cfg(feature = "sqlite")]
impl Inserts for sqlx::SqliteConnection {
    async fn insert(&mut self, line: &Line) -> Result<()> {
        sqlx::query(INSERT).bind(&line.id).bind(&line.tenant).bind(&line.key).execute(self).await?;
        Ok(())
    }
}
