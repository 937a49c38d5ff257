//! A request that is only observed: its handler gets it as it came, and a task beside it finds the verdict.

use std::{borrow::Cow, mem, pin::pin, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body::Body;
use tokio::sync::oneshot;
use tower_service::Service;
use tracing::Instrument;

use super::{
    IdempotencyLayer, RequestBody, ResponseBody, ResponseFuture,
    body::{BoxError, Buffered, Copied, tee},
    classify::Statement,
    config::Config,
    content::full_uri,
    handler::Handler,
    intake::Intake,
    keyed::prepare,
    protocol::{Call, grpc},
    scope::UNKNOWN_SCOPE,
};
use crate::{
    engine::{self, Attempt, Effect, Ending, Exit, Mode, Observer, Outcome, Resumption, hashing},
    rejection::{Code, Rejection},
    store::Store,
};

/// Rolling out.
impl<S: Store> IdempotencyLayer<S> {
    /// Logs and counts what the layer would do with each request, and does none of it. Every request
    /// reaches its handler, duplicates too, and also while the store is down.
    ///
    /// Nothing that it stores can block a key once the layer enforces.
    pub fn observe(self) -> Self {
        self.observe_if(|_| true)
    }

    /// [Observes](Self::observe) the requests for which `is_observed` holds, and enforces the others.
    ///
    /// Give a request and its retries the same answer, by its tenant for example: **an observed retry
    /// runs, even if its key has been enforced before.**
    pub fn observe_if(self, is_observed: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.configure(|config| config.is_observed = Some(Arc::new(is_observed)))
    }
}

impl Config {
    /// The finisher's request stands for an operation that was enforced, and so is never only observed.
    #[inline]
    pub(super) fn observes(&self, head: &Parts) -> bool {
        self.is_observed.as_ref().is_some_and(|is_observed| {
            head.extensions.get::<Resumption>().is_none() && is_observed(head)
        })
    }

    /// How a handler ended, as far as the head of its response shows.
    fn ending_by_head(
        &self,
        call: Call,
        head: &mut http::response::Parts,
        attempt: &Attempt,
    ) -> Ending {
        let statement = Statement::take(head, attempt);
        // A gRPC call that fails has its status in the head, and one that succeeds in the trailers.
        if matches!(call, Call::Grpc(_))
            && head.status.is_success()
            && grpc::status(&head.headers, None).is_none()
        {
            return Ending { inferred: Effect::Committed, ..Ending::without_status(Exit::Success) };
        }
        self.classifier.ending(statement, call.status(head, None, false), head, None)
    }
}

pub(super) async fn serve<Inner, ReqBody, ResBody>(
    config: Arc<Config>,
    mut handler: Box<Handler<Inner, ReqBody>>,
    intake: Intake,
) -> Result<Response<ResponseBody<ResBody>>, Inner::Error>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
    ReqBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (call, (report, outcome)) = (intake.call, oneshot::channel());
    let reject = |it| Ok(config.reject(it, call, None, None).map(ResponseBody::buffered));
    let (head, mode) = (&handler.head, config.engine.settings().mode);
    let scope = config.scope.of(head).ok();
    let key = intake.key_in_head.as_ref().ok().and_then(|key| key.as_ref()?.text().ok());
    let key = key.map(Cow::into_owned);
    let limit = config.fingerprinter.get_max_body_size();
    let body = mem::replace(&mut handler.body, RequestBody::buffered(Buffered::default()));
    let (mut body, copy) = tee(body, limit);

    // A layer further out may have claimed or observed this request already.
    let outer = head.extensions.get::<Attempt>().filter(|outer| outer.is_running());
    match outer.is_none().then(|| config.engine.observer(scope.as_deref().unwrap_or(UNKNOWN_SCOPE)))
    {
        Some(Ok(observer)) => {
            let judged = judge(config.clone(), observer, (head.clone(), copy), intake, outcome);
            let reported = async { judged.await.inspect_err(engine::observed_rejection) };
            tokio::spawn(reported.in_current_span());
        }
        unobserved => {
            drop(copy);
            if let Some(Err(overloaded)) = unobserved {
                engine::observed_rejection(&overloaded);
            }
        }
    }

    // Its attempt stays the handler's, unless that holds no key and lacks this route's steps or transaction.
    let needs_attempt =
        outer.is_none_or(|outer| outer.is_dry_run() && mode != Mode::Lease && mode != outer.mode());
    let mut dry_run = None;
    if let Some(scope) = scope.filter(|_| needs_attempt) {
        // A slow client must not keep a transaction open.
        if mode == Mode::Transactional
            && !call.streams_requests()
            && let Err(error) = body.read_ahead(limit).await
        {
            let cause = format!("the request body was cut off ({error})");
            return reject(Rejection::bad_input(Code::BodyUnreadable, cause));
        }
        let endpoint = (head.method.as_str(), full_uri(head).path());
        let request = engine::Request::with_any_content(call.protocol(), endpoint);
        dry_run = config.engine.dry_run(&scope, key.as_deref(), &request).await;
    }
    handler.body = RequestBody::observed(body);

    let Some(dry_run) = dry_run else {
        let outer = handler.head.extensions.get().map(Attempt::attempt_id);
        let response = handler.inner.call(Request::from_parts(handler.head, handler.body));
        return ResponseFuture::passing(response, outer).await;
    };
    if mode != Mode::Lease {
        return dry_run.run(handler, report).await.unwrap_or_else(reject);
    }
    let attempt = dry_run.attempt();
    handler.head.extensions.insert(attempt.clone());
    let response = pin!(handler.inner.call(Request::from_parts(handler.head, handler.body)));
    let mut response = match dry_run.watch(response).await {
        Ok(response) => response.map(Response::into_parts),
        Err(halted) => {
            let _ = report.send(attempt.end(Ending::without_status(Exit::Failure)));
            return reject(halted);
        }
    };
    let _ = report.send(attempt.end(match &mut response {
        Ok((head, _)) => config.ending_by_head(call, head, attempt),
        Err(_) => Ending::without_status(Exit::Failure),
    }));
    response.map(|(head, body)| Response::from_parts(head, ResponseBody::unread(body)))
}

/// Takes a copy of the request through the same checks as an enforced one, up to its verdict.
async fn judge<B>(
    config: Arc<Config>,
    observer: Observer,
    (head, body): (Parts, Copied<B>),
    intake: Intake,
    outcome: oneshot::Receiver<Outcome>,
) -> Result<(), Rejection>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (call, mut body) = (intake.call, RequestBody::unread(body.once_touched().await));
    let Some(id) = prepare(&config, intake, &head, &mut body, &mut None).await? else {
        return Ok(());
    };
    let is_large = hashing::is_large(call.weight(&head.headers, body.bytes()));
    let hash = move || {
        let mut request = config.request(&head, &body, call, None)?;
        config.identify(&mut request, &id, &head).map(|()| (id, request))
    };
    let (id, request) = if is_large { hashing::off_the_workers(hash).await? } else { hash() }?;
    observer.judge(&id, request, outcome).await
}
