//! What retries are answered with, when that is not the handler's own response.

use std::fmt;

use bytes::Bytes;

use super::record::Protocol;

/// What the retries of an operation get: the result that a reconciler or an operator found, or one that
/// a handler gives in place of its own response.
///
/// It must suit the record: [`http`](Self::http) or [`json`](Self::json) for an HTTP route,
/// [`grpc`](Self::grpc) for a gRPC method, [`value`](Self::value) for a job. One that does not is
/// refused, and the record stays unknown.
///
/// ```
/// use tower_idempotency::{Reply, Resolution};
///
/// let response = http::Response::builder().status(201).body(r#"{"id":"ch_1"}"#)?;
/// let resolution = Resolution::Applied(Reply::http(response).resource_id("ch_1"));
/// # Ok::<(), http::Error>(())
/// ```
///
/// # From a handler
///
/// In a response's extensions (with axum, as a response part) it is stored in that response's place, if
/// the effect is committed. The first caller still gets the response, of which nothing is stored. If the
/// reply does not suit the route or is too large, retries get `RESPONSE_NOT_STORED`.
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{Json, http::StatusCode, response::IntoResponse};
/// use serde_json::json;
/// use tower_idempotency::Reply;
///
/// async fn create_token() -> impl IntoResponse {
///     let for_retries = Reply::json(StatusCode::CREATED, &json!({"id": "tok_1"})).expect("it is JSON");
///     (StatusCode::CREATED, for_retries, Json(json!({"id": "tok_1", "secret": "shown once"})))
/// }
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Reply {
    pub(super) protocol: Protocol,
    pub(super) encoded: Bytes,
    pub(super) resource_id: Option<String>,
}

impl Reply {
    pub(crate) fn new(protocol: Protocol, encoded: Bytes) -> Self {
        Self { protocol, encoded, resource_id: None }
    }

    /// Names the resource that the operation created, as
    /// [`Attempt::set_resource_id`](crate::Attempt::set_resource_id) does.
    pub fn resource_id(mut self, id: impl Into<String>) -> Self {
        self.resource_id = Some(id.into());
        self
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply")
            .field("protocol", &self.protocol)
            .field("resource_id", &self.resource_id)
            .finish_non_exhaustive()
    }
}
