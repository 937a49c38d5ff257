//! What can be told from a request's head, and reading its body within the limits.

use std::pin::pin;

use bytes::Bytes;
use http::{Method, request::Parts};
use http_body::Body;

use super::{
    body::{BoxError, Buffered, Collector, Stop},
    config::Config,
    grpc::Streaming,
    key_source::Key,
};
use crate::{
    engine::{Protocol, within},
    fingerprint::is_any_grpc,
    key::InvalidName,
    rejection::{Code, Rejection},
};

/// A request that has a key, may have one in its body, or needs one.
pub(super) struct Intake {
    pub(super) protocol: Protocol,
    pub(super) streaming: Option<Streaming>,
    pub(super) key_in_head: Result<Option<Key>, InvalidName>,
    pub(super) looks_in_body: bool,
}

impl Config {
    /// `None` for a request that passes through untouched.
    #[inline]
    pub(super) fn intake(&self, head: &Parts) -> Option<Intake> {
        if matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE) {
            return None;
        }
        let key_in_head = self.key_source.find_in_head(head);
        let is_keyless = matches!(key_in_head, Ok(None));
        if is_keyless && !self.requires_key && self.key_source.is_in_head() {
            return None;
        }
        let is_grpc = is_any_grpc(&head.headers);
        let protocol = if is_grpc { Protocol::Grpc } else { Protocol::Http };
        let streaming = is_grpc.then(|| self.streaming(head.uri.path())).flatten();
        let looks_in_body = self.key_source.reads_body(head, protocol, &self.fingerprinter);
        let is_of_no_concern = !looks_in_body && !self.requires_key_of(head);
        if is_keyless && (is_of_no_concern || streaming == Some(Streaming::Requests)) {
            return None;
        }
        Some(Intake { protocol, streaming, key_in_head, looks_in_body })
    }

    pub(super) fn requires_key_of(&self, head: &Parts) -> bool {
        self.requires_key && matches!(head.method, Method::POST | Method::PATCH)
    }

    pub(super) fn key_missing(&self) -> Rejection {
        let cause = format_args!("an idempotency key is required, in {}", self.key_source);
        Rejection::bad_input(Code::KeyMissing, cause)
    }

    pub(super) async fn read_body<B>(
        &self,
        body: B,
        protocol: Protocol,
    ) -> Result<Buffered, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let limit = self.fingerprinter.get_max_body_size();
        let mut collector = Collector::default();
        // A body that is never polled is never invited with a `100 Continue`.
        let stop = if body.size_hint().lower() > limit as u64 {
            Some(Stop::PastLimit)
        } else {
            within(self.read_timeout, pin!(collector.read(pin!(body), limit))).await
        };
        let (code, cause) = match stop {
            Some(Stop::End) => return Ok(collector.finish()),
            Some(Stop::PastLimit) => {
                (Code::BodyTooLarge, format!("the request body is larger than {limit} bytes"))
            }
            Some(Stop::Error(error)) => {
                (Code::BodyUnreadable, format!("the request body was cut off ({error})"))
            }
            None => {
                let hint = match protocol {
                    Protocol::Grpc => " (a call that streams its requests cannot have a key)",
                    _ => "",
                };
                let timeout = self.read_timeout;
                (
                    Code::BodyUnreadable,
                    format!("the request body did not end within {timeout:?}{hint}"),
                )
            }
        };
        Err(Rejection::bad_input(code, cause))
    }
}
