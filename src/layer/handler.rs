//! Calls the inner service as the engine's work, and captures its response.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request, response::Parts};
use http_body::Body;
use tower_service::Service;

use super::{
    RequestBody, ResponseBody,
    body::{BoxError, Collector, Stop, StreamSender, Tail},
    classify::Statement,
    config::Config,
    content::{BodyDigest, full_uri},
    protocol::{Call, grpc},
    stored,
    stream::forward,
};
use crate::engine::{
    self, Attempt, Buffer, Caller, Delivery, Ending, Exit, Finished, Mode, Outcome, Reading, Work,
    within,
};
use crate::{rejection::Rejection, store::RecordId};

/// A request, and the service that may get to run it.
pub(super) struct Handler<Inner, B> {
    pub(super) config: Arc<Config>,
    /// Has been polled ready.
    pub(super) inner: Inner,
    pub(super) head: request::Parts,
    pub(super) body: RequestBody<B>,
    pub(super) call: Call,
}

impl<Inner, B> Handler<Inner, B> {
    /// What the finisher would need of this request, if the layer keeps requests.
    pub(super) fn keep(&self, id: &RecordId) -> Option<Bytes> {
        let (config, head) = (&self.config, &self.head);
        let keep = config.keep.as_ref().filter(|_| config.engine.settings().is_resumable())?;
        let read_by_the_layer =
            config.key_source.headers().flatten().chain(config.scope.header_name());
        let read_by_the_layer = read_by_the_layer.chain(config.fingerprinter.get_headers());
        let kept = match head.extensions.get::<BodyDigest>() {
            Some(_) => Err("its body streams to the handler"),
            None => keep.encode((head, full_uri(head), self.body.bytes()), read_by_the_layer),
        };
        kept.inspect_err(|cause| {
            tracing::warn!(?id, cause, "a request is not kept for the finisher")
        })
        .ok()
    }

    /// What the record keeps of this request.
    pub(super) fn request(&self, reading: &Reading) -> Result<engine::Request, Rejection> {
        let content = self.config.content(&self.head, self.body.bytes())?;
        let fingerprinter = &self.config.fingerprinter;
        Ok(engine::Request::of(
            self.call.protocol(),
            content,
            fingerprinter,
            reading.request(),
            self.config.engine.settings().needs_outlines(),
        )?)
    }
}

// Boxed, because it is moved many times on its way to its task.
impl<Inner, ReqBody, ResBody> Work for Box<Handler<Inner, ReqBody>>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<ResponseBody<ResBody>>, Inner::Error>;

    async fn run(mut self, attempt: Attempt, caller: &mut Caller<Self>) -> Finished<Self::Output> {
        self.head.extensions.insert(attempt.clone());
        self.call.prepare_request(&mut self.head.headers);
        let response = self.inner.call(Request::from_parts(self.head, self.body));
        let (mut head, body) = match response.await {
            Ok(response) => response.into_parts(),
            Err(error) => {
                let outcome = attempt.end(Ending::without_status(Exit::Failure));
                let reply = stored::without_body(StatusCode::INTERNAL_SERVER_ERROR, None);
                return Finished { outcome, reply, delivery: Delivery::Whole(Err(error)) };
            }
        };
        let (config, call) = (&*self.config, self.call);
        let statement = Statement::take(&mut head, &attempt);
        let ending = |head: &Parts, tail: &Tail, has_sent| {
            let trailers = tail.rest.trailers.as_deref();
            match tail.error {
                Some(_) => Ending {
                    stated: statement.effect(),
                    ..Ending::without_status(Exit::BrokenBody)
                },
                None => config.classifier.ending(
                    statement,
                    call.status(head, trailers, has_sent),
                    head,
                    trailers,
                ),
            }
        };
        let limit = config.engine.settings().max_response_size;
        let (mut body, mut collector) = (pin!(body), Collector::default());

        // `None` means that the rest of the body is a stream.
        let stop = match call.response_patience(config.read_timeout) {
            _ if call.is_stream(&head) && !body.is_end_stream() => None,
            Some(patience) => within(patience, pin!(collector.read(body.as_mut(), limit))).await,
            None => Some(collector.read(body.as_mut(), limit).await),
        };
        let mut read = collector.finish();
        if Buffer::is_needed_for(read.data.len()) {
            read.data = config.engine.buffer(attempt.scope()).hold(read.data);
        }
        let is_whole = matches!(stop, Some(Stop::End));
        if !is_whole && attempt.mode() == Mode::Transactional {
            // Nothing of it may reach the caller before the commit, so it is not even begun.
            let outcome =
                attempt.end(Ending { is_whole, ..Ending::without_status(Exit::BrokenBody) });
            return Finished::without_answer(outcome);
        }

        let error = match stop {
            Some(Stop::End) => None,
            Some(Stop::Error(error)) => Some(error),
            Some(Stop::PastLimit) if body.is_end_stream() => None,
            Some(Stop::PastLimit) | None => {
                let (sender, streamed) = ResponseBody::streamed();
                caller.answer(Ok(Response::from_parts(head.clone(), streamed)));
                let mut sent = 0;
                // Boxed, to keep the task of every other request small.
                let tail = Box::pin(forward(&head, read.data, body, &sender, &mut sent)).await;
                let outcome = attempt.end(Ending { is_whole, ..ending(&head, &tail, sent > 0) });
                let reply = status_only(&head, &tail);
                // Only the tail's sender is kept, so the reader now waits for that alone.
                let StreamSender { tail: sender, chunks } = sender;
                drop(chunks);
                let end = Box::new(move || _ = sender.send(tail));
                return Finished { outcome, reply, delivery: Delivery::EndOfStream(end) };
            }
        };
        let tail = Tail { rest: read, error };
        let outcome =
            attempt.end(Ending { is_whole, ..ending(&head, &tail, !tail.rest.data.is_empty()) });
        let reply = match outcome {
            Outcome::Committed(_) if is_whole => {
                stored::encode(&head, &tail.rest, config.stores_cookies)
            }
            _ => status_only(&head, &tail),
        };
        let response = Response::from_parts(head, ResponseBody::from_tail(tail));
        Finished { outcome, reply, delivery: Delivery::Whole(Ok(response)) }
    }
}

/// The reply of a response whose body is not stored.
fn status_only(head: &Parts, tail: &Tail) -> Bytes {
    stored::without_body(head.status, grpc::status(&head.headers, tail.rest.trailers.as_deref()))
}
