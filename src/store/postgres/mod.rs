//! The store in a PostgreSQL table, through any driver.
//!
//! [`DriverStore`] has all the SQL, the batching and the rules. It reaches the database through a
//! [`Driver`], which only connects, begins transactions and runs statements. Replicas on different
//! drivers can share a table.

mod calls;
mod connections;
mod driver;
mod lending;
mod opening;
mod row;
mod schema;
#[cfg(feature = "postgres")]
mod sqlx_driver;
#[cfg(feature = "postgres")]
mod sqlx_store;
mod statements;
mod store;
#[cfg(all(test, feature = "postgres"))]
mod tests;
mod transaction;

#[cfg(feature = "postgres")]
pub use self::sqlx_store::PostgresStore;
pub use self::{
    driver::{Argument, Connection, Driver, DriverError, Transaction},
    store::DriverStore,
};
