//! gRPC, as a generated tonic client sees it over real sockets.

mod bank;
mod compression;
#[cfg(feature = "grpc")]
mod descriptors;
mod gist;
mod mounting;
mod replays;
mod streams;
mod verdicts;
mod waits;
mod web;

#[allow(unreachable_pub)]
mod pb {
    include!("payments.v1.rs");
}

use std::net::SocketAddr;

use axum::body::Body;
use prost::Message;
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_types::StatusExt;
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

use self::{
    bank::Bank,
    gist::{failure, origin},
    pb::{ChargeRequest, ChargeResponse, EchoMessage, payments_client::PaymentsClient},
};
use crate::support::{Answer, Client, Edit, eventually, millis, post, secs, soon};

const CHARGE: &str = "/payments.v1.Payments/Charge";

type Layer = IdempotencyLayer<MemoryStore>;

fn layer() -> Layer {
    IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant())
}

#[cfg(feature = "grpc")]
fn schema() -> tower_idempotency::fingerprint::Descriptors {
    let file = protox::file::File::from_source("payments.proto", include_str!("payments.proto"));
    let set =
        protox::prost_reflect::prost_types::FileDescriptorSet { file: vec![file.unwrap().into()] };
    tower_idempotency::fingerprint::Descriptors::decode(&set.encode_to_vec()).unwrap()
}

/// Serves a [`Bank`] behind `Server::builder().layer(..)`, until the test ends.
async fn start(layer: &Layer) -> (Bank, Caller) {
    let (bank, (incoming, address)) = (Bank::new(), listen().await);
    let server = Server::builder().layer(layer.clone()).add_service(bank.service());
    tokio::spawn(server.serve_with_incoming(incoming));
    (bank, Caller::new(address))
}

async fn listen() -> (TcpIncoming, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (TcpIncoming::from(listener).with_nodelay(Some(true)), address)
}

struct Caller {
    address: SocketAddr,
    stub: PaymentsClient<Channel>,
}

impl Caller {
    fn new(address: SocketAddr) -> Self {
        Self::under(address, "")
    }

    /// For a service that is mounted under a path prefix.
    fn under(address: SocketAddr, prefix: &str) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        let origin = format!("http://{address}{prefix}").parse().unwrap();
        Self { address, stub: PaymentsClient::with_origin(channel, origin) }
    }

    fn stub(&self) -> PaymentsClient<Channel> {
        self.stub.clone()
    }

    fn charge(
        &self,
        request: Request<ChargeRequest>,
    ) -> impl Future<Output = Result<Response<ChargeResponse>, Status>> + use<> {
        let mut stub = self.stub();
        async move { soon(stub.charge(request)).await }
    }

    /// Charges, and gives the [`gist`].
    async fn gist(&self, request: Request<ChargeRequest>) -> String {
        gist(self.charge(request).await)
    }

    /// Sends bytes that no generated client would, or shows what one would hide.
    async fn raw(&self, request: http::Request<Body>) -> Answer {
        soon(Client::http2(self.address).send(request)).await
    }
}

/// The id or the status, and who answered: `ch_1 replay`, `NotFound ran`, `Unavailable IN_FLIGHT`.
fn gist(result: Result<Response<ChargeResponse>, Status>) -> String {
    match result {
        Ok(response) => format!("{} {}", response.get_ref().id, origin(response.metadata())),
        Err(status) => failure(&status),
    }
}

/// The status of a response that must be trailers-only.
fn trailers_only(answer: &Answer) -> Status {
    assert!(answer.status == 200 && answer.body.is_empty(), "{answer:?}");
    assert_eq!(answer.trailers, None);
    Status::from_header_map(&answer.headers).expect("the headers have no grpc-status")
}

fn amount(amount: i64) -> ChargeRequest {
    ChargeRequest { amount, ..ChargeRequest::default() }
}

fn keyed<T>(key: &str, message: T) -> Request<T> {
    Request::new(message).with("idempotency-key", key)
}

fn charge(key: &str) -> Request<ChargeRequest> {
    keyed(key, amount(100))
}

trait WithMetadata {
    fn with(self, name: &'static str, value: impl ToString) -> Self;
}

impl<T> WithMetadata for Request<T> {
    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.metadata_mut().insert(name, value.to_string().parse().unwrap());
        self
    }
}

fn frame(flag: u8, payload: &[u8]) -> Vec<u8> {
    [&[flag][..], &u32::try_from(payload.len()).unwrap().to_be_bytes(), payload].concat()
}

fn framed(message: &impl Message) -> Vec<u8> {
    frame(0, &message.encode_to_vec())
}

fn raw_charge(key: &str, body: impl Into<Body>) -> http::Request<Body> {
    post(CHARGE, body).with("content-type", "application/grpc").with("idempotency-key", key)
}

/// A stream of these messages that never ends.
fn left_open<T: Send, const N: usize>(
    messages: [T; N],
) -> impl futures_util::Stream<Item = T> + Send {
    use futures_util::{StreamExt, stream};
    stream::iter(messages).chain(stream::pending())
}

fn text(text: &str) -> EchoMessage {
    EchoMessage { text: text.to_owned() }
}
