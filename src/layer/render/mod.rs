//! Turns a rejection into an HTTP response that its client understands.

mod dialect;

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use http::{Response, StatusCode, header};

pub use self::dialect::Dialect;
use crate::rejection::{Code, Rejection};

type Hook = dyn Fn(&Rejection, &mut Response<Bytes>) + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Renderer {
    pub(super) dialect: Dialect,
    pub(super) statuses: HashMap<Code, StatusCode>,
    pub(super) hook: Option<Arc<Hook>>,
}

impl Renderer {
    pub(super) fn render_http(&self, rejection: &Rejection) -> Response<Bytes> {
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
