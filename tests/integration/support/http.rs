//! Building requests, sending them in process or over a socket, and reading answers whole.

use std::{convert::Infallible, fmt::Debug, net::SocketAddr};

use axum::{BoxError, Router, body::Body};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::Value;
use tokio::net::TcpListener;
use tower::{Service, ServiceExt};

use super::TENANT;

/// A JSON POST of the tenant `acme`, without a key.
pub(crate) fn post(path: &str, body: impl Into<Body>) -> Request<Body> {
    let request =
        Request::post(path).header(TENANT, "acme").header("content-type", "application/json");
    request.body(body.into()).unwrap()
}

/// A charge of the tenant `acme`.
pub(crate) fn keyed(key: &str) -> Request<Body> {
    post("/v1/charges", r#"{"amount":100,"currency":"eur"}"#).with("idempotency-key", key)
}

/// A body of unknown length that arrives in these chunks.
pub(crate) fn chunked(chunks: impl IntoIterator<Item = impl Into<Bytes>>) -> Body {
    let chunks: Vec<_> =
        chunks.into_iter().map(|chunk| Ok::<_, Infallible>(chunk.into())).collect();
    Body::from_stream(futures_util::stream::iter(chunks))
}

/// Small changes to a request.
pub(crate) trait Edit {
    fn with(self, name: &str, value: impl AsRef<[u8]>) -> Self;
    fn and(self, name: &str, value: impl AsRef<[u8]>) -> Self;
    fn without(self, name: &str) -> Self;
    fn at(self, uri: &str) -> Self;
    fn by(self, method: &str) -> Self;
    fn carrying(self, body: impl Into<Body>) -> Self;
}

impl Edit for Request<Body> {
    fn with(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.without(name).and(name, value)
    }

    fn and(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.headers_mut().append(name.parse::<HeaderName>().unwrap(), value);
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.headers_mut().remove(name);
        self
    }

    fn at(mut self, uri: &str) -> Self {
        *self.uri_mut() = uri.parse().unwrap();
        self
    }

    fn by(mut self, method: &str) -> Self {
        *self.method_mut() = method.parse().unwrap();
        self
    }

    fn carrying(self, body: impl Into<Body>) -> Self {
        self.map(|_| body.into())
    }
}

/// A response, read to its end.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
}

impl Answer {
    pub(crate) async fn read<B>(response: Response<B>) -> Result<Self, BoxError>
    where
        B: http_body::Body<Error: Into<BoxError>>,
    {
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_err(Into::into)?;
        let trailers = body.trailers().cloned();
        Ok(Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.to_bytes(),
            trailers,
        })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub(crate) fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    /// The rejection's code, without its prefix.
    pub(crate) fn code(&self) -> Option<&str> {
        self.header("idempotency-error").map(|code| code.strip_prefix("IDEMPOTENCY_").unwrap())
    }

    /// The status and who answered, such as `201 ran`, `201 replay` or `409 KEY_REUSED`.
    pub(crate) fn gist(&self) -> String {
        let origin = self.code().unwrap_or(if self.is_replay() { "replay" } else { "ran" });
        format!("{} {origin}", self.status)
    }

    /// The message of a rejection in the default dialect.
    pub(crate) fn message(&self) -> String {
        self.json()["error"]["message"].as_str().unwrap().to_owned()
    }
}

/// Calls a service in process. The future borrows nothing, so it can be spawned.
pub(crate) fn send<S, B>(
    service: &S,
    request: Request<Body>,
) -> impl Future<Output = Answer> + use<S, B>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    let response = service.clone().oneshot(request);
    async {
        let response = response.await.unwrap();
        Answer::read(response).await.unwrap()
    }
}

/// Serves HTTP/1 and HTTP/2 on a free loopback port, until the test ends.
pub(crate) async fn serve(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

/// Sends requests to one server, over real sockets.
#[derive(Clone)]
pub(crate) struct Client {
    address: SocketAddr,
    client: legacy::Client<HttpConnector, Body>,
}

impl Client {
    pub(crate) fn http1(address: SocketAddr) -> Self {
        Self::new(address, false)
    }

    pub(crate) fn http2(address: SocketAddr) -> Self {
        Self::new(address, true)
    }

    fn new(address: SocketAddr, http2: bool) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client =
            legacy::Client::builder(TokioExecutor::new()).http2_only(http2).build(connector);
        Self { address, client }
    }

    /// The response, as soon as its head has come.
    pub(crate) fn open(&self, request: Request<Body>) -> legacy::ResponseFuture {
        let uri = format!("http://{}{}", self.address, request.uri());
        self.client.request(request.at(&uri))
    }

    pub(crate) fn try_send(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Answer, BoxError>> + use<> {
        let response = self.open(request);
        async { Answer::read(response.await?).await }
    }

    pub(crate) fn send(&self, request: Request<Body>) -> impl Future<Output = Answer> + use<> {
        let answer = self.try_send(request);
        async { answer.await.unwrap() }
    }
}

/// A keyed gRPC call with one empty message.
pub(crate) fn grpc_call(key: &str) -> Request<Body> {
    keyed(key).with("content-type", "application/grpc").carrying(vec![0; 5])
}
