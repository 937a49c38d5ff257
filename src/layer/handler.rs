//! Calls the inner service as the engine's work, and captures its response.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::future::{join, lazy};
use http::{Request, Response, StatusCode, request, response::Parts};
use http_body::Body;
use tower_service::Service;

use super::{
    RequestBody, ResponseBody,
    body::{BoxError, Stop, Tail},
    classify::Statement,
    config::Config,
    content::{BodyDigest, full_uri},
    protocol::{Call, grpc},
    stored,
    stream::Relay,
    upload::Upload,
};
use crate::engine::{
    self, Attempt, Buffer, Caller, Delivery, Ending, Exit, Finished, Mode, Outcome, Reading, Reply,
    Work,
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
        let kept = if self.body.loan().is_some() || head.extensions.get::<BodyDigest>().is_some() {
            Err("its body streams to the handler")
        } else {
            keep.encode((head, full_uri(head), self.body.bytes()), read_by_the_layer)
        };
        kept.inspect_err(|cause| {
            tracing::warn!(?id, cause, "a request is not kept for the finisher")
        })
        .ok()
    }

    /// What the record keeps of this request.
    pub(super) fn request(&self, reading: &Reading) -> Result<engine::Request, Rejection> {
        self.config.request(&self.head, &self.body, self.call, reading.request())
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
        let upload = self.body.loan().and_then(|loan| {
            loan.report_to(&attempt);
            loan.upload()
        });
        let response = self.inner.call(Request::from_parts(self.head, self.body));
        let (mut head, body) = match response.await {
            Ok(response) => response.into_parts(),
            Err(error) => {
                let ending = Ending::without_status(Exit::Failure);
                return match end(&attempt, ending, upload).await {
                    Ok(outcome) => Finished {
                        outcome,
                        reply: stored::without_body(StatusCode::INTERNAL_SERVER_ERROR, None),
                        delivery: Delivery::Whole(Err(error)),
                    },
                    Err(overruled) => overruled,
                };
            }
        };
        let (config, call) = (&*self.config, self.call);
        let statement = Statement::take(&mut head, &attempt);
        // It stays in the response, so that a layer further out does not store a secret either.
        let for_retries = head.extensions.get::<Reply>();

        // The body may own the request's, so it is dropped before an upload is waited for.
        let (tail, is_whole, relay) = {
            let mut body = pin!(body);
            let limit = config.engine.settings().max_response_size;
            let passage = config.passage(call, &head, attempt.mode());
            let (mut rest, stop) = passage.hold_back(body.as_mut(), limit).await;
            if Buffer::is_needed_for(rest.data.len()) {
                rest.data = config.engine.buffer(attempt.scope()).hold(rest.data);
            }
            match stop {
                Some(Stop::End) => (Tail { rest, error: None }, true, None),
                // Nothing of it may reach the caller before the commit, so it is not even begun.
                _ if attempt.mode() == Mode::Transactional => {
                    let ending = Ending::without_status(Exit::BrokenBody);
                    let outcome = attempt.end(Ending { is_whole: false, ..ending });
                    return Finished::without_answer(outcome);
                }
                Some(Stop::Error(error)) => (Tail { rest, error: Some(error) }, false, None),
                Some(Stop::PastLimit) if body.is_end_stream() => {
                    (Tail { rest, error: None }, false, None)
                }
                Some(Stop::PastLimit) | None => {
                    let (sender, streamed) = ResponseBody::streamed();
                    let response = Response::from_parts(head.clone(), streamed);
                    // Boxed, to keep the task of every other request small.
                    let mut relay = Box::new(Relay::new(&head, sender, for_retries.is_some()));
                    let room = (config.engine.buffer(attempt.scope()), limit);
                    let relayed = relay.run(rest.data, body, passage.recording, room);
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
            Ending { stated: statement.effect(), ..Ending::without_status(Exit::BrokenBody) }
        } else {
            let trailers = tail.rest.trailers.as_deref();
            let has_sent = relay.as_ref().map_or(!tail.rest.data.is_empty(), |it| it.has_bytes());
            let status = call.status(&head, trailers, has_sent);
            config.classifier.ending(statement, status, &head, trailers)
        };
        let outcome = match end(&attempt, Ending { is_whole, ..ending }, upload).await {
            Ok(outcome) => outcome,
            Err(overruled) => return overruled,
        };
        let reply = match (outcome, for_retries) {
            (Outcome::Committed(_), Some(reply)) => attempt.adopt(reply),
            (Outcome::Committed(_), None) if is_whole => {
                Some(stored::encode(&head, &tail.rest, config.stores_cookies))
            }
            _ => None,
        };
        let reply = reply.unwrap_or_else(|| status_only(&head, &tail));
        let delivery = match relay {
            Some(relay) => Delivery::EndOfStream(Box::new(move || relay.end(tail))),
            None => Delivery::Whole(Ok(Response::from_parts(head, ResponseBody::from_tail(tail)))),
        };
        Finished { outcome, reply, delivery }
    }
}

/// Ends the attempt. Before a commit it reads whatever the handler has left of an upload. If that
/// overrules the handler, the error is what to finish with in place of its answer.
async fn end<T>(
    attempt: &Attempt,
    ending: Ending,
    upload: Option<Upload>,
) -> Result<Outcome, Finished<T>> {
    if let Some(upload) = upload
        && attempt.would_commit(ending)
        && let Err(fault) = Box::pin(upload.verify()).await
    {
        tracing::warn!(id = ?attempt.id(), %fault, "a handler's answer to a bad upload is not stored");
        let mut finished = Finished::without_answer(attempt.end(ending));
        if finished.outcome == Outcome::Refused {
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
