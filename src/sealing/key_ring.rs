//! The keys, and the sealed form of a record. `docs/formats.md` specifies that form.

use std::{fmt, str::FromStr, sync::Arc};

use bytes::Bytes;
use chacha20poly1305::{AeadInOut, KeyInit, XChaCha20Poly1305};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{fingerprint::Fingerprint, store::RecordId, wire::Malformed};

const KEY_LEN: usize = 32;
const KEY_ID_LEN: usize = 8;
/// Long enough to be drawn at random for any number of writes under one key.
const NONCE_LEN: usize = 24;
const TAG_LEN: usize = 16;

/// Secret keys of 32 bytes each, for [sealing](crate::Engine::seal) or for
/// [keyed fingerprints](crate::Engine::keyed_fingerprints). The first key seals, and all of them open.
///
/// As text, a ring is its keys in hex, with commas between them. `openssl rand -hex 32` makes a key.
///
/// ```no_run
/// use tower_idempotency::{IdempotencyLayer, KeyRing, MemoryStore, Scope};
///
/// let keys: KeyRing = std::env::var("IDEMPOTENCY_KEYS")?.parse()?;
/// # #[derive(Clone)] struct User(u64);
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0)).seal(keys);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// To rotate, first give every replica the new key in last place, and then move it to the front.
#[derive(Clone)]
pub struct KeyRing(Arc<[Key]>);

/// What is derived from one key. The key itself is not kept.
struct Key {
    id: [u8; KEY_ID_LEN],
    cipher: XChaCha20Poly1305,
    fingerprints: Hmac<Sha256>,
}

impl KeyRing {
    /// A ring of `keys`, the first of which seals.
    ///
    /// # Errors
    ///
    /// If there is no key, or if one is not 32 bytes long.
    pub fn new(keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self, InvalidKeyRing> {
        let keys = (1..).zip(keys).map(|(place, key)| match key.as_ref().len() {
            KEY_LEN => Ok(Key::derive(key.as_ref())),
            length => Err(InvalidKeyRing(Flaw::Length { place, length })),
        });
        let keys: Arc<[Key]> = keys.collect::<Result<_, _>>()?;
        if keys.is_empty() { Err(InvalidKeyRing(Flaw::Empty)) } else { Ok(Self(keys)) }
    }

    /// Gives the byte `format`, and then the sealed record.
    pub(super) fn seal(&self, format: u8, id: &RecordId, record: &[u8]) -> Bytes {
        let (key, mut nonce) = (&self.0[0], [0; NONCE_LEN]);
        getrandom::fill(&mut nonce).expect("the operating system gives no random numbers");
        let mut sealed = [&[format], &key.id[..], &nonce, record, &[0; TAG_LEN]].concat();
        let (text, room_for_tag) = sealed[1 + KEY_ID_LEN + NONCE_LEN..].split_at_mut(record.len());
        let tag =
            key.cipher.encrypt_inout_detached(&nonce.into(), id.as_str().as_bytes(), text.into());
        room_for_tag
            .copy_from_slice(&tag.expect("a record is far shorter than the cipher's 256 GiB"));
        sealed.into()
    }

    /// `None` if the record was not sealed under a key of this ring.
    pub(super) fn open(&self, id: &RecordId, sealed: &[u8]) -> Option<Result<Bytes, Malformed>> {
        let (key, rest) =
            self.0.iter().find_map(|key| Some((key, sealed.strip_prefix(&key.id)?)))?;
        let open = || {
            let (&nonce, rest) = rest.split_first_chunk::<NONCE_LEN>()?;
            let (text, &tag) = rest.split_last_chunk::<TAG_LEN>()?;
            let (mut text, id) = (text.to_vec(), id.as_str().as_bytes());
            let buffer = text.as_mut_slice().into();
            key.cipher.decrypt_inout_detached(&nonce.into(), id, buffer, &tag.into()).ok()?;
            Some(text.into())
        };
        Some(open().ok_or(Malformed("its sealed bytes were changed, or belong to another record")))
    }

    pub(super) fn has_sealed_with_first_key(&self, sealed: &[u8]) -> bool {
        sealed.starts_with(&self.0[0].id)
    }

    /// The id goes in, so that what a client learns under its own keys says nothing about others'.
    pub(super) fn keyed(&self, id: &RecordId, fingerprint: Fingerprint) -> Fingerprint {
        let mac = self.0[0].fingerprints.clone();
        let mac = mac.chain_update(fingerprint.as_bytes()).chain_update(id.as_str());
        Fingerprint::from_bytes(mac.finalize().into_bytes().into())
    }
}

impl Key {
    /// Each use has a key of its own, so one ring can serve for both sealing and fingerprints.
    fn derive(key: &[u8]) -> Self {
        let hmac = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("any length will do");
        let derive = |purpose: &str| hmac(key).chain_update(purpose).finalize().into_bytes();
        let id = derive("tower-idempotency key id 1");
        Self {
            id: std::array::from_fn(|i| id[i]),
            cipher: XChaCha20Poly1305::new(&derive("tower-idempotency sealing 1")),
            fingerprints: hmac(&derive("tower-idempotency keyed fingerprint 1")),
        }
    }
}

/// Takes hex in either case, with spaces or line breaks around the keys. An empty place is refused,
/// because an unset variable would otherwise change which key comes first.
impl FromStr for KeyRing {
    type Err = InvalidKeyRing;

    fn from_str(text: &str) -> Result<Self, InvalidKeyRing> {
        let keys = (1..).zip(text.split(',')).map(|(place, key)| {
            hex::decode(key.trim()).map_err(|_| InvalidKeyRing(Flaw::NotHex(place)))
        });
        Self::new(keys.collect::<Result<Vec<_>, _>>()?)
    }
}

impl fmt::Debug for KeyRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyRing").field("keys", &self.0.len()).finish_non_exhaustive()
    }
}

/// Why keys do not make a [`KeyRing`]. The message says which key is at fault, and shows none of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct InvalidKeyRing(Flaw);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Flaw {
    #[error("a key ring needs at least one key")]
    Empty,
    #[error("key {place} is {length} bytes long, and must be {KEY_LEN} bytes (64 hex digits)")]
    Length { place: usize, length: usize },
    #[error("key {0} is not hex, and must be {KEY_LEN} bytes (64 hex digits)")]
    NotHex(usize),
}
