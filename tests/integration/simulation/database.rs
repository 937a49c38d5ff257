//! The store as its server sees it: records, open transactions, and the handlers' rows.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::{runtime::Handle, sync::oneshot::Sender};
use tower_idempotency::{
    MemoryStore, Store,
    store::{DuePage, Entry, Page, Query, RecordId, StoreError, Version, Write, Written},
};

use super::{
    history::{Event, History, Receipt},
    parts::is_part,
    plan::{Breach, Key, TOMBSTONE_LIFE, Time, key_of, ms},
};

pub(super) struct Database {
    records: MemoryStore,
    /// A runtime that never runs. The records read its clock, which stands at `now`.
    clock: Handle,
    now: Time,
    /// Every id that was written, in a seeded order. The store's own listing has a random one.
    ids: Vec<RecordId>,
    claims: Vec<OpenClaim>,
    /// The transactions that have committed or rolled back.
    ended: Vec<u32>,
    /// The owner of each write that has arrived from one.
    authors: Vec<(Version, usize)>,
    /// The keys whose records were gone, were put back by an earlier owner, and have had no claim since.
    pub(super) put_back: Vec<Key>,
    breach: Option<Breach>,
}

/// A claim in an open transaction. It locks its id, and nobody else sees it.
struct OpenClaim {
    transaction: u32,
    id: RecordId,
    version: Version,
}

pub(super) enum Call {
    Read(RecordId, Sender<Option<Entry>>),
    ListUnsettled(Sender<Page>),
    ListDue(Query, Sender<DuePage>),
    Put(Put, Sender<Written>),
    Remove(RecordId, Version, Sender<Written>),
    /// The answer is whether it committed.
    Commit(Commit, Sender<bool>),
    Rollback(u32),
}

#[derive(Clone)]
pub(super) struct Put {
    pub(super) id: RecordId,
    pub(super) expected: Option<Version>,
    pub(super) write: Write,
    pub(super) role: Role,
    pub(super) sent_at: Time,
}

/// What a write is to the task that sends it.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Claim {
        owner: usize,
    },
    ClaimIn {
        transaction: u32,
    },
    /// Any later write that leaves the record unsettled.
    Renewal {
        owner: usize,
    },
    Release {
        owner: usize,
    },
    Other,
}

pub(super) struct Commit {
    pub(super) number: u32,
    pub(super) id: RecordId,
    pub(super) expected: Version,
    pub(super) record: Write,
    pub(super) rows: Vec<Event>,
}

impl Database {
    pub(super) fn new(clock: Handle, breach: Option<Breach>) -> Self {
        let records = {
            let _clock = clock.enter();
            MemoryStore::new()
        };
        Self {
            records,
            clock,
            now: 0,
            ids: vec![],
            claims: vec![],
            ended: vec![],
            authors: vec![],
            put_back: vec![],
            breach,
        }
    }

    /// A sender that has timed out or crashed is no longer listening for the answer.
    pub(super) fn serve(&mut self, time: Time, call: Call, history: &mut History) {
        self.set_clock(time);
        let clock = self.clock.clone();
        let _clock = clock.enter();
        match call {
            Call::Read(id, reply) => _ = reply.send(self.read(&id)),
            Call::ListUnsettled(reply) => {
                let is_hidden = self.breach == Some(Breach::StoreHidesUnsettled);
                let entries = if is_hidden { Vec::new() } else { self.unsettled() };
                _ = reply.send(Page::new(entries, None));
            }
            Call::ListDue(query, reply) => {
                let due = at_once(self.records.due(&query)).expect("it keeps due times");
                let ids = self.ids.iter().filter(|id| due.ids().contains(id));
                _ = reply.send(DuePage::new(ids.cloned().collect(), None));
            }
            Call::Put(put, reply) => _ = reply.send(self.put(put, history)),
            Call::Remove(id, version, reply) => _ = reply.send(self.remove(&id, version)),
            Call::Commit(commit, reply) => _ = reply.send(self.commit(commit, history)),
            Call::Rollback(number) => {
                if !self.ended.contains(&number) {
                    self.end(number);
                    history.push((time, Event::RolledBack(number)));
                }
            }
        }
    }

    pub(super) fn unsettled(&self) -> Vec<(RecordId, Entry)> {
        let _clock = self.clock.enter();
        let entry = |id: &RecordId| Some((id.clone(), self.read(id).filter(Entry::is_unsettled)?));
        self.ids.iter().filter_map(entry).collect()
    }

    pub(super) fn unsettled_keys(&self) -> Vec<Key> {
        self.keys_of_unsettled(|id| id.attachment().is_none())
    }

    /// The keys that have parts, and no unsettled record that could need them.
    pub(super) fn keys_with_spent_parts(&self) -> Vec<Key> {
        let mut keys = self.keys_of_unsettled(is_part);
        keys.retain(|key| !self.unsettled_keys().contains(key));
        keys
    }

    fn keys_of_unsettled(&self, counts: fn(&RecordId) -> bool) -> Vec<Key> {
        let ids = self.unsettled().into_iter().map(|(id, _)| id).filter(counts);
        ids.map(|id| key_of(id.scope(), id.key())).collect()
    }

    /// The owners who wrote the unsettled records.
    pub(super) fn holders(&self) -> Vec<usize> {
        let author = |entry: &Entry| self.authors.iter().find(|it| it.0 == entry.version());
        self.unsettled().iter().filter_map(|(_, entry)| Some(author(entry)?.1)).collect()
    }

