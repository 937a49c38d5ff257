//! The [operator API](crate::operator) as JSON routes.
//!
//! **They have no authentication of their own**, and reach every scope. Mount them behind yours, and
//! have it say who the [`Actor`] is. They refuse a change that a browser sends from another site.
//!
//! They show (`GET /record`), list (`GET /records`), resolve (`POST /resolve`, `POST /resolve-all`),
//! restart (`POST /resume`, `POST /resume-all`), cancel (`POST /cancel`, `POST /cancel-all`), redact
//! (`POST /redact`), free (`DELETE /record`), erase (`DELETE /records`), purge (`POST /purge`) and, with the
//! `sealing` feature, reseal (`POST /reseal`). They also list and dismiss late signals (`GET /late-signals`,
//! `DELETE /late-signal`). The [runbook](crate::manual::runbook) has their parameters.
//!
//! ```
//! use axum::{Router, extract::Request, http::StatusCode, middleware::map_request};
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, admin};
//!
//! # fn authenticate_operator(_: &Request) -> Option<String> { None }
//! async fn operators_only(mut request: Request) -> Result<Request, StatusCode> {
//!     let name = authenticate_operator(&request).ok_or(StatusCode::UNAUTHORIZED)?;
//!     request.extensions_mut().insert(admin::Actor::new(name));
//!     Ok(request)
//! }
//!
//! # #[derive(Clone)] struct User(u64);
//! let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
//! let routes = admin::router(layer.engine().operator()).layer(map_request(operators_only));
//! let app: Router = Router::new().nest("/admin", routes);
//! ```

pub(crate) mod guard;
pub(crate) mod request;

use axum::{
    Json, Router, extract,
    extract::rejection::QueryRejection,
    middleware::map_request,
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};

pub use self::guard::Actor;
use self::request::{
    Acting, FilterParams, KeyParams, LimitParams, Params, RedactParams, ScopeParams,
    parse_resolution, parse_version,
};
use crate::{
    Cancellation, Record, Resolution,
    engine::rfc3339,
    operator::{Operator, OperatorError, State, Step, Tally},
};

type Answer = Result<Json<Value>, Failure>;
type AnswerWithStatus = Result<(StatusCode, Json<Value>), Failure>;

/// The routes, to be nested under a prefix of your choice.
pub fn router<S: Clone + Send + Sync + 'static>(operator: Operator) -> Router<S> {
    let routes = reading_routes()
        .route("/record", delete(forget))
        .route("/records", delete(erase))
        .route("/resolve", post(resolve))
        .route("/resolve-all", post(resolve_all))
        .route("/resume", post(resume))
        .route("/resume-all", post(resume_all))
        .route("/cancel", post(cancel))
        .route("/cancel-all", post(cancel_all))
        .route("/late-signal", delete(dismiss))
        .route("/redact", post(redact))
        .route("/purge", post(purge));
    #[cfg(feature = "sealing")]
    let routes = routes.route("/reseal", post(reseal));
    routes.route_layer(map_request(guard::admit)).with_state(operator)
}

/// Only the routes that show and list records, for support staff and dashboards.
pub fn read_only_router<S: Clone + Send + Sync + 'static>(operator: Operator) -> Router<S> {
    reading_routes().with_state(operator)
}

fn reading_routes() -> Router<Operator> {
    Router::new()
        .route("/record", get(show))
        .route("/records", get(list))
        .route("/late-signals", get(late_signals))
}

async fn show(
    extract::State(operator): extract::State<Operator>,
    Params(params): Params<KeyParams>,
) -> Answer {
    let KeyParams { scope, key, .. } = params;
    let record = operator.record(&scope, &key).await?.ok_or(OperatorError::NotFound)?;
    Ok(Json(describe(&record)))
}

async fn list(
    extract::State(operator): extract::State<Operator>,
    Params(params): Params<FilterParams>,
) -> Answer {
    let page = operator.records(params.filter()?).await?;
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
        "undoing": record.is_undoing(),
        "abandoned": record.is_abandoned(),
        "tries": record.tries(),
        "next_try_at": record.next_try_at().map(rfc3339),
        "stopped_because": record.stopped_because(),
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
        "key": (!record.has_keyed_fingerprint()).then(|| record.step_key(step)),
        "undo": step.is_undo(),
        "topic": step.topic(),
        "started_at": rfc3339(step.started_at()),
        "finished_at": step.finished_at().map(rfc3339),
    })
}

