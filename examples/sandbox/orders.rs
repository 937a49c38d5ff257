//! The order handler, which has a step of each kind.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Response},
    routing::{MethodRouter, post},
};
use http::{HeaderMap, StatusCode};
use serde_json::json;
use tower_idempotency::{Attempt, Steps};

use crate::{
    Result,
    charges::{failure, refusal},
    ledger::{Ledger, Line, StepLine},
    pauses::Pauses,
    step_switches::{Action, Side, StepSwitches},
    table::Table,
};

const STEPS: [&str; 4] = ["reserve", "charge", "order", "receipt"];

#[derive(Clone)]
pub(crate) struct Orders {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) pauses: Pauses,
    pub(crate) table: Table,
    /// Whether a `once` step that is in doubt is looked up in the ledger.
    pub(crate) has_look_up: bool,
}

impl Orders {
    pub(crate) fn route(self) -> MethodRouter {
        post(take_order).with_state(self)
    }
}

async fn take_order(
    State(orders): State<Orders>,
    Extension(attempt): Extension<Attempt>,
    headers: HeaderMap,
) -> Response {
    match StepSwitches::parse(&headers, &STEPS) {
        Ok(switches) => answer(Order { orders, steps: attempt.steps(), switches }.run().await),
        Err(cause) => refusal(StatusCode::BAD_REQUEST, &cause),
    }
}

/// The response that names a charge, or a step's error.
pub(crate) fn answer(charge: Result<String>) -> Response {
    match charge {
        Ok(id) => (StatusCode::CREATED, Json(json!({"id": id}))).into_response(),
        Err(error) => failure(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

/// One attempt at an order, a payment or an item of a payout.
#[derive(Clone)]
pub(crate) struct Order {
    pub(crate) orders: Orders,
    pub(crate) steps: Steps,
    pub(crate) switches: StepSwitches,
}

impl Order {
    /// Gives the id of the charge.
    async fn run(&self) -> Result<String> {
        self.repeatable("reserve", "rs").await?;
        let id = self.once("charge", "ch").await?;
        self.orders.table.write(self, &self.line("or")?).await?;
        self.repeatable("receipt", "rc").await?;
        Ok(id)
    }

    pub(crate) async fn repeatable(&self, step: &str, prefix: &str) -> Result<String> {
        self.steps.repeatable(step, async |key| self.call(step, prefix, key).await).await
    }

    pub(crate) async fn once(&self, step: &str, prefix: &str) -> Result<String> {
        let Orders { ledger, has_look_up, .. } = &self.orders;
        let once = self.steps.once(step, async |key| self.call(step, prefix, key).await);
        match has_look_up {
            // The effect is one local write, which cannot land after its attempt has stopped.
            true => once.or_find(Duration::ZERO, async |key| Ok(ledger.find_step(key)?)).await,
            false => once.await,
        }
    }

    /// Appends a step's line, and gives its id.
    async fn call(&self, step: &str, prefix: &str, key: &str) -> Result<String> {
        let line = self.line(prefix)?;
        self.obey(Side::Before, step).await?;
        self.orders.ledger.append(&StepLine { line: &line, step, r#ref: key })?;
        self.obey(Side::After, step).await?;
        Ok(line.id)
    }

    /// Its id is new each time, so that two executions can be told apart.
    fn line(&self, prefix: &str) -> Result<Line> {
        let attempt = self.steps.attempt();
        Ok(Line {
            id: format!("{prefix}_{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
            tenant: attempt.scope().to_owned(),
            key: Some(attempt.key().to_owned()),
        })
    }

    /// Does what the switches ask for at this point.
    pub(crate) async fn obey(&self, side: Side, step: &str) -> Result<()> {
        match self.switches.at(side, step) {
            Some(Action::Fail) => return Err(format!("{step} failed, as asked").into()),
            Some(Action::Pause(pause)) => self.orders.pauses.take(Some(pause)).await,
            None => {}
        }
        Ok(())
    }
}
