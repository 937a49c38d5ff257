//! What the layer knows of gRPC calls. None of it needs tonic or a cargo feature.

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, header, response::Parts};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::Status;
use crate::{
    engine::{Effect, Exit, Hint},
    fingerprint::{ContentError, inflate_grpc, is_grpc_web},
    layer::body::Buffered,
    rejection::{Code, Rejection},
    wire::Writer,
};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// The `domain` of our `google.rpc.ErrorInfo`.
const DOMAIN: &str = "tower-idempotency";

const ESCAPED_IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// The values of `grpc-status`.
mod code {
    pub(crate) const OK: u8 = 0;
    pub(crate) const CANCELLED: u8 = 1;
    pub(crate) const UNKNOWN: u8 = 2;
    pub(crate) const INVALID_ARGUMENT: u8 = 3;
    pub(crate) const DEADLINE_EXCEEDED: u8 = 4;
    pub(crate) const NOT_FOUND: u8 = 5;
    pub(crate) const ALREADY_EXISTS: u8 = 6;
    pub(crate) const PERMISSION_DENIED: u8 = 7;
    pub(crate) const RESOURCE_EXHAUSTED: u8 = 8;
    pub(crate) const FAILED_PRECONDITION: u8 = 9;
    pub(crate) const ABORTED: u8 = 10;
    pub(crate) const OUT_OF_RANGE: u8 = 11;
    pub(crate) const UNIMPLEMENTED: u8 = 12;
    pub(crate) const INTERNAL: u8 = 13;
    pub(crate) const UNAVAILABLE: u8 = 14;
    pub(crate) const DATA_LOSS: u8 = 15;
    pub(crate) const UNAUTHENTICATED: u8 = 16;
}

/// What a method streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Streaming {
    /// Its requests, and perhaps its responses.
    Requests,
    /// Only its responses.
    Responses,
}

/// What a gRPC call's head, and the layer's list of methods, say about it.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) streaming: Option<Streaming>,
    is_web: bool,
    accepts_gzip: bool,
}

impl Call {
    pub(crate) fn new(headers: &HeaderMap, streaming: Option<Streaming>) -> Self {
        let accepts_gzip = headers
            .get_all(ACCEPT_ENCODING)
            .iter()
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
            .any(|name| name.trim_ascii().eq_ignore_ascii_case(b"gzip"));
        Self { streaming, is_web: is_grpc_web(headers), accepts_gzip }
    }

