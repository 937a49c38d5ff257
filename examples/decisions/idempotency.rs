//! What counts as the same decision, and how its retries are answered.

use std::time::Duration;

use axum::{
    BoxError,
    body::Bytes,
    http::{Response, StatusCode},
};
use serde_json::{Value, json};
use tower_idempotency::{
    Code, IdempotencyLayer, KeySource, Record, Rejection, Reply, Resolution, Scope, SqliteStore,
    fingerprint::{InvalidPointer, Selection},
    reconciler_fn,
};

use crate::{
    api::{Recorded, TENANT},
    journal::Journal,
};

pub(crate) fn layer(
    store: SqliteStore,
    journal: Journal,
) -> Result<IdempotencyLayer<SqliteStore>, InvalidPointer> {
    let content = ["decision_type", "fields", "evidence", "source_artifact", "metadata"];
    let selection = Selection::new()
        .covers(content.map(|member| format!("/context/{member}")))?
        .excludes(["/context/metadata/correlation_id", "/context/metadata/agent_licence_*"])?
        .ignores([
            "/action",
            "/options/chain",
            "/evidence_manifest",
            "/evidence_manifest_digest",
        ])?;
    // This scope also keeps each response to the credentials that first sent its key.
    Ok(IdempotencyLayer::new(store, Scope::header(TENANT))
        .key_source(KeySource::json_pointer("/options/idempotency_key")?)
        .selection(selection)
        .wait(Duration::from_secs(5))
        // No longer than the wait, so that the first retry after a crash gets its decision.
        .lease(Duration::from_secs(5))
        // This API's clients retry only 5xx.
        .status(Code::InFlight, StatusCode::SERVICE_UNAVAILABLE)
        .status(Code::LimitReached, StatusCode::SERVICE_UNAVAILABLE)
        .rewrite_replay(say_not_new)
        .rewrite_rejection(speak_of_decisions)
        // No quiet period: `Journal::find` waits for any write that may still land.
        .reconciler(
            "decisions",
            Duration::ZERO,
            reconciler_fn(move |record| look_up(journal, record))
                .endpoint("POST /v1/decisions/record"),
        ))
}

fn say_not_new(response: &mut Response<Bytes>) {
    if let Ok(first) = serde_json::from_slice::<Recorded>(response.body())
        && let Ok(body) = serde_json::to_vec(&Recorded { is_new: false, ..first })
    {
        *response.status_mut() = StatusCode::OK;
        *response.body_mut() = body.into();
    }
}

fn speak_of_decisions(rejection: &Rejection, response: &mut Response<Bytes>) {
    let mut details = rejection.details().clone();
    if let Some(id) = details.remove("existing_resource_id") {
        details.insert("existing_decision_id".into(), id);
    }
    if let Some(Value::Object(remedy)) = details.get_mut("remedy")
        && let Some(advice) = remedy.remove("to_replay_the_recorded_response")
    {
        remedy.insert("to_replay_the_recorded_decision".into(), advice);
    }
    let (code, message) = (rejection.code().as_str(), rejection.message());
    let body = json!({"error": {"code": code, "message": message, "details": details}});
    *response.body_mut() = body.to_string().into();
}

/// Finds out whether an attempt that crashed or failed had recorded its decision.
async fn look_up(journal: Journal, record: Record) -> Result<Resolution, BoxError> {
    let Some((id, decision)) = journal.find(record.scope(), record.key()).await? else {
        return Ok(Resolution::NotApplied);
    };
    let reply = Reply::json(StatusCode::CREATED, &Recorded { is_new: true, decision })?;
    Ok(Resolution::Applied(reply.resource_id(id)))
}
