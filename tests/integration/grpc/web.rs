//! gRPC-Web, through `tonic-web`.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use hyper_util::{client::legacy, rt::TokioExecutor};
use tonic_web::{GrpcWebClientLayer, GrpcWebLayer};
use tower::Layer as _;

use super::*;

const TEXT: &str = "application/grpc-web-text";

/// Serves a [`Bank`] with `tonic-web` outside the layer.
async fn start_for_web() -> SocketAddr {
    let (incoming, address) = listen().await;
    let mut server = Server::builder().accept_http1(true).layer(GrpcWebLayer::new()).layer(layer());
    tokio::spawn(server.add_service(Bank::new().service()).serve_with_incoming(incoming));
    address
}

/// Charges over HTTP/1.1 in binary gRPC-Web.
async fn web_gist(address: SocketAddr, request: Request<ChargeRequest>) -> String {
    let http =
        GrpcWebClientLayer::new().layer(legacy::Client::builder(TokioExecutor::new()).build_http());
    let mut stub = PaymentsClient::with_origin(http, format!("http://{address}").parse().unwrap());
    gist(soon(stub.charge(request)).await)
}

fn text_charge(key: &str, message: &ChargeRequest) -> http::Request<Body> {
    let body = BASE64_STANDARD.encode(framed(message));
    raw_charge(key, body).with("content-type", TEXT).with("accept", TEXT)
}

#[tokio::test]
async fn a_binary_web_client_sees_replays_conflicts_and_unknown_outcomes() {
    let address = start_for_web().await;
    assert_eq!(web_gist(address, charge("a")).await, "ch_1 ran");
    assert_eq!(web_gist(address, charge("a")).await, "ch_1 replay");
    assert_eq!(web_gist(address, keyed("a", amount(7))).await, "InvalidArgument KEY_REUSED");
    assert_eq!(web_gist(address, charge("b").with("x-fail", 13)).await, "Internal ran");
    assert_eq!(web_gist(address, charge("b")).await, "Unknown RECONCILE_REQUIRED");
}

#[tokio::test]
async fn a_call_is_the_same_in_text_in_binary_and_in_plain_grpc() {
    let address = start_for_web().await;
    let client = Client::http1(address);
    for expected in ["200 ran", "200 replay"] {
        let answer = client.send(text_charge("a", &amount(100))).await;
        assert_eq!(answer.gist(), expected);
        // Each frame is padded on its own.
        let groups = answer.body.chunks(4);
        let body: Vec<_> =
            groups.flat_map(|group| BASE64_STANDARD.decode(group).unwrap()).collect();
        let message = framed(&ChargeResponse { id: "ch_1".to_owned() });
        assert_eq!(body, [message, frame(0x80, b"grpc-status:0\r\n")].concat());
    }
    assert_eq!(web_gist(address, charge("a")).await, "ch_1 replay");
    assert_eq!(Caller::new(address).gist(charge("a")).await, "ch_1 replay");

    let conflict = client.send(text_charge("a", &amount(7))).await;
    assert_eq!(failure(&trailers_only(&conflict)), "InvalidArgument KEY_REUSED");
}

#[tokio::test]
async fn a_keyed_web_call_is_refused_if_the_translation_is_inside_the_layer() {
    let (bank, (incoming, address)) = (Bank::new(), listen().await);
    let mut server = Server::builder().accept_http1(true).layer(layer()).layer(GrpcWebLayer::new());
    tokio::spawn(server.add_service(bank.service()).serve_with_incoming(incoming));

    assert_eq!(web_gist(address, charge("a")).await, "InvalidArgument BODY_UNREADABLE");
    let answer = Client::http1(address).send(text_charge("a", &amount(100))).await;
    assert_eq!(answer.header("content-type"), Some(TEXT));
    assert!(trailers_only(&answer).message().contains("gRPC-Web layer outside"), "{answer:?}");
    assert_eq!(bank.runs(), 0);
    assert_eq!(web_gist(address, Request::new(amount(1))).await, "ch_1 ran");
}
