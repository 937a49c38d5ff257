//! Rejections as trailers-only gRPC responses, which are the only ones that clients retry.

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::code;
use crate::{
    fingerprint::is_grpc_web,
    rejection::{Code, Rejection},
    wire::Writer,
};

/// The `domain` of our `google.rpc.ErrorInfo`.
const DOMAIN: &str = "tower-idempotency";

const ESCAPED_IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

pub(in crate::layer) fn render(
    rejection: &Rejection,
    request: Option<&HeaderMap>,
) -> Response<Bytes> {
    let status = status(rejection.code());
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    let web = request.filter(|request| is_grpc_web(request)).and_then(|r| r.get(CONTENT_TYPE));
    headers.insert(CONTENT_TYPE, web.cloned().unwrap_or(super::CONTENT_TYPE));
    headers.insert(super::STATUS, u16::from(status).into());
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

fn status(code: Code) -> u8 {
    use Code::*;
    match code {
        KeyReused | KeyMissing | KeyInvalid | ScopeInvalid => code::INVALID_ARGUMENT,
        BodyTooDeep | BodyUnreadable | StreamUnsupported => code::INVALID_ARGUMENT,
        InFlight | StoreUnavailable | Overloaded | BodyStalled | Interrupted => code::UNAVAILABLE,
        LimitReached | BodyTooLarge => code::RESOURCE_EXHAUSTED,
        ReconcileRequired | ResponseNotStored | FingerprintChanged => code::UNKNOWN,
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
