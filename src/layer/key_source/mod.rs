//! Where a request's key comes from.

mod key;

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, header::CONTENT_ENCODING, request::Parts};

pub(super) use self::key::Key;
use self::key::Normalizer;
use crate::{
    engine::Protocol,
    fingerprint::{Fingerprinter, InvalidPointer, KeyLookupError, Pointer, is_connect_stream},
    headers::IDEMPOTENCY_KEY,
    key::InvalidName,
    rejection::{Code, Rejection},
    validate::header_name,
};

type HeadFn = dyn Fn(&Parts) -> Option<String> + Send + Sync;
type BodyFn = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;

/// Where to look for a request's key. The default is the `Idempotency-Key` header.
///
/// A key is 1 to 255 characters, case-sensitive, with no control characters.
///
/// ```
/// use tower_idempotency::KeySource;
///
/// let webhooks = KeySource::header("webhook-id").or(KeySource::header("x-github-delivery"));
/// let orders = KeySource::default().or(KeySource::json_pointer("/options/idempotency_key")?);
/// # Ok::<(), tower_idempotency::fingerprint::InvalidPointer>(())
/// ```
#[derive(Clone)]
pub struct KeySource(Vec<Source>);

#[derive(Clone)]
struct Source {
    place: Place,
    normalizer: Option<Arc<Normalizer>>,
}

#[derive(Clone)]
enum Place {
    Header(HeaderName),
    Head(Arc<HeadFn>),
    Json(Pointer),
    #[cfg(feature = "grpc")]
    Protobuf(String),
    Body(Arc<BodyFn>),
}

impl KeySource {
    /// A header, or gRPC metadata. `abc` and the structured-field form `"abc"` are one key.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn header(name: impl AsRef<str>) -> Self {
        Self::at(Place::Header(header_name(name.as_ref())))
    }

    /// A string or an integer in a JSON body, under any content type but gRPC's. `17` and `"17"` are
    /// one key, and `null` is none.
    ///
    /// Every such body is then buffered, and a compressed one is refused unless it is decompressed
    /// outside the layer.
    ///
    /// # Errors
    ///
    /// If `pointer` is not a JSON pointer.
    pub fn json_pointer(pointer: &str) -> Result<Self, InvalidPointer> {
        Ok(Self::at(Place::Json(Pointer::parse(pointer)?)))
    }

    /// A string field of a gRPC request message, such as `request_id` or `header.request_id`. An
    /// empty one is no key.
    ///
    /// The layer needs [`descriptors`](crate::IdempotencyLayer::descriptors), and panics when it is
    /// applied unless some method's request has this field.
    #[cfg(feature = "grpc")]
    pub fn protobuf_field(field: impl Into<String>) -> Self {
        Self::at(Place::Protobuf(field.into()))
    }

    /// A closure over the request's head.
    pub fn from_fn(key: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self::at(Place::Head(Arc::new(key)))
    }

    /// A closure over the request's head and body. Every body is then buffered, and a compressed one
    /// in which it finds no key is refused.
    pub fn from_body_fn(
        key: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self::at(Place::Body(Arc::new(key)))
    }

    /// Looks in `other` too. A request with different keys in two places is refused.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// Rewrites each key that this source finds, so that several spellings name one operation.
    ///
    /// The response echoes the key as it was sent. A record that was stored under that spelling
    /// before this was set is still used.
    ///
    /// ```
    /// use tower_idempotency::KeySource;
    ///
    /// // Some platforms print a UUID in capitals, and others in lower case.
    /// let uuids = KeySource::default().normalize(str::to_ascii_lowercase);
    /// ```
    #[must_use]
    pub fn normalize(mut self, normalize: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let normalize = Arc::new(normalize);
        for source in &mut self.0 {
            let then = normalize.clone();
            source.normalizer = Some(match source.normalizer.take() {
                Some(first) => Arc::new(move |key: &str| then(&first(key))),
                None => then,
            });
        }
        self
    }

    fn at(place: Place) -> Self {
        Self(vec![Source { place, normalizer: None }])
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        self.0.iter().map(|source| &source.place)
    }

    /// The name of each place that is a header, and `None` for each other place.
    pub(super) fn headers(&self) -> impl Iterator<Item = Option<&HeaderName>> {
        self.places().map(|place| if let Place::Header(name) = place { Some(name) } else { None })
    }

    pub(super) fn find_in_head(&self, head: &Parts) -> Result<Option<Key>, InvalidName> {
        let mut found = None;
        for source in &self.0 {
            match &source.place {
                Place::Header(name) => {
                    for value in head.headers.get_all(name) {
                        source.add(Key::from_header(value.clone()), &mut found)?;
                    }
                }
                Place::Head(get) => source.add_text(get(head), &mut found)?,
                _ => {}
            }
        }
        Ok(found)
    }

    /// The keys under which a request that was sent with `key` may have its record, in the order in
    /// which the layer prefers them.
    pub(super) fn spellings(&self, key: &str) -> Vec<String> {
        let normalizers = self.0.iter().filter_map(|source| source.normalizer.as_ref());
        let mut spellings = vec![key.to_owned()];
        spellings.extend(normalizers.map(|normalize| normalize(key)));
        spellings.dedup();
        spellings
    }

    /// Whether no body can hold a key.
    pub(super) fn is_in_head(&self) -> bool {
        self.places().all(|place| matches!(place, Place::Header(_) | Place::Head(_)))
    }

    /// Whether this request's body may hold a key.
    #[cfg_attr(not(feature = "grpc"), expect(unused_variables))]
    pub(super) fn reads_body(
        &self,
        head: &Parts,
        protocol: Protocol,
        schema: &Fingerprinter,
    ) -> bool {
        self.places().any(|place| match place {
            Place::Header(_) | Place::Head(_) => false,
            // A Connect stream is framed, and may never end.
            Place::Json(_) => protocol == Protocol::Http && !is_connect_stream(&head.headers),
            #[cfg(feature = "grpc")]
            Place::Protobuf(field) => {
                protocol == Protocol::Grpc
                    && schema
                        .get_descriptors()
                        .is_some_and(|d| d.method_has_key_field(head.uri.path(), field))
            }
            Place::Body(_) => true,
        })
    }

    /// Adds the body's key, if any, to what was `found` in the head.
    pub(super) fn find_in_body(
        &self,
        (head, body): (&Parts, &Bytes),
        protocol: Protocol,
        reader: &Fingerprinter,
        found: &mut Option<Key>,
    ) -> Result<(), Rejection> {
        for source in &self.0 {
            let key = match &source.place {
                Place::Json(pointer) if protocol == Protocol::Http => {
                    reader.json_key(body, pointer)
                }
                #[cfg(feature = "grpc")]
                Place::Protobuf(field) if protocol == Protocol::Grpc => {
                    match reader.protobuf_key(super::content_of(head, body), field) {
                        // With a key from elsewhere, a message in another compression is hashed as
                        // it came. A broken one is refused when it is fingerprinted.
                        Err(KeyLookupError::Content(_)) if found.is_some() => continue,
                        key => key,
                    }
                }
                Place::Body(get) => Ok(get(head, body)),
                _ => continue,
            };
            let key = key.map_err(|error| match error {
                KeyLookupError::Key(error) => Rejection::from(error),
                KeyLookupError::Content(error) => Rejection::from(error),
            })?;
            source.add_text(key, found)?;
        }
        // A key in there may have gone unseen, and would leave its request unprotected.
        if found.is_none() && is_compressed(head) {
            let cause = "the body may hold the idempotency key and is compressed, which this server \
                         does not undo before it looks for one";
            return Err(Rejection::bad_input(Code::BodyUnreadable, cause));
        }
        Ok(())
    }

    /// A field that no request has would leave every call unprotected, without a sign.
    #[cfg(feature = "grpc")]
    pub(super) fn assert_fields_exist(&self, schema: &Fingerprinter) {
        for place in self.places() {
            if let Place::Protobuf(field) = place {
                assert!(
                    schema.get_descriptors().is_some_and(|d| d.has_key_field(field)),
                    "the key field {field:?} is not a string in any request of the layer's descriptors"
                );
            }
        }
    }
}

