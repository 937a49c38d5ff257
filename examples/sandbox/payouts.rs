//! The payout handler, which pays each of many sellers in a step of its own.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::State,
    response::{IntoResponse, Response},
    routing::{MethodRouter, post},
};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tower_idempotency::{Attempt, Steps};

use crate::{
    charges::{failure, refusal},
    orders::{Order, Orders},
    step_switches::StepSwitches,
};

const STEP: &str = "pay";
const AT_ONCE: usize = 32;

/// Half of the steps that a journal may have.
const MAX_SELLERS: u32 = 50_000;

#[derive(Deserialize)]
struct Payout {
    sellers: u32,
}

pub(crate) fn route(orders: Orders) -> MethodRouter {
    post(pay_out).with_state(orders)
}

async fn pay_out(
    State(orders): State<Orders>,
    Extension(attempt): Extension<Attempt>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (sellers, switches) = match parse(&headers, &body) {
        Ok(parsed) => parsed,
        Err(cause) => return refusal(StatusCode::BAD_REQUEST, &cause),
    };
    let pay = async move |steps: Steps, _| Order { orders, steps, switches }.once(STEP, "po").await;
    let sellers = (1..=sellers).map(|seller| (seller, ()));
    match attempt.steps().each("sellers", sellers, AT_ONCE, pay).await {
        Ok(paid) => (StatusCode::CREATED, Json(json!({"paid": paid.len()}))).into_response(),
        Err(error) => failure(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn parse(headers: &HeaderMap, body: &[u8]) -> Result<(u32, StepSwitches), String> {
    let Payout { sellers } = serde_json::from_slice(body)
        .map_err(|error| format!(r#"the body must be {{"sellers": N}}: {error}"#))?;
    if sellers > MAX_SELLERS {
        return Err(format!("a payout has at most {MAX_SELLERS} sellers"));
    }
    Ok((sellers, StepSwitches::parse(headers, &[STEP])?))
}
