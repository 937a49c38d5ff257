//! The engine's types as axum extractors and response parts.

use std::convert::Infallible;

use axum::{
    Extension,
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use http::{StatusCode, request::Parts};

use super::classify::NotRun;
use crate::engine::{Attempt, Effect};

impl<S: Sync> OptionalFromRequestParts<S> for Attempt {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(head.extensions.get().cloned())
    }
}

impl<S: Sync> FromRequestParts<S> for Attempt {
    type Rejection = ExtractError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ExtractError> {
        head.extensions.get().cloned().ok_or_else(|| {
            ExtractError::new(
                "the handler needs an idempotency key, and this request was not claimed under one; \
                 its route should have an IdempotencyLayer with require_key()",
            )
        })
    }
}

impl<S: Sync, C: Send + 'static> FromRequestParts<S> for crate::SharedTransaction<C> {
    type Rejection = ExtractError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ExtractError> {
        let attempt = <Attempt as FromRequestParts<S>>::from_request_parts(head, state).await?;
        attempt.shared_transaction().map_err(ExtractError::new)
    }
}

/// A handler asked for an [`Attempt`] or a transaction that its request does not have. It is a
/// mistake in the routes, and answered 500.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ExtractError(String);

impl ExtractError {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

impl IntoResponse for ExtractError {
    fn into_response(self) -> Response {
        // The handler has not run, so the 500 must not leave its key unknown.
        let message = format!("Nothing ran: {self}.");
        (StatusCode::INTERNAL_SERVER_ERROR, Extension(NotRun), message).into_response()
    }
}

impl IntoResponseParts for Effect {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
