//! Stands in for three services of other people's. They keep their data in a file of their own, so
//! that they remember it when the shop is killed, and they log what they do.

use std::time::Duration;

use axum::BoxError;
use serde::{Deserialize, Serialize};
use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::{customers::Customer, orders::Order};

const BANK_TIMEOUT: Duration = Duration::from_secs(3);

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS items (name TEXT PRIMARY KEY, price INTEGER, supply INTEGER);
    CREATE TABLE IF NOT EXISTS holds (key TEXT PRIMARY KEY, item TEXT, is_released INTEGER);
    CREATE TABLE IF NOT EXISTS payments (id INTEGER PRIMARY KEY, reference TEXT, amount INTEGER, is_charged INTEGER);
    CREATE TABLE IF NOT EXISTS mails (key TEXT PRIMARY KEY, recipient TEXT, order_id INTEGER);
    INSERT OR IGNORE INTO items VALUES ('tea', 450, 1000), ('teapot', 3900, 1)";

#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) stock: Stock,
    pub(crate) bank: Bank,
    pub(crate) mail: Mail,
}

impl Services {
    pub(crate) async fn open(path: &str) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let pool = SqlitePool::connect_with(options).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        Ok(Self { stock: Stock(pool.clone()), bank: Bank(pool.clone()), mail: Mail(pool) })
    }
}

/// A warehouse that takes idempotency keys, so calls to it are repeatable.
#[derive(Clone)]
pub(crate) struct Stock(SqlitePool);

#[derive(Serialize, Deserialize)]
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

/// A payment provider without idempotency keys: every call charges.
#[derive(Clone)]
pub(crate) struct Bank(SqlitePool);

#[derive(Serialize, Deserialize)]
pub(crate) enum Payment {
    /// With the id of the charge.
    Charged(String),
    Declined,
}

impl Payment {
    fn new((id, is_charged): (i64, bool)) -> Self {
        if is_charged { Self::Charged(format!("ch_{id}")) } else { Self::Declined }
    }
}

impl Bank {
    /// The card `declined` is declined. The card `slow` is charged, and the answer takes a minute.
    pub(crate) async fn charge(
        &self,
        reference: &str,
        card: &str,
        amount: i64,
    ) -> Result<Payment, BoxError> {
        let call = async {
            let is_charged = card != "declined";
            let insert = sqlx::query("INSERT INTO payments VALUES (NULL, $1, $2, $3)");
            let done =
                insert.bind(reference).bind(amount).bind(is_charged).execute(&self.0).await?;
            info!(reference, amount, is_charged, "bank: charge");
            if card == "slow" {
                sleep(Duration::from_mins(1)).await;
            }
            Ok(Payment::new((done.last_insert_rowid(), is_charged)))
        };
        timeout(BANK_TIMEOUT, call).await.map_err(|_| "the bank did not answer in time")?
    }

    /// A look-up that fails must be an `Err`, never `None`.
    pub(crate) async fn find(&self, reference: &str) -> Result<Option<Payment>, BoxError> {
        let select = sqlx::query_as("SELECT id, is_charged FROM payments WHERE reference = $1");
        let row = select.bind(reference).fetch_optional(&self.0).await?;
        info!(reference, is_found = row.is_some(), "bank: find");
        Ok(row.map(Payment::new))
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
