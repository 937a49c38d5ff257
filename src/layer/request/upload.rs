//! A body that is checked against its digest as it is read, and that can be lent to its handler. The
//! layer gets back whatever is left unread.

use std::{
    any::Any,
    convert::identity,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{self, Arc, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
    time::Duration,
};

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderName, header::EXPECT, request::Parts};
use http_body::{Body, Frame, SizeHint};
use sha2::{Digest, Sha256, Sha512};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::coop::consume_budget,
    time::{Sleep, sleep},
};

use super::read::{Fault, expected_length};
use crate::{
    BoxError,
    engine::{Attempt, UploadEvent, within},
    layer::body::{Buffered, Readable},
    rejection::{Code, Rejection},
};

/// The client's body, checked as it is read.
///
/// Once it is lent, it keeps back the chunk that may be the last, so that no handler has all of a body
/// that does not match.
pub(crate) struct Source {
    frames: BoxStream<'static, Result<Frame<Bytes>, BoxError>>,
    /// `None` for a body without a digest, and once it has ended.
    check: Option<DigestCheck>,
    length: Option<u64>,
    limit: u64,
    timeout: Duration,
    /// Runs while a reader waits for the client.
    idle: Option<Pin<Box<Sleep>>>,
    /// Whether the client waits for a `100 Continue`, which the first read sends.
    awaits_invitation: bool,
    received: u64,
    is_lent: bool,
    kept_back: Buffered,
    end: Option<Result<(), Fault>>,
    attempt: Option<Attempt>,
}

impl Source {
    pub(crate) fn new(
        head: &Parts,
        body: impl Readable,
        check: Option<DigestCheck>,
        limit: u64,
        timeout: Duration,
    ) -> Self {
        let size = body.size_hint();
        let length = expected_length(head, &size).or(size.exact());
        let is_too_large = length.is_some_and(|length| length > limit);
        let expectation = head.headers.get(EXPECT).map(|value| value.as_bytes());
        let mut body = Box::pin(body);
        Self {
            frames: stream::poll_fn(move |cx| body.as_mut().poll_frame(cx).map_err(Into::into))
                .boxed(),
            check,
            length,
            limit,
            timeout,
            idle: None,
            awaits_invitation: expectation
                .is_some_and(|it| it.eq_ignore_ascii_case(b"100-continue")),
            received: 0,
            is_lent: false,
            kept_back: Buffered::default(),
            end: is_too_large.then_some(Err(Fault::TooLarge { limit, hint: "" })),
            attempt: None,
        }
    }

    /// What stands for the body in the fingerprint. Ask before the body is read.
    pub(super) fn stand_in(&self) -> Option<[u8; 32]> {
        self.check.as_ref().map(DigestCheck::stand_in)
    }

    /// Takes back the `start` that the layer has read before it knew that the body was large.
    pub(crate) fn prepare_for_loan(&mut self, start: Bytes) {
        (self.kept_back.data, self.is_lent) = (start, true);
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.end.clone()?.err()
    }

    /// Has `attempt` told how the upload goes from now on.
    pub(crate) fn report_to(&mut self, attempt: Attempt) {
        attempt.note_upload(UploadEvent::Lent);
        self.attempt = Some(attempt);
    }

    /// Reads what is left, and says whether the body as a whole was sound.
    pub(crate) async fn finish(&mut self) -> Result<(), Fault> {
        loop {
            if let Some(end) = &self.end {
                return end.clone();
            }
            let (timeout, before) = (self.timeout, self.received);
            let skip = async {
                while let Some(Ok(_)) = poll_fn(|cx| Pin::new(&mut *self).poll_frame(cx)).await {
                    consume_budget().await;
                }
            };
            if within(timeout, pin!(skip)).await.is_none()
                && self.end.is_none()
                && let Err(stalled) = Fault::if_slow(self.received - before, timeout, "")
            {
                self.end_with(Err(stalled));
            }
        }
    }

    /// Reads what is left, for a client that reads no answer until it has sent it all. One that waits
    /// to be invited will read a refusal at once, and is spared its upload.
    pub(crate) async fn drain(&mut self) {
        if !self.awaits_invitation {
            _ = self.finish().await;
        }
    }

    /// The client's next frame, unless it sends nothing for the read timeout.
    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Fault>> {
        self.awaits_invitation = false;
        let Poll::Ready(frame) = self.frames.poll_next_unpin(cx) else {
            let timeout = self.timeout;
            ready!(self.idle.get_or_insert_with(|| Box::pin(sleep(timeout))).as_mut().poll(cx));
            return Poll::Ready(Err(Fault::Stalled { timeout, hint: "" }));
        };
        self.idle = None;
        Poll::Ready(frame.transpose().map_err(|error| Fault::Cut(error.to_string())))
    }

