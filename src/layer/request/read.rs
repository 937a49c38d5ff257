//! Reads a request's body within the limits, or lends a large one to its handler.

use std::{
    borrow::Cow,
    pin::{Pin, pin},
    time::Duration,
};

use bytes::Bytes;
use http::{
    Version,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, HOST, TRANSFER_ENCODING},
    request::Parts,
};
use http_body::{Body, SizeHint};

use super::{
    BodyDigest, RequestBody, UNKNOWN_SCOPE,
    upload::{DigestCheck, Loan, Source},
};
use crate::{
    BoxError,
    engine::{Buffer, misconfigured, within_window},
    layer::{
        body::{Buffered, Collector, ReadEnd, Readable},
        config::Config,
        protocol::Call,
    },
    rejection::{Code, Rejection},
};

/// Reads the body that belongs to one head.
#[derive(Clone, Copy)]
pub(crate) struct BodyReader<'a> {
    config: &'a Config,
    head: &'a Parts,
    call: Call,
}

enum Read {
    Whole(Buffered),
    /// Holds as much as it took to find that out.
    PastLimit(Bytes),
}

impl<'a> BodyReader<'a> {
    pub(crate) fn new(config: &'a Config, head: &'a Parts, call: Call) -> Self {
        Self { config, head, call }
    }

    /// Puts in `body`'s place its bytes or, if it is a large upload and `may_stream`, a loan of it.
    pub(crate) async fn read<B: Readable>(
        self,
        body: &mut RequestBody<B>,
        may_stream: bool,
    ) -> Result<(), Rejection> {
        *body = if let Some(limit) = self.upload_limit() {
            let check = DigestCheck::of(&self.head.headers)?;
            let is_decoded = was_decoded(self.head, &body.size_hint());
            let source =
                Source::new(self.head, body.take(), check, limit, self.config.read_timeout);
            // Boxed, to keep the future of every other request small.
            Box::pin(self.take_upload(Box::new(source), may_stream, is_decoded)).await?
        } else {
            match self.read_whole(body.take()).await? {
                Read::Whole(read) => RequestBody::buffered(read),
                Read::PastLimit(_) => return Err(self.too_large(false)),
            }
        };
        Ok(())
    }

    /// Holds a body without a key to its digest and to the limit on uploads. Its handler is the one that
    /// keyed requests get too, and so counts on both.
    pub(crate) async fn check_keyless<B: Readable>(
        self,
        body: &mut RequestBody<B>,
    ) -> Result<(), Rejection> {
        let Some(limit) = self.upload_limit() else { return Ok(()) };
        let size = body.size_hint();
        if DigestCheck::of(&self.head.headers)?.is_some() {
            self.read(body, true).await
        } else if size.lower() > limit {
            Err(Fault::TooLarge { limit, hint: "" }.into())
        } else if size.upper().is_none_or(|upper| upper > limit) {
            let source = Source::new(self.head, body.take(), None, limit, self.config.read_timeout);
            let loan = Loan::new(Box::new(source), None).map_err(|_| cannot_lend())?;
            *body = RequestBody::lent(loan);
            Ok(())
        } else {
            Ok(())
        }
    }

    /// Reads and drops an upload that was refused by its head alone.
    pub(crate) async fn drain(self, body: impl Readable) {
        if let Some(limit) = self.upload_limit() {
            Source::new(self.head, body, None, limit, self.config.read_timeout).drain().await;
        }
    }

    async fn read_whole<B>(self, body: B) -> Result<Read, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let Self { config, head, call } = self;
        let limit = config.fingerprinter.get_max_body_size();
        // A body that is never polled is never invited with a `100 Continue`.
        let size = body.size_hint();
        if size.lower() > limit as u64 {
            return Ok(Read::PastLimit(Bytes::new()));
        }

        let (mut body, mut collector) = (pin!(body), Collector::default());
        // Reading pauses whenever the body has grown by an eighth, so that it is counted as it comes.
        let mut buffer = None;
        let (mut window_began_at, mut window) = (0, None);
        let stop = loop {
            let room = limit.min((collector.len() + collector.len() / 8).max(Buffer::SMALL));
            let stop = within_window(
                &mut window,
                config.read_timeout,
                pin!(collector.read(body.as_mut(), room)),
            )
            .await;
            match stop {
                Some(ReadEnd::PastLimit) if collector.len() <= limit => {
                    let scope = || config.scope.of(head).unwrap_or(Cow::Borrowed(UNKNOWN_SCOPE));
                    buffer
                        .get_or_insert_with(|| config.engine.buffer(&scope()))
                        .grow_to(collector.len())?;
                }
                Some(stop) => break stop,
                None => {
                    let arrived = (collector.len() - window_began_at) as u64;
                    Fault::if_slow(arrived, config.read_timeout, call.slow_body_hint())?;
                    (window_began_at, window) = (collector.len(), None);
                }
            }
        };

