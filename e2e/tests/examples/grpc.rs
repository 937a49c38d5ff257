#[path = "../../../tests/integration/grpc/gist.rs"]
mod gist;
#[allow(dead_code, unreachable_pub)]
mod pb {
    include!("../../../tests/integration/grpc/payments.v1.rs");
}

use futures_util::{StreamExt, stream};
use tonic::{Request, codec::CompressionEncoding::Gzip, transport::Channel};

use self::{
    gist::{failure, origin},
    pb::{ChargeRequest, EchoMessage, payments_client::PaymentsClient},
};
use super::stop_cleanly;
use crate::{example::Example, support::soon};

type Stub = PaymentsClient<Channel>;

async fn connect(example: &Example) -> Stub {
    let endpoint = Channel::from_shared(format!("http://{}", example.address)).unwrap();
    Stub::new(endpoint.connect().await.unwrap())
}

fn amount(amount: i64) -> ChargeRequest {
    ChargeRequest { amount, ..ChargeRequest::default() }
}

fn keyed<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    request
}

/// The id or the status, and who answered: `ch_1 replay`, `InvalidArgument KEY_REUSED`.
async fn charge(stub: &mut Stub, request: Request<ChargeRequest>) -> String {
    match soon(stub.charge(request)).await {
        Ok(response) => format!("{} {}", response.get_ref().id, origin(response.metadata())),
        Err(status) => failure(&status),
    }
}

#[tokio::test]
async fn it_deduplicates_charges_and_echoes_streams() {
    let example = Example::start("grpc", &[]).await;
    let stub = &mut connect(&example).await;
    assert_eq!(charge(stub, keyed("a", amount(0))).await, "InvalidArgument ran");
    assert_eq!(charge(stub, keyed("a", amount(100))).await, "ch_1 ran");
    let zipping = &mut stub.clone().send_compressed(Gzip).accept_compressed(Gzip);
    assert_eq!(charge(zipping, keyed("a", amount(100))).await, "ch_1 replay");
    assert_eq!(charge(stub, keyed("a", amount(7))).await, "InvalidArgument KEY_REUSED");
    for expected in ["ch_2 ran", "ch_2 replay"] {
        let labels = (0..50).map(|n| (n.to_string(), n.to_string())).collect();
        let message = ChargeRequest { request_id: "b".to_owned(), labels, ..amount(100) };
        assert_eq!(charge(stub, Request::new(message)).await, expected);
    }

    let hi = || EchoMessage { text: "hi".to_owned() };
    let left_open = || stream::iter([hi()]).chain(stream::pending());
    let mut echoes = soon(stub.echo(left_open())).await.unwrap().into_inner();
    assert_eq!(soon(echoes.message()).await.unwrap(), Some(hi()));
    let refused = soon(stub.echo(keyed("c", left_open()))).await;
    assert_eq!(failure(&refused.unwrap_err()), "InvalidArgument STREAM_UNSUPPORTED");
}

#[tokio::test]
async fn it_exits_cleanly_on_sigterm() {
    let example = Example::start("grpc", &["--listen", "127.0.0.1:0"]).await;
    assert_eq!(charge(&mut connect(&example).await, keyed("a", amount(100))).await, "ch_1 ran");
    stop_cleanly(example).await;
}
