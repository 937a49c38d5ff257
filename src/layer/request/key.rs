//! Where a request's key comes from.

use std::{borrow::Cow, fmt, iter, sync::Arc};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, header::CONTENT_ENCODING, request::Parts};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use crate::{
    engine::Protocol,
    fingerprint::{Fingerprinter, InvalidPointer, KeyLookupError, Pointer, is_connect_stream},
    headers::IDEMPOTENCY_KEY,
    key::{InvalidName, Part, Problem, key_from_header, key_to_header},
    rejection::{Code, Rejection},
    validate::header_name,
};

type Normalizer = dyn Fn(&str) -> String + Send + Sync;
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
    pub(crate) fn headers(&self) -> impl Iterator<Item = Option<&HeaderName>> {
        self.places().map(|place| if let Place::Header(name) = place { Some(name) } else { None })
    }

    pub(crate) fn find_in_head(&self, head: &Parts) -> Result<Option<Key>, InvalidName> {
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
    pub(crate) fn spellings(&self, key: &str) -> Vec<String> {
        let as_they_came = self.0.iter().flat_map(|source| source.readings(key));
        distinct(as_they_came.map(Cow::into_owned).chain(self.new_spellings(key)))
    }

    /// Those of them under which it could make a new record.
    pub(crate) fn new_spellings(&self, key: &str) -> Vec<String> {
        distinct(self.0.iter().flat_map(|source| {
            source.readings(key).map(move |key| match &source.normalizer {
                Some(normalize) => normalize(&key),
                None => key.into_owned(),
            })
        }))
    }

    pub(crate) fn missing(&self) -> Rejection {
        Rejection::bad_input(
            Code::KeyMissing,
            format_args!("an idempotency key is required, in {self}"),
        )
    }

    /// Whether no body can hold a key.
    pub(crate) fn is_in_head(&self) -> bool {
        self.places().all(|place| matches!(place, Place::Header(_) | Place::Head(_)))
    }

    /// Whether this request's body may hold a key.
    #[cfg_attr(not(feature = "grpc"), expect(unused_variables))]
    pub(crate) fn reads_body(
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
    pub(crate) fn find_in_body(
        &self,
        head: &Parts,
        body: &Bytes,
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
    pub(crate) fn assert_fields_exist(&self, schema: &Fingerprinter) {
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
    /// What a client may mean by `key`: that very text, or a header's value as it has sent it.
    fn readings<'a>(&self, key: &'a str) -> impl Iterator<Item = Cow<'a, str>> + use<'a> {
        let is_header = matches!(self.place, Place::Header(_));
        let in_header = key_from_header(key.as_bytes()).ok().filter(|_| is_header);
        iter::once(Cow::Borrowed(key)).chain(in_header)
    }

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

/// The valid ones of `keys`, each once.
fn distinct(keys: impl Iterator<Item = String>) -> Vec<String> {
    let mut distinct = Vec::new();
    for key in keys.filter(|key| Part::Key.check(key).is_ok()) {
        if !distinct.contains(&key) {
            distinct.push(key);
        }
    }
    distinct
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

/// A request's key in the form of a header value, which is how the response echoes it.
#[derive(Clone)]
pub(crate) struct Key(pub(crate) HeaderValue, Option<Box<Normalized>>);

/// A key that its source's normalizer has changed.
#[derive(Clone)]
struct Normalized {
    before: String,
    after: String,
}

impl Key {
    fn from_header(value: HeaderValue) -> Self {
        Self(value, None)
    }

    fn from_text(text: &str) -> Result<Self, InvalidName> {
        Part::Key.check(text)?;
        let value = HeaderValue::from_bytes(key_to_header(text).as_bytes());
        value.map(Self::from_header).map_err(|_| Part::Key.invalid(Problem::ControlCharacter))
    }

    fn normalized(self, normalize: &Normalizer) -> Result<Self, InvalidName> {
        let before = self.text()?.into_owned();
        Part::Key.check(&before)?;
        let after = normalize(&before);
        Ok(Self(self.0, (after != before).then(|| Box::new(Normalized { before, after }))))
    }

    pub(crate) fn text(&self) -> Result<Cow<'_, str>, InvalidName> {
        match &self.1 {
            Some(normalized) => Ok(Cow::Borrowed(&normalized.after)),
            None => key_from_header(self.0.as_bytes()),
        }
    }

    /// The other valid keys under which this request may already have a record, the oldest first.
    ///
    /// Version 0.1.0 took joined header lines, such as `abc, abc`, for one long key. And a key was
    /// recorded as it came until its source was given a normalizer.
    pub(crate) fn earlier_spellings(&self) -> impl Iterator<Item = &str> {
        let joined = self.joined();
        let as_it_came = self.1.as_ref().map(|normalized| &*normalized.before);
        [joined, as_it_came.filter(|&it| Some(it) != joined)].into_iter().flatten().filter(
            |&earlier| {
                self.text().is_ok_and(|key| key != earlier) && Part::Key.check(earlier).is_ok()
            },
        )
    }

    /// Whether there can be [earlier spellings](Self::earlier_spellings).
    pub(crate) fn may_be_respelled(&self) -> bool {
        self.1.is_some() || memchr::memchr(b',', self.0.as_bytes()).is_some()
    }

    /// The header's value, if it may be several lines that a proxy has joined.
    fn joined(&self) -> Option<&str> {
        let sent = self.0.as_bytes().trim_ascii();
        let may_be_joined = sent.contains(&b',') && !sent.starts_with(b"\"");
        may_be_joined.then(|| str::from_utf8(sent).ok()).flatten()
    }

    /// Becomes the key that was `found`, unless there is one already. Then the two must be equal.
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
}

/// The key of a record that belongs to one path. The path does not go into the scope, because
/// budgets and erasure must still cover a whole tenant.
pub(crate) fn key_at(path: &str, key: &str) -> Result<String, InvalidName> {
    /// With these escaped, the first space ends the path, and different paths stay different.
    const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

    Part::Key.check(key)?;
    // A retry that escapes the path differently must find the record, or it would run again.
    let path: Vec<u8> = percent_decode_str(path).collect();
    let joined = format!("{} {key}", percent_encode(&path, ESCAPED_IN_PATH));
    let fits = Part::Key.check(&joined).is_ok();
    Ok(if fits { joined } else { hex::encode(Sha256::digest(joined)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(value: &str) -> Key {
        Key::from_header(value.parse().unwrap())
    }

    #[test]
    fn only_a_key_that_once_named_another_record_has_an_earlier_spelling() {
        let earlier = |key: Key| key.earlier_spellings().collect::<Vec<_>>().join(" | ");
        assert_eq!(earlier(key(" a, a ")), "a, a");
        assert_eq!(earlier(key(r#"a, "a""#)), r#"a, "a""#);
        let too_long_when_joined = vec!["a".repeat(200); 2].join(", ");
        for value in ["a", "a, b", r#""a", "a""#, r#""a";v=1"#, &too_long_when_joined] {
            assert_eq!(earlier(key(value)), "", "{value}");
        }
        assert_eq!(earlier(Key::from_text("a, a").unwrap()), "");

        let lowered = |value| key(value).normalized(&str::to_lowercase).unwrap();
        for (value, expected) in [(r#""A""#, "A"), ("a", ""), ("A, A", "A, A | A"), ("A,B", "A,B")]
        {
            assert_eq!(earlier(lowered(value)), expected, "{value}");
        }
    }
}
