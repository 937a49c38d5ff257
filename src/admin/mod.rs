//! The [operator API](crate::operator) as JSON routes.
//!
//! **They have no authentication of their own**, and reach every scope. Mount them behind yours.
//!
//! They show (`GET /record`), list (`GET /records`), resolve (`POST /resolve`), free (`DELETE /record`),
//! erase (`DELETE /records`) and purge (`POST /purge`). `docs/runbook.md` has their parameters.
//!
//! ```
//! use axum::{Router, extract::Request, http::StatusCode, middleware::map_request};
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, admin};
//!
//! # fn is_operator(_: &Request) -> bool { false }
//! async fn operators_only(request: Request) -> Result<Request, StatusCode> {
//!     if is_operator(&request) { Ok(request) } else { Err(StatusCode::UNAUTHORIZED) }
//! }
//!
//! let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"));
//! let routes = admin::router(layer.engine().operator()).layer(map_request(operators_only));
//! let app: Router = Router::new().nest("/admin", routes);
//! ```

mod failure;
mod resolution;

use axum::{
    Json, Router,
    extract::{Query, State, rejection::QueryRejection},
    routing::{get, post},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use self::{failure::Failure, resolution::parse_version};
use crate::{
    engine::{Record, rfc3339},
    operator::{Filter, Operator, OperatorError},
};

/// The most records on one page.
const MAX_LIMIT: usize = 1000;

/// The routes, to be nested under a prefix of your choice.
pub fn router<S: Clone + Send + Sync + 'static>(operator: Operator) -> Router<S> {
    Router::new()
        .route("/record", get(show).delete(forget))
        .route("/records", get(list).delete(erase))
        .route("/resolve", post(resolve))
        .route("/purge", post(purge))
        .with_state(operator)
}

type Answer = Result<Json<Value>, Failure>;
type Params<T> = Result<Query<T>, QueryRejection>;

/// Without a scope, a key is that of a single-tenant application.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyParams {
    #[serde(default)]
    scope: String,
    key: String,
    version: Option<String>,
}

/// A filter that is empty is not set, as a form or a shell variable would send it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListParams {
    scope: String,
    state: String,
    limit: String,
    cursor: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScopeParams {
    scope: String,
}

async fn show(State(operator): State<Operator>, params: Params<KeyParams>) -> Answer {
    let Query(KeyParams { scope, key, .. }) = params?;
    let record = operator.record(&scope, &key).await?.ok_or(OperatorError::NotFound)?;
    Ok(Json(describe(&record)))
}

async fn list(State(operator): State<Operator>, params: Params<ListParams>) -> Answer {
    let Query(ListParams { scope, state, limit, cursor }) = params?;
    let mut filter = Filter::new();
    if !scope.is_empty() {
        filter = filter.scope(scope);
    }
    if !state.is_empty() {
        let state = serde_json::from_value(state.trim().to_ascii_lowercase().into());
        filter = filter.state(state.map_err(|error| Failure::invalid(format!("state: {error}")))?);
    }
    if !limit.is_empty() {
        let limit = limit.trim().parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let invalid = || Failure::invalid(format!("limit must be a number from 1 to {MAX_LIMIT}"));
        filter = filter.limit(limit.ok_or_else(invalid)?);
    }
    if !cursor.is_empty() {
        filter = filter.cursor(cursor);
    }
    let page = operator.records(filter).await?;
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

/// The body is JSON whatever its content type, since `curl -d` calls it a form.
async fn resolve(
    State(operator): State<Operator>,
    params: Params<KeyParams>,
    body: Bytes,
) -> Answer {
    let Query(KeyParams { scope, key, .. }) = params?;
    let (version, resolution) = resolution::parse(&body)?;
    let state =
        if matches!(resolution, crate::Resolution::NotApplied) { "failed" } else { "committed" };
    operator.resolve(&scope, &key, version, resolution).await?;
    Ok(Json(json!({"scope": scope, "key": key, "state": state})))
}

async fn forget(State(operator): State<Operator>, params: Params<KeyParams>) -> Answer {
    let Query(KeyParams { scope, key, version }) = params?;
    operator.forget(&scope, &key, parse_version(&version.unwrap_or_default())?).await?;
    Ok(Json(json!({"removed": 1})))
}

async fn erase(State(operator): State<Operator>, params: Params<ScopeParams>) -> Answer {
    let Query(ScopeParams { scope }) = params?;
    // An unset shell variable must not erase a single-tenant application.
    if scope.is_empty() {
        return Err(Failure::invalid("scope is empty"));
    }
    let erased = operator.erase_scope(&scope).await?;
    Ok(Json(json!({"removed": erased.removed, "kept": erased.kept})))
}

async fn purge(State(operator): State<Operator>) -> Answer {
    Ok(Json(json!({"removed": operator.purge().await?})))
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
        "recorded_at": rfc3339(record.recorded_at()),
        "updated_at": rfc3339(record.updated_at()),
        "expires_at": record.expires_at().map(rfc3339),
    })
}
