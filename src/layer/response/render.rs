//! Turns a rejection into a response that its client understands.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{self, CONTENT_TYPE},
};
use serde_json::{Value, json};

use super::{Speaker, SpokeFor};
use crate::{
    engine::{self, AttemptId, Effect},
    headers::IDEMPOTENCY_ERROR,
    layer::protocol::{Call, grpc},
    rejection::{Code, Rejection},
};

type Hook = dyn Fn(&Rejection, &mut Response<Bytes>) + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Renderer {
    pub(crate) dialect: Dialect,
    pub(crate) statuses: HashMap<Code, StatusCode>,
    pub(crate) hook: Option<Arc<Hook>>,
}

impl Renderer {
    /// `outer` is the attempt that the request is a part of. `request` has the request's headers,
    /// while the layer still holds them.
    pub(crate) fn reject(
        &self,
        rejection: Rejection,
        call: Call,
        outer: Option<AttemptId>,
        request: Option<&HeaderMap>,
    ) -> Response<Bytes> {
        engine::rejected(&rejection);
        if rejection.code() == Code::CredentialsChanged {
            tracing::warn!(
                "a key came with other credentials than at first; if tokens or cookies change \
                 between retries, say who the caller is with bind_caller"
            );
        }
        let mut response = match call {
            Call::Http => self.render_http(&rejection),
            Call::Grpc(_) => grpc::render(&rejection, request),
        };
        let code = HeaderValue::from_static(rejection.code().as_str());
        response.headers_mut().insert(IDEMPOTENCY_ERROR, code);
        // For an outer layer with a record of its own, which may be the one that outlasts this process.
        let stated = match rejection.code() {
            Code::ReconcileRequired => Some(Effect::Unknown),
            Code::ResponseNotStored => Some(Effect::Committed),
            _ => None,
        };
        SpokeFor::label(response.extensions_mut(), Speaker::Layer, outer, stated);
        response.extensions_mut().insert(rejection);
        response
    }

    pub(crate) fn status(&self, code: Code) -> StatusCode {
        let status = self.statuses.get(&code).or_else(|| self.statuses.get(&as_answered(code)));
        status.copied().unwrap_or(self.dialect.status(code))
    }

    fn render_http(&self, rejection: &Rejection) -> Response<Bytes> {
        let mut response = self.dialect.render(rejection, self.status(rejection.code()));
        if let Some(wait) = rejection.retry_after() {
            let seconds = wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into());
            response.headers_mut().insert(header::RETRY_AFTER, seconds.max(1).into());
        }
        match &self.hook {
            Some(hook) => rewritten(response, |response| hook(rejection, response)),
            None => response,
        }
    }
}

/// A client has one way to hear "not yet", so a waiting operation is answered as one in flight is.
fn as_answered(code: Code) -> Code {
    if code == Code::Waiting { Code::InFlight } else { code }
}

pub(crate) fn json_response(status: StatusCode, body: &Value) -> Response<Bytes> {
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Lets an application change a response, and keeps its `Content-Length` true.
pub(crate) fn rewritten(
    mut response: Response<Bytes>,
    rewrite: impl FnOnce(&mut Response<Bytes>),
) -> Response<Bytes> {
    rewrite(&mut response);
    let length = response.body().len();
    if let Some(declared) = response.headers_mut().get_mut(header::CONTENT_LENGTH) {
        *declared = length.into();
    }
    response
}

/// The conventions that a service's clients expect of its rejections.
///
/// | Code | `Default` | `Ietf` | `Stripe` | `AgenticCommerce` |
/// |---|---|---|---|---|
/// | [`KeyReused`](Code::KeyReused) | 409 | 422 | 400 | 422 |
/// | [`InFlight`](Code::InFlight), [`Waiting`](Code::Waiting) | 429 | 409 | 409 | 409 |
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
    fn status(self, code: Code) -> StatusCode {
        use Code::*;
        match (code, self) {
            (KeyReused, Self::Default) => StatusCode::CONFLICT,
            (KeyReused, Self::Ietf | Self::AgenticCommerce) => StatusCode::UNPROCESSABLE_ENTITY,
            (KeyReused, Self::Stripe) => StatusCode::BAD_REQUEST,
            (InFlight | Waiting, Self::Ietf | Self::Stripe | Self::AgenticCommerce) => {
                StatusCode::CONFLICT
            }
            (Cancelled, _) => StatusCode::CONFLICT,
            (InFlight | Waiting | LimitReached, _) => StatusCode::TOO_MANY_REQUESTS,
            // Clients take any 4xx to mean that it did not happen.
            (ReconcileRequired | ResponseNotStored | FingerprintChanged | RolledBack, _) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            (KeyMissing | KeyInvalid | ScopeInvalid, _) => StatusCode::BAD_REQUEST,
            (BodyTooDeep | BodyUnreadable | StreamUnsupported, _) => StatusCode::BAD_REQUEST,
            (BodyStalled, _) => StatusCode::REQUEST_TIMEOUT,
            (Misconfigured | Interrupted | CredentialsChanged, _) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            (BodyTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
            (StoreUnavailable | Overloaded, _) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// The code as the body spells it.
    pub(crate) fn code(self, code: Code) -> String {
        match (self, code) {
            (Self::Default | Self::Ietf, _) => code.as_str().to_owned(),
            (Self::Stripe, Code::InFlight | Code::Waiting) => "idempotency_key_in_use".to_owned(),
            (Self::AgenticCommerce, Code::KeyMissing) => "idempotency_key_required".to_owned(),
            (Self::AgenticCommerce, Code::KeyReused) => "idempotency_conflict".to_owned(),
            (Self::Stripe | Self::AgenticCommerce, _) => {
                as_answered(code).as_str().to_ascii_lowercase()
            }
        }
    }

    /// The body's `type`, in the dialects that have one.
    pub(crate) fn error_type(self, code: Code) -> Option<&'static str> {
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

    pub(crate) fn media_type(self) -> &'static str {
        if self == Self::Ietf { "application/problem+json" } else { "application/json" }
    }

    fn render(self, rejection: &Rejection, status: StatusCode) -> Response<Bytes> {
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
