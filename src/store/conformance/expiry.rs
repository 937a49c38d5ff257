//! Entries that expire, and entries that must not.

use std::time::Duration;

use super::probe::{LONG, Probe, settled, unsettled};
use crate::store::Written;

const SHORT: Duration = Duration::from_millis(200);

/// Waits until an entry of that life has expired, even by a clock that counts in seconds.
async fn outlive(time_to_live: Duration) {
    tokio::time::sleep(time_to_live + Duration::from_millis(1100)).await;
}

pub(super) async fn expired_is_absent(probe: &Probe) {
    // Each method gets an entry of its own, in case another has dropped it in passing.
    let expiring = async |key| {
        let id = probe.id(key, key);
        let claim = probe.put(&id, None, unsettled()).await;
        let version = probe.put(&id, Some(&claim), settled(Some(SHORT))).await.version();
        (id, version)
    };
    let (read, _) = expiring("read").await;
    let (inserted, _) = expiring("insert").await;
    let (replaced, replaced_version) = expiring("replace").await;
    let (removed, removed_version) = expiring("remove").await;
    probe.put(&probe.id("list", "list"), None, settled(Some(Duration::from_nanos(1)))).await;
    outlive(SHORT).await;

    probe.holds(&read, None).await;
    probe.refused(probe.store.replace(&replaced, replaced_version, &unsettled()).await, None);
    probe.refused(probe.store.remove(&removed, removed_version).await, None);
    let claim = probe.put(&inserted, None, unsettled()).await;
    probe.lists(probe.query(None, 10), &[&(inserted, claim)]).await;
}

pub(super) async fn live_is_kept(probe: &Probe) {
    let mut kept = Vec::new();
    for (key, write) in [unsettled(), settled(None), settled(Some(LONG))].into_iter().enumerate() {
        let id = probe.id("scope", key);
        let short = probe.put(&id, None, settled(Some(SHORT))).await;
        // On a slow machine the first entry may have expired already.
        if let Written::Mismatch(None) =
            probe.ok(probe.store.replace(&id, short.version(), &write).await)
        {
            probe.put(&id, None, write.clone()).await;
        }
        kept.push((id, write));
    }
    outlive(SHORT).await;
    probe.ok(probe.store.purge().await);
    for (id, write) in &kept {
        probe.holds(id, Some(write)).await;
    }
    probe.lists(probe.query(None, 10), &kept.iter().collect::<Vec<_>>()).await;
}
