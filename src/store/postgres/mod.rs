//! The store in a PostgreSQL table, through any driver.
//!
//! [`DriverStore`] has all the SQL, the batching and the rules. It reaches the database through a
//! [`Driver`], which only connects, begins transactions and runs statements. Replicas on different
//! drivers can share a table.
//!
//! | Feature | The [`Driver`] | What handlers borrow |
//! |---|---|---|
//! | `deadpool-postgres-0-15` | `deadpool_postgres::Pool` | `deadpool_postgres_0_15::OwnedTransaction` |
//! | `diesel-async-0-10` | diesel-async's deadpool or bb8 `Pool` | `AsyncPgConnection` |
//! | `sea-orm-2` | `DatabaseConnection` | `DatabaseTransaction` |

mod calls;
#[cfg(feature = "deadpool-postgres-0-15")]
pub mod deadpool_postgres_0_15;
#[cfg(feature = "diesel-async-0-10")]
mod diesel_async_0_10;
mod driver;
mod lending;
mod scans;
mod schema;
#[cfg(feature = "sea-orm-2")]
mod sea_orm_2;
#[cfg(feature = "postgres")]
mod sqlx_0_9;
mod statements;
mod store;
mod transaction;

#[cfg(feature = "postgres")]
pub use self::sqlx_0_9::PostgresStore;
pub use self::{
    driver::{Argument, Connection, Driver, DriverError, Transaction},
    store::DriverStore,
};
