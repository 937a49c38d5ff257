//! Which HTTP requests can be protected, and what their statuses say about their effects.

use http::{HeaderMap, StatusCode};

use super::Status;
use crate::{
    engine::{Effect, Exit},
    fingerprint::{content_type, is_connect_stream},
    rejection::{Code, Rejection},
};

pub(super) fn check(headers: &HeaderMap) -> Result<(), Rejection> {
    if is_connect_stream(headers) {
        // It is always answered 200, with any error in its body, so a failure would look like a success.
        let cause = "a Connect streaming call cannot have an idempotency key";
        return Err(Rejection::bad_input(Code::StreamUnsupported, cause));
    }
    Ok(())
}

/// Whether the content type is that of line-delimited JSON or the like, also as a vendor's suffix.
pub(super) fn is_sequence(headers: &HeaderMap) -> bool {
    const ENDINGS: [&str; 12] = [
        "ndjson",
        "jsonl",
        "jsonlines",
        "json-lines",
        "ldjson",
        "json-seq",
        "cbor-seq",
        "json-stream",
        "/stream+json",
        "/vnd.amazon.eventstream",
        "multipart/mixed",
        "multipart/x-mixed-replace",
    ];
    let content_type = content_type(headers);
    if content_type == b"application/json" {
        return false;
    }
    let essence = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
    ENDINGS.iter().any(|ending| {
        let end = essence.rchunks(ending.len()).next();
        end.is_some_and(|end| end.eq_ignore_ascii_case(ending.as_bytes()))
    })
}

pub(super) fn classify(status: StatusCode) -> Status {
    let effect = match status.as_u16() {
        307 | 308 | 400 | 401 | 403..=407 | 411 | 413..=415 => Effect::Refused,
        421..=423 | 425 | 426 | 428 | 429 | 431 => Effect::Refused,
        // A timeout layer inside answers so after dropping the handler midway.
        408 | 499 => Effect::Unknown,
        200..=499 => Effect::Committed,
        _ => Effect::Unknown,
    };
    let exit = match status.as_u16() {
        ..400 => Exit::Success,
        408 | 499 | 504 => Exit::TimeoutStatus,
        _ => Exit::Failure,
    };
    Status { exit, effect, is_server_error: status.is_server_error() }
}
