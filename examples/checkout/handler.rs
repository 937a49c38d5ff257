//! The checkout itself. Every effect is inside a step, which is what a resumable layer asks for.

use std::time::Duration;

use axum::{
    BoxError, Extension, Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tower_idempotency::{Effect, Steps};

use crate::{
    customers::Customer,
    orders::{self, Order},
    services::{Payment, Services},
};

/// Longer than a call that was given up on can take to show at the bank. For a real one, minutes.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
pub(crate) struct Cart {
    pub(crate) item: String,
    pub(crate) card: String,
}

pub(crate) async fn checkout(
    steps: Steps,
    State(Services { stock, bank, mail }): State<Services>,
    Extension(customer): Extension<Customer>,
    Json(cart): Json<Cart>,
) -> Result<Outcome, Unfinished> {
    let held =
        steps.repeatable("reserve", async |key| stock.reserve(key, &cart.item).await).await?;
    let Some(held) = held else { return Ok(Outcome::SoldOut) };
    let payment = steps
        .once("charge", async |key| bank.charge(key, &cart.card, held.price).await)
        .or_find(QUIET_PERIOD, async |key| bank.find(key).await)
        .await?;
    let Payment::Charged(charge) = payment else {
        steps.repeatable("release", async |_| stock.release(&held).await).await?;
        return Ok(Outcome::Declined);
    };
    let order = steps
        .transaction("order", async |tx| orders::insert(tx, &customer, &cart.item, &charge).await)
        .await?;
    steps.repeatable("receipt", async |key| mail.send(key, &customer, &order).await).await?;
    Ok(Outcome::Placed(order))
}

/// How a checkout ends. A declined card is an end like any other, and not an error.
pub(crate) enum Outcome {
    Placed(Order),
    SoldOut,
    Declined,
}

impl IntoResponse for Outcome {
    fn into_response(self) -> Response {
        let response = match self {
            Self::Placed(order) => (StatusCode::CREATED, Json(order)).into_response(),
            Self::SoldOut => (StatusCode::UNPROCESSABLE_ENTITY, "Not in stock.\n").into_response(),
            Self::Declined => (StatusCode::PAYMENT_REQUIRED, "Declined.\n").into_response(),
        };
        // Unmarked, a refusal such as 422 would leave the checkout to be resumed.
        (Effect::Committed, response).into_response()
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
