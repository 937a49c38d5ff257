//! Lends a large upload to its handler. The layer gets back whatever is left unread.

use std::{
    any::Any,
    convert::identity,
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
    sync::{self, Arc, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{fault::Fault, source::Source};
use crate::{engine::Attempt, layer::body::BoxError};

/// The handler's side. The loan ends when it is dropped, or has given its last frame or its error.
pub(crate) struct Loan<B> {
    /// The outer mutex makes the body `Sync`, and is never contended.
    source: sync::Mutex<Option<OwnedMutexGuard<Source>>>,
    digest: [u8; 32],
    error: Box<dyn MakeError<B>>,
}

/// The layer's side.
pub(in crate::layer) struct Upload(Arc<Mutex<Source>>);

/// A handler's body has the error type of the server's, which only this can make.
trait MakeError<B>: Send + Sync + UnwindSafe + RefUnwindSafe {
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
    pub(super) fn new(source: Box<Source>, digest: [u8; 32]) -> Result<Self, Box<Source>> {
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
    pub(in crate::layer) fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// The layer's side, which must be taken before the handler reads.
    pub(in crate::layer) fn upload(&self) -> Option<Upload> {
        self.source().as_ref().map(|guard| Upload(OwnedMutexGuard::mutex(guard).clone()))
    }

    /// Has `attempt` told how the upload goes, so that its outcome can take that into account.
    pub(in crate::layer) fn report_to(&self, attempt: &Attempt) {
        if let Some(source) = &mut *self.source() {
            source.report_to(attempt.clone());
        }
    }

    pub(in crate::layer) fn poll_frame(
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

    pub(in crate::layer) fn is_end_stream(&self) -> bool {
        self.source().is_none()
    }

    pub(in crate::layer) fn size_hint(&self) -> SizeHint {
        self.source().as_deref().map_or(SizeHint::with_exact(0), Source::size_hint)
    }

    fn source(&self) -> MutexGuard<'_, Option<OwnedMutexGuard<Source>>> {
        self.source.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Upload {
    /// Waits for the loan to end, reads what is left, and says whether the body matched its digest.
    pub(in crate::layer) async fn verify(&self) -> Result<(), Fault> {
        self.0.lock().await.finish().await
    }

    /// Reads what nobody else will, for a client that reads no answer until it has sent it all. A handler
    /// that still has the body may be answering while it reads.
    pub(in crate::layer) async fn make_way_for_answer(&self, is_success: bool) {
        match self.0.try_lock() {
            Ok(mut source) if is_success => _ = source.finish().await,
            Ok(mut source) => source.make_way_for_refusal().await,
            Err(_) => {}
        }
    }
}
