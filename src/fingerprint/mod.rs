//! Telling a retry from another request under the same key.
//!
//! A [`Fingerprint`] is the SHA-256 of a request's endpoint and of its body in a canonical form, so
//! a request that is spelled another way keeps its fingerprint and one with another value does not.
//!
//! | Content | Makes no difference | Always differs |
//! |---|---|---|
//! | JSON | member order, whitespace, a BOM, escapes, `1` / `1.0` / `1e0` | unequal decimals, array order, `1` / `"1"`, `null` / absent |
//! | Form and query | order of different names, `+` / `%20`, spelling of escapes | order of one name's values, `a` / `a=` |
//! | Multipart | the boundary | the parts' headers, bytes and order |
//! | gRPC | gzip; with descriptors, field order, map-entry order and packing | any value, unknown fields included |
//! | Anything else, or malformed | nothing | any byte |
//!
//! ```
//! use bytes::Bytes;
//! use tower_idempotency::fingerprint::{Content, Fingerprinter};
//!
//! let fingerprinter = Fingerprinter::new();
//! let of = |body: &'static str| {
//!     fingerprinter.fingerprint(Content::new("POST", "/charges", &Bytes::from(body)).json())
//! };
//!
//! let first = of(r#"{"amount":100,"currency":"eur"}"#)?;
//! assert_eq!(first, of(r#"{ "currency": "eur", "amount": 1e2 }"#)?);
//! assert_ne!(first, of(r#"{"amount":101,"currency":"eur"}"#)?);
//! # Ok::<(), tower_idempotency::fingerprint::ContentError>(())
//! ```

mod content;
mod digest;
mod fingerprinter;
mod form;
mod grpc;
mod hasher;
mod interpretation;
mod json;
mod media;
#[cfg(feature = "grpc")]
mod protobuf;
mod selection;
#[cfg(test)]
mod tests;

#[cfg(feature = "grpc")]
pub use self::protobuf::{Descriptors, InvalidDescriptors};
pub(crate) use self::{
    content::KeyLookupError,
    digest::RawDigest,
    grpc::inflate_grpc,
    json::Outline,
    media::{content_type, is_any_grpc, is_connect_stream, is_event_stream, is_grpc, is_grpc_web},
    selection::Pointer,
};
pub use self::{
    content::{Content, ContentError},
    digest::{Fingerprint, InvalidFingerprint},
    fingerprinter::Fingerprinter,
    selection::{InvalidPointer, Selection},
};
