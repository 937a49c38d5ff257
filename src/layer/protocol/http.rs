//! What an HTTP status says about a request's effect.

use http::StatusCode;

use super::Status;
use crate::engine::{Effect, Exit};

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
