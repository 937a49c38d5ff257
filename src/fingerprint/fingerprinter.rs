//! The settings, and the frame that holds the canonical forms together.

use std::num::NonZeroU64;

use http::{HeaderName, header::HOST};

#[cfg(feature = "grpc")]
use super::protobuf::{Descriptors, Reader};
use super::{
    content::{Content, ContentError, DEPTH_CEILING, KeyLookupError},
    digest::{Fingerprint, RawDigest},
    form::{self, Form},
    grpc::{Message, Messages},
    hasher::Hasher,
    interpretation::Interpretation,
    json::{self, Outline, Stop},
    media::{self, Media},
    selection::{Pointer, Selection, Shadowed},
};

/// The version of the algorithm, which is a stored format.
const VERSION: u8 = 1;

const DEFAULT_DEPTH: usize = 128;

/// The byte before a body or a gRPC message that says which form it is in.
mod kind {
    pub(super) const BYTES: u8 = b'b';
    pub(super) const COMPRESSED: u8 = b'c';
    pub(super) const DIGEST: u8 = b'd';
    pub(super) const FORM: u8 = b'f';
    pub(super) const GRPC: u8 = b'g';
    pub(super) const JSON: u8 = b'j';
    pub(super) const MULTIPART: u8 = b'm';
    #[cfg(feature = "grpc")]
    pub(super) const PROTOBUF: u8 = b'p';
}

/// Computes [`Fingerprint`]s under one set of settings.
///
/// ```
/// use bytes::Bytes;
/// use http::{HeaderMap, HeaderName};
/// use tower_idempotency::fingerprint::{Content, Fingerprinter};
///
/// let version = HeaderName::from_static("api-version");
/// let fingerprinter = Fingerprinter::new().header(version.clone());
///
/// let body = Bytes::from("amount=100");
/// let content = Content::new("POST", "/charges", &body);
/// let headers = HeaderMap::from_iter([(version, 2.into())]);
/// assert_ne!(
///     fingerprinter.fingerprint(content)?,
///     fingerprinter.fingerprint(content.headers(&headers))?,
/// );
/// # Ok::<(), tower_idempotency::fingerprint::ContentError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fingerprinter {
    selection: Selection,
    shadowed: Vec<Shadowed>,
    /// Sorted, each once.
    excluded_query: Vec<String>,
    ignores_multipart_order: bool,
    /// In order of name, each once.
    headers: Vec<HeaderName>,
    max_depth: usize,
    max_body_size: usize,
    #[cfg(feature = "grpc")]
    descriptors: Option<Descriptors>,
    /// Kept up to date by every setter that can change a fingerprint.
    settings: u32,
}

impl Default for Fingerprinter {
    fn default() -> Self {
        Self::new()
    }
}

impl Fingerprinter {
    /// The default settings: the whole body counts, and no header does.
    pub fn new() -> Self {
        Self {
            selection: Selection::new(),
            shadowed: Vec::new(),
            excluded_query: Vec::new(),
            ignores_multipart_order: false,
            headers: Vec::new(),
            max_depth: DEFAULT_DEPTH,
            max_body_size: 4 << 20,
            #[cfg(feature = "grpc")]
            descriptors: None,
            settings: 0,
        }
        .with_settings_digest()
    }

    /// Sets the parts of a JSON body that count.
    pub fn selection(self, selection: Selection) -> Self {
        Self { shadowed: selection.shadowed(), selection, ..self }.with_settings_digest()
    }

    /// Adds a header whose values count.
    pub fn header(mut self, name: HeaderName) -> Self {
        if let Err(place) = self.headers.binary_search_by_key(&name.as_str(), HeaderName::as_str) {
            self.headers.insert(place, name);
        }
        self.with_settings_digest()
    }

    /// Leaves out the query parameter with this name, which is compared once it is decoded.
    pub fn exclude_query_parameter(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        if let Err(place) = self.excluded_query.binary_search(&name) {
            self.excluded_query.insert(place, name);
        }
        self.with_settings_digest()
    }

    /// Lets the fields of a `multipart/form-data` body come in any order. Those of one name keep
    /// theirs.
    pub fn ignore_multipart_order(self) -> Self {
        Self { ignores_multipart_order: true, ..self }.with_settings_digest()
    }

