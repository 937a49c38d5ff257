//! Where HTTP and gRPC differ. The protocol is chosen once, from the request's head.

pub(crate) mod grpc;
pub(crate) mod http;

use std::time::Duration;

use ::http::{HeaderMap, HeaderValue, Response, response::Parts};

use super::body::Buffered;
use crate::{
    engine::{Exit, Hint, Protocol},
    fingerprint::{ContentError, is_any_grpc, is_event_stream, is_grpc},
    rejection::Rejection,
};

/// One request's protocol, with what its head says about how it can be answered.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    Http,
    Grpc(grpc::Call),
}

/// What a response's status says, by the protocol's own table.
pub(crate) struct Status {
    pub(crate) exit: Exit,
    pub(crate) hint: Hint,
    /// Whether a caller takes it to mean "not yet", and not "never".
    pub(crate) is_inconclusive: bool,
    /// Whether `server_errors_have_no_effect` covers it.
    pub(crate) is_server_error: bool,
}

impl Call {
    /// `streaming` is asked only about a gRPC call.
    pub(crate) fn of(
        headers: &HeaderMap,
        streaming: impl FnOnce() -> Option<grpc::Streaming>,
    ) -> Self {
        if is_any_grpc(headers) {
            Self::Grpc(grpc::Call::new(headers, streaming()))
        } else {
            Self::Http
        }
    }

    pub(crate) fn protocol(self) -> Protocol {
        match self {
            Self::Http => Protocol::Http,
            Self::Grpc(_) => Protocol::Grpc,
        }
    }

    /// Whether the request has no end to wait for, so that it cannot be fingerprinted.
    pub(crate) fn streams_requests(self) -> bool {
        matches!(self, Self::Grpc(call) if call.streaming == Some(grpc::Streaming::Requests))
    }

    /// Refuses a call that the layer cannot protect, before its body is read.
    pub(crate) fn check_head(self, headers: &HeaderMap) -> Result<(), Rejection> {
        match self {
            Self::Http => http::check(headers),
            Self::Grpc(call) => call.check(),
        }
    }

    pub(crate) fn check_body(self, body: &[u8]) -> Result<(), Rejection> {
        match self {
            Self::Http => Ok(()),
            Self::Grpc(_) => grpc::check_body(body),
        }
    }

    /// The size of an uncompressed body that would take about as long to fingerprint.
    pub(crate) fn weight(self, headers: &HeaderMap, body: &[u8]) -> usize {
        match self {
            Self::Grpc(_) if grpc::is_compressed(headers) => body.len().saturating_mul(64),
            _ => body.len(),
        }
    }

    /// What to add to the message about a body that does not end.
    pub(crate) fn slow_body_hint(self) -> &'static str {
        match self {
            Self::Http => "",
            Self::Grpc(_) => " (a call that streams its requests cannot have a key)",
        }
    }

    /// Keeps the handler to responses that can be replayed to any retry.
    pub(crate) fn prepare_request(self, headers: &mut HeaderMap) {
        if let Self::Grpc(call) = self {
            call.accept_gzip_at_most(headers);
        }
    }

    /// Whether a response is a document whose items can each be used as they come.
    pub(crate) fn sends_items(self, response: &Parts) -> bool {
        matches!(self, Self::Http) && http::is_sequence(&response.headers)
    }

    /// Whether a response is a stream of events or messages, which may never end.
    pub(crate) fn sends_events(self, response: &Parts) -> bool {
        matches!(self, Self::Grpc(call) if call.streaming.is_some())
            || is_event_stream(&response.headers)
    }

    /// For how long any other response may be held back. Nothing in a gRPC call says whether it
    /// streams, so one that pauses after a message, or has none within `read_timeout`, is taken to.
    pub(crate) fn response_patience(self, read_timeout: Duration) -> Option<Duration> {
        matches!(self, Self::Grpc(_)).then_some(read_timeout)
    }

    /// `has_sent` says whether the response's body has any bytes.
    pub(crate) fn status(
        self,
        head: &Parts,
        trailers: Option<&HeaderMap>,
        has_sent: bool,
    ) -> Status {
        // tonic answers in gRPC whatever content type the request had.
        if matches!(self, Self::Grpc(_)) || is_grpc(&head.headers) {
            grpc::classify(head, trailers, has_sent)
        } else {
            http::classify(head.status)
        }
    }

    /// Makes a stored response one that this caller can read.
    pub(crate) fn adapt_replay(
        self,
        response: &mut Response<Buffered>,
    ) -> Result<(), ContentError> {
        match self {
            Self::Http => Ok(()),
            Self::Grpc(call) => call.decompress_unless_accepted(response),
        }
    }

    /// gRPC metadata is ASCII, and some clients fail a call over anything else.
    pub(crate) fn can_echo(self, key: &HeaderValue) -> bool {
        matches!(self, Self::Http) || key.as_bytes().is_ascii()
    }
}
