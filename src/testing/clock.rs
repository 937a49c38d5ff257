//! Moves a store's clock forward, as its readers see it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::store::{Entry, Version, Written};

#[derive(Debug, Default)]
pub(super) struct Clock(Mutex<Skipped>);

#[derive(Debug, Default)]
struct Skipped {
    so_far: Duration,
    before_write: HashMap<Version, Duration>,
}

impl Clock {
    pub(super) fn skip(&self, time: Duration) {
        self.skipped().so_far += time;
    }

    /// Notes that the write of `version` is made now.
    pub(super) fn stamp(&self, version: Version) {
        let skipped = &mut *self.skipped();
        skipped.before_write.entry(version).or_insert(skipped.so_far);
    }

    pub(super) fn shift(&self, entry: Entry) -> Entry {
        let skipped = self.skipped();
        let then = skipped.before_write.get(&entry.version()).copied().unwrap_or_default();
        let (written_at, now) = (entry.written_at() + then, entry.now() + skipped.so_far);
        Entry::new(entry.bytes().clone(), entry.version(), written_at, now)
            .with_unsettled(entry.is_unsettled())
            .with_expiry(entry.expires_at().map(|at| at + skipped.so_far))
    }

    pub(super) fn shift_mismatch(&self, written: Written) -> Written {
        match written {
            Written::Mismatch(entry) => Written::Mismatch(entry.map(|entry| self.shift(entry))),
            other => other,
        }
    }

    fn skipped(&self) -> MutexGuard<'_, Skipped> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
