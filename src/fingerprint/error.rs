//! Why a body yields no fingerprint, or no key.

use crate::key::{InvalidName, Part, Problem};

/// A body that has no fingerprint. The message names the cause.
///
/// Malformed JSON, multipart and protobuf are not errors: they are hashed as bytes, and left for
/// the handler to refuse. Only the layer refuses a gRPC message that does not fit its descriptors.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ContentError {
    /// JSON or protobuf is nested too deeply.
    #[error("the body is nested more than {limit} levels deep")]
    #[non_exhaustive]
    TooDeep {
        /// The deepest nesting allowed.
        limit: usize,
    },
    /// A gRPC body is too large once decompressed.
    #[error("the body is larger than {limit} bytes once decompressed")]
    #[non_exhaustive]
    TooLarge {
        /// The largest size allowed, in bytes.
        limit: usize,
    },
    /// A gRPC body's framing or compression is broken.
    #[error("{cause}")]
    #[non_exhaustive]
    Unreadable {
        /// What is wrong, for people to read.
        cause: String,
    },
}

/// Why the key in a body could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KeyLookupError {
    Key(InvalidName),
    #[cfg_attr(not(feature = "grpc"), allow(dead_code))]
    Content(ContentError),
}

impl From<Problem> for KeyLookupError {
    fn from(problem: Problem) -> Self {
        Self::Key(Part::Key.invalid(problem))
    }
}

impl From<ContentError> for KeyLookupError {
    fn from(error: ContentError) -> Self {
        Self::Content(error)
    }
}

/// Why a parser gave up on a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Malformed,
    TooDeep,
}
