//! Answers a retry from its record.

use bytes::Bytes;
use http::{HeaderValue, Response};

use super::{
    body::Buffered,
    config::Config,
    grpc,
    stored::{Stored, decode},
};
use crate::{
    engine::{Protocol, Record, not_stored, unreadable},
    headers::IDEMPOTENT_REPLAYED,
    rejection::Rejection,
};

impl Config {
    pub(super) fn replay(
        &self,
        record: &Record,
        reply: &Bytes,
        accepts_gzip: bool,
    ) -> Result<Response<Buffered>, Rejection> {
        let mut response = match decode(reply).map_err(|cause| unreadable(record.id(), cause))? {
            Stored::Whole(response) => response,
            Stored::WithoutBody { status, grpc_status } => {
                let rejection = not_stored(record, "it was a stream or too large to store")
                    .with_detail("original_status", status.as_u16());
                return Err(match grpc_status {
                    Some(status) => rejection.with_detail("original_grpc_status", status),
                    None => rejection,
                });
            }
        };
        if !accepts_gzip && record.protocol() == Protocol::Grpc {
            grpc::decompress(&mut response).map_err(|cause| unreadable(record.id(), cause))?;
        }
        if let Some(rewrite) = &self.replay_hook {
            let trailers = response.body_mut().trailers.take();
            let plain = super::render::rewritten(response.map(|body| body.data), &**rewrite);
            response = plain.map(|data| Buffered { data, trailers });
        }
        let _ = response
            .headers_mut()
            .try_insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
        Ok(response)
    }
}
