//! The payment handler, which waits for a confirmation and can be undone.

use std::time::Duration;

use axum::{
    Extension,
    extract::State,
    response::Response,
    routing::{MethodRouter, post},
};
use http::{HeaderMap, StatusCode};
use serde_json::json;
use tower_idempotency::{Attempt, Reply};

use crate::{
    Result,
    charges::refusal,
    confirmations::{Bank, WAIT},
    orders::{Order, Orders, answer},
    step_switches::StepSwitches,
};

const STEPS: [&str; 5] = ["reserve", "charge", "ship", "refund", "release"];

#[derive(Clone)]
pub(crate) struct Payments {
    pub(crate) orders: Orders,
    pub(crate) bank: Bank,
    pub(crate) confirm_within: Duration,
}

impl Payments {
    pub(crate) fn route(self) -> MethodRouter {
        post(pay).with_state(self)
    }

    /// Gives the id of the charge.
    async fn run(&self, order: Order) -> Result<String> {
        let (steps, attempt) = (&order.steps, order.steps.attempt());
        order.repeatable("reserve", "rs").await?;
        let undo = order.clone();
        steps.on_undo("reserve", async move |_| undo.repeatable("release", "rl").await);
        let id = order.once("charge", "ch").await?;
        let undo = order.clone();
        steps.on_undo("charge", async move |_| undo.once("refund", "re").await);

        let every = (self.confirm_within / 10).max(Duration::from_secs(1));
        let confirmed = steps
            .wait(WAIT, attempt.key(), self.confirm_within)
            .or_find(every, async || self.bank.find(attempt.scope(), attempt.key()))
            .await?;
        if confirmed != Some(true) {
            let message = confirmed.map_or("it was not confirmed in time", |_| "it was declined");
            let body = json!({"error": {"message": message}});
            let declined = Reply::json(StatusCode::PAYMENT_REQUIRED, &body)?;
            return steps.undo(declined).await;
        }
        order.once("ship", "sh").await?;
        Ok(id)
    }
}

async fn pay(
    State(payments): State<Payments>,
    Extension(attempt): Extension<Attempt>,
    headers: HeaderMap,
) -> Response {
    let switches = match StepSwitches::parse(&headers, &STEPS) {
        Ok(switches) => switches,
        Err(cause) => return refusal(StatusCode::BAD_REQUEST, &cause),
    };
    let order = Order { orders: payments.orders.clone(), steps: attempt.steps(), switches };
    answer(payments.run(order).await)
}
