//! The `grpc` example, as a running process.

use tonic::codec::CompressionEncoding::Gzip;

use super::*;
use crate::support::Example;

#[tokio::test]
async fn the_example_deduplicates_charges_and_echoes_streams() {
    let example = Example::start("grpc", &[]).await;
    let caller = Caller::new(example.address);
    assert_eq!(caller.gist(keyed("a", amount(0))).await, "InvalidArgument ran");
    assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
    let mut zipping = caller.stub().send_compressed(Gzip).accept_compressed(Gzip);
    assert_eq!(gist(zipping.charge(charge("a")).await), "ch_1 replay");
    assert_eq!(caller.gist(keyed("a", amount(7))).await, "InvalidArgument KEY_REUSED");
    for expected in ["ch_2 ran", "ch_2 replay"] {
        let labels = (0..50).map(|n| (n.to_string(), n.to_string())).collect();
        let message = ChargeRequest { request_id: "b".to_owned(), labels, ..amount(100) };
        assert_eq!(caller.gist(Request::new(message)).await, expected);
    }

    let mut echoes = soon(caller.stub().echo(left_open([text("hi")]))).await.unwrap().into_inner();
    assert_eq!(soon(echoes.message()).await.unwrap(), Some(text("hi")));
    let refused = soon(caller.stub().echo(keyed("c", left_open([text("hi")])))).await;
    assert_eq!(failure(&refused.unwrap_err()), "InvalidArgument STREAM_UNSUPPORTED");
}

#[tokio::test]
async fn the_example_exits_cleanly_on_sigterm() {
    let example = Example::start("grpc", &["--listen", "127.0.0.1:0"]).await;
    assert_eq!(Caller::new(example.address).gist(charge("a")).await, "ch_1 ran");
    example.signal("TERM");
    assert!(example.exited().await.success());
}
