//! Digests that stand for a body: one that the application gives, and the `Content-Digest` of RFC 9530.

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderMap, HeaderName};
use sha2::{Digest, Sha256, Sha512};

use crate::rejection::{Code, Rejection};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("content-digest");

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
pub struct BodyDigest(pub(crate) [u8; 32]);

impl BodyDigest {
    /// Any 32 bytes that differ whenever the bodies do.
    pub const fn from_bytes(digest: [u8; 32]) -> Self {
        Self(digest)
    }
}

/// The digest that a request claims for its body, and the hash of as much as has come.
pub(crate) enum Check {
    Sha256([u8; 32], Sha256),
    Sha512([u8; 64], Box<Sha512>),
}

impl Check {
    /// `None` if the header has neither algorithm. The RFC's others are too weak to stand for a body.
    pub(crate) fn of(headers: &HeaderMap) -> Result<Option<Self>, Rejection> {
        Ok(match claimed(headers, "sha-256")? {
            Some(digest) => Some(Self::Sha256(digest, Sha256::new())),
            None => claimed(headers, "sha-512")?.map(|digest| Self::Sha512(digest, Box::default())),
        })
    }

    /// What stands for the body in the fingerprint.
    pub(crate) fn stand_in(&self) -> [u8; 32] {
        match self {
            Self::Sha256(digest, _) => *digest,
            Self::Sha512(digest, _) => std::array::from_fn(|index| digest[index]),
        }
    }

    pub(crate) fn update(&mut self, chunk: &[u8]) {
        match self {
            Self::Sha256(_, hasher) => hasher.update(chunk),
            Self::Sha512(_, hasher) => hasher.update(chunk),
        }
    }

    pub(crate) fn matches(self) -> bool {
        match self {
            Self::Sha256(digest, hasher) => hasher.finalize()[..] == digest,
            Self::Sha512(digest, hasher) => hasher.finalize()[..] == digest,
        }
    }
}

/// The last member of that name, as in any structured dictionary. A strict parser would refuse the
/// capitals and the bare base64 that clients carry over from the older `Digest` header.
fn claimed<const N: usize>(headers: &HeaderMap, name: &str) -> Result<Option<[u8; N]>, Rejection> {
    let lines = headers.get_all(CONTENT_DIGEST).iter().map(|line| line.as_bytes());
    let value = lines.flat_map(|line| line.split(|&byte| byte == b',')).rev().find_map(|member| {
        let member = member.split(|&byte| byte == b';').next()?;
        let mut halves = member.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        halves.next()?.eq_ignore_ascii_case(name.as_bytes()).then(|| halves.next().unwrap_or(b""))
    });
    let Some(value) = value else { return Ok(None) };
    let digest = str::from_utf8(value).ok().and_then(|text| {
        let base64 = text.trim_matches(':').trim_end_matches('=');
        BASE64_STANDARD_NO_PAD.decode(base64).ok()?.try_into().ok()
    });
    digest.map(Some).ok_or_else(|| {
        let cause =
            format_args!("its Content-Digest is not {name}=:BASE64:, with a digest of {N} bytes");
        Rejection::bad_input(Code::BodyUnreadable, cause)
    })
}
