//! What a response's status says about its effect.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, response::Parts};

use super::grpc::{self, code};
use crate::{
    engine::{Doubt, Effect, Ending, Protocol},
    fingerprint::is_grpc,
};

type Custom = dyn Fn(&Parts, Option<&HeaderMap>) -> Option<Effect> + Send + Sync;

/// In a response's extensions: this crate answered in a handler's place. Whatever the status, that is a
/// refusal. Unlike a stated [`Effect`], it does not speak for work that was begun before.
#[derive(Clone, Copy)]
pub(super) struct NotRun;

#[derive(Clone, Default)]
pub(super) struct Classifier {
    pub(super) custom: Option<Arc<Custom>>,
    pub(super) server_errors_have_no_effect: bool,
}

impl Classifier {
    /// How a handler with this response ended. `has_sent` if its body is not empty.
    pub(super) fn classify(
        &self,
        request: Protocol,
        head: &Parts,
        trailers: Option<&HeaderMap>,
        has_sent: bool,
    ) -> Ending {
        // tonic answers in gRPC whatever content type the request had.
        let is_grpc = request == Protocol::Grpc || is_grpc(&head.headers);
        let grpc_status = is_grpc.then(|| grpc::status(&head.headers, trailers)).flatten();
        let (effect, is_success, is_timeout) = match grpc_status {
            Some(status) => {
                let effect = match self.by_grpc_status(status) {
                    // A stream that has sent a message has begun its work, however it ends.
                    Effect::Refused | Effect::None if has_sent => Effect::Unknown,
                    effect => effect,
                };
                let is_timeout = matches!(status, code::CANCELLED | code::DEADLINE_EXCEEDED);
                (effect, status == code::OK, is_timeout)
            }
            None => {
                let effect = match self.by_http_status(head.status) {
                    // A gRPC call was answered in plain HTTP, and only a refusal says what that means.
                    Effect::Committed if is_grpc => Effect::Unknown,
                    effect => effect,
                };
                let status = head.status.as_u16();
                (effect, status < 400, matches!(status, 408 | 499 | 504))
            }
        };
        let inferred = match head.extensions.get() {
            Some(NotRun) => Some(Effect::Refused),
            None => self.custom.as_ref().and_then(|custom| custom(head, trailers)),
        };
        Ending {
            stated: head.extensions.get().copied(),
            inferred: inferred.unwrap_or(effect),
            doubt: if is_timeout { Doubt::TimedOut } else { Doubt::HandlerFailed },
            is_success,
            is_whole: true,
        }
    }

    fn by_http_status(&self, status: StatusCode) -> Effect {
        match status.as_u16() {
            307 | 308 | 400 | 401 | 403..=407 | 411 | 413..=415 => Effect::Refused,
            421..=423 | 425 | 426 | 428 | 429 | 431 => Effect::Refused,
            // A timeout layer inside answers so after dropping the handler midway.
            408 | 499 => Effect::Unknown,
            200..=499 => Effect::Committed,
            500..=599 if self.server_errors_have_no_effect => Effect::None,
            _ => Effect::Unknown,
        }
    }

    fn by_grpc_status(&self, status: u8) -> Effect {
        use code::*;
        match status {
            OK | ALREADY_EXISTS | FAILED_PRECONDITION | OUT_OF_RANGE => Effect::Committed,
            INVALID_ARGUMENT | NOT_FOUND | UNAUTHENTICATED | PERMISSION_DENIED => Effect::Refused,
            RESOURCE_EXHAUSTED | UNIMPLEMENTED => Effect::Refused,
            ABORTED => Effect::None,
            UNKNOWN | INTERNAL | UNAVAILABLE | DATA_LOSS if self.server_errors_have_no_effect => {
                Effect::None
            }
            _ => Effect::Unknown,
        }
    }
}
