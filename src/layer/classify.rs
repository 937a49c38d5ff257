//! What a response's status says about its effect.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, response::Parts};

use super::grpc::{self, code};
use crate::{
    engine::{Effect, Protocol},
    fingerprint::is_grpc,
};

type Custom = dyn Fn(&Parts, Option<&HeaderMap>) -> Option<Effect> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Classifier {
    pub(super) custom: Option<Arc<Custom>>,
    pub(super) server_errors_have_no_effect: bool,
}

impl Classifier {
    /// The effect, and whether the response is a success. `has_sent` if its body is not empty.
    pub(super) fn classify(
        &self,
        request: Protocol,
        head: &Parts,
        trailers: Option<&HeaderMap>,
        has_sent: bool,
    ) -> (Effect, bool) {
        // tonic answers in gRPC whatever content type the request had.
        let (effect, is_success) = if request == Protocol::Grpc || is_grpc(&head.headers) {
            let status = grpc::status(&head.headers, trailers);
            let effect = match (status, self.by_http_status(head.status)) {
                (Some(status), _) => match self.by_grpc_status(status) {
                    // A stream that has sent a message has begun its work, however it ends.
                    Effect::Refused | Effect::None if has_sent => Effect::Unknown,
                    effect => effect,
                },
                // A layer inside answered in plain HTTP. Its refusal is one, but it is no success.
                (None, Effect::Committed) => Effect::Unknown,
                (None, effect) => effect,
            };
            (effect, status == Some(code::OK))
        } else {
            (self.by_http_status(head.status), head.status.as_u16() < 400)
        };
        (
            self.custom.as_ref().and_then(|custom| custom(head, trailers)).unwrap_or(effect),
            is_success,
        )
    }

    fn by_http_status(&self, status: StatusCode) -> Effect {
        match status.as_u16() {
            307 | 308 | 400 | 401 | 403..=407 | 411 | 413..=415 => Effect::Refused,
            421..=423 | 425 | 426 | 428 | 429 | 431 => Effect::Refused,
            _ if is_timeout(status) => Effect::Unknown,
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

/// A timeout layer inside answers so after dropping the handler midway.
pub(super) fn is_timeout(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 499)
}
