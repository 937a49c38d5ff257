//! The rules of [`Store`], as a test that any store can be put to.
//!
//! ```
//! use tower_idempotency::{MemoryStore, store::conformance};
//!
//! # #[tokio::main] async fn main() {
//! conformance::check(MemoryStore::new()).await;
//! # }
//! ```
//!
//! A store on PostgreSQL that lends transactions is also put to [`check_transactions`].

mod entries;
mod shop;
mod transactions;

use std::{
    collections::HashSet,
    fmt::Display,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use self::{entries::check, shop::Handler, transactions::check_transactions};
use super::{Entry, Group, Query, RecordId, Store, StoreError, Version, Write, Written};

/// A time to live that no run outlasts.
const LONG: Duration = Duration::from_secs(24 * 60 * 60);

/// A store under test, with calls that panic in the name of a rule.
#[derive(Clone)]
struct Probe {
    store: Arc<dyn Store>,
    namespace: String,
    rule: &'static str,
    used: Arc<Mutex<HashSet<RecordId>>>,
}

impl Probe {
    fn new(store: Arc<dyn Store>, rule: &'static str) -> Self {
        let namespace = format!("conformance-{}", Version::fresh());
        Self { store, namespace, rule, used: Arc::default() }
    }

    fn fail(&self, what: impl Display) -> ! {
        panic!("the store breaks the rule that {}: {what}", self.rule)
    }

    fn require(&self, holds: bool, otherwise: impl Display) {
        if !holds {
            self.fail(otherwise);
        }
    }

    fn ok<T>(&self, result: Result<T, StoreError>) -> T {
        result.unwrap_or_else(|error| self.fail(format_args!("a call failed with {error:?}")))
    }

    fn id(&self, scope: &str, key: impl Display) -> RecordId {
        self.id_in(&self.namespace, scope, key)
    }

    fn id_in(&self, namespace: &str, scope: &str, key: impl Display) -> RecordId {
        let id =
            RecordId::new(namespace, scope, &key.to_string()).expect("the suite's ids are valid");
        self.used(id)
    }

    fn attached(&self, id: &RecordId, name: &str) -> RecordId {
        self.used(id.attached(name).expect("the suite's names are valid"))
    }

    fn used(&self, id: RecordId) -> RecordId {
        self.used.lock().expect("nothing panics under this lock").insert(id.clone());
        id
    }

    async fn read(&self, id: &RecordId) -> Option<Entry> {
        self.ok(self.store.read(id).await)
    }

    /// Inserts, or replaces `previous`, and requires that to apply.
    async fn put(&self, id: &RecordId, previous: Option<&Write>, write: Write) -> Write {
        self.applied(match previous {
            None => self.store.insert(id, &write).await,
            Some(previous) => self.store.replace(id, previous.version(), &write).await,
        });
        write
    }

    fn applied(&self, written: Result<Written, StoreError>) {
        let is_applied = matches!(self.ok(written), Written::Applied);
        self.require(is_applied, "a write whose condition held was not applied");
    }

    /// Requires a mismatch that shows `current`.
    fn refused(&self, written: Result<Written, StoreError>, current: Option<&Write>) {
        match self.ok(written) {
            Written::Mismatch(entry) => self.same(entry.as_ref(), current),
            other => self.fail(format_args!("a write whose condition did not hold got {other:?}")),
        }
    }

    /// Requires that a read gives `current`.
    async fn holds(&self, id: &RecordId, current: Option<&Write>) {
        self.same(self.read(id).await.as_ref(), current);
    }

    fn same(&self, entry: Option<&Entry>, write: Option<&Write>) {
        let (entry, write) = match (entry, write) {
            (None, None) => return,
            (None, Some(_)) => self.fail("an entry that should be there is absent"),
            (Some(_), None) => self.fail("an entry that should be absent is there"),
            (Some(entry), Some(write)) => (entry, write),
        };
        self.require(entry.version() == write.version(), "an entry has the wrong version");
        self.require(entry.bytes() == write.bytes(), "an entry has the wrong bytes");
        self.require(entry.is_unsettled() == write.is_unsettled(), "an entry has the wrong flag");
        let expiry_is_right = match (entry.expires_at(), write.time_to_live()) {
            (Some(at), Some(time)) => at
                .duration_since(entry.written_at())
                .is_ok_and(|life| life.abs_diff(time) <= Duration::from_secs(2)),
            (at, time) => at.is_none() && time.is_none(),
        };
        self.require(expiry_is_right, "an entry has the wrong expiry");
    }

    fn query(&self, scope: Option<&str>, limit: usize) -> Query {
        let limit = NonZeroUsize::new(limit).expect("the suite's limits are not zero");
        Query::new(&self.namespace, scope, limit).expect("the suite's scopes are valid")
    }

    /// Every page from the query's on.
    async fn list(&self, mut query: Query) -> Vec<(RecordId, Entry)> {
        let (mut entries, mut cursors) = (Vec::new(), HashSet::new());
        loop {
            let page = self.ok(self.store.list(&query).await);
            self.require(page.entries.len() <= query.limit(), "a page is over its limit");
            entries.extend(page.entries);
            let Some(next) = page.next else { return entries };
            self.require(cursors.insert(next.clone()), "the pages go round in a circle");
            query = query.with_cursor(Some(next));
        }
    }

    /// Every page of due ids from the query's on, or `None` if the store keeps no due times.
    async fn due(&self, mut query: Query) -> Option<HashSet<RecordId>> {
        let (mut ids, mut cursors) = (HashSet::new(), HashSet::new());
        loop {
            let page = self.ok(self.store.due(&query).await)?;
            self.require(page.ids.len() <= query.limit(), "a page is over its limit");
            ids.extend(page.ids);
            let Some(next) = page.next else { return Some(ids) };
            self.require(cursors.insert(next.clone()), "the pages go round in a circle");
            query = query.with_cursor(Some(next));
        }
    }

    /// Requires that the query lists these entries, each once.
    async fn lists(&self, query: Query, expected: &[&(RecordId, Write)]) {
        let listed = self.list(query.clone()).await;
        let (got, wanted) = (listed.len(), expected.len());
        self.require(got == wanted, format!("{query:?} lists {got} entries, not {wanted}"));
        for (id, write) in expected {
            self.same(
                listed.iter().find(|found| found.0 == *id).map(|found| &found.1),
                Some(write),
            );
        }
    }

    async fn clean_up(self) {
        let used = std::mem::take(&mut *self.used.lock().expect("nothing panics under this lock"));
        for id in used {
            if let Some(entry) = self.read(&id).await {
                let _ = self.ok(self.store.remove(&id, entry.version()).await);
            }
        }
    }
}

/// A write whose bytes are its own.
fn unsettled() -> Write {
    let version = Version::fresh();
    Write::unsettled(version.to_string().into(), version)
}

fn scheduled(group: u8, due_in: Option<Duration>) -> Write {
    let (version, group) = (Version::fresh(), Group::new(group).expect("the suite's groups exist"));
    Write::scheduled(version.to_string().into(), version, group, due_in)
}

fn settled(time_to_live: Option<Duration>) -> Write {
    let version = Version::fresh();
    Write::settled(version.to_string().into(), version, time_to_live)
}
