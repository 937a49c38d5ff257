//! Where a request's key comes from.

use std::{borrow::Cow, fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, header::CONTENT_ENCODING, request::Parts};

use crate::{
    engine::Protocol,
    fingerprint::{Fingerprinter, InvalidPointer, KeyLookupError, Pointer},
    headers::IDEMPOTENCY_KEY,
    key::{InvalidName, Part, Problem, key_from_header, key_to_header},
    rejection::{Code, Rejection},
    setting::header_name,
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
pub struct KeySource(Vec<Place>);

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
        Self(vec![Place::Header(header_name(name.as_ref()))])
    }

    /// A string in a JSON body, under any content type but gRPC's. Every such body is then buffered,
    /// and a compressed one is refused unless it is decompressed outside the layer.
    ///
    /// # Errors
    ///
    /// If `pointer` is not a JSON pointer.
    pub fn json_pointer(pointer: &str) -> Result<Self, InvalidPointer> {
        Ok(Self(vec![Place::Json(Pointer::parse(pointer)?)]))
    }

    /// A string field of a gRPC request message, such as `request_id` or `header.request_id`. An
    /// empty one is no key.
    ///
    /// The layer needs [`descriptors`](crate::IdempotencyLayer::descriptors), and panics when it is
    /// applied unless some method's request has this field.
    #[cfg(feature = "grpc")]
    pub fn protobuf_field(field: impl Into<String>) -> Self {
        Self(vec![Place::Protobuf(field.into())])
    }

    /// A closure over the request's head.
    pub fn from_fn(key: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(vec![Place::Head(Arc::new(key))])
    }

    /// A closure over the request's head and body. Every body is then buffered, and a compressed one
    /// in which it finds no key is refused.
    pub fn from_body_fn(
        key: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(vec![Place::Body(Arc::new(key))])
    }

    /// Looks in `other` too. A request with different keys in two places is refused.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub(super) fn find_in_head(&self, head: &Parts) -> Result<Option<Key>, InvalidName> {
        let mut found = None;
        for place in &self.0 {
            match place {
                Place::Header(name) => {
                    for value in head.headers.get_all(name) {
                        Key(value.clone()).agree_with(&mut found)?;
                    }
                }
                Place::Head(get) => Key::agree_on_text(get(head), &mut found)?,
                _ => {}
            }
        }
        Ok(found)
    }

    /// Whether no body can hold a key.
    pub(super) fn is_in_head(&self) -> bool {
        self.0.iter().all(|place| matches!(place, Place::Header(_) | Place::Head(_)))
    }

    /// Whether this request's body may hold a key.
    #[cfg_attr(not(feature = "grpc"), expect(unused_variables))]
    pub(super) fn reads_body(
        &self,
        head: &Parts,
        protocol: Protocol,
        schema: &Fingerprinter,
    ) -> bool {
        self.0.iter().any(|place| match place {
            Place::Header(_) | Place::Head(_) => false,
            Place::Json(_) => protocol == Protocol::Http,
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
        for place in &self.0 {
            let key = match place {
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
            Key::agree_on_text(key, found)?;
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
        for place in &self.0 {
            if let Place::Protobuf(field) = place {
                assert!(
                    schema.get_descriptors().is_some_and(|d| d.has_key_field(field)),
                    "the key field {field:?} is not a string in any request of the layer's descriptors"
                );
            }
        }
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
        Self(vec![Place::Header(IDEMPOTENCY_KEY)])
    }
}

/// Says where to put a key, for a client that sent none.
impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, place) in self.0.iter().enumerate() {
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

/// A request's key in the form of a header value, which is how the response echoes it.
pub(super) struct Key(pub(super) HeaderValue);

impl Key {
    pub(super) fn text(&self) -> Result<Cow<'_, str>, InvalidName> {
        key_from_header(self.0.as_bytes())
    }

    fn agree_with(self, found: &mut Option<Self>) -> Result<(), InvalidName> {
        match found {
            Some(first) if first.text()? != self.text()? => {
                return Err(Part::Key.invalid(Problem::Ambiguous));
            }
            Some(_) => {}
            None => *found = Some(self),
        }
        Ok(())
    }

    fn agree_on_text(text: Option<String>, found: &mut Option<Self>) -> Result<(), InvalidName> {
        let Some(text) = text else { return Ok(()) };
        Part::Key.check(&text)?;
        let value = HeaderValue::from_bytes(key_to_header(&text).as_bytes());
        Self(value.map_err(|_| Part::Key.invalid(Problem::ControlCharacter))?).agree_with(found)
    }
}
