//! The statuses and bodies of rejections over HTTP.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde_json::json;

use crate::rejection::{Code, Rejection};

/// The conventions that a service's clients expect of its rejections.
///
/// | Code | `Default` | `Ietf` | `Stripe` | `AgenticCommerce` |
/// |---|---|---|---|---|
/// | [`KeyReused`](Code::KeyReused) | 409 | 422 | 400 | 422 |
/// | [`InFlight`](Code::InFlight) | 429 | 409 | 409 | 409 |
///
/// The other codes have the same status in all of them.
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
    /// The errors of the Agentic Commerce Protocol: `{"type", "code", "message"}`.
    ///
    /// **Each path has keys of its own**, as that protocol requires. A route that changes to or from
    /// this dialect therefore no longer finds its earlier records. See the
    /// [guide](crate::manual::dialects#the-agentic-commerce-protocol).
    AgenticCommerce,
}

impl Dialect {
    pub(in crate::layer) fn status(self, code: Code) -> StatusCode {
        use Code::*;
        match (code, self) {
            (KeyReused, Self::Default) => StatusCode::CONFLICT,
            (KeyReused, Self::Ietf | Self::AgenticCommerce) => StatusCode::UNPROCESSABLE_ENTITY,
            (KeyReused, Self::Stripe) => StatusCode::BAD_REQUEST,
            (InFlight, Self::Ietf | Self::Stripe | Self::AgenticCommerce) => StatusCode::CONFLICT,
            (InFlight | LimitReached, _) => StatusCode::TOO_MANY_REQUESTS,
            // Clients take any 4xx to mean that it did not happen.
            (ReconcileRequired | ResponseNotStored | FingerprintChanged | RolledBack, _) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            (KeyMissing | KeyInvalid | ScopeInvalid, _) => StatusCode::BAD_REQUEST,
            (BodyTooDeep | BodyUnreadable | StreamUnsupported, _) => StatusCode::BAD_REQUEST,
            (BodyStalled, _) => StatusCode::REQUEST_TIMEOUT,
            (Misconfigured | Interrupted, _) => StatusCode::INTERNAL_SERVER_ERROR,
            (BodyTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
            (StoreUnavailable | Overloaded, _) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// The code as the body spells it.
    pub(in crate::layer) fn code(self, code: Code) -> String {
        match (self, code) {
            (Self::Default | Self::Ietf, _) => code.as_str().to_owned(),
            (Self::Stripe, Code::InFlight) => "idempotency_key_in_use".to_owned(),
            (Self::AgenticCommerce, Code::KeyMissing) => "idempotency_key_required".to_owned(),
            (Self::AgenticCommerce, Code::KeyReused) => "idempotency_conflict".to_owned(),
            (Self::Stripe | Self::AgenticCommerce, _) => code.as_str().to_ascii_lowercase(),
        }
    }

    /// The body's `type`, in the dialects that have one.
    pub(in crate::layer) fn error_type(self, code: Code) -> Option<&'static str> {
        Some(match (self, self.status(code).as_u16()) {
            (Self::Default, _) => return None,
            (Self::Ietf, _) => "about:blank",
            (Self::Stripe, _) if code == Code::KeyReused => "idempotency_error",
            (Self::Stripe, 500..) => "api_error",
            (Self::Stripe, _) => "invalid_request_error",
            (Self::AgenticCommerce, 503) => "service_unavailable",
            (Self::AgenticCommerce, 500..) => "processing_error",
            (Self::AgenticCommerce, _) => "invalid_request",
        })
    }

    pub(in crate::layer) fn media_type(self) -> &'static str {
        if self == Self::Ietf { "application/problem+json" } else { "application/json" }
    }

    pub(super) fn render(self, rejection: &Rejection, status: StatusCode) -> Response<Bytes> {
        let (kind, code) = (self.error_type(rejection.code()), self.code(rejection.code()));
        let (message, details) = (rejection.message(), rejection.details());
        let body = match self {
            Self::Default => {
                json!({"error": {"code": code, "message": message, "details": details}})
            }
            Self::Ietf => {
                let mut problem = json!({
                    "type": kind,
                    "title": status.canonical_reason().unwrap_or_default(),
                    "status": status.as_u16(),
                    "detail": message,
                    "code": code,
                });
                details.iter().for_each(|(name, value)| problem[name] = value.clone());
                problem
            }
            Self::Stripe => {
                json!({"error": {"type": kind, "code": code, "message": message, "details": details}})
            }
            // The protocol's schema allows no further members.
            Self::AgenticCommerce => json!({"type": kind, "code": code, "message": message}),
        };
        let mut response = Response::new(Bytes::from(body.to_string()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.media_type()));
        if self == Self::Stripe {
            let should_retry = if rejection.retry_after().is_some() { "true" } else { "false" };
            for name in ["stripe-should-retry", "x-should-retry"] {
                headers.insert(name, HeaderValue::from_static(should_retry));
            }
        }
        response
    }
}