/// The body is JSON whatever its content type, since `curl -d` calls it a form.
async fn resolve(
    Acting(operator): Acting,
    Params(params): Params<KeyParams>,
    body: Bytes,
) -> Answer {
    let KeyParams { scope, key, .. } = params;
    let (target, resolution) = parse_resolution(&body)?;
    let version = parse_version(target.version)?;
    let is_resumable = operator.record(&scope, &key).await?.is_some_and(|it| it.is_resumable());
    let state = match (&target.step, &resolution) {
        (None, Resolution::Applied(_)) => Some(State::Committed),
        _ => (!is_resumable).then_some(State::Failed),
    };
    match &target.step {
        Some(step) => operator.resolve_step(&scope, &key, version, step, resolution).await?,
        None => operator.resolve(&scope, &key, version, resolution).await?,
    }
    // Whether a resumable operation can go on now depends on its other steps.
    let state = match state {
        Some(state) => Some(state),
        None => operator.record(&scope, &key).await?.map(|record| record.state()),
    };
    Ok(Json(json!({"scope": scope, "key": key, "state": state})))
}

async fn resolve_all(
    Acting(operator): Acting,
    Params(params): Params<FilterParams>,
    body: Bytes,
) -> AnswerWithStatus {
    let filter = params.filter_of_seen()?;
    let (target, resolution) = parse_resolution(&body)?;
    if target.version.is_some() || target.step.is_some() {
        return Err(Failure::invalid("a version or a step belongs to one record; use /resolve"));
    }
    counted("changed", operator.resolve_all(filter, |_| resolution.clone()).await?)
}

async fn resume(Acting(operator): Acting, Params(params): Params<KeyParams>) -> Answer {
    let KeyParams { scope, key, .. } = params;
    operator.resume(&scope, &key).await?;
    Ok(Json(json!({"changed": 1, "kept": 0})))
}

async fn resume_all(
    Acting(operator): Acting,
    Params(params): Params<FilterParams>,
) -> AnswerWithStatus {
    counted("changed", operator.resume_all(params.strict_filter()?).await?)
}

/// A version is optional, since that of a running operation changes with each write.
async fn cancel(Acting(operator): Acting, Params(params): Params<KeyParams>) -> AnswerWithStatus {
    let KeyParams { scope, key, version, .. } = params;
    let version = match version {
        Some(version) => parse_version(Some(version))?,
        None => operator.record(&scope, &key).await?.ok_or(OperatorError::NotFound)?.version(),
    };
    let (status, state) = match operator.cancel(&scope, &key, version).await? {
        Cancellation::Cancelled => (StatusCode::OK, "cancelled"),
        Cancellation::Undoing => (StatusCode::ACCEPTED, "undoing"),
        Cancellation::TooLate => return Err(Failure::too_late()),
    };
    Ok((status, Json(json!({"scope": scope, "key": key, "state": state}))))
}

async fn cancel_all(
    Acting(operator): Acting,
    Params(params): Params<FilterParams>,
) -> AnswerWithStatus {
    counted("changed", operator.cancel_all(params.filter_of_seen()?).await?)
}

async fn late_signals(
    extract::State(operator): extract::State<Operator>,
    Params(params): Params<LimitParams>,
) -> Answer {
    let signals = operator.late_signals(params.limit()?).await?;
    let items = signals.iter().map(|signal| {
        json!({
            "scope": signal.scope(),
            "key": signal.key(),
            "wait": signal.wait(),
            "topic": signal.topic(),
            "version": signal.version().to_string(),
            "noticed_at": rfc3339(signal.noticed_at()),
        })
    });
    Ok(Json(json!({"items": items.collect::<Value>()})))
}

async fn dismiss(Acting(operator): Acting, Params(params): Params<KeyParams>) -> Answer {
    let KeyParams { scope, key, version, .. } = params;
    let version = parse_version(version)?;
    let mut signals = operator.late_signals(usize::MAX).await?;
    signals.retain(|signal| signal.scope() == scope && signal.key() == key);
    let missing = if signals.is_empty() { OperatorError::NotFound } else { OperatorError::Changed };
    operator.dismiss(signals.iter().find(|it| it.version() == version).ok_or(missing)?).await?;
    Ok(Json(json!({"removed": 1})))
}

