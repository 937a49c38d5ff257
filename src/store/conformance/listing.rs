//! Listing by namespace, scope and flag, in pages.

use std::collections::HashSet;

use super::{
    probe::{LONG, Probe, settled, unsettled},
    register::AWKWARD_NAMES,
};

pub(super) async fn filters(probe: &Probe) {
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

pub(super) async fn pages(probe: &Probe) {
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

pub(super) async fn foreign_cursor(probe: &Probe) {
    let cursor = b"\xff\0' this is not a cursor".to_vec();
    let listed = probe.store.list(&probe.query(None, 10).with_cursor(Some(cursor))).await;
    let is_refused = listed.as_ref().is_err_and(|error| error.is_invalid_cursor());
    probe.require(is_refused, format!("the answer was {listed:?}"));
}
