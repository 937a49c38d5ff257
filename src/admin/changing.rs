//! The routes that change records.

use axum::{
    Json,
    extract::{FromRequestParts, Query},
};
use bytes::Bytes;
use http::request::Parts;
use serde::Deserialize;
use serde_json::json;

use super::{
    Actor, Answer, Failure,
    params::{FilterParams, KeyParams, Params, RedactParams, ScopeParams},
    resolution::{self, parse_version},
};
use crate::{
    Resolution,
    operator::{Operator, State, Tally},
};

/// The operator API, with the request's actor and reason for the audit trail.
pub(super) struct Acting(Operator);

impl FromRequestParts<Operator> for Acting {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, operator: &Operator) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Reason {
            reason: Option<String>,
        }
        let Query(Reason { reason }) = Query::try_from_uri(&head.uri)?;
        let operator = match head.extensions.get() {
            Some(Actor(name)) => operator.acting_as(name),
            None => operator.clone(),
        };
        Ok(Self(reason.map(|reason| operator.because(reason)).unwrap_or(operator)))
    }
}

/// The body is JSON whatever its content type, since `curl -d` calls it a form.
pub(super) async fn resolve(
    Acting(operator): Acting,
    params: Params<KeyParams>,
    body: Bytes,
) -> Answer {
    let Query(KeyParams { scope, key, .. }) = params?;
    let (target, resolution) = resolution::parse(&body)?;
    let version = parse_version(&target.version.unwrap_or_default())?;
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

pub(super) async fn resolve_all(
    Acting(operator): Acting,
    params: Params<FilterParams>,
    body: Bytes,
) -> Answer {
    let filter = params?.0.strict_filter()?;
    let (target, resolution) = resolution::parse(&body)?;
    if target.version.is_some() || target.step.is_some() {
        return Err(Failure::invalid("a version or a step belongs to one record; use /resolve"));
    }
    counted(operator.resolve_all(filter, |_| resolution.clone()).await?)
}

pub(super) async fn redact(Acting(operator): Acting, params: Params<RedactParams>) -> Answer {
    let Query(RedactParams { scope, key, .. }) = params?;
    counted(match key {
        Some(key) => operator.redact(&scope, &key).await.map(|()| Tally { changed: 1, kept: 0 })?,
        None => operator.redact_scope(named(&scope)?).await?,
    })
}

#[cfg(feature = "sealing")]
pub(super) async fn reseal(Acting(operator): Acting) -> Answer {
    counted(operator.reseal().await?)
}

pub(super) async fn forget(Acting(operator): Acting, params: Params<KeyParams>) -> Answer {
    let Query(KeyParams { scope, key, version, .. }) = params?;
    operator.forget(&scope, &key, parse_version(&version.unwrap_or_default())?).await?;
    Ok(Json(json!({"removed": 1})))
}

pub(super) async fn erase(Acting(operator): Acting, params: Params<ScopeParams>) -> Answer {
    let erased = operator.erase_scope(named(&params?.scope)?).await?;
    Ok(Json(json!({"removed": erased.removed, "kept": erased.kept})))
}

pub(super) async fn purge(Acting(operator): Acting) -> Answer {
    Ok(Json(json!({"removed": operator.purge().await?})))
}

/// An unset shell variable must not reach all the records of a single-tenant application.
fn named(scope: &str) -> Result<&str, Failure> {
    if scope.is_empty() { Err(Failure::invalid("scope is empty")) } else { Ok(scope) }
}

fn counted(Tally { changed, kept }: Tally) -> Answer {
    Ok(Json(json!({"changed": changed, "kept": kept})))
}
