//! The checkout itself. Every effect is inside a step, which is what a resumable layer asks for.

use std::time::Duration;

use axum::{
    BoxError, Extension, Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::json;
use tower_idempotency::{Effect, Steps};

use crate::{
    bank::{Bank, Charge, Status},
    customers::Customer,
    orders::{self, Order},
    services::{Held, Services, Stock},
};

/// Longer than a call that was given up on can take to show at the bank. For a real one, minutes.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

const HALF_AN_HOUR: Duration = Duration::from_mins(30);
const EVERY_MINUTE: Duration = Duration::from_mins(1);

#[derive(Deserialize)]
pub(crate) struct Cart {
    item: String,
    card: String,
    address: String,
}

pub(crate) async fn checkout(
    steps: Steps,
    State(Services { stock, bank, carrier, mail }): State<Services>,
    Extension(customer): Extension<Customer>,
    Json(Cart { item, card, address }): Json<Cart>,
) -> Result<Outcome, Unfinished> {
    let held = steps.repeatable("reserve", async |key| stock.reserve(key, &item).await).await?;
    let Some(held) = held else { return Ok(Outcome::SoldOut) };
    steps.on_undo("reserve", release(stock, held.clone()));
    let charge = steps
        .once("charge", async |key| bank.charge(key, &card, held.price).await)
        .or_find(QUIET_PERIOD, async |key| bank.find(key).await)
        .await?;
    steps.on_undo("charge", refund(bank.clone(), charge.id));
    if !is_paid(&steps, &bank, &charge).await? {
        return steps.undo(Outcome::Declined).await;
    }
    // No undo names this step, so a parcel that has left is the point of no return.
    if !steps.repeatable("ship", async |key| carrier.ship(key, &item, &address).await).await? {
        steps.needs_no_undo("ship");
        return steps.undo(Outcome::Undeliverable).await;
    }
    let order = steps
        .transaction("order", async |tx| orders::insert(tx, &customer, &item, &charge).await)
        .await?;
    steps.repeatable("receipt", async |key| mail.send(key, &customer, &order).await).await?;
    Ok(Outcome::Placed(order))
}

/// Waits for the bank's webhook, if the customer has to confirm the charge there.
async fn is_paid(steps: &Steps, bank: &Bank, charge: &Charge) -> sqlx::Result<bool> {
    if charge.status != Status::Pending {
        return Ok(charge.status == Status::Paid);
    }
    let status = steps
        .wait("confirm", charge.id, HALF_AN_HOUR)
        .across_scopes() // The bank chooses the id, and does not know our customers.
        .meanwhile((StatusCode::ACCEPTED, Json(json!({"confirm_at": charge.page()}))))
        .or_find(EVERY_MINUTE, async || bank.final_status(charge.id).await)
        .await?;
    Ok(status == Some(Status::Paid))
}

type Undoing = BoxFuture<'static, sqlx::Result<()>>;

fn release(stock: Stock, held: Held) -> impl FnOnce(Steps) -> Undoing {
    move |steps| {
        Box::pin(
            async move { steps.repeatable("release", async |_| stock.release(&held).await).await },
        )
    }
}

/// It also voids a charge that is pending, so that a confirmation after the deadline takes no money.
fn refund(bank: Bank, charge: i64) -> impl FnOnce(Steps) -> Undoing {
    move |steps| {
        Box::pin(
            async move { steps.repeatable("refund", async |_| bank.reverse(charge).await).await },
        )
    }
}

/// How a checkout ends. A declined card is an end like any other, and not an error.
pub(crate) enum Outcome {
    Placed(Order),
    SoldOut,
    Declined,
    Undeliverable,
}

impl IntoResponse for Outcome {
    fn into_response(self) -> Response {
        let (status, cause) = match self {
            Self::Placed(order) => return (StatusCode::CREATED, Json(order)).into_response(),
            Self::SoldOut => (StatusCode::UNPROCESSABLE_ENTITY, "Not in stock.\n"),
            Self::Declined => (StatusCode::PAYMENT_REQUIRED, "Declined.\n"),
            Self::Undeliverable => (StatusCode::UNPROCESSABLE_ENTITY, "We do not ship there.\n"),
        };
        // A step has run, so this is the key's answer for good, and no refusal to be corrected.
        (status, Effect::Committed, cause).into_response()
    }
}

/// A step has failed. The 500 leaves the checkout to a retry or to the finisher.
pub(crate) struct Unfinished(BoxError);

impl<E: Into<BoxError>> From<E> for Unfinished {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Unfinished {
    fn into_response(self) -> Response {
        tracing::warn!(cause = %self.0, "a checkout was interrupted");
        let advice = "Not finished yet. Retry with the same key.\n";
        (StatusCode::INTERNAL_SERVER_ERROR, advice).into_response()
    }
}
