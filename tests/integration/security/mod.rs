//! Who can read what, and what is left after an erasure.

mod audit;
mod callers;
mod conflicts;
mod credentials;
#[cfg(feature = "sealing")]
mod dumps;
#[cfg(feature = "sealing")]
mod fingerprints;
mod key_status;
mod redaction;
mod response_headers;
#[cfg(feature = "sealing")]
mod sealing;

use axum::extract::Request;
use bytes::Bytes;
use serde_json::{Value, json};
#[cfg(feature = "sealing")]
use tower_idempotency::KeyRing;
use tower_idempotency::{
    Attempt, IdempotencyLayer, MemoryStore, Record, Scope, Store, store::RecordId,
};

use crate::support::*;

/// A ring whose keys are each one byte, 32 times.
#[cfg(feature = "sealing")]
pub(crate) fn ring(keys: &[u8]) -> KeyRing {
    KeyRing::new(keys.iter().map(|&byte| [byte; 32])).unwrap()
}

fn id(key: &str) -> RecordId {
    RecordId::new("", "acme", key).unwrap()
}

async fn stored(store: &impl Store, key: &str) -> Bytes {
    store.read(&id(key)).await.unwrap().unwrap().bytes().clone()
}

async fn record<S: Store>(layer: &IdempotencyLayer<S>, key: &str) -> Record {
    layer.engine().operator().record("acme", key).await.unwrap().unwrap()
}

fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    memchr::memmem::find(bytes, part.as_ref()).is_some()
}

fn details(answer: &Answer) -> Value {
    answer.json()["error"]["details"].take()
}

fn attempt_of(request: &Request) -> Attempt {
    request.extensions().get::<Attempt>().unwrap().clone()
}

fn bound<S: Store>(layer: IdempotencyLayer<S>) -> IdempotencyLayer<S> {
    layer.bind_caller(Scope::header("x-user"))
}

fn by(user: &str, key: &str) -> Request {
    keyed(key).with("x-user", user)
}
