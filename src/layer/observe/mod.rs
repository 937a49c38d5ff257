//! A request that is only observed: its handler gets it as it came, and a task beside it finds the verdict.

mod tee;

use std::{borrow::Cow, pin::pin, sync::Arc};

use http::{Request, Response, request::Parts};
use tokio::sync::oneshot;
use tower_service::Service;
use tracing::Instrument;

pub(crate) use self::tee::Tee;
use self::tee::{Copied, tee};
use super::{
    RequestBody, ResponseBody, ResponseFuture,
    body::Readable,
    config::Config,
    keyed,
    protocol::{Call, grpc},
    request::{Incoming, Intake, UNKNOWN_SCOPE, with_any_content},
    response::{Classifier, Handler, Statement},
    service::Output,
};
use crate::{
    engine::{self, Attempt, Ending, Exit, Mode, Observer, Outcome},
    rejection::Rejection,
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
    let config = handler.request.config.clone();
    let (call, (report, outcome)) = (intake.call, oneshot::channel());
    let reject = |it| Ok(config.renderer.reject(it, call, None, None).map(ResponseBody::buffered));
    if config.may_have_enforced() {
        match Box::pin(is_enforced(&mut handler.request, &intake)).await {
            Ok(true) => return Box::pin(keyed::serve(handler, intake)).await,
            Ok(false) => {}
            Err(cut_off) => return reject(cut_off),
        }
    }
    let (head, mode) = (&handler.request.head, config.engine.settings().mode);
    let scope = config.scope.of(head).ok();
    let key = intake.key_in_head.as_ref().ok().and_then(|key| key.as_ref()?.text().ok());
    let key = key.map(Cow::into_owned);
    let limit = config.fingerprinter.get_max_body_size();
    let (mut body, copy) = tee(handler.request.body.take(), limit);

    // A layer further out may have claimed or observed this request already.
    let outer = head.extensions.get::<Attempt>().filter(|outer| outer.is_running());
    match outer.is_none().then(|| config.engine.observer(scope.as_deref().unwrap_or(UNKNOWN_SCOPE)))
    {
        Some(Ok(observer)) => {
            let judged = judge(config.clone(), observer, head.clone(), copy, intake, outcome);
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
            && let Err(cut_off) = body.read_ahead(limit).await
        {
            return reject(cut_off);
        }
        let request = with_any_content(head, call);
        dry_run = config.engine.dry_run(&scope, key.as_deref(), &request).await;
    }
    handler.request.body = RequestBody::observed(body);

    let Some(dry_run) = dry_run else {
        return ResponseFuture::passing(&mut handler.inner, handler.request.into_request()).await;
    };
    if mode != Mode::Lease {
        return dry_run.run(handler, report).await.unwrap_or_else(reject);
    }
    let attempt = dry_run.attempt();
    handler.request.head.extensions.insert(attempt.clone());
    handler.request.body.report_to(attempt);
    let response = pin!(handler.inner.call(handler.request.into_request()));
    let mut response = match dry_run.watch(response).await {
        Ok(response) => response.map(Response::into_parts),
        Err(halted) => {
            let _ = report.send(attempt.end(Ending::without_status(Exit::Failure)).outcome);
            return reject(halted);
        }
    };
    let ending = match &mut response {
        Ok((head, _)) => ending_by_head(&config.classifier, call, head, attempt),
        Err(_) => Ending::without_status(Exit::Failure),
    };
    let _ = report.send(attempt.end(ending).outcome);
    response.map(|(head, body)| Response::from_parts(head, ResponseBody::unread(body)))
}

/// Whether the store says that the request's key has a record. The request is left as it came, unless
/// its body is cut off while a key is looked for in it.
async fn is_enforced<B: Readable>(
    request: &mut Incoming<B>,
    intake: &Intake,
) -> Result<bool, Rejection> {
    let Ok(key) = intake.key_in_head.clone() else { return Ok(false) };
    if request.call.check_head(&request.head.headers).is_err() {
        return Ok(false);
    }
    let mut start = None;
    if key.is_none() && intake.looks_in_body {
        let limit = request.config.fingerprinter.get_max_body_size();
        let (mut body, _) = tee(request.body.take(), limit);
        start = Some(body.read_ahead(limit).await?);
        request.body = RequestBody::observed(body);
    }
    Ok(request.has_record(key, start).await.unwrap_or(false))
}

/// Takes a copy of the request through the same checks as an enforced one, up to its verdict.
async fn judge<B: Readable>(
    config: Arc<Config>,
    observer: Observer,
    head: Parts,
    body: Copied<B>,
    intake: Intake,
    outcome: oneshot::Receiver<Outcome>,
) -> Result<(), Rejection> {
    let body = RequestBody::unread(body.once_touched().await);
    let mut copy = Incoming::new(config, head, body, intake.call);
    let Some(id) = copy.prepare(intake).await? else { return Ok(()) };
    let request = copy.describe(&id, None).await?;
    // The handler may run for long, and the copy counts among the buffered bytes.
    drop(copy);
    observer.judge(&id, request, outcome).await
}

/// How a handler ended, as far as the head of its response shows.
fn ending_by_head(
    classifier: &Classifier,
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
        return Ending::SUCCESS;
    }
    classifier.ending(statement, call.status(head, None, false), head, None)
}
