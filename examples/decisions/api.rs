//! The routes. All they do for idempotency is to read the key and to name the decision.

use std::{fmt::Display, time::SystemTime};

use axum::{
    Json,
    extract::{Query, State, rejection::JsonRejection},
    http::{HeaderMap, StatusCode},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::to_raw_value};
use tower_idempotency::{Attempt, Effect};

use crate::{
    journal::Journal,
    policy::{self, Context, Evaluation, Verbatim},
};

pub(crate) const TENANT: &str = "x-tenant-id";

const MAX_PAGE: u32 = 1000;

#[derive(Deserialize, Serialize)]
pub(crate) struct Submission {
    context: Context,
    options: Option<Options>,
    action: Option<Verbatim>,
    evidence_manifest: Option<Verbatim>,
    evidence_manifest_digest: Option<Verbatim>,
}

#[derive(Deserialize, Serialize)]
struct Options {
    chain: Option<Verbatim>,
}

#[derive(Serialize)]
struct Decision<'a> {
    id: &'a str,
    idempotency_key: Option<&'a str>,
    recorded_at: String,
    #[serde(flatten)]
    evaluation: Evaluation,
    #[serde(flatten)]
    submission: Submission,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Recorded {
    pub(crate) is_new: bool,
    pub(crate) decision: Verbatim,
}

#[derive(Deserialize)]
pub(crate) struct Paging {
    limit: Option<u32>,
}

#[derive(Serialize)]
pub(crate) struct Page {
    items: Vec<Verbatim>,
}

pub(crate) async fn record(
    State(journal): State<Journal>,
    attempt: Option<Attempt>,
    headers: HeaderMap,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<(StatusCode, Json<Recorded>), Failure> {
    let (tenant, mut submission) = (require_tenant(&headers)?, validate(body)?);
    let evaluation = policy::evaluate(&submission.context);

    // These members are the server's to write, which is why the fingerprint excludes them.
    let metadata = submission.context.metadata.get_or_insert_default();
    metadata.retain(|name, _| !name.starts_with("agent_licence_"));
    metadata.insert("agent_licence_holder".into(), to_raw_value(&tenant).map_err(internal)?);
    metadata.insert("correlation_id".into(), to_raw_value(&new_id("cor")).map_err(internal)?);

    let (id, key) = (new_id("dec"), attempt.as_ref().map(Attempt::key));
    let recorded_at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let decision = Decision { id: &id, idempotency_key: key, recorded_at, evaluation, submission };
    let decision = to_raw_value(&decision).map_err(internal)?;
    journal.append(&id, &tenant, key, &decision).await.map_err(internal)?;
    if let Some(attempt) = attempt {
        attempt.set_resource_id(id);
    }
    Ok((StatusCode::CREATED, Json(Recorded { is_new: true, decision })))
}

pub(crate) async fn evaluate(
    headers: HeaderMap,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Evaluation>, Failure> {
    require_tenant(&headers)?;
    Ok(Json(policy::evaluate(&validate(body)?.context)))
}

pub(crate) async fn list(
    State(journal): State<Journal>,
    headers: HeaderMap,
    Query(paging): Query<Paging>,
) -> Result<Json<Page>, Failure> {
    let (tenant, limit) = (require_tenant(&headers)?, paging.limit.unwrap_or(100));
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(invalid(StatusCode::BAD_REQUEST, format!("limit must be 1 to {MAX_PAGE}")));
    }
    Ok(Json(Page { items: journal.newest(&tenant, limit).await.map_err(internal)? }))
}

/// The tenant, read as the layer reads its scope.
fn tenant(headers: &HeaderMap) -> Option<String> {
    let mut values = headers.get_all(TENANT).iter();
    let (Some(value), None) = (values.next(), values.next()) else { return None };
    let name = str::from_utf8(value.as_bytes().trim_ascii()).ok()?;
    (!name.is_empty()).then(|| name.to_owned())
}

fn require_tenant(headers: &HeaderMap) -> Result<String, Failure> {
    tenant(headers).ok_or_else(|| invalid(StatusCode::BAD_REQUEST, "send one X-Tenant-Id header"))
}

fn validate(body: Result<Json<Submission>, JsonRejection>) -> Result<Submission, Failure> {
    let Json(submission) = body.map_err(|error| invalid(error.status(), error.body_text()))?;
    if submission.context.decision_type.trim().is_empty() {
        return Err(invalid(StatusCode::UNPROCESSABLE_ENTITY, "context.decision_type is blank"));
    }
    Ok(submission)
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

type Failure = (StatusCode, Effect, Json<Value>);

/// Nothing has happened, so the key stays free for a corrected request.
fn invalid(status: StatusCode, message: impl Serialize) -> Failure {
    let body = json!({"error": {"code": "INVALID_REQUEST", "message": message}});
    (status, Effect::Refused, Json(body))
}

/// After a 500 the effect is unknown, and the retry has the reconciler look.
fn internal(error: impl Display) -> Failure {
    tracing::error!(%error, "a request failed");
    let body = json!({"error": {"code": "INTERNAL", "message": "Retry with the same key."}});
    (StatusCode::INTERNAL_SERVER_ERROR, Effect::Unknown, Json(body))
}
