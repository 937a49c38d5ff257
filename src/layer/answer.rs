//! The layer's answers to a request that does not run: a replay, or a rejection.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};

use super::{
    body::Buffered,
    classify::SpokeFor,
    config::Config,
    protocol::Call,
    stored::{Stored, decode},
    stream::skip_seen_events,
};
use crate::{
    engine::{self, AttemptId, Effect, Record, not_stored, unreadable},
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENT_REPLAYED},
    rejection::{Code, Rejection},
};

impl Config {
    pub(super) fn replay(
        &self,
        record: &Record,
        reply: &Bytes,
        call: Call,
        last_event: Option<&HeaderValue>,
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
        call.adapt_replay(&mut response).map_err(|cause| unreadable(record.id(), cause))?;
        if let Some(id) = last_event {
            skip_seen_events(&mut response, id);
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

    /// `outer` is the attempt that the request is a part of. `request` has the request's headers,
    /// while the layer still holds them.
    pub(super) fn reject(
        &self,
        rejection: Rejection,
        call: Call,
        outer: Option<AttemptId>,
        request: Option<&HeaderMap>,
    ) -> Response<Bytes> {
        engine::rejected(&rejection);
        let mut response = call.render(&rejection, &self.renderer, request);
        let code = HeaderValue::from_static(rejection.code().as_str());
        response.headers_mut().insert(IDEMPOTENCY_ERROR, code);
        // For an outer layer with a record of its own, which may be the one that outlasts this process.
        let stated = match rejection.code() {
            Code::ReconcileRequired => Some(Effect::Unknown),
            Code::ResponseNotStored => Some(Effect::Committed),
            _ => None,
        };
        SpokeFor::label(response.extensions_mut(), outer, stated);
        response.extensions_mut().insert(rejection);
        response
    }
}
