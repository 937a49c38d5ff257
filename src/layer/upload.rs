//! Reads a request's body, within the limits.

use std::{borrow::Cow, pin::pin};

use bytes::Bytes;
use http::{
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
    request::Parts,
};
use http_body::{Body, SizeHint};

use super::{
    body::{BoxError, Buffered, Collector, Stop},
    config::Config,
    protocol::Call,
};
use crate::{
    engine::{Buffer, within_window},
    rejection::{Code, Rejection},
};

/// An upload that is slower than this, over one read timeout, counts as stalled.
const MIN_BYTES_PER_SECOND: f64 = 1024.0;

/// Requests without a scope, which can still have a key in their body, share this one's part of the limit.
const UNKNOWN_SCOPE: &str = "?";

impl Config {
    pub(super) async fn read_body<B>(
        &self,
        head: &Parts,
        body: B,
        call: Call,
    ) -> Result<Buffered, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let limit = self.fingerprinter.get_max_body_size();
        let too_large = || {
            let cause = format_args!("the request body is larger than {limit} bytes");
            Rejection::bad_input(Code::BodyTooLarge, cause)
        };
        // A body that is never polled is never invited with a `100 Continue`.
        let size = body.size_hint();
        if size.lower() > limit as u64 {
            return Err(too_large());
        }

        let (mut body, mut collector) = (pin!(body), Collector::default());
        // Reading pauses whenever the body has grown by an eighth, so that it is counted as it comes.
        let mut buffer = None;
        let (mut window_began_at, mut window) = (0, None);
        let stop = loop {
            let room = limit.min((collector.len() + collector.len() / 8).max(Buffer::SMALL));
            let stop = within_window(
                &mut window,
                self.read_timeout,
                pin!(collector.read(body.as_mut(), room)),
            )
            .await;
            match stop {
                Some(Stop::PastLimit) if collector.len() <= limit => {
                    let scope = || self.scope.of(head).unwrap_or(Cow::Borrowed(UNKNOWN_SCOPE));
                    buffer
                        .get_or_insert_with(|| self.engine.buffer(&scope()))
                        .grow_to(collector.len())?;
                }
                Some(stop) => break stop,
                None => {
                    self.check_progress(collector.len() - window_began_at, call)?;
                    (window_began_at, window) = (collector.len(), None);
                }
            }
        };

        let cut_off = |how| {
            Rejection::bad_input(
                Code::BodyUnreadable,
                format_args!("the request body was cut off ({how})"),
            )
        };
        let read = collector.len() as u64;
        match (stop, expected_length(head, &size)) {
            (Stop::PastLimit, _) => Err(too_large()),
            (Stop::Error(error), _) => Err(cut_off(error.to_string())),
            // A reset HTTP/2 upload can look like one that has ended.
            (Stop::End, Some(length)) if read < length => {
                Err(cut_off(format!("it has {read} of {length} bytes")))
            }
            (Stop::End, _) => {
                let mut body = collector.finish();
                if let Some(buffer) = buffer {
                    body.data = buffer.hold(body.data);
                }
                Ok(body)
            }
        }
    }

    /// `bytes` have arrived within the last read timeout.
    fn check_progress(&self, bytes: usize, call: Call) -> Result<(), Rejection> {
        let (timeout, hint) = (self.read_timeout, call.slow_body_hint());
        if (bytes as f64) < MIN_BYTES_PER_SECOND * timeout.as_secs_f64() {
            let cause = format_args!("its body stalled, and did not end within {timeout:?}{hint}");
            return Err(Rejection::not_now(Code::BodyStalled, cause));
        }
        Ok(())
    }
}

/// The declared length, unless a layer further out may have decoded the body since. Such a layer
/// leaves a `Content-Encoding` behind, or a body that knows its new size.
fn expected_length(head: &Parts, size: &SizeHint) -> Option<u64> {
    let declared = head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()?;
    let is_as_sent =
        size.exact().map_or(!head.headers.contains_key(CONTENT_ENCODING), |size| size == declared);
    is_as_sent.then_some(declared)
}
