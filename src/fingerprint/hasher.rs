//! SHA-256 over framed parts.

use std::ops::Range;

use sha2::{Digest, Sha256};

/// How many bytes are collected before they are hashed: a call to `update` costs as much as
/// hashing a dozen bytes, and most parts are shorter.
const CAPACITY: usize = 512;

/// Copying this many bytes, whatever a span's length, takes a few instructions and no call.
pub(super) const SHORT_SPAN: usize = 32;

pub(super) struct Hasher {
    sha: Sha256,
    buffer: [u8; CAPACITY],
    /// How much of `buffer` waits to be hashed.
    len: usize,
}

impl Hasher {
    #[inline]
    pub(super) fn new() -> Self {
        Self { sha: Sha256::new(), buffer: [0; CAPACITY], len: 0 }
    }

    #[inline]
    pub(super) fn byte(&mut self, byte: u8) {
        self.bytes(&[byte]);
    }

    /// Writes bytes with no framing.
    #[inline]
    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        match self.buffer.get_mut(self.len..self.len + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => self.flush_with(bytes),
        }
    }

    /// Writes a number in LEB128.
    #[inline]
    pub(super) fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8);
    }

    /// Writes bytes after their length, so that they cannot run into what follows.
    #[inline]
    pub(super) fn framed(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.varint(bytes.len() as u64);
        if !bytes.is_empty() {
            self.bytes(bytes);
        }
    }

    /// Writes a list of parts, each after a one and the last before a zero.
    pub(super) fn list(&mut self, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        for part in parts {
            self.byte(1);
            self.framed(part);
        }
        self.byte(0);
    }

    /// Writes many short spans of `source`, which must go on for [`SHORT_SPAN`] bytes past each.
    #[inline]
    pub(super) fn spans(&mut self, source: &[u8], spans: impl Iterator<Item = Range<usize>>) {
        let mut len = self.len;
        for span in spans {
            let size = span.end - span.start;
            if size <= SHORT_SPAN && len <= CAPACITY - SHORT_SPAN {
                self.buffer[len..len + SHORT_SPAN]
                    .copy_from_slice(&source[span.start..span.start + SHORT_SPAN]);
                len += size;
            } else {
                self.len = len;
                self.bytes(&source[span]);
                len = self.len;
            }
        }
        self.len = len;
    }

    /// Returns the digest and starts afresh. Taking `self` would copy the buffer.
    #[inline]
    pub(super) fn finish(&mut self) -> [u8; 32] {
        self.sha.update(&self.buffer[..self.len]);
        self.len = 0;
        self.sha.finalize_reset().into()
    }

    #[inline(never)]
    fn flush_with(&mut self, bytes: &[u8]) {
        self.sha.update(&self.buffer[..self.len]);
        self.sha.update(bytes);
        self.len = 0;
    }
}
