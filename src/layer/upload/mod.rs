//! Reads a request's body within the limits, or lends a large one to its handler.

mod digest;
mod fault;
mod loan;
mod source;
mod whole;

use std::{mem, pin::Pin};

use bytes::Bytes;
use http::{
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
    request::Parts,
};
use http_body::{Body, SizeHint};

pub(super) use self::loan::{Loan, Upload};
use self::{digest::Check, fault::Fault, source::Source, whole::Read};
use super::{
    BodyDigest, RequestBody,
    body::{BoxError, Buffered},
    config::Config,
    protocol::Call,
};
use crate::{
    engine::misconfigured,
    rejection::{Code, Rejection},
};

impl Config {
    /// Puts in `body`'s place its bytes or, if it is a large upload and `may_stream`, a loan of it.
    pub(super) async fn take_body<B>(
        &self,
        head: &Parts,
        body: &mut RequestBody<B>,
        call: Call,
        may_stream: bool,
    ) -> Result<(), Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        *body = if let Some(limit) = self.upload_limit(head, call) {
            let check = Check::of(&head.headers)?;
            let source = Source::new(head, take(body), check, limit, self.read_timeout);
            // Boxed, to keep the future of every other request small.
            Box::pin(self.take_upload(head, Box::new(source), may_stream)).await?
        } else {
            match self.read_whole(head, take(body), call).await? {
                Read::Whole(read) => RequestBody::buffered(read),
                Read::PastLimit(_) => return Err(self.too_large(false)),
            }
        };
        Ok(())
    }

    /// Lets a refusal that was decided from the head alone reach a client that is sending an upload.
    pub(super) async fn make_way_for_refusal<B>(
        &self,
        head: &Parts,
        body: &mut RequestBody<B>,
        call: Call,
    ) where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        if let Some(limit) = self.upload_limit(head, call) {
            let mut source = Source::new(head, take(body), None, limit, self.read_timeout);
            source.make_way_for_refusal().await;
        }
    }

    /// The size alone decides what stands for a body, so a small one is the same with a digest or without.
    async fn take_upload<B: Body + 'static>(
        &self,
        head: &Parts,
        mut source: Box<Source>,
        may_stream: bool,
    ) -> Result<RequestBody<B>, Rejection> {
        let digest = source.stand_in().filter(|_| may_stream);
        let read = self.read_whole(head, Pin::new(&mut *source), Call::Http).await;
        let rejection = match (source.fault().map_or(read, |fault| Err(fault.into())), digest) {
            (Ok(Read::Whole(read)), _) => return Ok(RequestBody::buffered(read)),
            (Ok(Read::PastLimit(start)), Some(digest)) => {
                source.prepare_for_loan(start);
                source = match Loan::new(source, digest) {
                    Ok(loan) => return Ok(RequestBody::lent(loan)),
                    Err(source) => source,
                };
                misconfigured(
                    "an upload can only stream from a body whose error is a BoxError or, with the \
                     `axum` feature, axum's; map the body's error outside the idempotency layer",
                )
            }
            (Ok(Read::PastLimit(_)), None) => self.too_large(may_stream),
            // Its client has had its time.
            (Err(stalled), _) if stalled.code() == Code::BodyStalled => return Err(stalled),
            (Err(rejection), _) => rejection,
        };
        source.make_way_for_refusal().await;
        Err(rejection)
    }

    /// How large the body may be, if this layer takes uploads.
    fn upload_limit(&self, head: &Parts, call: Call) -> Option<u64> {
        let limit = self.max_upload_size?.max(self.fingerprinter.get_max_body_size() as u64);
        let is_upload = matches!(call, Call::Http) && head.extensions.get::<BodyDigest>().is_none();
        is_upload.then_some(limit)
    }

    fn too_large(&self, lacks_digest: bool) -> Rejection {
        let hint =
            if lacks_digest { ", and has no Content-Digest of sha-256 or sha-512" } else { "" };
        Fault::TooLarge { limit: self.fingerprinter.get_max_body_size() as u64, hint }.into()
    }
}

fn take<B>(body: &mut RequestBody<B>) -> RequestBody<B> {
    mem::replace(body, RequestBody::buffered(Buffered::default()))
}

/// The declared length, unless a layer further out may have decoded the body since. Such a layer
/// leaves a `Content-Encoding` behind, or a body that knows its new size.
fn expected_length(head: &Parts, size: &SizeHint) -> Option<u64> {
    let declared = head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()?;
    let is_as_sent =
        size.exact().map_or(!head.headers.contains_key(CONTENT_ENCODING), |size| size == declared);
    is_as_sent.then_some(declared)
}
