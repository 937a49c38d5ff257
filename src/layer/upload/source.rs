//! A request body that is checked against its digest as it is read.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::{header::EXPECT, request::Parts};
use http_body::{Body, Frame, SizeHint};
use tokio::{
    task::coop::consume_budget,
    time::{Sleep, sleep},
};

use super::{digest::Check, expected_length, fault::Fault};
use crate::{
    engine::{Attempt, UploadEvent, within},
    layer::body::{BoxError, Buffered},
};

/// Once it is lent, it keeps back the chunk that may be the last, so that no handler has all of a body
/// that does not match.
pub(super) struct Source {
    frames: BoxStream<'static, Result<Frame<Bytes>, BoxError>>,
    /// `None` for a body without a digest, and once it has ended.
    check: Option<Check>,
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
    pub(super) fn new<B>(
        head: &Parts,
        body: B,
        check: Option<Check>,
        limit: u64,
        timeout: Duration,
    ) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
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
        self.check.as_ref().map(Check::stand_in)
    }

    /// Takes back the `start` that the layer has read before it knew that the body was large.
    pub(super) fn prepare_for_loan(&mut self, start: Bytes) {
        (self.kept_back.data, self.is_lent) = (start, true);
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        self.end.clone()?.err()
    }

    /// Has `attempt` told how the upload goes from now on.
    pub(super) fn report_to(&mut self, attempt: Attempt) {
        attempt.note_upload(UploadEvent::Lent);
        self.attempt = Some(attempt);
    }

    /// Reads what is left, and says whether the body as a whole was sound.
    pub(super) async fn finish(&mut self) -> Result<(), Fault> {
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
    pub(super) async fn make_way_for_refusal(&mut self) {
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
        let matches = self.check.take().is_none_or(Check::matches);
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
