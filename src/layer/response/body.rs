//! The body that the layer answers with.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::sync::{mpsc, oneshot};

use crate::{BoxError, layer::body::Buffered};

pin_project! {
    /// The response body of [`Idempotency`](crate::layer::Idempotency).
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Unread { #[pin] body: B },
        Buffered { tail: Tail },
        // The attempt's task reads the handler's body, under the lease, and passes it on.
        Streamed { chunks: mpsc::Receiver<Bytes>, tail: oneshot::Receiver<Tail> },
    }
}

/// All that is left of a body, up to its end or to the error that broke it.
#[derive(Default)]
pub(crate) struct Tail {
    pub(crate) rest: Buffered,
    pub(crate) error: Option<BoxError>,
}

/// Feeds a streamed body, which breaks if this is dropped without sending the tail.
pub(crate) struct StreamSender {
    pub(crate) chunks: mpsc::Sender<Bytes>,
    pub(crate) tail: oneshot::Sender<Tail>,
}

impl<B> ResponseBody<B> {
    pub(crate) fn unread(body: B) -> Self {
        Self { kind: Kind::Unread { body } }
    }

    pub(crate) fn buffered(body: impl Into<Buffered>) -> Self {
        Self::from_tail(Tail { rest: body.into(), error: None })
    }

    pub(crate) fn from_tail(tail: Tail) -> Self {
        Self { kind: Kind::Buffered { tail } }
    }

    pub(crate) fn streamed() -> (StreamSender, Self) {
        let (chunk_sender, chunks) = mpsc::channel(1);
        let (tail_sender, tail) = oneshot::channel();
        let sender = StreamSender { chunks: chunk_sender, tail: tail_sender };
        (sender, Self { kind: Kind::Streamed { chunks, tail } })
    }
}

/// An empty body, for outer layers that make responses of their own.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::from_tail(Tail::default())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.as_mut().project().kind.project() {
            KindProjection::Unread { body } => body.poll_frame(cx).map_err(Into::into),
            KindProjection::Buffered { tail } => {
                Poll::Ready(tail.rest.next_frame().map(Ok).or_else(|| tail.error.take().map(Err)))
            }
            KindProjection::Streamed { chunks, tail } => {
                if let Some(chunk) = ready!(chunks.poll_recv(cx)) {
                    return Poll::Ready(Some(Ok(Frame::data(chunk))));
                }
                let tail = ready!(Pin::new(tail).poll(cx)).unwrap_or_else(|_| Tail {
                    rest: Buffered::default(),
                    error: Some("the attempt was stopped mid-stream; its effect is unknown".into()),
                });
                self.set(Self::from_tail(tail));
                self.poll_frame(cx)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Unread { body } => body.is_end_stream(),
            Kind::Buffered { tail } => tail.rest.is_end_stream() && tail.error.is_none(),
            Kind::Streamed { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Unread { body } => body.size_hint(),
            Kind::Buffered { tail: Tail { rest, error: None } } => rest.size_hint(),
            Kind::Buffered { .. } | Kind::Streamed { .. } => SizeHint::new(),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