    pub(crate) fn check(self) -> Result<(), Rejection> {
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
    pub(crate) fn accept_gzip_at_most(self, headers: &mut HeaderMap) {
        headers.remove(ACCEPT_ENCODING);
        if self.accepts_gzip {
            // A header map that is full goes without, and the response is then not compressed.
            let _ = headers.try_insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
    }

    /// Undoes a stored response's gzip, for a retry that does not accept it.
    pub(crate) fn decompress_unless_accepted(
        self,
        response: &mut Response<Buffered>,
    ) -> Result<(), ContentError> {
        // The server made these bytes itself, so the limit is only that of a gRPC frame.
        const LIMIT: usize = i32::MAX as usize;
        if !self.accepts_gzip && response.headers().get(ENCODING).is_some_and(|name| name == "gzip")
        {
            response.body_mut().data = inflate_grpc(&response.body().data, LIMIT)?;
            response.headers_mut().remove(ENCODING);
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
        Ok(())
    }
}

pub(crate) fn is_compressed(headers: &HeaderMap) -> bool {
    headers.get(ENCODING).is_some_and(|name| name != "identity")
}

/// Refuses a body that was cut off before its first byte. tonic would answer `INTERNAL` without
/// calling the handler, and so leave the key unknown and bound to an empty body.
pub(crate) fn check_body(body: &[u8]) -> Result<(), Rejection> {
    if body.is_empty() {
        return Err(Rejection::bad_input(Code::BodyUnreadable, "the gRPC call has no message"));
    }
    Ok(())
}

/// A response's `grpc-status`, from its trailers or, if it is trailers-only, its headers.
pub(crate) fn status(headers: &HeaderMap, trailers: Option<&HeaderMap>) -> Option<u8> {
    let value =
        trailers.and_then(|trailers| trailers.get(STATUS)).or_else(|| headers.get(STATUS))?;
    value.to_str().ok()?.trim().parse().ok()
}

pub(crate) fn classify(head: &Parts, trailers: Option<&HeaderMap>, has_sent: bool) -> Status {
    use code::*;
    let Some(code) = status(&head.headers, trailers) else {
        // The call was answered in plain HTTP, and only a refusal says what that means.
        let status = super::http::classify(head.status);
        let is_committed = status.hint == Hint::Status(Effect::Committed);
        let hint = if is_committed { Hint::Status(Effect::Unknown) } else { status.hint };
        return Status { hint, ..status };
    };
    let hint = match code {
        OK | ALREADY_EXISTS | FAILED_PRECONDITION | OUT_OF_RANGE => Hint::Status(Effect::Committed),
        // A stream that has sent a message has begun its work, however it ends.
        _ if has_sent => Hint::Status(Effect::Unknown),
        INVALID_ARGUMENT | NOT_FOUND | UNAUTHENTICATED | PERMISSION_DENIED => Hint::Refusal,
        UNIMPLEMENTED => Hint::Refusal,
        RESOURCE_EXHAUSTED | ABORTED => Hint::ComeBack,
        _ => Hint::Status(Effect::Unknown),
    };
    let exit = match code {
        OK => Exit::Success,
        CANCELLED | DEADLINE_EXCEEDED => Exit::TimeoutStatus,
        _ => Exit::Failure,
    };
    let is_fault = matches!(code, UNKNOWN | INTERNAL | UNAVAILABLE | DATA_LOSS);
    let is_inconclusive = is_fault || code == DEADLINE_EXCEEDED;
    Status { exit, hint, is_inconclusive, is_server_error: is_fault && !has_sent }
}

/// One uncompressed message, followed by the status OK.
pub(crate) fn success(message: &[u8]) -> Response<Buffered> {
    let length = u32::try_from(message.len()).expect("a gRPC message is smaller than 4 GiB");
    let data = Bytes::from([&[0][..], &length.to_be_bytes(), message].concat());
    let trailers = HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]);
    let mut response = Response::new(Buffered { data, trailers: Some(Box::new(trailers)) });
    response.headers_mut().insert(header::CONTENT_TYPE, CONTENT_TYPE);
    response
}

/// A rejection as a trailers-only response, which is the only kind that clients retry.
pub(crate) fn render(rejection: &Rejection, request: Option<&HeaderMap>) -> Response<Bytes> {
    let status = status_of(rejection.code());
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    let web =
        request.filter(|request| is_grpc_web(request)).and_then(|r| r.get(header::CONTENT_TYPE));
    headers.insert(header::CONTENT_TYPE, web.cloned().unwrap_or(CONTENT_TYPE));
    headers.insert(STATUS, u16::from(status).into());
    let message = utf8_percent_encode(rejection.message(), ESCAPED_IN_MESSAGE).to_string();
    let details = BASE64_STANDARD_NO_PAD.encode(rich_status(rejection, status));
    for (name, text) in [("grpc-message", message), ("grpc-status-details-bin", details)] {
        headers
            .insert(name, HeaderValue::try_from(text).expect("both encodings are visible ASCII"));
    }
    if let Some(wait) = rejection.retry_after() {
        let millis = i32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX);
        headers.insert("grpc-retry-pushback-ms", millis.into());
    }
    response
}

fn status_of(code: Code) -> u8 {
    use Code::*;
    match code {
        KeyReused | KeyMissing | KeyInvalid | ScopeInvalid => code::INVALID_ARGUMENT,
        BodyTooDeep | BodyUnreadable | StreamUnsupported => code::INVALID_ARGUMENT,
        InFlight | StoreUnavailable | Overloaded | BodyStalled | Interrupted => code::UNAVAILABLE,
        LimitReached | BodyTooLarge => code::RESOURCE_EXHAUSTED,
        ReconcileRequired | ResponseNotStored | FingerprintChanged | CredentialsChanged => {
            code::UNKNOWN
        }
        Waiting => code::UNAVAILABLE,
        Cancelled => code::FAILED_PRECONDITION,
        RolledBack => code::ABORTED,
        Misconfigured => code::INTERNAL,
    }
}

/// A `google.rpc.Status` with one `google.rpc.ErrorInfo`, whose metadata are the details.
fn rich_status(rejection: &Rejection, status: u8) -> Bytes {
    let message = |write: &dyn Fn(&mut Writer) -> &mut Writer| {
        let mut out = Writer::with_capacity(128);
        write(&mut out);
        out.finish()
    };
    let info = message(&|out| {
        out.bytes(1, rejection.code().as_str()).bytes(2, DOMAIN);
        for (name, value) in rejection.details() {
            let text =
                if let Value::String(text) = value { text.clone() } else { value.to_string() };
            out.bytes(3, message(&|entry| entry.bytes(1, name).bytes(2, &text)));
        }
        out
    });
    let any =
        message(&|out| out.bytes(1, "type.googleapis.com/google.rpc.ErrorInfo").bytes(2, &info));
    message(&|out| out.number(1, status.into()).bytes(2, rejection.message()).bytes(3, &any))
}
