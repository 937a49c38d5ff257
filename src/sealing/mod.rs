//! Encrypts stored records, and hides fingerprints from whoever lacks the keys.

#[cfg(feature = "sealing")]
mod key_ring;

use bytes::Bytes;

#[cfg(feature = "sealing")]
pub use self::key_ring::{InvalidKeyRing, KeyRing};
#[cfg(not(feature = "sealing"))]
use self::without_the_feature::KeyRing;
use crate::{fingerprint::Fingerprint, store::RecordId, wire::Malformed};

/// The first byte of a sealed record, where any other has its format version.
const SEALED: u8 = 2;

/// An engine's keys. By default it has none, and nothing is sealed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Keys {
    pub(crate) sealing: Option<KeyRing>,
    pub(crate) fingerprints: Option<KeyRing>,
}

impl Keys {
    /// A record holds its fingerprint, so either kind of key seals it.
    fn rings(&self) -> impl Iterator<Item = &KeyRing> {
        self.sealing.iter().chain(&self.fingerprints)
    }

    pub(crate) fn seal(&self, id: &RecordId, record: Bytes) -> Bytes {
        self.rings().next().map(|ring| ring.seal(SEALED, id, &record)).unwrap_or(record)
    }

    /// The record inside `stored`, which need not be sealed.
    pub(crate) fn open(&self, id: &RecordId, stored: &Bytes) -> Result<Bytes, Malformed> {
        let [SEALED, sealed @ ..] = &stored[..] else { return Ok(stored.clone()) };
        let opened = self.rings().find_map(|ring| ring.open(id, sealed));
        opened.unwrap_or(Err(Malformed(
            "it has format version 2, and is sealed under a key that this replica does not have",
        )))
    }

    /// Whether writing `stored` again would seal it under another key, or for the first time.
    #[cfg(feature = "sealing")]
    pub(crate) fn would_reseal(&self, stored: &[u8]) -> bool {
        let Some(ring) = self.rings().next() else { return false };
        !matches!(stored, [SEALED, sealed @ ..] if ring.has_sealed_with_first_key(sealed))
    }

    /// The fingerprint as clients and operators see it.
    pub(crate) fn show(&self, id: &RecordId, fingerprint: Fingerprint) -> Fingerprint {
        self.fingerprints.as_ref().map_or(fingerprint, |ring| ring.keyed(id, fingerprint))
    }

    /// Whether these keys would leave in the clear anything that `other` would not.
    pub(crate) fn protect_less_than(&self, other: &Self) -> bool {
        self.rings().next().is_none() && other.rings().next().is_some()
            || self.fingerprints.is_none() && other.fingerprints.is_some()
    }
}

/// A ring that cannot exist, so that the engine is the same code with the feature and without.
#[cfg(not(feature = "sealing"))]
mod without_the_feature {
    use super::{Bytes, Fingerprint, Malformed, RecordId};

    #[derive(Clone, Debug)]
    pub(crate) enum KeyRing {}

    impl KeyRing {
        pub(super) fn seal(&self, _: u8, _: &RecordId, _: &[u8]) -> Bytes {
            match *self {}
        }

        pub(super) fn open(&self, _: &RecordId, _: &[u8]) -> Option<Result<Bytes, Malformed>> {
            match *self {}
        }

        pub(super) fn keyed(&self, _: &RecordId, _: Fingerprint) -> Fingerprint {
            match *self {}
        }
    }
}
