//! A response in its stored form. `docs/formats.md` specifies the form.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header, response::Parts};

use crate::{
    engine::{Protocol, Reply},
    fingerprint::is_grpc,
    layer::{body::Buffered, credentials::CredentialKind, protocol::grpc},
    wire::{Field, Malformed, Writer},
};

mod field {
    pub(crate) const STATUS: u64 = 1;
    pub(crate) const HEADER: u64 = 2;
    /// Absent if the body was not stored; an empty body is present.
    pub(crate) const BODY: u64 = 3;
    pub(crate) const TRAILER: u64 = 4;
    /// Only without a body: the `grpc-status` plus one, so that OK is not absent.
    pub(crate) const GRPC_STATUS: u64 = 5;
}

pub(crate) fn encode(head: &Parts, body: &Buffered, stores_cookies: bool) -> Bytes {
    let mut out = Writer::with_capacity(16 + head.headers.len() * 48 + body.data.len());
    out.number(field::STATUS, head.status.as_u16().into());
    let connection = head.headers.get_all(header::CONNECTION);
    let trailers = body.trailers.as_deref().map(|trailers| (field::TRAILER, trailers));
    for (field, headers) in [(field::HEADER, &head.headers)].into_iter().chain(trailers) {
        for (name, value) in headers {
            if is_replayed(name, &connection) && (stores_cookies || !is_credential(name, value)) {
                out.joined(field, &[name.as_ref(), b":", value.as_bytes()]);
            }
        }
    }
    out.bytes(field::BODY, &body.data);
    out.finish()
}

/// What is kept of a response that is too large, a stream or broken.
pub(crate) fn without_body(status: StatusCode, grpc_status: Option<u8>) -> Bytes {
    let mut out = Writer::with_capacity(8);
    out.number(field::STATUS, status.as_u16().into())
        .number(field::GRPC_STATUS, grpc_status.map_or(0, |status| u64::from(status) + 1));
    out.finish()
}

/// Leaves out what belongs to one connection or one moment.
fn is_replayed(name: &HeaderName, connection: &header::GetAll<'_, HeaderValue>) -> bool {
    match name.as_str() {
        "connection"
        | "keep-alive"
        | "proxy-authenticate"
        | "proxy-authorization"
        | "proxy-connection"
        | "te"
        | "transfer-encoding"
        | "upgrade"
        | "date" => false,
        name => !connection
            .iter()
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
            .any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_bytes())),
    }
}

/// A response's other tokens, such as that of its next page, are a part of its content.
fn is_credential(name: &HeaderName, value: &HeaderValue) -> bool {
    value.is_sensitive()
        || name.as_str().starts_with("set-cookie")
        || CredentialKind::named(name.as_str()) == Some(CredentialKind::Key)
}

pub(crate) enum Stored {
    Whole(Response<Buffered>),
    WithoutBody { status: StatusCode, grpc_status: Option<u8> },
}

pub(crate) fn decode(reply: &Bytes) -> Result<Stored, Malformed> {
    let mut response = Response::new(Buffered::default());
    let (mut status, mut grpc_status, mut has_body) = (0, None, false);
    let mut input = &reply[..];
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            field::STATUS => status = next.as_number()?,
            field::HEADER => append(response.headers_mut(), reply, next.as_bytes()?)?,
            field::TRAILER => {
                append(
                    response.body_mut().trailers.get_or_insert_default(),
                    reply,
                    next.as_bytes()?,
                )?;
            }
            field::BODY => {
                response.body_mut().data = reply.slice_ref(next.as_bytes()?);
                has_body = true;
            }
            field::GRPC_STATUS => grpc_status = next.as_number::<u8>()?.checked_sub(1),
            _ => {}
        }
    }
    let status = StatusCode::from_u16(status).map_err(|_| Malformed("its status is invalid"))?;
    *response.status_mut() = status;
    Ok(if has_body { Stored::Whole(response) } else { Stored::WithoutBody { status, grpc_status } })
}

/// Adds a stored `name:value`, which lies within `reply`.
pub(crate) fn append(headers: &mut HeaderMap, reply: &Bytes, line: &[u8]) -> Result<(), Malformed> {
    const INVALID: Malformed = Malformed("a stored header is invalid");
    let colon = line.iter().position(|&byte| byte == b':').ok_or(INVALID)?;
    let name = HeaderName::from_bytes(&line[..colon]).map_err(|_| INVALID)?;
    let value = HeaderValue::from_maybe_shared(reply.slice_ref(&line[colon + 1..]));
    headers.try_append(name, value.map_err(|_| INVALID)?).map_err(|_| INVALID)?;
    Ok(())
}

/// The engine knows neither HTTP nor gRPC, so their replies are made here.
impl Reply {
    /// The response of an HTTP route. As from a handler, credentials and hop-by-hop headers are left out.
    pub fn http(response: Response<impl Into<Bytes>>) -> Self {
        let protocol = if is_grpc(response.headers()) { Protocol::Grpc } else { Protocol::Http };
        Self::of_response(protocol, response.map(|body| Buffered::from(body.into())))
    }

    /// The response of an HTTP route, with `body` as JSON.
    ///
    /// # Errors
    ///
    /// If `body` has no JSON form.
    pub fn json(
        status: StatusCode,
        body: &impl serde::Serialize,
    ) -> Result<Self, serde_json::Error> {
        let mut response = Response::new(serde_json::to_vec(body)?);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(Self::http(response))
    }

    /// The successful response of a unary gRPC method, from its encoded message.
    pub fn grpc(message: impl AsRef<[u8]>) -> Self {
        Self::of_response(Protocol::Grpc, grpc::success(message.as_ref()))
    }

    fn of_response(protocol: Protocol, response: Response<Buffered>) -> Self {
        let (mut head, body) = response.into_parts();
        // The body gives its own length, and a wrong one would break every replay.
        head.headers.remove(header::CONTENT_LENGTH);
        let grpc_status = grpc::status(&head.headers, body.trailers.as_deref());
        let is_error = head.status.as_u16() >= 400 || grpc_status.is_some_and(|status| status != 0);
        Self { is_error, ..Self::new(protocol, encode(&head, &body, false)) }
    }
}
