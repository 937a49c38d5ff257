//! What the layer knows of gRPC calls. None of it needs tonic or a cargo feature.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::{body::Buffered, config::Config};
use crate::{
    fingerprint::{ContentError, inflate_grpc, is_grpc_web},
    rejection::{Code, Rejection},
};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(super) const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// The values of `grpc-status`.
pub(super) mod code {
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
pub(super) enum Streaming {
    /// Its requests, and perhaps its responses.
    Requests,
    /// Only its responses.
    Responses,
}

impl Config {
    /// Nothing in a call says whether it streams: only the layer's list and descriptors do.
    pub(super) fn streaming(&self, path: &str) -> Option<Streaming> {
        let (service_at, _) = path.rmatch_indices('/').nth(1)?;
        let declared = self.streams.get(&path[service_at + 1..]).copied();
        #[cfg(feature = "grpc")]
        let declared =
            declared.or_else(|| match self.fingerprinter.get_descriptors()?.streams(path)? {
                (true, _) => Some(Streaming::Requests),
                (false, streams_responses) => streams_responses.then_some(Streaming::Responses),
            });
        declared
    }
}

/// Refuses the calls that the layer cannot protect.
pub(super) fn check_call(
    headers: &HeaderMap,
    streaming: Option<Streaming>,
) -> Result<(), Rejection> {
    if streaming == Some(Streaming::Requests) {
        let cause = "a call that streams its requests cannot have an idempotency key";
        return Err(Rejection::bad_input(Code::StreamUnsupported, cause));
    }
    if is_grpc_web(headers) {
        // Its status is hidden in its body, so a failure would look like a success.
        let message = "Nothing ran, because this gRPC-Web call reached the idempotency layer \
                       untranslated. The server must put its gRPC-Web layer outside that one.";
        return Err(Rejection::new(Code::BodyUnreadable, message));
    }
    Ok(())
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
pub(super) fn status(headers: &HeaderMap, trailers: Option<&HeaderMap>) -> Option<u8> {
    let value =
        trailers.and_then(|trailers| trailers.get(STATUS)).or_else(|| headers.get(STATUS))?;
    value.to_str().ok()?.trim().parse().ok()
}

/// Keeps the handler to the one compression that a replay can undo, and says if the caller takes it.
pub(super) fn accept_gzip_at_most(headers: &mut HeaderMap) -> bool {
    let accepts_gzip = headers
        .get_all(ACCEPT_ENCODING)
        .iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .any(|name| name.trim_ascii().eq_ignore_ascii_case(b"gzip"));
    headers.remove(ACCEPT_ENCODING);
    accepts_gzip && headers.try_insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip")).is_ok()
}

/// Undoes a stored response's gzip, for a retry that does not accept it.
pub(super) fn decompress(response: &mut Response<Buffered>) -> Result<(), ContentError> {
    // The server made these bytes itself, so the limit is only that of a gRPC frame.
    const LIMIT: usize = i32::MAX as usize;
    if response.headers().get(ENCODING).is_some_and(|name| name == "gzip") {
        response.body_mut().data = inflate_grpc(&response.body().data, LIMIT)?;
        response.headers_mut().remove(ENCODING);
        response.headers_mut().remove(http::header::CONTENT_LENGTH);
    }
    Ok(())
}

/// One uncompressed message, followed by the status OK.
pub(super) fn success(message: &[u8]) -> Response<Buffered> {
    let length = u32::try_from(message.len()).expect("a gRPC message is smaller than 4 GiB");
    let data = Bytes::from([&[0][..], &length.to_be_bytes(), message].concat());
    let trailers = HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]);
    let mut response = Response::new(Buffered { data, trailers: Some(Box::new(trailers)) });
    response.headers_mut().insert(http::header::CONTENT_TYPE, CONTENT_TYPE);
    response
}
