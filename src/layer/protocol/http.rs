//! Which HTTP requests can be protected, and what their statuses say about their effects.

use http::{HeaderMap, StatusCode};

use super::Status;
use crate::{
    engine::{Effect, Exit, Hint},
    fingerprint::{content_type, is_connect_stream},
    rejection::{Code, Rejection},
};

pub(crate) fn check(headers: &HeaderMap) -> Result<(), Rejection> {
    if is_connect_stream(headers) {
        // It is always answered 200, with any error in its body, so a failure would look like a success.
        let cause = "a Connect streaming call cannot have an idempotency key";
        return Err(Rejection::bad_input(Code::StreamUnsupported, cause));
    }
    Ok(())
}

/// Whether the content type is that of line-delimited JSON or the like, also as a vendor's suffix.
pub(crate) fn is_sequence(headers: &HeaderMap) -> bool {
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

pub(crate) fn classify(status: StatusCode) -> Status {
    let hint = match status.as_u16() {
        400 | 401 | 403..=407 | 411 | 413..=415 | 422 | 426 | 428 | 431 => Hint::Refusal,
        307 | 308 | 421 | 423 | 425 | 429 => Hint::ComeBack,
        // A timeout layer inside answers so after dropping the handler midway.
        408 | 499 => Hint::Status(Effect::Unknown),
        200..=499 => Hint::Status(Effect::Committed),
        _ => Hint::Status(Effect::Unknown),
    };
    let exit = match status.as_u16() {
        ..400 => Exit::Success,
        408 | 499 | 504 => Exit::TimeoutStatus,
        _ => Exit::Failure,
    };
    let is_server_error = status.is_server_error();
    Status { exit, hint, is_inconclusive: is_server_error, is_server_error }
}
