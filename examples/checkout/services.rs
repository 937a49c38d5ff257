//! Stands in for four services of other people's. They keep their data in a file of their own, so
//! that they remember it when the shop is killed, and they log what they do.

use serde::{Deserialize, Serialize};
use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tracing::info;

use crate::{bank::Bank, customers::Customer, orders::Order};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS items (name TEXT PRIMARY KEY, price INTEGER, supply INTEGER);
    CREATE TABLE IF NOT EXISTS holds (key TEXT PRIMARY KEY, item TEXT, is_released INTEGER);
    CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, reference TEXT, amount INTEGER, status TEXT);
    CREATE TABLE IF NOT EXISTS parcels (key TEXT PRIMARY KEY, item TEXT, address TEXT);
    CREATE TABLE IF NOT EXISTS mails (key TEXT PRIMARY KEY, recipient TEXT, order_id INTEGER);
    INSERT OR IGNORE INTO items VALUES ('tea', 450, 1000), ('teapot', 3900, 1)";

#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) stock: Stock,
    pub(crate) bank: Bank,
    pub(crate) carrier: Carrier,
    pub(crate) mail: Mail,
}

impl Services {
    pub(crate) async fn open(path: &str) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let pool = SqlitePool::connect_with(options).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        Ok(Self {
            stock: Stock(pool.clone()),
            bank: Bank(pool.clone()),
            carrier: Carrier(pool.clone()),
            mail: Mail(pool),
        })
    }
}

/// A warehouse that takes idempotency keys, so calls to it are repeatable.
#[derive(Clone)]
pub(crate) struct Stock(SqlitePool);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    key: String,
    pub(crate) price: i64,
}

impl Stock {
    /// Sets one of an item aside, if there is one.
    pub(crate) async fn reserve(&self, key: &str, item: &str) -> sqlx::Result<Option<Held>> {
        let hold = "INSERT OR IGNORE INTO holds SELECT $1, name, false FROM items WHERE name = $2 \
            AND supply > (SELECT count(*) FROM holds WHERE item = $2 AND NOT is_released)";
        sqlx::query(hold).bind(key).bind(item).execute(&self.0).await?;
        let price = "SELECT price FROM holds JOIN items ON item = name WHERE key = $1";
        let price = sqlx::query_scalar(price).bind(key).fetch_optional(&self.0).await?;
        info!(key, item, is_held = price.is_some(), "stock: reserve");
        Ok(price.map(|price| Held { key: key.to_owned(), price }))
    }

    pub(crate) async fn release(&self, held: &Held) -> sqlx::Result<()> {
        let release = sqlx::query("UPDATE holds SET is_released = true WHERE key = $1");
        release.bind(&held.key).execute(&self.0).await?;
        info!(key = held.key, "stock: release");
        Ok(())
    }
}

/// A carrier that takes idempotency keys. A parcel that has left cannot be called back.
#[derive(Clone)]
pub(crate) struct Carrier(SqlitePool);

impl Carrier {
    /// Gives `false` for the address `moon`.
    pub(crate) async fn ship(&self, key: &str, item: &str, address: &str) -> sqlx::Result<bool> {
        let is_shipped = address != "moon";
        if is_shipped {
            let insert = sqlx::query("INSERT OR IGNORE INTO parcels VALUES ($1, $2, $3)");
            insert.bind(key).bind(item).bind(address).execute(&self.0).await?;
        }
        info!(key, item, is_shipped, "carrier: ship");
        Ok(is_shipped)
    }
}

/// A mail service that takes idempotency keys.
#[derive(Clone)]
pub(crate) struct Mail(SqlitePool);

impl Mail {
    pub(crate) async fn send(&self, key: &str, to: &Customer, order: &Order) -> sqlx::Result<()> {
        let insert = sqlx::query("INSERT OR IGNORE INTO mails VALUES ($1, $2, $3)");
        insert.bind(key).bind(&to.0).bind(order.id).execute(&self.0).await?;
        info!(key, to = to.0, order = order.id, "mail: receipt");
        Ok(())
    }
}
