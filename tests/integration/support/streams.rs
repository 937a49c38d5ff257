//! Reading streams, and naming uploads.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use eventsource_stream::Eventsource;
use futures_util::{Stream, StreamExt};
use http_body_util::BodyExt;
use sha2::{Digest, Sha256};

use super::PATIENCE;

/// Fails the test if `future` waits for something that only comes later.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("the call was held back")
}

/// The id and the data of each event, as a stock parser reads them.
pub(crate) fn events<B>(body: B) -> impl Stream<Item = (String, String)> + Unpin
where
    B: http_body::Body<Data = Bytes, Error: std::fmt::Debug>,
{
    Box::pin(body.into_data_stream().eventsource())
        .map(Result::unwrap)
        .map(|event| (event.id, event.data))
}

/// The `Content-Digest` of a body with these chunks.
pub(crate) fn content_digest(chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let digest = chunks.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    format!("sha-256=:{}:", BASE64_STANDARD.encode(digest))
}
