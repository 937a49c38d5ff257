//! The shop's own table, which is in the same database as the idempotency records.

use axum::{Extension, Json, extract::State, http::StatusCode};
use serde::{Deserialize, Serialize};
use sqlx::{SqliteConnection, SqlitePool};

use crate::{bank::Charge, customers::Customer};

pub(crate) const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS orders \
    (id INTEGER PRIMARY KEY, customer TEXT NOT NULL, item TEXT NOT NULL, charge TEXT NOT NULL)";

/// It is a step's value, so a later version must still be able to read its JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) id: i64,
    item: String,
    charge: String,
}

pub(crate) async fn insert(
    transaction: &mut SqliteConnection,
    customer: &Customer,
    item: &str,
    charge: &Charge,
) -> sqlx::Result<Order> {
    let charge = format!("ch_{}", charge.id);
    let insert = sqlx::query("INSERT INTO orders (customer, item, charge) VALUES ($1, $2, $3)");
    let done = insert.bind(&customer.0).bind(item).bind(&charge).execute(transaction).await?;
    Ok(Order { id: done.last_insert_rowid(), item: item.to_owned(), charge })
}

/// The caller's latest orders.
pub(crate) async fn list(
    State(pool): State<SqlitePool>,
    Extension(customer): Extension<Customer>,
) -> Result<Json<Vec<Order>>, StatusCode> {
    let select =
        "SELECT id, item, charge FROM orders WHERE customer = $1 ORDER BY id DESC LIMIT 100";
    let rows = sqlx::query_as(select).bind(customer.0).fetch_all(&pool).await;
    let rows = rows.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(Json(rows.into_iter().map(|(id, item, charge)| Order { id, item, charge }).collect()))
}
