//! Takes one keyed request to the engine, and turns the engine's answer into its response.

use std::pin::pin;

use http::{HeaderMap, HeaderValue, Request, Response};
use tower_service::Service;
use tracing::{Instrument, Span};

use super::{
    RequestBody, ResponseBody, ResponseFuture,
    accept::Acceptance,
    body::Readable,
    nesting,
    protocol::Call,
    request::{Intake, Route, method_and_path},
    response::{Handler, Retry, given_ahead, interim},
    service::Output,
};
use crate::{
    engine::{self, Admitted, Attempt, Mode, Operation, Origin, Resumption, Work},
    headers::IDEMPOTENCY_KEY,
    model::rejections,
    rejection::Rejection,
    store::RecordId,
};

pub(crate) async fn serve<Inner, ReqBody: Readable, ResBody: Readable>(
    mut handler: Box<Handler<Inner, ReqBody>>,
    intake: Intake,
) -> Output<ResBody, Inner::Error>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
{
    let request = &mut handler.request;
    let (config, call) = (request.config.clone(), request.call);
    let outer = request.head.extensions.get().map(Attempt::attempt_id);
    let forward = request.head.extensions.get().map(Attempt::forward);
    let reject = |rejection, headers: Option<&HeaderMap>| {
        config.renderer.reject(rejection, call, outer, headers).map(ResponseBody::buffered)
    };
    let id = match request.prepare(intake).await {
        Ok(Some(id)) => id,
        Ok(None) => {
            drop(forward);
            let request = handler.request.into_request();
            return Box::pin(ResponseFuture::passing(&mut handler.inner, request)).await;
        }
        Err(rejection) => {
            Box::pin(request.drain_body()).await;
            let response = reject(rejection, Some(&request.head.headers));
            return Ok(with_echo(response, request.echo.take(), call));
        }
    };

    let acceptance = Acceptance::of(request, &id);
    request.acceptance.clone_from(&acceptance);
    let echo = request.echo.take();
    let upload = request.body.upload();
    let retry = Retry::of(request);
    let span = engine::telemetry::spans::request(&id);
    let answer = async {
        match admit(handler, id, &span).await? {
            Admitted::Ran(output) => Ok(output),
            Admitted::Undone(reply) => {
                let response =
                    given_ahead(call, &reply).ok_or_else(|| rejections::interrupted(None))?;
                Ok(Ok(response.map(ResponseBody::buffered)))
            }
            Admitted::Replay(record, reply) => {
                // So far only the client says that this is the same content.
                if let Some(upload) = &upload {
                    Box::pin(upload.verify()).await?;
                }
                let response = retry.replay(&config, &record, &reply)?;
                Ok(Ok(response.map(ResponseBody::buffered)))
            }
        }
    };
    let output = pin!(answer).instrument(span.clone()).await.unwrap_or_else(|rejection| {
        Ok(if let Some(interim) = interim(&rejection, call, outer) {
            interim.map(ResponseBody::buffered)
        } else if let Some(accepted) = acceptance.and_then(|it| it.in_place_of(&rejection)) {
            accepted.map(ResponseBody::buffered)
        } else {
            span.in_scope(|| reject(rejection, None))
        })
    });
    if let Some(upload) = upload {
        let is_success = output.as_ref().is_ok_and(|it| it.status().is_success());
        Box::pin(upload.drain(is_success)).await;
    }
    Ok(with_echo(output?, echo, call))
}

/// Has the engine run the handler, or find the record that answers in its place.
async fn admit<Inner, B, T>(
    mut handler: Box<Handler<Inner, B>>,
    id: RecordId,
    span: &Span,
) -> Result<Admitted<T>, Rejection>
where
    Box<Handler<Inner, B>>: Work<Output = T>,
{
    let incoming = &mut handler.request;
    let config = incoming.config.clone();
    let reading = config.engine.first_reading(&id, incoming.weight()).await?;
    let request = incoming.describe(&id, reading.request()).await?;
    let outer = incoming.head.extensions.get::<Attempt>().cloned();
    let is_locked_outside = outer.as_ref().is_some_and(|it| nesting::is_locked_by(it, &id));
    let has_mode = config.engine.settings().mode != Mode::Lease;
    let route = has_mode.then(|| Route::of(&incoming.head).name(method_and_path(&incoming.head)));
    let operation = Operation {
        resumes: incoming.head.extensions.remove().map(Resumption::arrive),
        kept_request: incoming.keep(&id),
        id,
        request,
        reading,
        fingerprinter: &config.fingerprinter,
        span,
        origin: Origin { outer, layer: Some(config.clone()), route, is_dry_run: false },
    };
    if is_locked_outside {
        Box::pin(nesting::admit_inside_a_transaction(&config.engine, operation, handler)).await
    } else {
        config.engine.admit(operation, handler).await
    }
}

fn with_echo<B>(mut response: Response<B>, key: Option<HeaderValue>, call: Call) -> Response<B> {
    if let Some(key) = key.filter(|key| call.can_echo(key)) {
        // A header map that is full goes without.
        let _ = response.headers_mut().try_insert(IDEMPOTENCY_KEY, key);
    }
    response
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use tower::util::BoxCloneService;

    use super::*;

    type Inner = BoxCloneService<Request<RequestBody<String>>, Response<String>, Infallible>;

    /// Each keyed request allocates this future and moves it into place, which is why rare paths are boxed.
    #[test]
    fn the_future_of_a_keyed_request_stays_small() {
        fn size<F>(_: impl FnOnce(Box<Handler<Inner, String>>, Intake) -> F) -> usize {
            size_of::<F>()
        }
        let size = size(serve);
        assert!(size <= 1792, "{size} bytes");
    }
}
