//! The statuses and bodies of rejections over HTTP.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde_json::json;

use crate::rejection::{Code, Rejection};

/// The conventions that a service's clients expect of its rejections.
///
/// | Code | `Default` | `Ietf` | `Stripe` |
/// |---|---|---|---|
/// | [`KeyReused`](Code::KeyReused) | 409 | 422 | 400 |
/// | [`InFlight`](Code::InFlight) | 429 | 409 | 409 |
///
/// The other codes have the same status in all three.
///
/// ```
/// use tower_idempotency::{Dialect, IdempotencyLayer, MemoryStore, Scope};
///
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()).dialect(Dialect::Ietf);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// `{"error": {"code", "message", "details"}}`, with statuses that stock retry policies act
    /// rightly on.
    #[default]
    Default,
    /// `application/problem+json`, as in the IETF's `Idempotency-Key` draft, with a `code` member.
    Ietf,
    /// The errors of Stripe's API, with the `Stripe-Should-Retry` header that its SDKs obey.
    Stripe,
}

impl Dialect {
    pub(super) fn status(self, code: Code) -> StatusCode {
        use Code::*;
        match (code, self) {
            (KeyReused, Self::Default) | (InFlight, Self::Ietf | Self::Stripe) => {
                StatusCode::CONFLICT
            }
            (KeyReused, Self::Ietf) => StatusCode::UNPROCESSABLE_ENTITY,
            (KeyReused, Self::Stripe) => StatusCode::BAD_REQUEST,
            (InFlight | LimitReached, _) => StatusCode::TOO_MANY_REQUESTS,
            // Clients take any 4xx to mean that it did not happen.
            (ReconcileRequired | ResponseNotStored | FingerprintChanged | RolledBack, _) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            (KeyMissing | KeyInvalid | ScopeInvalid, _) => StatusCode::BAD_REQUEST,
            (BodyTooDeep | BodyUnreadable | StreamUnsupported, _) => StatusCode::BAD_REQUEST,
            (BodyTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
            (StoreUnavailable | Overloaded, _) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    pub(super) fn render(self, rejection: &Rejection, status: StatusCode) -> Response<Bytes> {
        let (code, message, details) = (rejection.code(), rejection.message(), rejection.details());
        let body = match self {
            Self::Default => {
                json!({"error": {"code": code.as_str(), "message": message, "details": details}})
            }
            Self::Ietf => {
                let mut problem = json!({
                    "type": "about:blank",
                    "title": status.canonical_reason().unwrap_or_default(),
                    "status": status.as_u16(),
                    "detail": message,
                    "code": code.as_str(),
                });
                details.iter().for_each(|(name, value)| problem[name] = value.clone());
                problem
            }
            Self::Stripe => {
                let (kind, code) = stripe_type_and_code(code);
                json!({"error": {"type": kind, "code": code, "message": message, "details": details}})
            }
        };
        let mut response = Response::new(Bytes::from(body.to_string()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        let media_type =
            if self == Self::Ietf { "application/problem+json" } else { "application/json" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
        if self == Self::Stripe {
            let should_retry = if rejection.retry_after().is_some() { "true" } else { "false" };
            for name in ["stripe-should-retry", "x-should-retry"] {
                headers.insert(name, HeaderValue::from_static(should_retry));
            }
        }
        response
    }
}

fn stripe_type_and_code(code: Code) -> (&'static str, String) {
    let kind = match code {
        Code::KeyReused => "idempotency_error",
        Code::InFlight => return ("invalid_request_error", "idempotency_key_in_use".to_owned()),
        _ if Dialect::Stripe.status(code).is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    (kind, code.as_str().to_ascii_lowercase())
}
