//! gRPC's framing and compression.

use std::{borrow::Cow, io::Read};

use bytes::Bytes;
use flate2::bufread::GzDecoder;

use super::content::ContentError;

/// A frame starts with a compression flag and a 32-bit length.
const PREFIX_LEN: usize = 5;

pub(super) enum Message<'a> {
    /// Sent without compression, or inflated from gzip.
    Plain(Cow<'a, [u8]>),
    /// In a compression other than gzip.
    Opaque(&'a [u8]),
}

/// Reads the messages of a body, one at a time.
pub(super) struct Messages<'a> {
    rest: &'a [u8],
    encoding: &'a [u8],
    limit: usize,
    /// What is left of `limit`. Prefixes count, so a body fits compressed if it fits without.
    room: usize,
}

impl<'a> Messages<'a> {
    pub(super) fn new(body: &'a [u8], encoding: &'a [u8], limit: usize) -> Self {
        Self { rest: body, encoding: encoding.trim_ascii(), limit, room: limit }
    }

    pub(super) fn encoding(&self) -> &'a [u8] {
        self.encoding
    }

    pub(super) fn read(&mut self) -> Result<Option<Message<'a>>, ContentError> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let (flag, payload) = self.frame().ok_or(unreadable("a gRPC frame is cut off"))?;
        let encoding_is = |name: &str| self.encoding.eq_ignore_ascii_case(name.as_bytes());
        let message = match flag {
            0 => Message::Plain(payload.into()),
            1 if encoding_is("gzip") => Message::Plain(self.inflate(payload)?.into()),
            1 if encoding_is("") || encoding_is("identity") => {
                return Err(unreadable(
                    "a gRPC message is marked as compressed, but grpc-encoding names no compression",
                ));
            }
            1 => Message::Opaque(payload),
            _ => return Err(unreadable("a gRPC frame's compression flag is neither 0 nor 1")),
        };
        let size = match &message {
            Message::Plain(bytes) => bytes.len(),
            Message::Opaque(bytes) => bytes.len(),
        };
        self.room = self.room.checked_sub(PREFIX_LEN + size).ok_or(self.too_large())?;
        Ok(Some(message))
    }

    fn frame(&mut self) -> Option<(u8, &'a [u8])> {
        let (&[flag, length @ ..], rest) = self.rest.split_first_chunk::<PREFIX_LEN>()?;
        let (payload, rest) = rest.split_at_checked(u32::from_be_bytes(length) as usize)?;
        self.rest = rest;
        Some((flag, payload))
    }

    fn inflate(&self, mut payload: &[u8]) -> Result<Vec<u8>, ContentError> {
        // No message of this size fits, with its prefix, in the room or in a frame.
        let too_much = self.room.min(u32::MAX as usize);
        let mut message = Vec::new();
        GzDecoder::new(&mut payload)
            .take(too_much as u64)
            .read_to_end(&mut message)
            .map_err(|_| unreadable("a gRPC message is not valid gzip"))?;
        if message.len() == too_much {
            Err(self.too_large())
        } else if payload.is_empty() {
            Ok(message)
        } else {
            // Some servers would read on and some would not.
            Err(unreadable("a gRPC message goes on after the end of its gzip stream"))
        }
    }

    fn too_large(&self) -> ContentError {
        ContentError::TooLarge { limit: self.limit }
    }
}

pub(super) fn unreadable(cause: impl Into<String>) -> ContentError {
    ContentError::Unreadable { cause: cause.into() }
}

/// Rewrites the gzip frames of `body` as uncompressed ones, of at most `limit` bytes in all.
pub(crate) fn inflate_grpc(body: &Bytes, limit: usize) -> Result<Bytes, ContentError> {
    let mut messages = Messages::new(body, b"gzip", limit);
    let mut inflated = Vec::with_capacity(body.len());
    while let Some(Message::Plain(message)) = messages.read()? {
        inflated.push(0);
        inflated.extend((message.len() as u32).to_be_bytes());
        inflated.extend_from_slice(&message);
    }
    Ok(inflated.into())
}
