//! The engine's types as axum extractors and response parts.

use std::convert::Infallible;

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use futures_util::FutureExt;
use http::{StatusCode, request::Parts};
use tokio::task::coop::unconstrained;

use super::response::{Speaker, SpokeFor};
use crate::engine::{Attempt, AttemptId, Effect, IntoReply, Mode, Reply, routes::Habit};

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
                None,
                "the handler needs an idempotency key, and this request was not claimed under one; \
                 its route should have an IdempotencyLayer with require_key()",
            )
        })
    }
}

impl<S: Sync> FromRequestParts<S> for crate::Steps {
    type Rejection = ExtractError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ExtractError> {
        match head.extensions.get::<Attempt>() {
            Some(attempt) if attempt.mode() == Mode::Resumable => {
                attempt.use_mode(Habit::Extracts);
                // From here on a crash is resumed, also if the claim did not know that of the route.
                attempt.hold().until_saved().await;
                Ok(attempt.steps())
            }
            attempt => Err(ExtractError::new(
                attempt,
                "the handler takes Steps, and this request was not claimed as resumable; its route should \
                 have an IdempotencyLayer with resumable(), and the request a key",
            )),
        }
    }
}

impl<S: Sync, C: Send + 'static> FromRequestParts<S> for crate::SharedTransaction<C> {
    type Rejection = ExtractError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ExtractError> {
        let attempt = <Attempt as FromRequestParts<S>>::from_request_parts(head, state).await?;
        let transaction = attempt.shared_transaction();
        transaction
            .inspect(|_| attempt.use_mode(Habit::Extracts))
            .map_err(|error| ExtractError::new(Some(&attempt), error))
    }
}

/// A handler asked for an [`Attempt`], steps or a transaction that its request does not have. It is a
/// mistake in the routes, and answered 500.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct ExtractError {
    cause: String,
    attempt: Option<AttemptId>,
}

impl ExtractError {
    fn new(attempt: Option<&Attempt>, cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), attempt: attempt.map(Attempt::attempt_id) }
    }
}

impl IntoResponse for ExtractError {
    fn into_response(self) -> Response {
        tracing::error!(cause = self.cause, "a route is set up wrongly");
        let mut response =
            (StatusCode::INTERNAL_SERVER_ERROR, format!("Nothing ran: {self}.")).into_response();
        // The handler has not run, so the 500 must not leave its key unknown.
        SpokeFor::label(response.extensions_mut(), Speaker::Extractor, self.attempt, None);
        response
    }
}

/// Lets a handler return these, which the layer reads from the response's extensions.
macro_rules! response_parts {
    ($($part:ty),*) => {$(
        impl IntoResponseParts for $part {
            type Error = Infallible;

            fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
                parts.extensions_mut().insert(self);
                Ok(parts)
            }
        }
    )*};
}

response_parts!(Effect, Reply, crate::Streamed);

/// Lets a handler answer `(StatusCode::NOT_FOUND, Effect::Refused)`, with no body.
impl IntoResponse for Effect {
    fn into_response(self) -> Response {
        (self, ()).into_response()
    }
}

impl<T: IntoResponse> IntoReply for T {
    fn into_reply(self) -> Option<Reply> {
        let (head, body) = self.into_response().into_parts();
        let body = unconstrained(axum::body::to_bytes(body, usize::MAX)).now_or_never()?.ok()?;
        Some(Reply::http(http::Response::from_parts(head, body)))
    }
}
