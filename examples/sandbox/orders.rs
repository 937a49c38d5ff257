//! The order handler, which has a step of each kind.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::State,
    routing::{MethodRouter, post},
};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tower_idempotency::{Attempt, Steps};

use crate::{
    Result,
    ledger::{Ledger, Line, StepLine},
    pauses::Pauses,
    step_switches::{Action, Side, StepSwitches},
    table::Table,
};

#[derive(Clone)]
pub(crate) struct Orders {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) pauses: Pauses,
    pub(crate) table: Table,
    /// Whether a charge that is in doubt is looked up in the ledger.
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
) -> (StatusCode, Json<Value>) {
    let failure = |status, cause: String| (status, Json(json!({"error": {"message": cause}})));
    let switches = match StepSwitches::parse(&headers) {
        Ok(switches) => switches,
        Err(cause) => return failure(StatusCode::BAD_REQUEST, cause),
    };
    match (Order { orders, steps: attempt.steps(), switches }).run().await {
        Ok(id) => (StatusCode::CREATED, Json(json!({"id": id}))),
        Err(error) => failure(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}

/// One attempt at an order.
pub(crate) struct Order {
    orders: Orders,
    pub(crate) steps: Steps,
    switches: StepSwitches,
}

impl Order {
    /// Gives the id of the charge.
    async fn run(&self) -> Result<String> {
        let Self { orders: Orders { ledger, table, has_look_up, .. }, steps, .. } = self;
        steps.repeatable("reserve", async |key| self.call("reserve", "rs", key).await).await?;
        let charge = steps.once("charge", async |key| self.call("charge", "ch", key).await);
        let id = match has_look_up {
            // The effect is one local write, which cannot land after its attempt has stopped.
            true => charge.or_find(Duration::ZERO, async |key| Ok(ledger.find_step(key)?)).await?,
            false => charge.await?,
        };
        table.write(self, &self.line("or")?).await?;
        steps.repeatable("receipt", async |key| self.call("receipt", "rc", key).await).await?;
        Ok(id)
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
