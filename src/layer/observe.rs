//! A request that is only observed: its handler gets it as it came, and a task beside it finds the verdict.

use std::{
    borrow::Cow,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body::{Body, Frame, SizeHint};
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};
use tower_service::Service;
use tracing::Instrument;

use super::{
    RequestBody, ResponseBody, ResponseFuture,
    body::{Buffered, Collector, ReadEnd, Readable},
    config::Config,
    keyed,
    protocol::{Call, grpc},
    request::{Fault, Incoming, Intake, UNKNOWN_SCOPE, with_any_content},
    response::{Classifier, Handler, Statement},
    service::Output,
};
use crate::{
    BoxError,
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

type Original<B> = Pin<Box<RequestBody<B>>>;

enum Piece<B> {
    Data(Bytes),
    End,
    /// What the handler has left unread.
    Rest(Original<B>),
}

/// The handler's body, which copies itself to the observer as it is read. It never waits for the observer.
pub(crate) struct Tee<B> {
    /// What has been read before the handler asked for it.
    ahead: Buffered,
    /// `None` once all of it has been read ahead, and while this is dropped.
    body: Option<Original<B>>,
    copies: Option<UnboundedSender<Piece<B>>>,
    /// Copying stops once this is used up, which bounds what can wait in the channel.
    room: usize,
    /// Is dropped when the handler first asks for the body.
    untouched: Option<oneshot::Sender<()>>,
}

/// The observer's copy of a [`Tee`].
struct Copied<B> {
    pieces: UnboundedReceiver<Piece<B>>,
    rest: Option<Original<B>>,
    /// How many bytes are still to come, if that is known.
    left: Option<u64>,
    touched: oneshot::Receiver<()>,
}

/// The copy has all of a body of up to `limit` bytes, and more than `limit` bytes of any other.
fn tee<B: Body<Data = Bytes>>(body: RequestBody<B>, limit: usize) -> (Tee<B>, Copied<B>) {
    let ((copies, pieces), left) = (unbounded_channel(), body.size_hint().exact());
    let (untouched, touched) = oneshot::channel();
    let tee = Tee {
        ahead: Buffered::default(),
        body: Some(Box::pin(body)),
        copies: Some(copies),
        room: limit,
        untouched: Some(untouched),
    };
    (tee, Copied { pieces, rest: None, left, touched })
}

impl<B> Tee<B> {
    /// An observer that has gone has seen enough.
    fn send(&mut self, piece: Piece<B>) {
        self.copies.take_if(|copies| copies.send(piece).is_err());
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Tee<B> {
    /// Waits for the whole body, or for more than `limit` bytes of it. The handler still gets all of it.
    async fn read_ahead(&mut self, limit: usize) -> Result<Bytes, Rejection> {
        let mut collector = Collector::default();
        match collector.read(Pin::new(&mut *self), limit).await {
            ReadEnd::Complete => {
                self.send(Piece::End);
                (self.body, self.copies) = (None, None);
            }
            ReadEnd::PastLimit => {}
            ReadEnd::Error(error) => return Err(Fault::Cut(error.to_string()).into()),
        }
        self.ahead = collector.finish();
        Ok(self.ahead.data.clone())
    }
}

impl<B: Body<Data = Bytes>> Body for Tee<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        self.untouched = None;
        if let Some(frame) = self.ahead.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(body.as_mut().poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(data))) => {
                self.send(Piece::Data(data.clone()));
                match self.room.checked_sub(data.len()) {
                    Some(room) => self.room = room,
                    None => self.copies = None,
                }
            }
            Some(Err(_)) => self.copies = None,
            // Trailers end a body too, and are no part of its content.
            Some(Ok(None)) | None => {
                self.send(Piece::End);
                self.copies = None;
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_end_stream() && self.body.as_ref().is_none_or(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let Some(body) = &self.body else { return self.ahead.size_hint() };
        let (rest, ahead) = (body.size_hint(), self.ahead.data.len() as u64);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(ahead));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(ahead));
        }
        hint
    }
}

impl<B> Drop for Tee<B> {
    fn drop(&mut self) {
        if let Some(body) = self.body.take() {
            self.send(Piece::Rest(body));
        }
    }
}

impl<B> Copied<B> {
    /// Waits until the handler reads or drops the body. Until then, it is not the client that is slow.
    async fn once_touched(mut self) -> Self {
        let _ = (&mut self.touched).await;
        self
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for Copied<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(rest) = &mut self.rest {
            return rest.as_mut().poll_frame(cx).map_err(Into::into);
        }
        Poll::Ready(match ready!(self.pieces.poll_recv(cx)) {
            Some(Piece::Data(data)) => {
                self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
                Some(Ok(Frame::data(data)))
            }
            Some(Piece::End) => None,
            Some(Piece::Rest(rest)) => {
                self.rest = Some(rest);
                return self.poll_frame(cx);
            }
            None => Some(Err("the handler could not read it".into())),
        })
    }

    fn size_hint(&self) -> SizeHint {
        match &self.rest {
            Some(rest) => rest.size_hint(),
            None => self.left.map(SizeHint::with_exact).unwrap_or_default(),
        }
    }
}
