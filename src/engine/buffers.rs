//! Counts the bytes of the requests and responses that a process holds in memory.

use std::sync::Arc;

use bytes::Bytes;

use super::rejections;
use crate::{
    quota::{Quota, Share},
    rejection::Rejection,
};

/// One body's part of the limit on buffered bytes, which is given back when this is dropped.
pub(crate) struct Buffer {
    quota: Arc<Quota>,
    share: Share,
    limit: usize,
    counted: usize,
}

impl Buffer {
    /// A body up to this size is not counted. Its connection already costs the server more.
    pub(crate) const SMALL: usize = 4096;

    pub(super) fn new(quota: Arc<Quota>, scope: &str, limit: usize) -> Self {
        Self { quota, share: Share::of(scope), limit, counted: 0 }
    }

    /// Whether a body of `size` bytes is counted at all.
    pub(crate) fn is_needed_for(size: usize) -> bool {
        size > Self::SMALL
    }

    pub(crate) fn grow_to(&mut self, size: usize) -> Result<(), Rejection> {
        if size > self.counted {
            if !self.quota.try_take(self.share, size - self.counted, self.limit) {
                return Err(rejections::too_much_buffered());
            }
            self.counted = size;
        }
        Ok(())
    }

    /// Grows even past the limit, for work that cannot be turned away any more.
    pub(crate) fn force_to(&mut self, size: usize) {
        if size > self.counted {
            self.quota.take(self.share, size - self.counted);
            self.counted = size;
        }
    }

    /// Counts `bytes`, even past the limit, until the last clone of the result is dropped.
    pub(crate) fn hold(mut self, bytes: Bytes) -> Bytes {
        self.force_to(bytes.len());
        Bytes::from_owner(Held { bytes, _buffer: self })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.quota.give_back(self.share, self.counted);
    }
}

struct Held {
    bytes: Bytes,
    _buffer: Buffer,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