        let mut read = collector.finish();
        if let Some(buffer) = buffer {
            read.data = buffer.hold(read.data);
        }
        match stop {
            ReadEnd::PastLimit => Ok(Read::PastLimit(read.data)),
            ReadEnd::Error(error) => Err(Fault::Cut(error.to_string()).into()),
            ReadEnd::Complete => {
                Fault::if_short(read.data.len() as u64, expected_length(head, &size))?;
                Ok(Read::Whole(read))
            }
        }
    }

    /// The size alone decides what stands for a body, so a small one is the same with a digest or without.
    async fn take_upload<B: Body + 'static>(
        self,
        mut source: Box<Source>,
        may_stream: bool,
        is_decoded: bool,
    ) -> Result<RequestBody<B>, Rejection> {
        let digest = source.stand_in().filter(|_| may_stream);
        let read = self.read_whole(Pin::new(&mut *source)).await;
        let is_mismatch = matches!(source.fault(), Some(Fault::Mismatch));
        let rejection = match (source.fault().map_or(read, |fault| Err(fault.into())), digest) {
            (Ok(Read::Whole(read)), _) => return Ok(RequestBody::buffered(read)),
            (Ok(Read::PastLimit(_)), Some(_)) if is_decoded => decoded_too_early(),
            (Err(_), _) if is_mismatch && is_decoded => decoded_too_early(),
            (Ok(Read::PastLimit(start)), Some(digest)) => {
                source.prepare_for_loan(start);
                source = match Loan::new(source, Some(digest)) {
                    Ok(loan) => return Ok(RequestBody::lent(loan)),
                    Err(source) => source,
                };
                cannot_lend()
            }
            (Ok(Read::PastLimit(_)), None) => self.too_large(may_stream),
            // Its client has had its time.
            (Err(stalled), _) if stalled.code() == Code::BodyStalled => return Err(stalled),
            (Err(rejection), _) => rejection,
        };
        source.drain().await;
        Err(rejection)
    }

    /// How large the body may be, if this layer takes uploads.
    fn upload_limit(self) -> Option<u64> {
        let limit =
            self.config.max_upload_size?.max(self.config.fingerprinter.get_max_body_size() as u64);
        let is_upload =
            matches!(self.call, Call::Http) && self.head.extensions.get::<BodyDigest>().is_none();
        is_upload.then_some(limit)
    }

    fn too_large(self, lacks_digest: bool) -> Rejection {
        let hint =
            if lacks_digest { ", and has no Content-Digest of sha-256 or sha-512" } else { "" };
        Fault::TooLarge { limit: self.config.fingerprinter.get_max_body_size() as u64, hint }.into()
    }
}

fn cannot_lend() -> Rejection {
    misconfigured(
        "an upload can only stream from a body whose error is a BoxError or, with the \
         `axum` feature, axum's; map the body's error outside the idempotency layer",
    )
}

fn decoded_too_early() -> Rejection {
    misconfigured(
        "a layer further out has decoded the request's body, and its Content-Digest is of the bytes as \
         they were sent; with stream_uploads, put decompression inside the idempotency layer",
    )
}

/// Whether a layer further out is known to have replaced the body. One that decompresses removes the
/// `Content-Length`, or leaves one that is wrong. No client sends HTTP/1 a body without that header or
/// `Transfer-Encoding`, but a request that was made in this process, and so has no `Host`, may.
fn was_decoded(head: &Parts, size: &SizeHint) -> bool {
    let has = |name| head.headers.contains_key(name);
    if has(CONTENT_LENGTH) {
        size.exact().is_some() && expected_length(head, size).is_none()
    } else {
        head.version <= Version::HTTP_11
            && has(HOST)
            && !has(TRANSFER_ENCODING)
            && size.exact() != Some(0)
    }
}

/// The declared length, unless a layer further out may have decoded the body since. Such a layer
/// leaves a `Content-Encoding` behind, or a body that knows its new size.
pub(crate) fn expected_length(head: &Parts, size: &SizeHint) -> Option<u64> {
    let declared = head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()?;
    let is_as_sent =
        size.exact().map_or(!head.headers.contains_key(CONTENT_ENCODING), |size| size == declared);
    is_as_sent.then_some(declared)
}

/// What can be wrong with a body. A handler's read fails with this too, so it does not say whether
/// anything ran.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the request body does not match its Content-Digest")]
    Mismatch,
    #[error("the request body was cut off ({0})")]
    Cut(String),
    #[error("the request body is larger than {limit} bytes{hint}")]
    TooLarge { limit: u64, hint: &'static str },
    #[error("the request body stalled, and did not end within {timeout:?}{hint}")]
    Stalled { timeout: Duration, hint: &'static str },
}

impl Fault {
    /// A reset HTTP/2 upload can look like one that has ended.
    pub(crate) fn if_short(read: u64, length: Option<u64>) -> Result<(), Self> {
        match length {
            Some(length) if read < length => {
                Err(Self::Cut(format!("it has {read} of {length} bytes")))
            }
            _ => Ok(()),
        }
    }

    /// `bytes` have arrived within the last `timeout`.
    pub(crate) fn if_slow(bytes: u64, timeout: Duration, hint: &'static str) -> Result<(), Self> {
        const MIN_BYTES_PER_SECOND: f64 = 1024.0;
        if (bytes as f64) < MIN_BYTES_PER_SECOND * timeout.as_secs_f64() {
            return Err(Self::Stalled { timeout, hint });
        }
        Ok(())
    }
}

impl From<Fault> for Rejection {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Mismatch => {
                // Without a `Content-Length`, nothing shows that a layer further out has decoded it.
                let hint =
                    "if it was sent compressed, the server may have decompressed it too early";
                Self::bad_input(Code::BodyUnreadable, format_args!("{fault} ({hint})"))
            }
            Fault::Cut(_) => Self::bad_input(Code::BodyUnreadable, fault),
            Fault::TooLarge { .. } => Self::bad_input(Code::BodyTooLarge, fault),
            Fault::Stalled { .. } => Self::not_now(Code::BodyStalled, fault),
        }
    }
}
