//! The HTTP and gRPC replies of reconcilers and operators. The engine knows neither protocol.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};

use super::{body::Buffered, grpc, stored::encode};
use crate::{
    engine::{Protocol, Reply},
    fingerprint::is_grpc,
};

impl Reply {
    /// The response of an HTTP route. As from a handler, cookies and hop-by-hop headers are left out.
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
        Self::new(protocol, encode(&head, &body, false))
    }
}
