//! Each driver's pool, and a handler's statements in that driver's own style.

use axum::BoxError;
use deadpool_postgres::tokio_postgres::NoTls;
use diesel_async::{
    AsyncConnection, AsyncPgConnection, RunQueryDsl,
    pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool},
};
use sea_orm::{ConnectOptions, ConnectionTrait, DatabaseTransaction, TransactionTrait};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tower_idempotency::{
    async_trait,
    store::{
        conformance::Handler,
        postgres::{Driver, deadpool_postgres_0_15::OwnedTransaction},
    },
};

use crate::support::PATIENCE;

pub(super) trait Adapter: Handler + Copy {
    async fn pool(self, url: &str, size: u8) -> impl Driver + Clone;
}

#[derive(Clone, Copy)]
pub(super) struct Sqlx;

#[async_trait]
impl Handler for Sqlx {
    type Lent = PgConnection;

    async fn execute(&self, lent: &mut PgConnection, sql: &str) -> Result<u64, BoxError> {
        Ok(sqlx::query(AssertSqlSafe(sql)).execute(lent).await?.rows_affected())
    }

    async fn nest(&self, lent: &mut PgConnection, statements: &[&str]) -> Result<(), BoxError> {
        let mut nested = lent.begin().await?;
        for sql in statements {
            self.execute(&mut nested, sql).await?;
        }
        Ok(nested.commit().await?)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Deadpool;

impl Adapter for Deadpool {
    async fn pool(self, url: &str, size: u8) -> impl Driver + Clone {
        let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), NoTls);
        deadpool_postgres::Pool::builder(manager).max_size(size.into()).build().unwrap()
    }
}

#[async_trait]
impl Handler for Deadpool {
    type Lent = OwnedTransaction;

    async fn execute(&self, lent: &mut OwnedTransaction, sql: &str) -> Result<u64, BoxError> {
        Ok(lent.get().execute(sql, &[]).await?)
    }

    async fn nest(&self, lent: &mut OwnedTransaction, statements: &[&str]) -> Result<(), BoxError> {
        let nested = lent.transaction().await?;
        for sql in statements {
            nested.execute(*sql, &[]).await?;
        }
        Ok(nested.commit().await?)
    }
}

/// On a bb8 pool, or else on deadpool's.
#[derive(Clone, Copy)]
pub(super) struct Diesel<const ON_BB8: bool>;

impl Adapter for Diesel<false> {
    async fn pool(self, url: &str, size: u8) -> impl Driver + Clone {
        let manager = AsyncDieselConnectionManager::<AsyncPgConnection>::new(url);
        deadpool::Pool::builder(manager).max_size(size.into()).build().unwrap()
    }
}

impl Adapter for Diesel<true> {
    async fn pool(self, url: &str, size: u8) -> impl Driver + Clone {
        let manager = AsyncDieselConnectionManager::<AsyncPgConnection>::new(url);
        let pool = bb8::Pool::builder().max_size(size.into()).connection_timeout(PATIENCE);
        pool.build(manager).await.unwrap()
    }
}

#[async_trait]
impl<const ON_BB8: bool> Handler for Diesel<ON_BB8> {
    type Lent = AsyncPgConnection;

    async fn execute(&self, lent: &mut AsyncPgConnection, sql: &str) -> Result<u64, BoxError> {
        Ok(diesel::sql_query(sql).execute(lent).await? as u64)
    }

    async fn nest(&self, lent: &mut Self::Lent, statements: &[&str]) -> Result<(), BoxError> {
        let script: Vec<_> = statements.iter().map(|sql| diesel::sql_query(*sql)).collect();
        lent.transaction(async move |nested| {
            for statement in script {
                statement.execute(nested).await?;
            }
            Ok(())
        })
        .await
    }
}

#[derive(Clone, Copy)]
pub(super) struct SeaOrm;

impl Adapter for SeaOrm {
    async fn pool(self, url: &str, size: u8) -> impl Driver + Clone {
        let mut options = ConnectOptions::new(url);
        options.max_connections(size.into()).acquire_timeout(PATIENCE);
        sea_orm::Database::connect(options).await.unwrap()
    }
}

#[async_trait]
impl Handler for SeaOrm {
    type Lent = DatabaseTransaction;

    async fn execute(&self, lent: &mut DatabaseTransaction, sql: &str) -> Result<u64, BoxError> {
        Ok(lent.execute_unprepared(sql).await?.rows_affected())
    }

    async fn nest(&self, lent: &mut Self::Lent, statements: &[&str]) -> Result<(), BoxError> {
        let mut nested = lent.begin().await?;
        for sql in statements {
            self.execute(&mut nested, sql).await?;
        }
        Ok(nested.commit().await?)
    }
}
