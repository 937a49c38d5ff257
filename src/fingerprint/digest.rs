//! The two digests of a request that a record keeps: of its meaning, and of its bytes.

use std::{borrow::Cow, fmt, str::FromStr};

use http::HeaderName;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{content::Content, hasher::Hasher, media::Media};

/// The SHA-256 that stands for a request's content. As text, and in serde, it is 64 hex digits.
///
/// ```
/// use tower_idempotency::fingerprint::Fingerprint;
///
/// let fingerprint: Fingerprint = "AB".repeat(32).parse()?;
/// assert_eq!(fingerprint, Fingerprint::from_bytes([0xab; 32]));
/// assert_eq!(fingerprint.to_string(), "ab".repeat(32));
/// # Ok::<(), tower_idempotency::fingerprint::InvalidFingerprint>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// Takes a digest that was computed elsewhere.
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The digest.
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

impl FromStr for Fingerprint {
    type Err = InvalidFingerprint;

    fn from_str(text: &str) -> Result<Self, InvalidFingerprint> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| InvalidFingerprint(()))?;
        Ok(Self(bytes))
    }
}

impl Serialize for Fingerprint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Fingerprint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Text that is not a [`Fingerprint`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a fingerprint must be exactly 64 hex digits")]
pub struct InvalidFingerprint(());

/// A listed header takes this much of its name's digest, then twice as much of its values'.
const NAME_LEN: usize = 8;
const HEADER_LEN: usize = 3 * NAME_LEN;

/// Recognises an identical retry without canonicalizing it, also after the settings have changed.
///
/// It takes in everything that a fingerprint can depend on, so under equal settings two requests
/// that match have one fingerprint.
#[derive(Clone, Debug)]
pub(crate) struct RawDigest {
    /// Never depends on the settings.
    request: [u8; 32],
    /// One entry for each listed header, whether it was sent or not.
    headers: Box<[[u8; HEADER_LEN]]>,
}

impl RawDigest {
    pub(super) fn new(content: &Content<'_>, listed: &[HeaderName]) -> Self {
        let (reading, body) = match &content.body_digest {
            Some(digest) => (2, &digest[..]),
            None => (u8::from(content.always_json), &content.body[..]),
        };
        let mut hasher = Hasher::new();
        hasher.byte(reading);
        hasher.framed(content.method);
        hasher.framed(content.path);
        hasher.framed(content.query);
        let content_type = content.content_type;
        hasher.framed(content_type);
        hasher.framed(content.grpc_encoding(Media::of(content_type)));
        hasher.bytes(body);
        let request = hasher.finish();

        let entry = |name: &HeaderName| {
            let mut entry = [0; HEADER_LEN];
            hasher.bytes(name.as_ref());
            entry[..NAME_LEN].copy_from_slice(&hasher.finish()[..NAME_LEN]);
            // The salt keeps records from showing that two requests carried the same credential.
            hasher.bytes(&request);
            hasher.list(content.values(name));
            entry[NAME_LEN..].copy_from_slice(&hasher.finish()[..HEADER_LEN - NAME_LEN]);
            entry
        };
        Self { request, headers: listed.iter().map(entry).collect() }
    }

    /// Whether the requests are identical, in those headers too that were listed both times.
    pub(crate) fn matches(&self, recorded: &Self) -> bool {
        self.request == recorded.request
            && self.headers.iter().all(|ours| {
                let mut theirs = recorded.headers.iter();
                theirs.all(|theirs| ours[..NAME_LEN] != theirs[..NAME_LEN] || ours == theirs)
            })
    }

    pub(crate) fn as_bytes(&self) -> Cow<'_, [u8]> {
        if self.headers.is_empty() {
            Cow::Borrowed(&self.request)
        } else {
            Cow::Owned([&self.request, self.headers.as_flattened()].concat())
        }
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (request, rest) = bytes.split_first_chunk()?;
        let (headers, []) = rest.as_chunks() else { return None };
        Some(Self { request: *request, headers: headers.into() })
    }
}