    fn set_clock(&mut self, time: Time) {
        if time > self.now {
            let _clock = self.clock.enter();
            // The clock moves on the first poll.
            tokio::time::advance(Duration::from_micros(time - self.now)).now_or_never();
            self.now = time;
        }
    }

    fn place_of<'a>(&'a self, id: &'a RecordId) -> &'a RecordId {
        match self.breach {
            Some(Breach::StoreMergesScopes) => self.ids.first().unwrap_or(id),
            _ => id,
        }
    }

    fn read(&self, id: &RecordId) -> Option<Entry> {
        at_once(self.records.read(self.place_of(id)))
    }

    fn put(&mut self, put: Put, history: &mut History) -> Written {
        let Put { id, expected, write, role, sent_at } = put;
        let mut is_straggler = false;
        if let Role::Claim { owner } | Role::Renewal { owner } | Role::Release { owner } = role {
            is_straggler = self.authors.iter().any(|author| author.1 == owner);
            self.authors.push((write.version(), owner));
        }
        let found = self.read(&id);
        // Recovery's rewrite of a record leaves it its author's.
        if let (Role::Other, true) = (role, write.is_unsettled()) {
            let author = self.authors.iter().find(|author| Some(author.0) == expected);
            self.authors.extend(author.map(|author| (write.version(), author.1)));
        }
        let ignores_version =
            self.breach == Some(Breach::StoreIgnoresVersions) && expected.is_some();
        let matches = ignores_version || found.as_ref().map(Entry::version) == expected;
        let is_locked = self.claims.iter().any(|claim| claim.id == id);
        if is_locked && (matches || found.is_none()) {
            return Written::Locked;
        } else if !matches {
            return Written::Mismatch(found);
        }

        if let Role::ClaimIn { transaction } = role {
            self.claims.push(OpenClaim { transaction, id, version: write.version() });
            return Written::Applied;
        }
        if self.breach == Some(Breach::StoreLosesRenewals) && matches!(role, Role::Renewal { .. }) {
            return Written::Applied;
        }
        // Neither a part nor the slot of a signal is a key's record.
        if id.attachment().is_some() {
            let loss =
                if is_part(&id) { Breach::StoreLosesParts } else { Breach::StoreLosesSignals };
            if self.breach != Some(loss) {
                self.apply(&id, &write);
            }
            return Written::Applied;
        }
        let (key, is_first) =
            (key_of(id.scope(), id.key()), !found.is_some_and(|it| it.is_unsettled()));
        if expected.is_none() && matches!(role, Role::Renewal { .. }) {
            self.put_back.push(key);
        }
        self.write(id, write, history);
        if let Role::Claim { owner } = role {
            self.put_back.retain(|&other| other != key);
            history.push((
                self.now,
                Event::Claimed { owner, key, is_first, delay: self.now - sent_at, is_straggler },
            ));
        }
        Written::Applied
    }

    fn remove(&mut self, id: &RecordId, version: Version) -> Written {
        if self.breach == Some(Breach::StoreKeepsParts) {
            return Written::Applied;
        }
        at_once(self.records.remove(id, version))
    }

    fn commit(&mut self, commit: Commit, history: &mut History) -> bool {
        let Commit { number, id, expected, record, mut rows } = commit;
        if self.ended.contains(&number) {
            return false;
        }
        let version = match self.end(number) {
            Some(claim) => Some(claim.version),
            None => self.read(&id).map(|entry| entry.version()),
        };
        if version != Some(expected) && self.breach != Some(Breach::CommitIgnoresVersions) {
            history.push((self.now, Event::RolledBack(number)));
            return false;
        }
        if self.breach == Some(Breach::CommitDropsWrites) {
            rows.clear();
        }
        history.extend(rows.into_iter().map(|row| (self.now, row)));
        if self.breach != Some(Breach::CommitDropsRecord) {
            self.write(id, record, history);
        }
        true
    }

    /// Ends a transaction, and gives the claim that it held.
    fn end(&mut self, number: u32) -> Option<OpenClaim> {
        self.ended.push(number);
        let index = self.claims.iter().position(|claim| claim.transaction == number)?;
        Some(self.claims.remove(index))
    }

    /// Writes a key's record over whatever is there.
    fn write(&mut self, id: RecordId, mut write: Write, history: &mut History) {
        // A journal holds the response that its undo is to end with.
        let receipt = Receipt::within(write.bytes()).filter(|_| !write.is_unsettled());
        match self.breach {
            Some(Breach::StoreLosesResponses) if receipt.is_some_and(|it| it.0 % 2 == 0) => return,
            Some(Breach::StoreDropsTombstones)
                if write.time_to_live() == Some(ms(TOMBSTONE_LIFE)) =>
            {
                write = Write::settled(write.bytes().clone(), write.version(), Some(ms(1)));
            }
            _ => {}
        }
        self.apply(&id, &write);
        history.push((self.now, Event::Stored(key_of(id.scope(), id.key()), receipt)));
    }

    fn apply(&mut self, id: &RecordId, write: &Write) {
        if !self.ids.contains(id) {
            self.ids.push(id.clone());
        }
        let written = at_once(match self.read(id) {
            None => self.records.insert(self.place_of(id), write),
            Some(entry) => self.records.replace(self.place_of(id), entry.version(), write),
        });
        assert!(matches!(written, Written::Applied));
    }
}

fn at_once<T>(call: impl Future<Output = Result<T, StoreError>>) -> T {
    call.now_or_never().expect("the memory store never waits").expect("the memory store has room")
}
