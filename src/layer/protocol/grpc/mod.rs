//! What the layer knows of gRPC calls. None of it needs tonic or a cargo feature.

mod rejection;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, response::Parts};

pub(super) use self::rejection::render;
use super::Status;
use crate::{
    engine::{Effect, Exit},
    fingerprint::{ContentError, inflate_grpc, is_grpc_web},
    layer::body::Buffered,
    rejection::{Code, Rejection},
};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// The values of `grpc-status`.
mod code {
    pub(super) const OK: u8 = 0;
    pub(super) const CANCELLED: u8 = 1;
    pub(super) const UNKNOWN: u8 = 2;
    pub(super) const INVALID_ARGUMENT: u8 = 3;
    pub(super) const DEADLINE_EXCEEDED: u8 = 4;
    pub(super) const NOT_FOUND: u8 = 5;
    pub(super) const ALREADY_EXISTS: u8 = 6;
    pub(super) const PERMISSION_DENIED: u8 = 7;
    pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
    pub(super) const FAILED_PRECONDITION: u8 = 9;
    pub(super) const ABORTED: u8 = 10;
    pub(super) const OUT_OF_RANGE: u8 = 11;
    pub(super) const UNIMPLEMENTED: u8 = 12;
    pub(super) const INTERNAL: u8 = 13;
    pub(super) const UNAVAILABLE: u8 = 14;
    pub(super) const DATA_LOSS: u8 = 15;
    pub(super) const UNAUTHENTICATED: u8 = 16;
}

/// What a method streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::layer) enum Streaming {
    /// Its requests, and perhaps its responses.
    Requests,
    /// Only its responses.
    Responses,
}

/// What a gRPC call's head, and the layer's list of methods, say about it.
#[derive(Clone, Copy)]
pub(in crate::layer) struct Call {
    pub(super) streaming: Option<Streaming>,
    is_web: bool,
    accepts_gzip: bool,
}

impl Call {
    pub(super) fn new(headers: &HeaderMap, streaming: Option<Streaming>) -> Self {
        let accepts_gzip = headers
            .get_all(ACCEPT_ENCODING)
            .iter()
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
            .any(|name| name.trim_ascii().eq_ignore_ascii_case(b"gzip"));
        Self { streaming, is_web: is_grpc_web(headers), accepts_gzip }
    }

    pub(super) fn check(self) -> Result<(), Rejection> {
        if self.streaming == Some(Streaming::Requests) {
            let cause = "a call that streams its requests cannot have an idempotency key";
            return Err(Rejection::bad_input(Code::StreamUnsupported, cause));
        }
        if self.is_web {
            // Its status is hidden in its body, so a failure would look like a success.
            tracing::error!(
                "a keyed gRPC-Web call was refused; put the gRPC-Web layer outside this one"
            );
            let message = "Nothing ran, because this gRPC-Web call reached the idempotency layer \
                           untranslated. The server must put its gRPC-Web layer outside that one.";
            return Err(Rejection::new(Code::BodyUnreadable, message));
        }
        Ok(())
    }

    /// Keeps the handler to the one compression that a replay can undo.
    pub(super) fn accept_gzip_at_most(self, headers: &mut HeaderMap) {
        headers.remove(ACCEPT_ENCODING);
        if self.accepts_gzip {
            // A header map that is full goes without, and the response is then not compressed.
            let _ = headers.try_insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
    }

    /// Undoes a stored response's gzip, for a retry that does not accept it.
    pub(super) fn decompress_unless_accepted(
        self,
        response: &mut Response<Buffered>,
    ) -> Result<(), ContentError> {
        // The server made these bytes itself, so the limit is only that of a gRPC frame.
        const LIMIT: usize = i32::MAX as usize;
        if !self.accepts_gzip && response.headers().get(ENCODING).is_some_and(|name| name == "gzip")
        {
            response.body_mut().data = inflate_grpc(&response.body().data, LIMIT)?;
            response.headers_mut().remove(ENCODING);
            response.headers_mut().remove(http::header::CONTENT_LENGTH);
        }
        Ok(())
    }
}

pub(super) fn is_compressed(headers: &HeaderMap) -> bool {
    headers.get(ENCODING).is_some_and(|name| name != "identity")
}

/// Refuses a body that was cut off before its first byte. tonic would answer `INTERNAL` without
/// calling the handler, and so leave the key unknown and bound to an empty body.
pub(super) fn check_body(body: &[u8]) -> Result<(), Rejection> {
    if body.is_empty() {
        return Err(Rejection::bad_input(Code::BodyUnreadable, "the gRPC call has no message"));
    }
    Ok(())
}

/// A response's `grpc-status`, from its trailers or, if it is trailers-only, its headers.
pub(in crate::layer) fn status(headers: &HeaderMap, trailers: Option<&HeaderMap>) -> Option<u8> {
    let value =
        trailers.and_then(|trailers| trailers.get(STATUS)).or_else(|| headers.get(STATUS))?;
    value.to_str().ok()?.trim().parse().ok()
}

pub(super) fn classify(head: &Parts, trailers: Option<&HeaderMap>, has_sent: bool) -> Status {
    use code::*;
    let Some(code) = status(&head.headers, trailers) else {
        // The call was answered in plain HTTP, and only a refusal says what that means.
        let status = super::http::classify(head.status);
        let is_committed = status.effect == Effect::Committed;
        return Status {
            effect: if is_committed { Effect::Unknown } else { status.effect },
            ..status
        };
    };
    let effect = match code {
        OK | ALREADY_EXISTS | FAILED_PRECONDITION | OUT_OF_RANGE => Effect::Committed,
        // A stream that has sent a message has begun its work, however it ends.
        _ if has_sent => Effect::Unknown,
        INVALID_ARGUMENT | NOT_FOUND | UNAUTHENTICATED | PERMISSION_DENIED => Effect::Refused,
        RESOURCE_EXHAUSTED | UNIMPLEMENTED => Effect::Refused,
        ABORTED => Effect::None,
        _ => Effect::Unknown,
    };
    let exit = match code {
        OK => Exit::Success,
        CANCELLED | DEADLINE_EXCEEDED => Exit::TimeoutStatus,
        _ => Exit::Failure,
    };
    let is_server_error = !has_sent && matches!(code, UNKNOWN | INTERNAL | UNAVAILABLE | DATA_LOSS);
    Status { exit, effect, is_server_error }
}

/// One uncompressed message, followed by the status OK.
pub(in crate::layer) fn success(message: &[u8]) -> Response<Buffered> {
    let length = u32::try_from(message.len()).expect("a gRPC message is smaller than 4 GiB");
    let data = Bytes::from([&[0][..], &length.to_be_bytes(), message].concat());
    let trailers = HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]);
    let mut response = Response::new(Buffered { data, trailers: Some(Box::new(trailers)) });
    response.headers_mut().insert(http::header::CONTENT_TYPE, CONTENT_TYPE);
    response
}
