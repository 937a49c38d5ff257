//! Calls the inner service as the engine's work, and captures its response.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::{join, lazy};
use http::{Request, Response, StatusCode, response::Parts};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    ResponseBody, Statement,
    body::Tail,
    ready::refuses_after_await,
    stored,
    stream::{Passage, Recording, Relay},
};
use crate::{
    engine::{
        Attempt, Buffer, Caller, Delivery, End, Ending, Exit, Finished, Hint, Mode, Outcome, Reach,
        Reply, Work,
    },
    headers::IDEMPOTENCY_KEY,
    layer::{
        body::{ReadEnd, Readable},
        protocol::grpc,
        request::{Incoming, RequestBody, Route, Upload},
        service::Output,
    },
    model::data::Data,
};

const UNSTATED_REFUSAL: &str = "a handler refused a request after it may have had an effect, so the key \
                                was not freed. Where it has done nothing, add `Effect::Refused` to its \
                                response, or call `attempt.mark(Effect::Refused)`";

/// A request, and the service that may get to run it.
pub(crate) struct Handler<Inner, B> {
    /// Has been polled ready.
    pub(crate) inner: Inner,
    pub(crate) request: Incoming<B>,
}

// Boxed, because it is moved many times on its way to its task.
impl<Inner, ReqBody, ResBody> Work for Box<Handler<Inner, ReqBody>>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Readable,
{
    type Output = Output<ResBody, Inner::Error>;

    async fn run(mut self, attempt: Attempt, caller: &mut Caller<Self>) -> Finished<Self::Output> {
        let request = &mut self.request;
        request.head.extensions.insert(attempt.clone());
        request.call.prepare_request(&mut request.head.headers);
        request.body.report_to(&attempt);
        let route = Route::of(&request.head);
        let upload = request.body.upload();
        let (response, has_awaited) = {
            let request = Request::from_parts(self.request.head, self.request.body);
            let response = pin!(self.inner.call(request));
            let response = pin!(refuses_after_await(response));
            let response = pin!(attempt.watch(response));
            match self.request.acceptance.as_deref() {
                None => response.await,
                Some(acceptance) => {
                    let answer = |accepted: Response<Bytes>| {
                        caller.answer(Ok(accepted.map(ResponseBody::buffered)));
                    };
                    Box::pin(acceptance.beside(&attempt, response, answer)).await
                }
            }
        };
        attempt.note_response();
        let (mut head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(error) => {
                let ending = Ending::without_status(Exit::Failure);
                return match end(&attempt, ending, upload).await {
                    Ok(end) => Finished {
                        end,
                        reply: stored::without_body(StatusCode::INTERNAL_SERVER_ERROR, None),
                        delivery: Delivery::Whole(Err(error)),
                    },
                    Err(overruled) => overruled,
                };
            }
        };
        let (config, call) = (&*self.request.config, self.request.call);
        let statement = Statement::take(&mut head, &attempt);
        // A layer further in awaits too. It has then echoed the key or spoken, and judged its own handler.
        if has_awaited
            && matches!(statement, Statement::Nothing)
            && !head.headers.contains_key(IDEMPOTENCY_KEY)
        {
            attempt.reach(Reach::Body);
        }
        // It stays in the response, so that a layer further out does not store a secret either.
        let for_retries = head.extensions.get::<Reply>();

        // The body may own the request's, so it is dropped before an upload is waited for.
        let (tail, is_whole, relay) = {
            let mut body = pin!(Watched { body, attempt: attempt.clone() });
            let limit = config.engine.settings().max_response_size;
            let mut passage = Passage::of(config, call, &head, attempt.mode());
            // After a 202 nobody reads a stream, and its client will look for it in the record.
            let is_accepted =
                config.respond_async.is_some() && attempt.hold().inspect(Data::is_accepted);
            if is_accepted {
                passage.recording = Recording::Always;
            }
            let (mut rest, read_end) = passage.hold_back(body.as_mut(), limit).await;
            if Buffer::is_needed_for(rest.data.len()) {
                rest.data = config.engine.buffer(attempt.scope()).hold(rest.data);
            }
            match read_end {
                Some(ReadEnd::Complete) => (Tail { rest, error: None }, true, None),
                // Nothing of it may reach the caller before the commit, so it is not even begun.
                _ if attempt.mode_in_use() == Mode::Transactional => {
                    let ending = Ending::without_status(Exit::BrokenBody);
                    return Finished::without_answer(
                        attempt.end(Ending { is_whole: false, ..ending }),
                    );
                }
                Some(ReadEnd::Error(error)) => (Tail { rest, error: Some(error) }, false, None),
                Some(ReadEnd::PastLimit) if body.is_end_stream() => {
                    (Tail { rest, error: None }, false, None)
                }
                Some(ReadEnd::PastLimit) | None => {
                    let (sender, streamed) = ResponseBody::streamed();
                    let response = Response::from_parts(head.clone(), streamed);
                    let outlives_caller = is_accepted || for_retries.is_some();
                    // Boxed, to keep the task of every other request small.
                    let mut relay = Box::new(Relay::new(&head, sender, outlives_caller));
                    let buffer = config.engine.buffer(attempt.scope());
                    let relayed = relay.run(rest.data, body, passage.recording, buffer, limit);
                    // The relay goes first. A chunk that is ready then leaves in the head's packet, where
                    // a later one could wait 40 ms for the client to acknowledge the head.
                    let answered = lazy(|_| caller.answer(Ok(response)));
                    let (tail, ()) = Box::pin(join(relayed, answered)).await;
                    let is_whole = relay.has_recorded() && tail.error.is_none();
                    (tail, is_whole, Some(relay))
                }
            }
        };

        let ending = if tail.error.is_some() {
            statement.ending(Exit::BrokenBody)
        } else {
            let trailers = tail.rest.trailers.as_deref();
            let has_sent = relay.as_ref().map_or(!tail.rest.data.is_empty(), |it| it.has_bytes());
            let status = call.status(&head, trailers, has_sent);
            config.classifier.ending(statement, status, &head, trailers)
        };
        let end = match end(&attempt, Ending { is_whole, ..ending }, upload).await {
            Ok(end) => end,
            Err(overruled) => return overruled,
        };
        if attempt.is_unstated_refusal(ending, end.outcome) {
            let route = attempt.hold().inspect(|data| route.name(data.request.method_and_path()));
            config.engine.routes().warn_once(&route, UNSTATED_REFUSAL);
        }
        let reply = match (end.outcome.stores_reply(), for_retries) {
            (true, Some(reply)) => attempt.adopt(reply),
            (true, None) if is_whole => {
                Some(stored::encode(&head, &tail.rest, config.stores_cookies))
            }
            _ => None,
        };
        let reply = reply.unwrap_or_else(|| status_only(&head, &tail));
        let delivery = match relay {
            Some(relay) => Delivery::EndOfStream(Box::new(move || relay.end(tail))),
            None => Delivery::Whole(Ok(Response::from_parts(head, ResponseBody::from_tail(tail)))),
        };
        Finished { end, reply, delivery }
    }
}

