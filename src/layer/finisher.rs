//! Sends kept requests through the application's router again.

use std::{future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    body::{Buffered, RequestBody},
    kept::KeepRequests,
};
use crate::{
    BoxError,
    engine::{Resend, Resumption},
    rejection::{Code, Rejection},
};

/// The body of a request that the [finisher](crate::IdempotencyLayer::finisher) sends.
pub type KeptBody = RequestBody<String>;

pub(super) struct Resender<App> {
    pub(super) app: App,
    pub(super) keep: Arc<KeepRequests>,
}

impl<App, B> Resend for Resender<App>
where
    App: Service<Request<KeptBody>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
    B: Body<Data: Send> + Send + 'static,
{
    fn resend(
        &mut self,
        resumption: Resumption,
        kept: Bytes,
    ) -> impl Future<Output = bool> + Send + 'static {
        let (app, keep, id) = (self.app.clone(), self.keep.clone(), resumption.id.clone());
        let sent = async move {
            let mut request =
                keep.decode(&kept)?.map(|body| KeptBody::buffered(Buffered::from(body)));
            request.extensions_mut().insert(resumption);
            send(app, request).await
        };
        AssertUnwindSafe(sent).catch_unwind().map(move |result| {
            result.unwrap_or_else(|_| Err("the router panicked".into())).unwrap_or_else(|cause| {
                tracing::warn!(?id, %cause, "the finisher did not finish an operation");
                true
            })
        })
    }
}

/// Gives `false` if the layer has told the request to come back later, and an error if it has failed.
async fn send<App, B>(mut app: App, request: Request<KeptBody>) -> Result<bool, BoxError>
where
    App: Service<Request<KeptBody>, Response = Response<B>>,
    B: Body,
{
    const FAILED: &str = "the router returned an error";
    poll_fn(|cx| app.poll_ready(cx)).await.map_err(|_| FAILED)?;
    let (head, body) = app.call(request).await.map_err(|_| FAILED)?.into_parts();
    // An operation whose response is a stream ends only when that has been read.
    let mut body = pin!(body);
    while poll_fn(|cx| body.as_mut().poll_frame(cx).map(|frame| matches!(frame, Some(Ok(_))))).await
    {
    }
    match head.extensions.get::<Rejection>() {
        // Either the record has been written since, and no try is counted, or a layer on another store
        // has taken the request, and will take the next one too.
        Some(rejection) if rejection.code() == Code::InFlight => Ok(true),
        Some(rejection) if rejection.retry_after().is_some() => Ok(false),
        _ if head.status.is_success() => Ok(true),
        _ => Err(format!("the router answered {}", head.status).into()),
    }
}