    /// Takes `chunk` in, and gives what may now be handed on.
    fn receive(&mut self, chunk: Bytes) -> Bytes {
        self.received += chunk.len() as u64;
        if self.received > self.limit {
            self.end_with(Err(Fault::TooLarge { limit: self.limit, hint: "" }));
            return Bytes::new();
        }
        if let Some(check) = &mut self.check {
            check.update(&chunk);
        }
        let may_be_last = !chunk.is_empty() && self.length.is_none_or(|all| self.received >= all);
        if self.is_lent && may_be_last {
            mem::replace(&mut self.kept_back.data, chunk)
        } else {
            chunk
        }
    }

    fn verify(&mut self) {
        let matches = self.check.take().is_none_or(DigestCheck::matches);
        let end = Fault::if_short(self.received, self.length);
        self.end_with(end.and(if matches { Ok(()) } else { Err(Fault::Mismatch) }));
    }

    fn end_with(&mut self, end: Result<(), Fault>) {
        self.report(match end {
            Ok(()) => UploadEvent::Matched,
            Err(Fault::Mismatch) => UploadEvent::Mismatched,
            Err(_) => UploadEvent::Cut,
        });
        (self.end, self.attempt) = (Some(end), None);
    }

    fn report(&self, event: UploadEvent) {
        if let Some(attempt) = &self.attempt {
            attempt.note_upload(event);
        }
    }
}

impl Body for Source {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        self.report(UploadEvent::Read);
        let mut chunk = Bytes::new();
        while chunk.is_empty() {
            match &self.end {
                Some(Ok(())) => return Poll::Ready(self.kept_back.next_frame().map(Ok)),
                Some(Err(fault)) => return Poll::Ready(Some(Err(fault.clone()))),
                None => {}
            }
            match ready!(self.poll_client(cx)).map(|frame| frame.map(Frame::into_data)) {
                Ok(Some(Ok(received))) => chunk = self.receive(received),
                Ok(Some(Err(frame))) => {
                    self.kept_back.trailers = frame.into_trailers().ok().map(Box::new);
                    self.verify();
                }
                Ok(None) => self.verify(),
                Err(fault) => self.end_with(Err(fault)),
            }
        }
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.end, Some(Ok(()))) && self.kept_back.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let in_hand = self.kept_back.data.len() as u64;
        self.length.map_or_else(SizeHint::new, |length| {
            SizeHint::with_exact(length.saturating_sub(self.received) + in_hand)
        })
    }
}

/// The handler's side. The loan ends when it is dropped, or has given its last frame or its error.
pub(crate) struct Loan<B> {
    /// The outer mutex makes the body `Sync`, and is never contended.
    source: sync::Mutex<Option<OwnedMutexGuard<Source>>>,
    /// `None` for a body that is only held to the limit.
    digest: Option<[u8; 32]>,
    error: Box<dyn MakeError<B>>,
}

/// The layer's side.
pub(crate) struct Upload(Arc<Mutex<Source>>);

/// A handler's body has the error type of the server's, which only this can make.
trait MakeError<B>: Send + Sync {
    fn make(&self, cause: BoxError) -> B::Error
    where
        B: Body;
}

impl<B: Body<Error = E>, E> MakeError<B> for fn(BoxError) -> E {
    fn make(&self, cause: BoxError) -> B::Error {
        self(cause)
    }
}

impl<B: Body + 'static> Loan<B> {
    /// Gives `source` back if `B`'s error is not one that can be made.
    pub(crate) fn new(source: Box<Source>, digest: Option<[u8; 32]>) -> Result<Self, Box<Source>> {
        let makers: &[&dyn Any] = &[
            &(identity as fn(BoxError) -> BoxError),
            #[cfg(feature = "axum")]
            &(axum::Error::new as fn(BoxError) -> axum::Error),
        ];
        let maker = makers.iter().find_map(|it| it.downcast_ref::<fn(BoxError) -> B::Error>());
        let Some(&maker) = maker else { return Err(source) };
        let guard = Arc::new(Mutex::new(*source)).try_lock_owned().ok();
        Ok(Self { source: guard.into(), digest, error: Box::new(maker) })
    }
}