/// Ends the attempt. Before a commit it reads whatever the handler has left of an upload. If that
/// overrules the handler, the error is what to finish with in place of its answer.
async fn end<T>(
    attempt: &Attempt,
    ending: Ending,
    upload: Option<Upload>,
) -> Result<End, Finished<T>> {
    attempt.conclude(ending).await;
    if let Some(upload) = upload
        && attempt.would_commit(ending)
        && let Err(fault) = Box::pin(upload.verify()).await
    {
        tracing::warn!(id = ?attempt.id(), %fault, "a handler's answer to a bad upload is not stored");
        let end = attempt.end(ending);
        // The handler's own refusal says what was wrong with the upload.
        if ending.hint == Hint::Refusal && matches!(end.outcome, Outcome::Unknown(_)) {
            return Ok(end);
        }
        let mut finished = Finished::without_answer(end);
        if finished.end.outcome == Outcome::Refused {
            finished.delivery = Delivery::Rejection(fault.into());
        }
        return Err(finished);
    }
    Ok(attempt.end(ending))
}

/// The reply of a response whose body is not stored.
fn status_only(head: &Parts, tail: &Tail) -> Bytes {
    stored::without_body(head.status, grpc::status(&head.headers, tail.rest.trailers.as_deref()))
}

pin_project! {
    /// A response's body, in which its handler may go on working.
    struct Watched<B> {
        #[pin]
        body: B,
        attempt: Attempt,
    }
}

impl<B: Body> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        this.attempt.watch_poll(cx, |cx| this.body.poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
