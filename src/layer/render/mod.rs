//! Turns a rejection into a response that its client understands.

mod dialect;
mod grpc;

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

pub use self::dialect::Dialect;
use super::classify::NotRun;
use crate::{
    engine::{self, Effect, Protocol},
    headers::IDEMPOTENCY_ERROR,
    rejection::{Code, Rejection},
};

type Hook = dyn Fn(&Rejection, &mut Response<Bytes>) + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Renderer {
    pub(super) dialect: Dialect,
    pub(super) statuses: HashMap<Code, StatusCode>,
    pub(super) hook: Option<Arc<Hook>>,
}

impl Renderer {
    /// `request` has the request's headers where it may be gRPC-Web, which is refused early.
    pub(super) fn render(
        &self,
        rejection: Rejection,
        protocol: Protocol,
        request: Option<&HeaderMap>,
    ) -> Response<Bytes> {
        engine::rejected(&rejection);
        let mut response = match protocol {
            Protocol::Grpc => grpc::render(&rejection, request),
            _ => self.render_http(&rejection),
        };
        let code = HeaderValue::from_static(rejection.code().as_str());
        response.headers_mut().insert(IDEMPOTENCY_ERROR, code);
        // For an outer layer on another store, which may be the one that outlasts this process.
        let extensions = response.extensions_mut();
        match rejection.code() {
            Code::ReconcileRequired => _ = extensions.insert(Effect::Unknown),
            Code::ResponseNotStored => _ = extensions.insert(Effect::Committed),
            _ => _ = extensions.insert(NotRun),
        }
        extensions.insert(rejection);
        response
    }

    fn render_http(&self, rejection: &Rejection) -> Response<Bytes> {
        let code = rejection.code();
        let status = self.statuses.get(&code).copied().unwrap_or(self.dialect.status(code));
        let mut response = self.dialect.render(rejection, status);
        if let Some(wait) = rejection.retry_after() {
            let seconds = wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into());
            response.headers_mut().insert(header::RETRY_AFTER, seconds.max(1).into());
        }
        match &self.hook {
            Some(hook) => rewritten(response, |response| hook(rejection, response)),
            None => response,
        }
    }
}

/// Lets an application change a response, and keeps its `Content-Length` true.
pub(super) fn rewritten(
    mut response: Response<Bytes>,
    rewrite: impl FnOnce(&mut Response<Bytes>),
) -> Response<Bytes> {
    rewrite(&mut response);
    let length = response.body().len();
    if let Some(declared) = response.headers_mut().get_mut(header::CONTENT_LENGTH) {
        *declared = length.into();
    }
    response
}
