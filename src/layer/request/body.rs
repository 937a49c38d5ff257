//! The body that the inner service gets.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::upload::{Loan, Upload};
use crate::{
    engine::{Attempt, Reach},
    layer::{body::Buffered, observe::Tee},
};

pin_project! {
    /// The request body for the service inside [`Idempotency`](crate::layer::Idempotency).
    pub struct RequestBody<B> {
        #[pin]
        kind: Kind<B>,
        // Is told when the handler first reads.
        reader: Option<Attempt>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Unread { #[pin] body: B },
        Buffered { body: Buffered },
        Lent { loan: Box<Loan<B>> },
        Observed { tee: Box<Tee<B>> },
    }
}

impl<B> RequestBody<B> {
    pub(crate) fn unread(body: B) -> Self {
        Self { kind: Kind::Unread { body }, reader: None }
    }

    pub(crate) fn buffered(body: Buffered) -> Self {
        Self { kind: Kind::Buffered { body }, reader: None }
    }

    pub(crate) fn lent(loan: Loan<B>) -> Self {
        Self { kind: Kind::Lent { loan: Box::new(loan) }, reader: None }
    }

    pub(crate) fn observed(tee: Tee<B>) -> Self {
        Self { kind: Kind::Observed { tee: Box::new(tee) }, reader: None }
    }

    /// Has `attempt` told what its handler does with the body.
    pub(crate) fn report_to(&mut self, attempt: &Attempt) {
        if let Some(loan) = self.loan() {
            loan.report_to(attempt);
        }
        self.reader = Some(attempt.clone());
    }

    /// Leaves an empty body in its place.
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::buffered(Buffered::default()))
    }

    /// The layer's side of a loan, which must be taken before the handler reads.
    pub(crate) fn upload(&self) -> Option<Upload> {
        self.loan()?.upload()
    }

    /// The loan, if this is a large upload that streams to its handler.
    pub(crate) fn loan(&self) -> Option<&Loan<B>> {
        if let Kind::Lent { loan } = &self.kind { Some(loan) } else { None }
    }

    /// The whole body, or nothing if it has not been read.
    pub(crate) fn bytes(&self) -> &Bytes {
        static NOTHING: Bytes = Bytes::new();
        match &self.kind {
            Kind::Unread { .. } | Kind::Lent { .. } | Kind::Observed { .. } => &NOTHING,
            Kind::Buffered { body } => &body.data,
        }
    }
}

impl<B: Body<Data = Bytes>> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        if let Some(attempt) = this.reader.take() {
            attempt.reach(Reach::Body);
        }
        match this.kind.project() {
            KindProjection::Unread { body } => body.poll_frame(cx),
            KindProjection::Buffered { body } => Poll::Ready(body.next_frame().map(Ok)),
            KindProjection::Lent { loan } => loan.poll_frame(cx),
            KindProjection::Observed { tee } => Pin::new(&mut **tee).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Unread { body } => body.is_end_stream(),
            Kind::Buffered { body } => body.is_end_stream(),
            Kind::Lent { loan } => loan.is_end_stream(),
            Kind::Observed { tee } => tee.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Unread { body } => body.size_hint(),
            Kind::Buffered { body } => body.size_hint(),
            Kind::Lent { loan } => loan.size_hint(),
            Kind::Observed { tee } => tee.size_hint(),
        }
    }
}

// The attempt, and the channels and locks of a lent or observed body, stay whole if a handler panics.
impl<B: UnwindSafe> UnwindSafe for RequestBody<B> {}
impl<B: RefUnwindSafe> RefUnwindSafe for RequestBody<B> {}

impl<B> fmt::Debug for RequestBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}