    /// Sets how many levels JSON and protobuf may nest. The default is 128.
    ///
    /// # Panics
    ///
    /// If `levels` is zero or above 512.
    #[track_caller]
    pub fn max_depth(self, levels: usize) -> Self {
        assert!(
            (1..=DEPTH_CEILING).contains(&levels),
            "max_depth must be from 1 to {DEPTH_CEILING}, not {levels}"
        );
        Self { max_depth: levels, ..self }
    }

    /// Sets how large a gRPC body may be once all its frames are decompressed. The default is 4 MiB.
    ///
    /// # Panics
    ///
    /// If `bytes` is zero.
    #[track_caller]
    pub fn max_body_size(self, bytes: usize) -> Self {
        assert!(bytes > 0, "max_body_size must not be zero");
        Self { max_body_size: bytes, ..self }
    }

    /// Sets the schema by which gRPC messages are read.
    #[cfg(feature = "grpc")]
    pub fn descriptors(self, descriptors: Descriptors) -> Self {
        Self { descriptors: Some(descriptors), ..self }.with_settings_digest()
    }

    /// Computes the fingerprint of a request.
    ///
    /// # Errors
    ///
    /// If the body is nested too deeply, or is gRPC that is badly framed or inflates past the limit.
    pub fn fingerprint(&self, content: Content<'_>) -> Result<Fingerprint, ContentError> {
        let mut hasher = Hasher::new();
        hasher.byte(VERSION);
        hasher.framed(content.method);
        hasher.framed(content.path);
        Form::parse(content.query.as_bytes(), &self.excluded_query).write(&mut hasher);
        for name in self.headers.iter().filter(|name| content.values(name).next().is_some()) {
            hasher.framed(name);
            hasher.list(content.values(name));
        }
        hasher.byte(0);

        if let Some(digest) = &content.body_digest {
            hasher.byte(kind::DIGEST);
            hasher.bytes(digest);
        } else if content.body.is_empty() || !self.write_canonical(&mut hasher, &content)? {
            hasher.byte(kind::BYTES);
            hasher.bytes(content.body);
        }
        Ok(Fingerprint::from_bytes(hasher.finish()))
    }

