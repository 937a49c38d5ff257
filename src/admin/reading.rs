//! The routes that only look.

use axum::{
    Json,
    extract::{Query, State},
};
use serde_json::{Value, json};

use super::{
    Answer,
    params::{FilterParams, KeyParams, Params},
};
use crate::{
    engine::{Record, rfc3339},
    operator::{Operator, OperatorError, Step},
};

pub(super) async fn show(State(operator): State<Operator>, params: Params<KeyParams>) -> Answer {
    let Query(KeyParams { scope, key, .. }) = params?;
    let record = operator.record(&scope, &key).await?.ok_or(OperatorError::NotFound)?;
    Ok(Json(describe(&record)))
}

pub(super) async fn list(State(operator): State<Operator>, params: Params<FilterParams>) -> Answer {
    let page = operator.records(params?.0.filter()?).await?;
    let unreadable = page.unreadable().iter().map(|record| {
        let (version, cause) = (record.version().to_string(), record.to_string());
        json!({"scope": record.scope(), "key": record.key(), "version": version, "cause": cause})
    });
    Ok(Json(json!({
        "items": page.records().iter().map(describe).collect::<Value>(),
        "unreadable": unreadable.collect::<Value>(),
        "next": page.next(),
    })))
}

fn describe(record: &Record) -> Value {
    json!({
        "scope": record.scope(),
        "key": record.key(),
        "state": record.state(),
        "version": record.version().to_string(),
        "fingerprint": record.fingerprint(),
        "method": record.method(),
        "path": record.path(),
        "attempts": record.attempts(),
        "failures": record.failures(),
        "doubt": record.doubt().map(|doubt| doubt.as_str()),
        "unknown_for_ms": record.unknown_for().map(|time| time.as_millis() as u64),
        "note": record.note(),
        "resource_id": record.resource_id(),
        "reconciler": record.reconciler(),
        "request_id": record.request_id(),
        "settled_by": record.settled_by(),
        "redacted": record.is_redacted(),
        "steps": record.steps().iter().map(|step| describe_step(record, step)).collect::<Value>(),
        "recorded_at": rfc3339(record.recorded_at()),
        "updated_at": rfc3339(record.updated_at()),
        "expires_at": record.expires_at().map(rfc3339),
    })
}

fn describe_step(record: &Record, step: &Step) -> Value {
    json!({
        "name": step.name(),
        "state": step.state(),
        // It comes from the plain fingerprint, which keyed fingerprints are there to hide.
        "key": (!record.has_keyed_fingerprint()).then(|| record.derived_key(step.name())),
        "started_at": rfc3339(step.started_at()),
        "finished_at": step.finished_at().map(rfc3339),
    })
}
