//! What can be told from a request's head.

use http::{Method, request::Parts};

use super::{config::Config, key_source::Key, protocol::Call};
use crate::{
    engine::Resumption,
    key::InvalidName,
    rejection::{Code, Rejection},
};

/// A request that has a key, may have one in its body, or needs one.
pub(super) struct Intake {
    pub(super) call: Call,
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
        // The finisher's request must never pass through, where nothing would keep it from running twice.
        let is_keyless =
            matches!(key_in_head, Ok(None)) && head.extensions.get::<Resumption>().is_none();
        if is_keyless && !self.requires_key && self.key_source.is_in_head() {
            return None;
        }
        let call = Call::of(&head.headers, || self.streaming(head.uri.path()));
        let looks_in_body = self.key_source.reads_body(head, call.protocol(), &self.fingerprinter);
        let is_of_no_concern = !looks_in_body && !self.requires_key_of(head);
        if is_keyless && (is_of_no_concern || call.streams_requests()) {
            return None;
        }
        Some(Intake { call, key_in_head, looks_in_body })
    }

    pub(super) fn requires_key_of(&self, head: &Parts) -> bool {
        self.requires_key && matches!(head.method, Method::POST | Method::PATCH)
    }

    pub(super) fn key_missing(&self) -> Rejection {
        let cause = format_args!("an idempotency key is required, in {}", self.key_source);
        Rejection::bad_input(Code::KeyMissing, cause)
    }
}
