//! Copies a request's body to an observer, as its handler reads it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};

use crate::{
    BoxError,
    layer::{
        RequestBody,
        body::{Buffered, Collector, ReadEnd},
        request::Fault,
    },
    rejection::Rejection,
};

type Original<B> = Pin<Box<RequestBody<B>>>;

enum Piece<B> {
    Data(Bytes),
    End,
    /// What the handler has left unread.
    Rest(Original<B>),
}

/// The handler's side. It never waits for the observer.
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

/// The observer's side.
pub(crate) struct Copied<B> {
    pieces: UnboundedReceiver<Piece<B>>,
    rest: Option<Original<B>>,
    /// How many bytes are still to come, if that is known.
    left: Option<u64>,
    touched: oneshot::Receiver<()>,
}

/// The copy has all of a body of up to `limit` bytes, and more than `limit` bytes of any other.
pub(crate) fn tee<B: Body<Data = Bytes>>(
    body: RequestBody<B>,
    limit: usize,
) -> (Tee<B>, Copied<B>) {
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
    pub(crate) async fn read_ahead(&mut self, limit: usize) -> Result<Bytes, Rejection> {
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
    pub(crate) async fn once_touched(mut self) -> Self {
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
