//! The parts of a request that a fingerprint is computed from, and why a body may have none.

use std::fmt;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::media::{self, Media};
use crate::key::{InvalidName, Part, Problem};

/// The highest `max_depth`. The parsers recurse, and this many levels fit in a small stack.
pub(super) const DEPTH_CEILING: usize = 512;

static GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

/// A borrowed view of a request, for [`Fingerprinter`](super::Fingerprinter).
///
/// ```
/// use bytes::Bytes;
/// use tower_idempotency::fingerprint::{Content, Fingerprinter};
///
/// let request = http::Request::post("/charges?expand=customer")
///     .header("content-type", "application/x-www-form-urlencoded")
///     .body(Bytes::from("amount=100&currency=eur"))?;
///
/// let content = Content::new(request.method().as_str(), request.uri().path(), request.body())
///     .query(request.uri().query().unwrap_or_default())
///     .headers(request.headers());
/// println!("{}", Fingerprinter::new().fingerprint(content)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Content<'a> {
    pub(super) method: &'a str,
    pub(super) path: &'a str,
    pub(super) query: &'a str,
    pub(super) authority: Option<&'a str>,
    pub(super) body: &'a Bytes,
    pub(super) body_digest: Option<[u8; 32]>,
    pub(super) always_json: bool,
    #[cfg_attr(not(feature = "grpc"), expect(dead_code))]
    pub(super) must_decode: bool,
    pub(super) content_type: &'a [u8],
    headers: Option<&'a HeaderMap>,
}

impl<'a> Content<'a> {
    /// A request with no query and no headers. `path` is the full path, as it was sent.
    pub fn new(method: &'a str, path: &'a str, body: &'a Bytes) -> Self {
        Self {
            method,
            path,
            query: "",
            authority: None,
            body,
            body_digest: None,
            always_json: false,
            must_decode: false,
            content_type: &[],
            headers: None,
        }
    }

    /// Sets the query, without its `?`. An empty query is the same as none.
    pub fn query(self, query: &'a str) -> Self {
        Self { query, ..self }
    }

    /// Sets the headers. `Content-Type` and `grpc-encoding` say how to read the body; a header's
    /// value counts only if it is [listed](super::Fingerprinter::header).
    pub fn headers(self, headers: &'a HeaderMap) -> Self {
        Self { content_type: media::content_type(headers), headers: Some(headers), ..self }
    }

    /// Lets a digest that was computed elsewhere stand for the body, which is then not read.
    pub fn body_digest(self, digest: [u8; 32]) -> Self {
        Self { body_digest: Some(digest), ..self }
    }

    /// Reads the body as JSON, whatever the headers say.
    pub fn json(self) -> Self {
        Self { always_json: true, ..self }
    }

    /// Sets the authority of the request's URI, which is where HTTP/2 has the host.
    pub(crate) fn authority(self, authority: Option<&'a str>) -> Self {
        Self { authority, ..self }
    }

    /// Makes it an error that a gRPC message does not decode by the fingerprinter's descriptors.
    pub(crate) fn must_decode(self) -> Self {
        Self { must_decode: true, ..self }
    }

    /// The method and the path.
    pub(crate) fn endpoint(&self) -> (&'a str, &'a str) {
        (self.method, self.path)
    }

    /// The type that the body is read as.
    pub(super) fn body_type(&self) -> &'a [u8] {
        if self.always_json { b"application/json" } else { self.content_type }
    }

    /// Empty unless the request is gRPC, which spares all others the lookup.
    pub(super) fn grpc_encoding(&self, media: Media) -> &'a [u8] {
        match media {
            Media::Grpc { .. } => self.values(&GRPC_ENCODING).next().unwrap_or_default(),
            _ => &[],
        }
    }

    pub(super) fn values(&self, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> {
        self.headers.map(|all| all.get_all(name)).into_iter().flatten().map(HeaderValue::as_bytes)
    }
}

/// Leaves out the query, the headers and the body, which may hold secrets.
impl fmt::Debug for Content<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Content")
            .field("method", &self.method)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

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
