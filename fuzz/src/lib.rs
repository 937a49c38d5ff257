//! What the fuzz targets share.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use tower_idempotency::fingerprint::{Content, ContentError, Fingerprint, Fingerprinter};

/// The fingerprint of a POST to `/p.S/M`. A value that no header can carry is left out.
pub fn fingerprint(
    fingerprinter: &Fingerprinter,
    headers: &[(&'static str, &[u8])],
    body: &[u8],
) -> Result<Fingerprint, ContentError> {
    let headers: HeaderMap = headers
        .iter()
        .filter_map(|(name, value)| {
            Some((HeaderName::from_static(name), HeaderValue::from_bytes(value).ok()?))
        })
        .collect();
    let body = Bytes::copy_from_slice(body);
    fingerprinter.fingerprint(Content::new("POST", "/p.S/M", &body).headers(&headers))
}
