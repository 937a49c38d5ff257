//! The rules of [`Store`].

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::{sync::Barrier, task::JoinSet};

use super::{LONG, Probe, scheduled, settled, unsettled};
use crate::store::{Group, Query, RecordId, Store, Version, Write, Written};

/// Checks a store against the rules of [`Store`], in a few seconds of real time.
///
/// It works in namespaces of its own and removes what it wrote, so the store may be in use. Races
/// are found most readily on a multi-threaded runtime.
///
/// # Panics
///
/// At the first rule that the store breaks, or call that fails, with a message that names the rule.
pub async fn check(store: impl Store) {
    let store: Arc<dyn Store> = Arc::new(store);
    macro_rules! rule {
        ($rule:literal, $check:path) => {
            let probe = Probe::new(store.clone(), $rule);
            $check(&probe).await;
            probe.clean_up().await;
        };
    }
    rule!("an entry is read back as it was written", round_trip);
    rule!("different ids are different entries", distinct_ids);
    rule!("an insert leaves an existing entry alone and returns it", insert);
    rule!("a replace applies only at the expected version", replace);
    rule!("a remove applies only at the expected version", remove);
    rule!("times come from one running clock", clock);
    rule!("of racing inserts exactly one applies", racing_inserts);
    rule!("of racing writes at one version exactly one applies", racing_replaces);
    rule!("an expired entry is absent to every method", expired_is_absent);
    rule!("a write replaces the expiry, and a purge keeps live entries", live_is_kept);
    rule!("a listing has the entries that match and no others", filters);
    rule!("pages list each entry exactly once", pages);
    rule!("a foreign cursor is refused as invalid", foreign_cursor);
    rule!("an attached id is stored and listed like any other", attached_ids);
    rule!("an entry is due once the time of its last write has come", due_times);
    rule!("pages of due ids leave none out", due_pages);
    rule!("a group has the entries whose last write put them there", groups);
}

/// Names that a collation, a pattern or a quoting mistake would confuse.
const AWKWARD_NAMES: [&str; 17] = [
    "a", "A", "a ", "ab", "a:b", "é", "e\u{301}", "𝄞", "*", "?", "[a]", "%", "_", "{a}", "\\", "'",
    "\"",
];

