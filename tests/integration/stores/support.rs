//! What the tests of the durable stores share.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use std::{
    num::NonZeroUsize,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use tower_idempotency::{
    Store,
    store::{Query, RecordId, Version, Write, Written},
};

pub(super) fn id(key: impl ToString) -> RecordId {
    RecordId::new("", "acme", &key.to_string()).unwrap()
}

/// The longest id there is, in characters that do not compress.
pub(super) fn longest_id() -> RecordId {
    let mut random = fastrand::Rng::with_seed(1);
    let [namespace, scope, key] = [64, 255, 255]
        .map(|chars| (0..chars).map(|_| random.char('\u{10000}'..)).collect::<String>());
    RecordId::new(&namespace, &scope, &key).unwrap()
}

pub(super) fn version() -> Version {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    Version::from_bits(NEXT.fetch_add(1, Ordering::Relaxed))
}

pub(super) fn claim() -> Write {
    Write::unsettled("claim".into(), version())
}

pub(super) fn done(time_to_live: Option<Duration>) -> Write {
    Write::settled("done".into(), version(), time_to_live)
}

pub(super) const AT_ONCE: Option<Duration> = Some(Duration::from_millis(1));

pub(super) async fn insert(store: &impl Store, id: &RecordId, write: Write) -> Version {
    assert!(matches!(store.insert(id, &write).await.unwrap(), Written::Applied));
    write.version()
}

pub(super) async fn replace(store: &impl Store, id: &RecordId, expected: Version, write: Write) {
    assert!(matches!(store.replace(id, expected, &write).await.unwrap(), Written::Applied));
}

/// What the store sees of one request.
pub(super) async fn claim_and_settle(store: &impl Store, id: &RecordId) {
    replace(store, id, insert(store, id, claim()).await, done(None)).await;
}

/// The keys in the scope of [`id`], sorted. The pages are of one, so that any entry can end one.
pub(super) async fn keys(store: &impl Store) -> Vec<String> {
    let mut query = Query::new("", Some("acme"), NonZeroUsize::MIN).unwrap();
    let mut keys = Vec::new();
    loop {
        let page = store.list(&query).await.unwrap();
        keys.extend(page.entries().iter().map(|(id, _)| id.key().to_owned()));
        let Some(next) = page.next() else { break };
        query = query.with_cursor(Some(next.to_vec()));
    }
    keys.sort();
    keys
}

/// Checks the record that each store's layout test plants under the key `planted`.
pub(super) async fn assert_planted(store: &impl Store) {
    let entry = store.read(&id("planted")).await.unwrap().unwrap();
    let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    assert_eq!(entry.bytes(), &b"\0\xffrecord"[..]);
    assert_eq!(entry.version(), Version::from_bits(0xffff_ffff_ffff_fffe));
    assert_eq!(entry.written_at(), at(1_700_000_000_123));
    assert_eq!(entry.expires_at(), Some(at(7_000_000_000_000)));
    assert!(!entry.is_unsettled());
    assert_eq!(keys(store).await, ["planted"]);
}

pub(super) async fn assert_unreadable(store: &impl Store, id: &RecordId) {
    assert!(store.read(id).await.is_err());
    assert!(store.insert(id, &claim()).await.is_err());
    assert!(store.replace(id, version(), &claim()).await.is_err());
    assert!(store.remove(id, version()).await.is_err());
}

pub(super) async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let outcome = tokio::time::timeout(Duration::from_secs(90), poll).await;
    assert!(outcome.is_ok(), "it never happened that {what}");
}
