//! One call at a time.

use std::time::Duration;

use bytes::Bytes;

use super::probe::{LONG, Probe, settled, unsettled};
use crate::store::{Version, Write};

/// Names that a collation, a pattern or a quoting mistake would confuse.
pub(super) const AWKWARD_NAMES: [&str; 17] = [
    "a", "A", "a ", "ab", "a:b", "é", "e\u{301}", "𝄞", "*", "?", "[a]", "%", "_", "{a}", "\\", "'",
    "\"",
];

pub(super) async fn round_trip(probe: &Probe) {
    let every_byte: Bytes = (0..=u8::MAX).collect();
    let large: Bytes = every_byte.repeat(1024).into();
    let writes = [
        Write::unsettled(Bytes::new(), Version::from_bits(0)),
        Write::unsettled(every_byte.clone(), Version::from_bits(u64::MAX)),
        Write::settled(large, Version::from_bits(1 << 63), None),
        Write::settled(every_byte, Version::from_bits((1 << 53) + 1), Some(Duration::MAX)),
        settled(Some(LONG)),
    ];
    for (key, write) in writes.into_iter().enumerate() {
        let id = probe.id("scope", key);
        probe.holds(&id, None).await;
        let write = probe.put(&id, None, write).await;
        probe.holds(&id, Some(&write)).await;
    }
}

pub(super) async fn distinct_ids(probe: &Probe) {
    // The longest names, varied so that they do not compress, which differ only at the very end.
    let long = |chars| -> String {
        (0..chars).filter_map(|n: u32| char::from_u32(0x2_0000 + n * 7919 % 0xa000)).collect()
    };
    let mut ids = vec![probe.id("", "a"), probe.id("a:b", "c"), probe.id("a", "b:c")];
    ids.extend(['𝄞', '𝄢'].map(|last| probe.id(&long(255), format!("{}{last}", long(254)))));
    ids.extend(AWKWARD_NAMES.iter().flat_map(|name| [probe.id(name, "k"), probe.id("s", name)]));
    let mut writes = Vec::new();
    for id in &ids {
        writes.push(probe.put(id, None, unsettled()).await);
    }
    for (id, write) in ids.iter().zip(&writes) {
        probe.holds(id, Some(write)).await;
    }
}

pub(super) async fn insert(probe: &Probe) {
    for (key, first) in [unsettled(), settled(None), settled(Some(LONG))].into_iter().enumerate() {
        let id = probe.id("scope", key);
        let first = probe.put(&id, None, first).await;
        probe.refused(probe.store.insert(&id, &unsettled()).await, Some(&first));
        probe.holds(&id, Some(&first)).await;
    }
}

pub(super) async fn replace(probe: &Probe) {
    let id = probe.id("scope", "key");
    probe.refused(probe.store.replace(&id, Version::fresh(), &unsettled()).await, None);
    probe.holds(&id, None).await;

    let mut current = probe.put(&id, None, unsettled()).await;
    for next in [unsettled(), settled(Some(LONG)), unsettled(), settled(None)] {
        let stale = current.version();
        current = probe.put(&id, Some(&current), next).await;
        let bits = current.version().to_bits();
        for wrong in [stale, Version::from_bits(bits ^ 1), Version::from_bits(bits ^ 1 << 63)] {
            probe.refused(probe.store.replace(&id, wrong, &unsettled()).await, Some(&current));
        }
        probe.holds(&id, Some(&current)).await;
    }
}

pub(super) async fn remove(probe: &Probe) {
    let id = probe.id("scope", "key");
    for write in [unsettled(), settled(None)] {
        let write = probe.put(&id, None, write).await;
        probe.refused(probe.store.remove(&id, Version::fresh()).await, Some(&write));
        probe.holds(&id, Some(&write)).await;
        probe.applied(probe.store.remove(&id, write.version()).await);
        probe.holds(&id, None).await;
        probe.refused(probe.store.remove(&id, write.version()).await, None);
    }
}

pub(super) async fn clock(probe: &Probe) {
    /// What a clock that counts in seconds may be off by.
    const TICK: Duration = Duration::from_secs(1);

    let id = probe.id("scope", "key");
    let read = async || probe.read(&id).await.unwrap_or_else(|| probe.fail("an entry is absent"));
    let started = tokio::time::Instant::now();
    let write = probe.put(&id, None, unsettled()).await;
    let first = read().await;
    tokio::time::sleep(TICK + TICK / 10).await;
    let _ = probe.ok(probe.store.insert(&id, &unsettled()).await);
    let later = read().await;
    probe.require(later.written_at() == first.written_at(), "the write time moved with no write");
    probe.require(later.age() >= TICK, "`now` falls behind, so a lease would lapse late");
    probe.require(later.age() <= started.elapsed() + TICK, "`now` runs ahead of the write time");
    probe.put(&id, Some(&write), unsettled()).await;
    probe.require(read().await.written_at() >= later.now(), "a replace kept the old write time");
}
