//! The layer's setters for responses and requests that are not held in memory whole.

use crate::{layer::IdempotencyLayer, store::Store};

/// Recorded streams and large uploads.
impl<S: Store> IdempotencyLayer<S> {
    /// Stores server-sent events and gRPC server streams as they pass, and replays them like any
    /// response. A replay of events begins after the request's `Last-Event-ID`.
    ///
    /// A recorded stream **runs to its end when its caller leaves**, so use this for streams that end. One
    /// that passes `max_response_size`, or finds no room in `max_buffered_bytes`, goes on unrecorded.
    pub fn record_streams(self) -> Self {
        self.configure(|config| config.records_streams = true)
    }

    /// Verifies the `Content-Digest` of keyed requests, and lets a body that has one pass `max_body_size`,
    /// up to `max_size` bytes. Such a body streams to the handler, and its digest stands for it.
    ///
    /// If it does not match, the handler's read fails before the last chunk, and nothing is stored. The
    /// body's error type must be axum's or `Box<dyn Error + Send + Sync>`.
    ///
    /// # Panics
    ///
    /// If `max_size` is zero.
    #[track_caller]
    pub fn stream_uploads(self, max_size: u64) -> Self {
        assert!(max_size > 0, "the largest upload must not be zero");
        self.configure(|config| config.max_upload_size = Some(max_size))
    }
}
