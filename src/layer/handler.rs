//! Calls the inner service as the engine's work, and captures its response.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request, response::Parts};
use http_body::Body;
use tower_service::Service;

use super::{
    RequestBody, ResponseBody,
    body::{BoxError, Collector, Stop, StreamSender, Tail},
    config::Config,
    grpc::{self, Streaming},
    stored,
    stream::forward,
};
use crate::{
    engine::{Attempt, Caller, Delivery, Doubt, Ending, Finished, Outcome, Protocol, Work, within},
    fingerprint::is_event_stream,
};

/// A request, and the service that may get to run it.
pub(super) struct Handler<Inner, B> {
    pub(super) config: Arc<Config>,
    /// Has been polled ready.
    pub(super) inner: Inner,
    pub(super) head: request::Parts,
    pub(super) body: RequestBody<B>,
    pub(super) protocol: Protocol,
    pub(super) streaming: Option<Streaming>,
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
        if let Some(outer) = self.head.extensions.insert(attempt.clone()) {
            attempt.nest_in(outer);
        }
        let response = self.inner.call(Request::from_parts(self.head, self.body));
        let (head, body) = match response.await {
            Ok(response) => response.into_parts(),
            Err(error) => {
                let reply = || stored::without_body(StatusCode::INTERNAL_SERVER_ERROR, None);
                let outcome = attempt.outcome(Ending::ERROR, reply);
                return Finished { outcome, delivery: Delivery::Whole(Err(error)) };
            }
        };
        let (config, protocol) = (&*self.config, self.protocol);
        let limit = config.engine.settings().max_response_size;
        let (mut body, mut collector) = (pin!(body), Collector::default());

        let is_stream = self.streaming.is_some() || is_event_stream(&head.headers);
        let stop = if is_stream && !body.is_end_stream() {
            None
        } else if protocol == Protocol::Grpc {
            // It may be a stream that nobody declared, and must not be held back for ever.
            within(config.read_timeout, pin!(collector.read(body.as_mut(), limit))).await
        } else {
            Some(collector.read(body.as_mut(), limit).await)
        };
        let read = collector.finish();
        let is_whole = matches!(stop, Some(Stop::End));
        if !is_whole && attempt.is_transactional() {
            return Finished::unstorable();
        }

        let error = match stop {
            Some(Stop::End) => None,
            Some(Stop::Error(error)) => Some(error),
            Some(Stop::PastLimit) if body.is_end_stream() => None,
            Some(Stop::PastLimit) | None => {
                let (sender, streamed) = ResponseBody::streamed();
                caller.answer(Ok(Response::from_parts(head.clone(), streamed)));
                let mut sent = 0;
                let tail = Box::pin(forward(&head, read.data, body, &sender, &mut sent)).await;
                let outcome = judge(config, &attempt, protocol, &head, &tail, false, sent > 0);
                // Only the tail's sender is kept, so the reader now waits for that alone.
                let StreamSender { tail: sender, chunks } = sender;
                drop(chunks);
                let end = Box::new(move || _ = sender.send(tail));
                return Finished { outcome, delivery: Delivery::EndOfStream(end) };
            }
        };
        let tail = Tail { rest: read, error };
        let outcome =
            judge(config, &attempt, protocol, &head, &tail, is_whole, !tail.rest.data.is_empty());
        let response = Response::from_parts(head, ResponseBody::from_tail(tail));
        Finished { outcome, delivery: Delivery::Whole(Ok(response)) }
    }
}

fn judge(
    config: &Config,
    attempt: &Attempt,
    protocol: Protocol,
    head: &Parts,
    tail: &Tail,
    is_whole: bool,
    has_sent: bool,
) -> Outcome {
    let trailers = tail.rest.trailers.as_deref();
    let ending = match tail.error {
        Some(_) => {
            let stated = head.extensions.get().copied();
            Ending { stated, doubt: Doubt::ResponseBroken, is_whole, ..Ending::ERROR }
        }
        None => {
            Ending { is_whole, ..config.classifier.classify(protocol, head, trailers, has_sent) }
        }
    };
    attempt.outcome(ending, || match is_whole {
        true => stored::encode(head, &tail.rest, config.stores_cookies),
        false => stored::without_body(head.status, grpc::status(&head.headers, trailers)),
    })
}
