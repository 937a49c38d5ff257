//! Anyone's word on a doubt: a reconciler's or an operator's.

use std::fmt;

use bytes::Bytes;

use super::{data::Data, end::Outcome, record::Record, request::Protocol};

/// What became of an attempt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Resolution {
    /// The effect happened. Retries get this reply.
    Applied(Reply),
    /// The effect did not happen and no longer can, so the request may run again.
    ///
    /// Answer this only from a source that would show the effect: not from a search index or a
    /// replica that lags by more than the quiet period, and not when the look-up failed.
    NotApplied,
    /// There is no telling yet.
    StillUnknown,
}

/// A reply that the record's callers could not read.
#[derive(Debug, thiserror::Error)]
#[error("the record needs {needed}, and the reply is {given}")]
pub(crate) struct WrongReply {
    needed: Protocol,
    given: Protocol,
}

impl Resolution {
    /// `record` as this resolution settles it; `None` if it does not.
    pub(crate) fn settle(self, record: &Record, by: Actor<'_>) -> Result<Option<Data>, WrongReply> {
        let mut data = record.stopped_data();
        match self {
            Self::StillUnknown => return Ok(None),
            Self::NotApplied if data.journal.is_some() => data.clear_doubts(),
            Self::NotApplied => data.end(Outcome::NoEffect, Bytes::new()),
            Self::Applied(Reply { protocol, .. }) if protocol != data.request.protocol => {
                return Err(WrongReply { needed: data.request.protocol, given: protocol });
            }
            Self::Applied(reply) => {
                data.end(Outcome::COMMITTED, reply.encoded);
                data.resource_id = reply.resource_id.or(data.resource_id);
            }
        }
        data.settled_by = Some(by.to_string().into());
        Ok(Some(data))
    }

    /// `record` as this resolution of its step `name` leaves it; `None` if that changes nothing.
    pub(crate) fn settle_step(
        self,
        record: &Record,
        name: &str,
        by: Actor<'_>,
    ) -> Result<Option<Data>, WrongReply> {
        let value = match self {
            Self::StillUnknown => return Ok(None),
            Self::NotApplied => None,
            Self::Applied(Reply { protocol: Protocol::Job, encoded, .. }) => Some(encoded),
            Self::Applied(Reply { protocol: given, .. }) => {
                return Err(WrongReply { needed: Protocol::Job, given });
            }
        };
        let mut data = record.stopped_data();
        data.settle_step(name, value, record.read_at() / 1000);
        data.settled_by = Some(by.to_string().into());
        Ok(Some(data))
    }
}

/// Whoever changes a record in place of its handler.
#[derive(Clone, Copy)]
pub(crate) enum Actor<'a> {
    Operator(Option<&'a str>),
    Reconciler(&'a str),
    Import,
}

impl fmt::Display for Actor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator(None) => f.write_str("operator"),
            Self::Operator(Some(name)) => write!(f, "operator:{name}"),
            Self::Reconciler(name) => write!(f, "reconciler:{name}"),
            Self::Import => f.write_str("import"),
        }
    }
}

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
    pub(crate) protocol: Protocol,
    pub(crate) encoded: Bytes,
    pub(crate) resource_id: Option<String>,
    /// Whether a client takes it to mean that the operation has failed.
    pub(crate) is_error: bool,
}

/// A response that is stored before its handler returns: a [`Reply`], or with axum any response whose body
/// is at hand.
#[diagnostic::on_unimplemented(note = "give an axum response, or a `Reply`")]
pub trait IntoReply {
    /// Gives `None` for a response that streams.
    fn into_reply(self) -> Option<Reply>;
}

impl IntoReply for Reply {
    fn into_reply(self) -> Option<Reply> {
        Some(self)
    }
}

impl Reply {
    pub(crate) fn new(protocol: Protocol, encoded: Bytes) -> Self {
        Self { protocol, encoded, resource_id: None, is_error: false }
    }

    /// The value of a job, as its closure would have returned it.
    ///
    /// # Errors
    ///
    /// If `value` has no JSON form.
    pub fn value(value: &impl serde::Serialize) -> Result<Self, serde_json::Error> {
        Ok(Self::new(Protocol::Job, serde_json::to_vec(value)?.into()))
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
