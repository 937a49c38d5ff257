//! Compressed messages, and bodies that are not whole frames.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tonic::codec::CompressionEncoding::Gzip;

use super::*;
use crate::support::{App, chunked};

fn gzipped(message: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(message).unwrap();
    frame(1, &encoder.finish().unwrap())
}

#[tokio::test]
async fn a_request_is_the_same_with_and_without_gzip() {
    let (_, caller) = start(&layer()).await;
    let mut zipping = caller.stub().send_compressed(Gzip);
    assert_eq!(gist(zipping.charge(charge("a")).await), "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
    assert_eq!(caller.gist(charge("b")).await, "ch_2 ran");
    assert_eq!(gist(zipping.charge(charge("b")).await), "ch_2 replay");
    assert_eq!(gist(zipping.charge(keyed("b", amount(7))).await), "InvalidArgument KEY_REUSED");
}

#[tokio::test]
async fn a_compressed_response_replays_to_a_retry_that_does_not_accept_gzip() {
    let (_, caller) = start(&layer()).await;
    let mut unzipping = caller.stub().accept_compressed(Gzip);
    for expected in ["ch_1 ran", "ch_1 replay"] {
        let response = unzipping.charge(charge("a")).await.unwrap();
        assert_eq!(response.metadata().get("grpc-encoding").unwrap(), "gzip");
        assert_eq!(gist(Ok(response)), expected);
    }
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
}

#[tokio::test]
async fn the_handler_is_offered_no_compression_but_gzip() {
    let app = App::with(&layer(), |_, request| async move {
        format!("{:?}", request.headers().get("grpc-accept-encoding"))
    });
    for (accepted, offered) in [("zstd, GZIP,deflate", r#"Some("gzip")"#), ("zstd", "None")] {
        let request = raw_charge(accepted, framed(&amount(1)));
        assert_eq!(app.send(request.with("grpc-accept-encoding", accepted)).await.body, offered);
    }
}

#[tokio::test]
async fn another_compression_is_hashed_as_it_came() {
    let app = App::with(&layer(), |_, _| async { [("grpc-status", "0")] });
    let zstd = |payload: &[u8]| raw_charge("a", frame(1, payload)).with("grpc-encoding", "zstd");
    assert_eq!(app.gist(zstd(b"opaque")).await, "200 ran");
    assert_eq!(app.gist(zstd(b"opaque")).await, "200 replay");
    assert_eq!(app.gist(zstd(b"opaquE")).await, "200 KEY_REUSED");
    assert_eq!(app.gist(zstd(b"opaque").with("grpc-encoding", "snappy")).await, "200 KEY_REUSED");
    assert_eq!(app.gist(raw_charge("a", frame(0, b"opaque"))).await, "200 KEY_REUSED");
}

#[tokio::test]
async fn a_frame_may_arrive_a_byte_at_a_time() {
    let (_, caller) = start(&layer()).await;
    let bytes = framed(&amount(100)).into_iter().map(|byte| vec![byte]);
    caller.raw(raw_charge("a", chunked(bytes))).await;
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
}

#[tokio::test]
async fn a_broken_or_oversized_message_names_its_cause_and_claims_no_key() {
    const UNREADABLE: &str = "InvalidArgument BODY_UNREADABLE";
    const TOO_LARGE: &str = "ResourceExhausted BODY_TOO_LARGE";
    let layer = layer().max_body_size(65_536);
    let (bank, caller) = start(&layer).await;
    let (whole, bomb) = (framed(&amount(100)), gzipped(&vec![0; 1 << 20]));
    assert!(bomb.len() < 65_536);
    for (body, expected, cause) in [
        (Vec::new(), UNREADABLE, "no message"),
        (whole[..3].to_vec(), UNREADABLE, "cut off"),
        (whole[..whole.len() - 1].to_vec(), UNREADABLE, "cut off"),
        (vec![0, 0xff, 0xff, 0xff, 0xff, 1], UNREADABLE, "cut off"),
        (frame(1, b"plain"), UNREADABLE, "not valid gzip"),
        (frame(2, b""), UNREADABLE, "compression flag"),
        (bomb, TOO_LARGE, "65536"),
    ] {
        let answer = caller.raw(raw_charge("a", body).with("grpc-encoding", "gzip")).await;
        let status = trailers_only(&answer);
        assert_eq!(failure(&status), expected);
        assert!(status.message().contains(cause), "{status:?}");
    }
    let large = ChargeRequest { trace_id: "x".repeat(70_000), ..amount(100) };
    assert_eq!(caller.gist(keyed("a", large)).await, TOO_LARGE);

    assert_eq!(bank.runs(), 0);
    assert!(layer.engine().operator().record("", "a").await.unwrap().is_none());
    assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
}

#[tokio::test]
async fn a_message_of_default_values_is_a_message() {
    let (_, caller) = start(&layer()).await;
    assert_eq!(caller.gist(keyed("a", amount(0))).await, "ch_1 ran");
    assert_eq!(caller.gist(keyed("a", amount(0))).await, "ch_1 replay");
}
