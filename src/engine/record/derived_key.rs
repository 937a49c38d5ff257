//! Keys for downstream calls. They are a stored format: providers keep them.

use sha2::{Digest, Sha256};

use crate::{fingerprint::Fingerprint, store::RecordId};

pub(crate) fn derived_key(id: &RecordId, fingerprint: Fingerprint, label: &str) -> String {
    // An id holds no NUL and a fingerprint has one length, so the parts cannot run together.
    uuid_of(&[
        b"tower-idempotency derived key 1\0",
        id.as_str().as_bytes(),
        b"\0",
        fingerprint.as_bytes(),
        label.as_bytes(),
    ])
}

pub(crate) fn stable_key(id: &RecordId, label: &str) -> String {
    uuid_of(&[b"tower-idempotency stable key 1\0", id.as_str().as_bytes(), b"\0", label.as_bytes()])
}

/// A UUID, because providers differ in the length and the characters they allow, and all take one.
fn uuid_of(parts: &[&[u8]]) -> String {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|i| digest[i])).into_uuid().to_string()
}
