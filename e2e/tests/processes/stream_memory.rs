//! How much resident memory one large upload, or one large streamed response, adds to a server.
//!
//! With 500 MB: `cargo test --all-features --test e2e stream_memory -- --ignored --nocapture`.

use std::iter;

use bytes::Bytes;
use http_body_util::BodyExt;

use super::{
    overload::{MIB, memory},
    rig::{Rig, switched},
};
use crate::support::{Client, Edit, chunked, content_digest, keyed};

const MB: usize = 1_000_000;

#[derive(Clone, Copy, Debug)]
enum Transfer {
    UploadWithLength,
    UploadInChunks,
    Export,
    Lines,
    RecordedEvents,
}

/// Sends an upload, and then again for its replay.
async fn upload(client: &Client, size: usize, has_length: bool) {
    let chunks = iter::repeat_n(Bytes::from(vec![7; 50_000]), size / 50_000);
    let digest = content_digest(chunks.clone());
    for gist in ["201 ran", "201 replay"] {
        let mut request =
            keyed("k").with("content-digest", &digest).carrying(chunked(chunks.clone()));
        if has_length {
            request = request.with("content-length", size.to_string());
        }
        assert_eq!(client.send(request).await.gist(), gist);
    }
}

async fn download(client: &Client, size: usize, switches: String) {
    let mut body = client.open(switched("k", &switches)).await.unwrap().into_body();
    let mut received = 0;
    while let Some(frame) = body.frame().await {
        received += frame.unwrap().into_data().unwrap().len();
    }
    assert_eq!(received, size);
    assert_eq!(client.send(keyed("k")).await.gist(), "500 RESPONSE_NOT_STORED");
}

/// Each transfer has a new server, whose peak is held against its size after one small request.
async fn each_adds_less_than_20_mb(size: usize) {
    use Transfer::*;
    for (protocol, connect) in
        [("HTTP/1.1", Client::http1 as fn(_) -> _), ("HTTP/2", Client::http2)]
    {
        for transfer in [UploadWithLength, UploadInChunks, Export, Lines, RecordedEvents] {
            let rig = Rig::new("memory");
            let server = rig.start(&format!("--record-streams --stream-uploads {size}")).await;
            let client = connect(server.process.address);
            assert_eq!(client.send(keyed("warm-up")).await.gist(), "201 ran");
            let before = memory(&server, "VmRSS");
            match transfer {
                UploadWithLength => upload(&client, size, true).await,
                UploadInChunks => upload(&client, size, false).await,
                Export => download(&client, size, format!("bytes={size}")).await,
                Lines => download(&client, size, format!("lines=2,bytes={}", size / 2)).await,
                RecordedEvents => {
                    download(&client, size, format!("events=2,bytes={}", size / 2)).await
                }
            }
            let added = (memory(&server, "VmHWM") - before) * MIB as f64 / MB as f64;
            println!("{protocol}, {transfer:?} of {} MB: {added:.1} MB added", size / MB);
            assert!(added < 20.0, "{protocol}, {transfer:?}: {added:.1} MB");
        }
    }
}

#[tokio::test]
async fn transfers_of_40_mb_are_not_held_in_memory() {
    each_adds_less_than_20_mb(40 * MB).await;
}

#[tokio::test]
#[ignore = "sends 7 GB over loopback"]
async fn transfers_of_500_mb_are_not_held_in_memory() {
    each_adds_less_than_20_mb(500 * MB).await;
}