async fn redact(
    Acting(operator): Acting,
    Params(params): Params<RedactParams>,
) -> AnswerWithStatus {
    let RedactParams { scope, key, .. } = params;
    let one = Tally { changed: 1, ..Tally::default() };
    let tally = match key {
        Some(key) => operator.redact(&scope, &key).await.map(|()| one)?,
        None => operator.redact_scope(non_empty_scope(&scope)?).await?,
    };
    counted("changed", tally)
}

#[cfg(feature = "sealing")]
async fn reseal(Acting(operator): Acting) -> AnswerWithStatus {
    counted("changed", operator.reseal().await?)
}

async fn forget(Acting(operator): Acting, Params(params): Params<KeyParams>) -> Answer {
    let KeyParams { scope, key, version, .. } = params;
    operator.forget(&scope, &key, parse_version(version)?).await?;
    Ok(Json(json!({"removed": 1})))
}

async fn erase(Acting(operator): Acting, Params(params): Params<ScopeParams>) -> AnswerWithStatus {
    counted("removed", operator.erase_scope(non_empty_scope(&params.scope)?).await?)
}

async fn purge(Acting(operator): Acting) -> Answer {
    Ok(Json(json!({"removed": operator.purge().await?})))
}

/// An unset shell variable must not reach all the records of a single-tenant application.
fn non_empty_scope(scope: &str) -> Result<&str, Failure> {
    if scope.is_empty() { Err(Failure::invalid("scope is empty")) } else { Ok(scope) }
}

/// A call that has stopped at its time limit is answered 202, with where to go on.
fn counted(verb: &str, Tally { changed, kept, unreadable, next }: Tally) -> AnswerWithStatus {
    let mut body = json!({verb: changed, "kept": kept});
    if unreadable > 0 {
        body["unreadable"] = unreadable.into();
    }
    let Some(next) = next else { return Ok((StatusCode::OK, Json(body))) };
    body["next"] = next.into();
    Ok((StatusCode::ACCEPTED, Json(body)))
}

/// An error answer of these routes, or of the console.
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    code: &'static str,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn forbidden(code: &'static str, message: &str) -> Self {
        Self { status: StatusCode::FORBIDDEN, code, message: message.into() }
    }

    #[cfg(feature = "console")]
    pub(crate) fn conflict(cause: impl ToString) -> Self {
        Self { status: StatusCode::CONFLICT, code: "RECORD_CHANGED", message: cause.to_string() }
    }

    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            code: "INVALID_REQUEST",
            message: cause.to_string(),
        }
    }

    fn too_late() -> Self {
        let message =
            "the operation has ended or will go on, or nobody knows what it did".to_owned();
        Self { status: StatusCode::CONFLICT, code: "TOO_LATE", message }
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<OperatorError> for Failure {
    fn from(error: OperatorError) -> Self {
        use OperatorError::*;
        let (status, code) = match error {
            InvalidName(_) | InvalidCursor | WrongReply(_) => return Self::invalid(error),
            NotFound => (StatusCode::NOT_FOUND, "NOT_FOUND"),
            Changed => (StatusCode::CONFLICT, "RECORD_CHANGED"),
            NotUnconfirmed => (StatusCode::CONFLICT, "NOT_UNCONFIRMED"),
            NothingToResume => (StatusCode::CONFLICT, "NOTHING_TO_RESUME"),
            NotSettled => (StatusCode::CONFLICT, "NOT_SETTLED"),
            NoSuchStep(_) => (StatusCode::NOT_FOUND, "NO_SUCH_STEP"),
            StepApplied(_) => (StatusCode::CONFLICT, "STEP_APPLIED"),
            InFlight => (StatusCode::CONFLICT, "IN_FLIGHT"),
            Unreadable(_) => (StatusCode::SERVICE_UNAVAILABLE, "RECORD_UNREADABLE"),
            Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "STORE_UNAVAILABLE"),
        };
        Self { status, code, message: error.to_string() }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = json!({"error": {"code": self.code, "message": self.message}});
        (self.status, Json(body)).into_response()
    }
}
