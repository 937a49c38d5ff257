//! Keys for downstream calls. They are a stored format: providers keep them.

use sha2::{Digest, Sha256};

use crate::{fingerprint::Fingerprint, store::RecordId};

/// A UUID, because providers differ in the length and the characters they allow, and all take one.
pub(crate) fn derived_key(id: &RecordId, fingerprint: Fingerprint, label: &str) -> String {
    // An id holds no NUL and a fingerprint has one length, so the parts cannot run together.
    let digest = Sha256::new()
        .chain_update("tower-idempotency derived key 1\0")
        .chain_update(id.as_str())
        .chain_update("\0")
        .chain_update(fingerprint.as_bytes())
        .chain_update(label)
        .finalize();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|i| digest[i])).into_uuid().to_string()
}