impl Source {
    fn add(&self, key: Key, found: &mut Option<Key>) -> Result<(), InvalidName> {
        match &self.normalizer {
            Some(normalizer) => key.normalized(&**normalizer)?.agree_with(found),
            None => key.agree_with(found),
        }
    }

    fn add_text(&self, text: Option<String>, found: &mut Option<Key>) -> Result<(), InvalidName> {
        text.map_or(Ok(()), |text| self.add(Key::from_text(&text)?, found))
    }
}

fn is_compressed(head: &Parts) -> bool {
    let mut encodings = head.headers.get_all(CONTENT_ENCODING).iter().map(HeaderValue::as_bytes);
    // Some clients put their charset here, which compresses nothing.
    let plain = |name: &[u8]| {
        ["", "identity", "utf-8"].iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    };
    !encodings.all(|name| plain(name.trim_ascii()))
}

impl Default for KeySource {
    fn default() -> Self {
        Self::at(Place::Header(IDEMPOTENCY_KEY))
    }
}

/// Says where to put a key, for a client that sent none.
impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, place) in self.places().enumerate() {
            f.write_str(if index == 0 { "" } else { " or " })?;
            match place {
                Place::Header(name) => write!(f, "the {name} header"),
                Place::Json(pointer) => write!(f, "the JSON member {pointer}"),
                #[cfg(feature = "grpc")]
                Place::Protobuf(field) => write!(f, "the message field {field}"),
                Place::Head(_) | Place::Body(_) => f.write_str("the place that this API documents"),
            }?;
        }
        Ok(())
    }
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeySource({self})")
    }
}