async fn round_trip(probe: &Probe) {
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

async fn distinct_ids(probe: &Probe) {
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

async fn insert(probe: &Probe) {
    for (key, first) in [unsettled(), settled(None), settled(Some(LONG))].into_iter().enumerate() {
        let id = probe.id("scope", key);
        let first = probe.put(&id, None, first).await;
        probe.refused(probe.store.insert(&id, &unsettled()).await, Some(&first));
        probe.holds(&id, Some(&first)).await;
    }
}

async fn replace(probe: &Probe) {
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

async fn remove(probe: &Probe) {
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

async fn clock(probe: &Probe) {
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

const ROUNDS: usize = 24;
const RACERS: usize = 8;

async fn racing_inserts(probe: &Probe) {
    for round in 0..ROUNDS {
        race(probe, &probe.id("scope", round), None).await;
    }
}

async fn racing_replaces(probe: &Probe) {
    for round in 0..ROUNDS {
        let id = probe.id("scope", round);
        let first = probe.put(&id, None, unsettled()).await;
        race(probe, &id, Some(first.version())).await;
    }
}

/// Inserts race each other. At a version, replaces race each other and some removes.
async fn race(probe: &Probe, id: &RecordId, expected: Option<Version>) {
    let start = Arc::new(Barrier::new(RACERS));
    let racers = (0..RACERS).map(|racer| {
        let (store, id, start) = (probe.store.clone(), id.clone(), start.clone());
        async move {
            let write = unsettled();
            start.wait().await;
            match expected {
                None => (store.insert(&id, &write).await, Some(write)),
                Some(version) if racer % 4 == 0 => (store.remove(&id, version).await, None),
                Some(version) => (store.replace(&id, version, &write).await, Some(write)),
            }
        }
    });
    let (mut winners, mut shown) = (Vec::new(), Vec::new());
    for (written, write) in racers.collect::<JoinSet<_>>().join_all().await {
        match probe.ok(written) {
            Written::Applied => winners.push(write),
            // An insert that is shown nothing is tried again, which is allowed.
            Written::Mismatch(None) if expected.is_none() => {}
            Written::Mismatch(entry) => shown.push(entry),
            Written::Locked => probe.fail("a write got `Locked` with no transaction open"),
        }
    }
    let [winner] = &winners[..] else {
        probe.fail(format_args!("{} of {RACERS} applied", winners.len()));
    };
    probe.holds(id, winner.as_ref()).await;
    for entry in shown {
        probe.same(entry.as_ref(), winner.as_ref());
    }
}

const SHORT: Duration = Duration::from_millis(200);

/// Waits until an entry of that life has expired, even by a clock that counts in seconds.
async fn outlive(time_to_live: Duration) {
    tokio::time::sleep(time_to_live + Duration::from_millis(1100)).await;
}

async fn expired_is_absent(probe: &Probe) {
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

async fn live_is_kept(probe: &Probe) {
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

async fn filters(probe: &Probe) {
    let neighbour = probe.id_in(&format!("{}x", probe.namespace), "a", "open");
    probe.put(&neighbour, None, unsettled()).await;
    let scopes = || AWKWARD_NAMES.into_iter().chain([""]);
    let mut all = Vec::new();
    for scope in scopes() {
        // Each entry changes its flag once, which an index must follow.
        let open = ("open", settled(Some(LONG)), unsettled());
        for (key, first, last) in [open, ("done", unsettled(), settled(None))] {
            let id = probe.id(scope, key);
            let first = probe.put(&id, None, first).await;
            let last = probe.put(&id, Some(&first), last).await;
            all.push((id, last));
        }
    }
    for scope in scopes().map(Some).chain([None]) {
        for unsettled_only in [false, true] {
            let matching = all.iter().filter(|(id, write)| {
                scope.is_none_or(|scope| id.scope() == scope)
                    && (write.is_unsettled() || !unsettled_only)
            });
            let query = probe.query(scope, usize::MAX).with_unsettled_only(unsettled_only);
            probe.lists(query, &matching.collect::<Vec<_>>()).await;
        }
    }
}

async fn pages(probe: &Probe) {
    let mut all = Vec::new();
    for key in 0..48 {
        let id = probe.id("scope", key);
        let write = probe.put(&id, None, if key % 2 == 0 { unsettled() } else { settled(None) });
        all.push((id.clone(), write.await));
    }
    for limit in [1, 7, 24, 48] {
        let query = probe.query(Some("scope"), limit);
        probe.lists(query.clone(), &all.iter().collect::<Vec<_>>()).await;
        let unsettled: Vec<_> = all.iter().step_by(2).collect();
        probe.lists(query.with_unsettled_only(true), &unsettled).await;
    }

    // Erasing a scope removes each page before it asks for the next.
    let mut unseen: HashSet<_> = all.into_iter().map(|(id, _)| id).collect();
    let mut query = probe.query(Some("scope"), 5);
    loop {
        let page = probe.ok(probe.store.list(&query).await);
        for (id, entry) in page.entries {
            probe.require(unseen.remove(&id), "an entry was listed twice");
            probe.applied(probe.store.remove(&id, entry.version()).await);
        }
        let Some(next) = page.next else { break };
        query = query.with_cursor(Some(next));
    }
    probe.require(unseen.is_empty(), "removing listed entries made later pages skip others");
}

async fn foreign_cursor(probe: &Probe) {
    let cursor = b"\xff\0' this is not a cursor".to_vec();
    let listed = probe.store.list(&probe.query(None, 10).with_cursor(Some(cursor))).await;
    let is_refused = listed.as_ref().is_err_and(|error| error.is_invalid_cursor());
    probe.require(is_refused, format!("the answer was {listed:?}"));
}

async fn attached_ids(probe: &Probe) {
    let owner = probe.id("scope", "key");
    let ids = ["1", "10", &"~".repeat(64)].map(|name| probe.attached(&owner, name));
    let mut all = Vec::new();
    for (id, write) in ids.into_iter().zip([unsettled(), settled(None), settled(Some(LONG))]) {
        let write = probe.put(&id, None, write).await;
        all.push((id, write));
    }
    probe.holds(&owner, None).await;
    let write = probe.put(&owner, None, settled(None)).await;
    probe.applied(probe.store.remove(&owner, write.version()).await);
    for (id, write) in &all {
        probe.holds(id, Some(write)).await;
    }
    probe.lists(probe.query(Some("scope"), 1), &all.iter().collect::<Vec<_>>()).await;
    probe.lists(probe.query(None, 1).with_unsettled_only(true), &[&all[0]]).await;
}

async fn due_times(probe: &Probe) {
    if probe.due(probe.query(None, 1)).await.is_none() {
        return;
    }
    let neighbour = probe.id_in(&format!("{}x", probe.namespace), "scope", "key");
    probe.put(&neighbour, None, unsettled()).await;
    let (far, never) = (|| scheduled(1, Some(LONG)), || scheduled(2, None));
    let histories = [
        ("at once", true, vec![unsettled()]),
        ("soon", true, vec![scheduled(Group::COUNT - 1, Some(SHORT))]),
        ("brought forward", true, vec![far(), scheduled(1, Some(Duration::ZERO))]),
        ("woken", true, vec![never(), scheduled(3, Some(SHORT))]),
        ("reopened", true, vec![settled(Some(LONG)), unsettled()]),
        ("far off", false, vec![far()]),
        ("furthest", false, vec![scheduled(0, Some(Duration::MAX))]),
        ("never", false, vec![never()]),
        ("put off", false, vec![far(), never()]),
        ("settled", false, vec![far(), settled(None)]),
    ];
    let mut expected = HashSet::new();
    for (key, is_due, writes) in histories {
        let (id, mut last) = (probe.id("scope", key), None);
        for write in writes {
            last = Some(probe.put(&id, last.as_ref(), write).await);
        }
        expected.extend(is_due.then_some(id));
    }
    let elsewhere = probe.id("other", "key");
    probe.put(&elsewhere, None, unsettled()).await;
    outlive(SHORT).await;

    for scope in [Some("scope"), None] {
        let due = probe.due(probe.query(scope, 100)).await.unwrap_or_default();
        probe.require(due == expected, format!("{due:?} are due, not {expected:?}"));
        expected.insert(elsewhere.clone());
    }
}

async fn due_pages(probe: &Probe) {
    // Written at once, so that some share a due time.
    let ids: Vec<_> = (0..24).map(|key| probe.id("scope", key)).collect();
    let writes = join_all(ids.iter().map(|id| probe.put(id, None, unsettled()))).await;
    let mut unseen: HashMap<_, _> = ids.into_iter().zip(writes).collect();
    for limit in [1, 7, 24] {
        let Some(due) = probe.due(probe.query(None, limit)).await else { return };
        probe.require(due.len() == 24, format!("pages of {limit} have {} ids of 24", due.len()));
    }

    // Recovery puts off each page before it asks for the next.
    let mut query = probe.query(None, 5);
    while let Some(page) = probe.ok(probe.store.due(&query).await) {
        for id in page.ids {
            if let Some(write) = unseen.remove(&id) {
                probe.put(&id, Some(&write), scheduled(0, Some(LONG))).await;
            }
        }
        let Some(next) = page.next else { break };
        query = query.with_cursor(Some(next));
    }
    probe.require(unseen.is_empty(), "putting off listed ids made later pages skip others");
}

async fn groups(probe: &Probe) {
    let neighbour = probe.id_in(&format!("{}x", probe.namespace), "scope", "key");
    probe.put(&neighbour, None, scheduled(1, None)).await;
    let mut all = Vec::new();
    // Each entry changes its group once, and the last two leave theirs.
    for (key, group) in [0, 1, 1, 1, Group::COUNT - 1].into_iter().enumerate() {
        let id = probe.id("scope", key);
        let first = probe.put(&id, None, scheduled(2, Some(LONG))).await;
        let last = probe.put(&id, Some(&first), scheduled(group, None)).await;
        all.push((id, last));
    }
    let (ended, removed) = (probe.id("scope", "ended"), probe.id("scope", "removed"));
    let write = probe.put(&ended, None, scheduled(1, None)).await;
    probe.put(&ended, Some(&write), settled(None)).await;
    let write = probe.put(&removed, None, scheduled(1, None)).await;
    probe.applied(probe.store.remove(&removed, write.version()).await);

    let empty = Group::new(2).expect("the suite's groups exist");
    let keeps_groups = probe.list(probe.query(None, 10).with_group(empty)).await.is_empty();
    for group in (0..Group::COUNT).map(Group::new).chain([None]) {
        let is_member = |write: &Write| !keeps_groups || group.is_none() || write.group() == group;
        let members: Vec<_> = all.iter().filter(|(_, write)| is_member(write)).collect();
        for limit in [2, usize::MAX] {
            let query = probe.query(None, limit).with_unsettled_only(true);
            let query = group.into_iter().fold(query, Query::with_group);
            probe.lists(query.clone(), &members).await;
            let Some(count) = probe.ok(probe.store.count(&query).await) else { continue };
            let is_right = (members.len().min(limit)..=members.len()).contains(&(count as usize));
            probe.require(is_right, format!("{query:?} counts {count} of {}", members.len()));
        }
    }
}