impl<B> Loan<B> {
    /// What stands for the body in the fingerprint.
    pub(crate) fn digest(&self) -> Option<[u8; 32]> {
        self.digest
    }

    pub(crate) fn upload(&self) -> Option<Upload> {
        self.source().as_ref().map(|guard| Upload(OwnedMutexGuard::mutex(guard).clone()))
    }

    /// Has `attempt` told how the upload goes, so that its outcome can take that into account.
    pub(crate) fn report_to(&self, attempt: &Attempt) {
        if let Some(source) = &mut *self.source() {
            source.report_to(attempt.clone());
        }
    }

    pub(crate) fn poll_frame(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>>
    where
        B: Body,
    {
        let mut loan = self.source();
        let Some(source) = loan.as_deref_mut() else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *source).poll_frame(cx));
        if source.is_end_stream() || matches!(frame, Some(Err(_))) {
            *loan = None;
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|fault| self.error.make(fault.into()))))
    }

    pub(crate) fn is_end_stream(&self) -> bool {
        self.source().is_none()
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        self.source().as_deref().map_or(SizeHint::with_exact(0), Source::size_hint)
    }

    fn source(&self) -> MutexGuard<'_, Option<OwnedMutexGuard<Source>>> {
        self.source.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Upload {
    /// Waits for the loan to end, reads what is left, and says whether the body matched its digest.
    pub(crate) async fn verify(&self) -> Result<(), Fault> {
        self.0.lock().await.finish().await
    }

    /// Reads what nobody else will, for a client that reads no answer until it has sent it all. A handler
    /// that still has the body may be answering while it reads.
    pub(crate) async fn drain(&self, is_success: bool) {
        match self.0.try_lock() {
            Ok(mut source) if is_success => _ = source.finish().await,
            Ok(mut source) => source.drain().await,
            Err(_) => {}
        }
    }
}

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("content-digest");

/// The digest that a request claims for its body, and the hash of as much as has come.
pub(crate) enum DigestCheck {
    Sha256([u8; 32], Sha256),
    Sha512([u8; 64], Box<Sha512>),
}

impl DigestCheck {
    /// `None` if the header has neither algorithm. The others in RFC 9530 are too weak to stand for a body.
    pub(crate) fn of(headers: &HeaderMap) -> Result<Option<Self>, Rejection> {
        Ok(match claimed(headers, "sha-256")? {
            Some(digest) => Some(Self::Sha256(digest, Sha256::new())),
            None => claimed(headers, "sha-512")?.map(|digest| Self::Sha512(digest, Box::default())),
        })
    }

    /// What stands for the body in the fingerprint.
    pub(super) fn stand_in(&self) -> [u8; 32] {
        match self {
            Self::Sha256(digest, _) => *digest,
            Self::Sha512(digest, _) => std::array::from_fn(|index| digest[index]),
        }
    }

    fn update(&mut self, chunk: &[u8]) {
        match self {
            Self::Sha256(_, hasher) => hasher.update(chunk),
            Self::Sha512(_, hasher) => hasher.update(chunk),
        }
    }

    fn matches(self) -> bool {
        match self {
            Self::Sha256(digest, hasher) => hasher.finalize()[..] == digest,
            Self::Sha512(digest, hasher) => hasher.finalize()[..] == digest,
        }
    }
}

/// The last member of that name, as in any structured dictionary. A strict parser would refuse the
/// capitals and the bare base64 that clients carry over from the older `Digest` header.
fn claimed<const N: usize>(headers: &HeaderMap, name: &str) -> Result<Option<[u8; N]>, Rejection> {
    let lines = headers.get_all(CONTENT_DIGEST).iter().map(|line| line.as_bytes());
    let value = lines.flat_map(|line| line.split(|&byte| byte == b',')).rev().find_map(|member| {
        let member = member.split(|&byte| byte == b';').next()?;
        let mut halves = member.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        halves.next()?.eq_ignore_ascii_case(name.as_bytes()).then(|| halves.next().unwrap_or(b""))
    });
    let Some(value) = value else { return Ok(None) };
    let digest = str::from_utf8(value).ok().and_then(|text| {
        let base64 = text.trim_matches(':').trim_end_matches('=');
        BASE64_STANDARD_NO_PAD.decode(base64).ok()?.try_into().ok()
    });
    digest.map(Some).ok_or_else(|| {
        let cause =
            format_args!("its Content-Digest is not {name}=:BASE64:, with a digest of {N} bytes");
        Rejection::bad_input(Code::BodyUnreadable, cause)
    })
}
