//! What counts as a request's content, and the layer's settings for it.

use bytes::Bytes;
use http::{Uri, request::Parts, uri::Authority};

use super::{IdempotencyLayer, RequestBody, config::Config, protocol::Call, upload::Loan};
use crate::{
    engine,
    fingerprint::{Content, Fingerprinter, Selection},
    rejection::Rejection,
    store::Store,
    validate::header_name,
};

/// A request extension that stands for the body in the fingerprint, so that the body streams to the
/// handler unbuffered and without a size limit.
///
/// Insert it outside the layer. The layer trusts it: the handler should check it against the body.
///
/// ```
/// use tower_idempotency::BodyDigest;
///
/// # let (mut request, sha256_of_upload) = (http::Request::new(()), [0; 32]);
/// request.extensions_mut().insert(BodyDigest::from_bytes(sha256_of_upload));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyDigest([u8; 32]);

impl BodyDigest {
    /// Any 32 bytes that differ whenever the bodies do.
    pub const fn from_bytes(digest: [u8; 32]) -> Self {
        Self(digest)
    }
}

impl Config {
    /// What the record keeps of a keyed request. `recorded` is the request that the key already has.
    pub(super) fn request<B>(
        &self,
        head: &Parts,
        body: &RequestBody<B>,
        call: Call,
        recorded: Option<&engine::Request>,
    ) -> Result<engine::Request, Rejection> {
        // tonic answers `INTERNAL` to a message that it cannot decode, which would leave the key
        // unknown. The fingerprint's own pass over the message finds that out.
        let content = content_of(head, body.bytes()).must_decode();
        let given = head.extensions.get().map(|BodyDigest(digest)| *digest);
        let digest = body.loan().map(Loan::digest).or(given);
        let content = digest.map_or(content, |digest| content.body_digest(digest));
        let needs_outline = self.engine.settings().needs_outlines();
        Ok(engine::Request::of(
            call.protocol(),
            content,
            &self.fingerprinter,
            recorded,
            needs_outline,
        )?)
    }
}

/// The URI as the client sent it. `Router::nest` strips a prefix that tells endpoints apart.
pub(super) fn full_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = head.extensions.get() {
        return uri;
    }
    &head.uri
}

pub(super) fn content_of<'a>(head: &'a Parts, body: &'a Bytes) -> Content<'a> {
    Content::new(head.method.as_str(), full_uri(head).path(), body)
        .query(head.uri.query().unwrap_or_default())
        .authority(head.uri.authority().map(Authority::as_str))
        .headers(&head.headers)
}

/// Content. Each setter panics at once on a value that makes no sense.
impl<S: Store> IdempotencyLayer<S> {
    /// Which parts of a JSON body count as its content. By default all do.
    pub fn selection(self, selection: Selection) -> Self {
        let fingerprinter = self.fingerprinter().selection(selection);
        self.with_fingerprinter(fingerprinter)
    }

    /// Makes one more header count as content, such as an API version. By default none does.
    ///
    /// With `host`, the authority of an HTTP/2 request counts too.
    #[track_caller]
    pub fn fingerprint_header(self, name: impl AsRef<str>) -> Self {
        let fingerprinter = self.fingerprinter().header(header_name(name.as_ref()));
        self.with_fingerprinter(fingerprinter)
    }

    /// Leaves a query parameter out of the content, such as a count of retries. By default all count.
    pub fn exclude_query_parameter(self, name: impl Into<String>) -> Self {
        let fingerprinter = self.fingerprinter().exclude_query_parameter(name);
        self.with_fingerprinter(fingerprinter)
    }

    /// Lets the fields of a `multipart/form-data` body come in any order. Those of one name keep
    /// theirs. By default the order counts, as a handler reads the fields one after another.
    pub fn ignore_multipart_order(self) -> Self {
        let fingerprinter = self.fingerprinter().ignore_multipart_order();
        self.with_fingerprinter(fingerprinter)
    }

    /// The largest body of a keyed request, in bytes, after gRPC decompression too. The default is
    /// 4 MiB.
    #[track_caller]
    pub fn max_body_size(self, bytes: usize) -> Self {
        let fingerprinter = self.fingerprinter().max_body_size(bytes);
        self.with_fingerprinter(fingerprinter)
    }

    /// How deeply JSON or protobuf may nest, at most 512. The default is 128.
    #[track_caller]
    pub fn max_depth(self, depth: usize) -> Self {
        let fingerprinter = self.fingerprinter().max_depth(depth);
        self.with_fingerprinter(fingerprinter)
    }

    /// The schema of the gRPC services inside. With it, the order of fields and of map entries makes
    /// no difference, a message that does not decode is refused, and streaming methods are known.
    #[cfg(feature = "grpc")]
    pub fn descriptors(self, descriptors: crate::fingerprint::Descriptors) -> Self {
        let fingerprinter = self.fingerprinter().descriptors(descriptors);
        self.with_fingerprinter(fingerprinter)
    }

    fn fingerprinter(&self) -> Fingerprinter {
        self.config.fingerprinter.clone()
    }

    fn with_fingerprinter(self, fingerprinter: Fingerprinter) -> Self {
        self.configure(|config| config.fingerprinter = fingerprinter)
    }
}
