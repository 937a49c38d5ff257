//! The layer's setters for keys, streams and answers.

mod engine;
mod resumable;
mod streams;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, response};

use super::{Dialect, IdempotencyLayer, KeySource, protocol::grpc::Streaming};
use crate::{
    engine::Effect,
    rejection::{Code, Rejection},
    store::Store,
    validate::nonzero,
};

/// Keys and streams. Each setter panics at once on a value that makes no sense.
impl<S: Store> IdempotencyLayer<S> {
    /// Where keys are found, instead of the `Idempotency-Key` header.
    pub fn key_source(self, source: KeySource) -> Self {
        self.configure(|config| config.key_source = source)
    }

    /// Refuses a POST or PATCH without a key. By default it passes through, unprotected.
    pub fn require_key(self) -> Self {
        self.configure(|config| config.requires_key = true)
    }

    /// A keyed request whose body brings less than 1 KiB a second over this time has stalled. It is also
    /// the longest that a gRPC response is held back before it counts as a stream. The default is 30 s.
    #[track_caller]
    pub fn read_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "read timeout");
        self.configure(|config| config.read_timeout = timeout)
    }

    /// Declares a client-streaming or bidirectional gRPC method, as `/package.Service/Method`. Calls
    /// with a key are refused at once, and the others pass through.
    #[track_caller]
    pub fn client_stream(self, method: &str) -> Self {
        self.stream(method, Streaming::Requests)
    }

    /// Declares a server-streaming gRPC method, as `/package.Service/Method`. A call with a key runs
    /// once, and its messages are passed on as they come.
    #[track_caller]
    pub fn server_stream(self, method: &str) -> Self {
        self.stream(method, Streaming::Responses)
    }

    #[track_caller]
    fn stream(self, method: &str, streaming: Streaming) -> Self {
        let name = method.trim_start_matches('/');
        assert!(
            name.split('/').map(str::is_empty).eq([false, false]),
            "{method:?} is not of the form /package.Service/Method"
        );
        self.configure(|config| _ = config.streams.insert(name.to_owned(), streaming))
    }
}

/// Outcomes and answers.
impl<S: Store> IdempotencyLayer<S> {
    /// Says that a 5xx response had no effect, so that its retry runs. Use it only if the handlers
    /// roll everything back on every error, and no layer inside turns a timeout or a panic into a 5xx.
    ///
    /// In gRPC it covers `UNKNOWN`, `INTERNAL`, `UNAVAILABLE` and `DATA_LOSS`.
    pub fn server_errors_have_no_effect(self) -> Self {
        self.configure(|config| config.classifier.server_errors_have_no_effect = true)
    }

    /// Reads the [`Effect`] from a response's head and trailers, in place of the built-in table
    /// wherever it gives `Some`. An effect that the handler states still wins.
    pub fn classifier(
        self,
        classify: impl Fn(&response::Parts, Option<&HeaderMap>) -> Option<Effect>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.configure(|config| config.classifier.custom = Some(Arc::new(classify)))
    }

    /// Stores and replays `Set-Cookie` too. By default it is left out, as a credential.
    pub fn store_cookies(self) -> Self {
        self.configure(|config| config.stores_cookies = true)
    }

    /// Changes each replay before it is sent, such as its 201 to a 200. The record stays as it is.
    pub fn rewrite_replay(
        self,
        rewrite: impl Fn(&mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.configure(|config| config.replay_hook = Some(Arc::new(rewrite)))
    }

    /// The statuses and bodies of rejections over HTTP. gRPC calls always get a gRPC status.
    pub fn dialect(self, dialect: Dialect) -> Self {
        self.configure(|config| config.renderer.dialect = dialect)
    }

    /// Answers one code with another HTTP status than the dialect's.
    pub fn status(self, code: Code, status: StatusCode) -> Self {
        self.configure(|config| _ = config.renderer.statuses.insert(code, status))
    }

    /// Changes or replaces each rejection's HTTP response, which comes as the dialect has rendered it.
    pub fn rewrite_rejection(
        self,
        rewrite: impl Fn(&Rejection, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.configure(|config| config.renderer.hook = Some(Arc::new(rewrite)))
    }
}
