//! Tests by kind of content, and what they share.

mod form;
mod grpc;
mod json;
#[cfg(feature = "grpc")]
mod protobuf;
mod request;
mod selection;
mod vectors;

use std::fmt::Debug;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use sha2::{Digest, Sha256};

use super::*;

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const GRPC: &str = "application/grpc";
const PATH: &str = "/p.S/Unary";

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let value = |text: &str| HeaderValue::from_bytes(text.as_bytes()).unwrap();
    pairs.iter().map(|(name, text)| (HeaderName::from_static(name), value(text))).collect()
}

/// The fingerprint of a POST to [`PATH`].
fn post(
    fingerprinter: &Fingerprinter,
    pairs: &[(&'static str, &str)],
    body: impl AsRef<[u8]>,
) -> Result<Fingerprint, ContentError> {
    let body = Bytes::copy_from_slice(body.as_ref());
    fingerprinter.fingerprint(Content::new("POST", PATH, &body).headers(&headers(pairs)))
}

fn typed(content_type: &str, body: impl AsRef<[u8]>) -> Fingerprint {
    post(&Fingerprinter::new(), &[("content-type", content_type)], body).unwrap()
}

/// What a POST to [`PATH`] hashes to, if its body has this kind and canonical form.
fn specified(kind: u8, canonical: impl AsRef<[u8]>) -> Fingerprint {
    let input = [&b"\x01\x04POST\x0a/p.S/Unary\0\0"[..], &[kind], canonical.as_ref()].concat();
    Fingerprint::from_bytes(Sha256::digest(input).into())
}

fn frame(flag: u8, payload: &[u8]) -> Vec<u8> {
    [&[flag], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

/// Asserts that `digest` is the same within each class, and differs between any two.
#[track_caller]
fn assert_classes<T: Debug, D: PartialEq>(classes: &[&[T]], digest: impl Fn(&T) -> D) {
    let mut seen: Vec<(usize, &T, D)> = Vec::new();
    for (class, inputs) in classes.iter().enumerate() {
        for input in *inputs {
            let ours = digest(input);
            for (other_class, other, theirs) in &seen {
                assert_eq!(ours == *theirs, class == *other_class, "{input:?} against {other:?}");
            }
            seen.push((class, input, ours));
        }
    }
}

/// Runs `test` on half the stack that a tokio worker has.
fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(1 << 20).spawn(test).unwrap().join().unwrap();
}
