//! The rule that is evaluated, and what it is evaluated on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// JSON as it was sent. A `Value` would round long numbers in the record of a decision.
pub(crate) type Verbatim = Box<RawValue>;

const APPROVAL_LIMIT: f64 = 10_000.0;

#[derive(Deserialize, Serialize)]
pub(crate) struct Context {
    pub(crate) decision_type: String,
    fields: BTreeMap<String, Verbatim>,
    evidence: Option<Verbatim>,
    source_artifact: Option<Verbatim>,
    pub(crate) metadata: Option<BTreeMap<String, Verbatim>>,
}

#[derive(Serialize)]
pub(crate) struct Evaluation {
    outcome: &'static str,
    reason: &'static str,
}

pub(crate) fn evaluate(context: &Context) -> Evaluation {
    let amount = context.fields.get("amount").and_then(|json| json.get().parse::<f64>().ok());
    let (outcome, reason) = match amount {
        None => ("review", "there is no amount to judge"),
        Some(..=0.0) => ("deny", "the amount is not positive"),
        Some(..=APPROVAL_LIMIT) => ("approve", "the amount is within the limit"),
        Some(_) if context.evidence.is_some() => ("review", "the amount is over the limit"),
        Some(_) => ("deny", "the amount is over the limit, with no evidence"),
    };
    Evaluation { outcome, reason }
}