    /// Returns false, having written nothing, if the body has no canonical form.
    fn write_canonical(
        &self,
        hasher: &mut Hasher,
        content: &Content<'_>,
    ) -> Result<bool, ContentError> {
        let body = &content.body[..];
        let content_type = content.body_type();
        match Media::of(content_type) {
            Media::Json if media::reads_as_utf8(content_type, body) => {
                let parsed = json::parse(body, self.selection.root(), self.max_depth, |document| {
                    hasher.byte(kind::JSON);
                    document.write(hasher);
                });
                return match parsed {
                    Ok(()) => Ok(true),
                    Err(Stop::Malformed) => Ok(false),
                    Err(Stop::TooDeep) => Err(ContentError::TooDeep { limit: self.max_depth }),
                };
            }
            Media::Form => {
                hasher.byte(kind::FORM);
                Form::parse(body, &[]).write(hasher);
            }
            Media::Multipart => {
                let sections = media::boundary(content_type)
                    .and_then(|boundary| form::multipart_sections(body, &boundary));
                let Some(mut sections) = sections else { return Ok(false) };
                if self.ignores_multipart_order && media::is_form_data(content_type) {
                    form::sort_parts(&mut sections);
                }
                hasher.byte(kind::MULTIPART);
                hasher.list(sections);
            }
            Media::Grpc { .. } => {
                hasher.byte(kind::GRPC);
                self.write_messages(hasher, content)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn write_messages(
        &self,
        hasher: &mut Hasher,
        content: &Content<'_>,
    ) -> Result<(), ContentError> {
        #[cfg(feature = "grpc")]
        let reader = self.reader(content);
        let mut messages = self.messages(content);
        while let Some(message) = messages.read()? {
            match message {
                Message::Plain(message) => {
                    #[cfg(feature = "grpc")]
                    if let Some(reader) = reader
                        && let Some(digest) = reader.digest(&message)?
                    {
                        hasher.byte(kind::PROTOBUF);
                        hasher.bytes(&digest);
                        continue;
                    }
                    hasher.byte(kind::BYTES);
                    hasher.framed(message);
                }
                Message::Opaque(message) => {
                    hasher.byte(kind::COMPRESSED);
                    hasher.framed(messages.encoding().to_ascii_lowercase());
                    hasher.framed(message);
                }
            }
        }
        Ok(())
    }

    /// Without a schema, no message has a canonical form.
    #[cfg(feature = "grpc")]
    fn reader(&self, content: &Content<'_>) -> Option<Reader<'_>> {
        /// prost decodes a message and 100 levels within it. Whoever has turned that limit off
        /// raises ours too.
        const PROST_DEPTH: usize = 101;
        let (input, must_decode) =
            (self.descriptors.as_ref()?.input(content)?, content.must_decode);
        let ceiling = if must_decode && self.max_depth <= DEFAULT_DEPTH {
            PROST_DEPTH
        } else {
            DEPTH_CEILING
        };
        Some(Reader { input, max_depth: self.max_depth.min(ceiling), must_decode })
    }

    fn messages<'a>(&self, content: &Content<'a>) -> Messages<'a> {
        let encoding = content.grpc_encoding(Media::of(content.content_type));
        Messages::new(content.body, encoding, self.max_body_size)
    }

    fn with_settings_digest(self) -> Self {
        let mut hasher = Hasher::new();
        hasher.byte(VERSION);
        // Without this feature the layer sees only the part of the path that `nest` leaves.
        hasher.byte(cfg!(feature = "axum").into());
        self.selection.write_settings(&mut hasher);
        hasher.list(&self.headers);
        // A setting that is not used writes nothing, so the digests in older records still match.
        if !self.excluded_query.is_empty() {
            hasher.byte(b'q');
            hasher.list(&self.excluded_query);
        }
        if self.ignores_multipart_order {
            hasher.byte(b'm');
        }
        #[cfg(feature = "grpc")]
        if let Some(descriptors) = &self.descriptors {
            descriptors.write_settings(&mut hasher);
        }
        let [a, b, c, d, ..] = hasher.finish();
        Self { settings: u32::from_be_bytes([a, b, c, d]), ..self }
    }

    pub(crate) fn raw(&self, content: Content<'_>) -> RawDigest {
        RawDigest::new(&content, &self.headers)
    }

    /// A digest of what must match besides the fingerprint, between requests under equal settings.
    /// It is 1 for most requests.
    pub(crate) fn interpretation(&self, content: Content<'_>) -> NonZeroU64 {
        let mut interpretation = Interpretation::default();
        if self.headers.contains(&HOST) {
            interpretation.add_authority(&content);
        }
        interpretation.add_query(content.query, &self.excluded_query);
        interpretation.add_body(&content, &self.shadowed);
        interpretation.finish()
    }

    /// The outline of what counts in a JSON body, and `None` for any other.
    pub(crate) fn outline(&self, content: Content<'_>) -> Option<Outline> {
        let (body, content_type) = (&content.body[..], content.body_type());
        let is_json = content.body_digest.is_none()
            && Media::of(content_type) == Media::Json
            && media::reads_as_utf8(content_type, body);
        is_json.then(|| json::outline(body, self.selection.root(), self.max_depth))?
    }

    /// A short digest of all that decides a fingerprint besides the request.
    pub(crate) fn settings(&self) -> u32 {
        self.settings
    }

    pub(crate) fn get_headers(&self) -> &[HeaderName] {
        &self.headers
    }

    pub(crate) fn get_selection(&self) -> &Selection {
        &self.selection
    }

    pub(crate) fn get_max_body_size(&self) -> usize {
        self.max_body_size
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn get_descriptors(&self) -> Option<&Descriptors> {
        self.descriptors.as_ref()
    }

    /// Reads the key at `pointer`, at any depth of nesting. The caller checks its text.
    pub(crate) fn json_key(
        &self,
        body: &[u8],
        pointer: &Pointer,
    ) -> Result<Option<String>, KeyLookupError> {
        Ok(json::key(body, pointer)?)
    }

    /// Reads the key in a field, which dots lead to through nested messages. The caller checks its
    /// text.
    #[cfg(feature = "grpc")]
    pub(crate) fn protobuf_key(
        &self,
        content: Content<'_>,
        field: &str,
    ) -> Result<Option<String>, KeyLookupError> {
        let Some(reader) = self.reader(&content) else { return Ok(None) };
        super::protobuf::key(reader.input, self.messages(&content), field)
    }
}
