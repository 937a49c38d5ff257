//! Signals that came too late, which a person should look into.

use std::time::{Duration, SystemTime};

use super::{Operator, OperatorError, Unreadable, applied, listing::Walk};
use crate::{
    engine::signals,
    model::{schedule::Group, signal::Slot},
    store::{Entry, RecordId, Version},
};

/// A signal that came after its wait had ended, or that differs from the one that ended it. It may stand
/// for money that was taken for an order that has been given up. It gives no access to the value.
#[derive(Clone)]
pub struct LateSignal {
    id: RecordId,
    entry: Entry,
    slot: Slot,
    waiter: RecordId,
}

impl LateSignal {
    /// The scope of the operation that waited.
    pub fn scope(&self) -> &str {
        self.waiter.scope()
    }

    /// The key of the operation that waited.
    pub fn key(&self) -> &str {
        self.waiter.key()
    }

    /// The name of the wait.
    pub fn wait(&self) -> &str {
        &self.slot.name
    }

    /// The topic, which is what to search for at the provider.
    pub fn topic(&self) -> &str {
        &self.slot.topic
    }

    /// Changes when another signal comes for its topic.
    pub fn version(&self) -> Version {
        self.entry.version()
    }

    /// When it was found to be late, by the store's clock.
    pub fn noticed_at(&self) -> SystemTime {
        self.entry.written_at()
    }
}

impl std::fmt::Debug for LateSignal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LateSignal")
            .field("waiter", &self.waiter)
            .field("wait", &self.wait())
            .finish_non_exhaustive()
    }
}

impl Operator {
    /// Up to `limit` of the late signals that nobody has [dismissed](Self::dismiss), in no particular order.
    pub async fn late_signals(&self, limit: usize) -> Result<Vec<LateSignal>, OperatorError> {
        let (mut walk, mut late) =
            (Walk::in_group(&self.engine, Group::LateSignal, None)?, Vec::new());
        while let Some(page) = walk.next(limit - late.len()).await? {
            late.extend(page.into_iter().filter(|(id, _)| Slot::is_at(id)).filter_map(
                |(id, entry)| {
                    let slot =
                        self.open_slot(&id, &entry).ok().filter(|slot| slot.late_signals() > 0)?;
                    Some(LateSignal { waiter: slot.waiter.clone()?, id, entry, slot })
                },
            ));
        }
        Ok(late)
    }

    /// Takes a late signal off the list, unless another has come for its topic since it was listed.
    pub async fn dismiss(&self, signal: &LateSignal) -> Result<(), OperatorError> {
        let mut event = self.event("dismiss_signal", Some(&signal.waiter));
        event.step = Some(signal.wait());
        let mut slot = signal.slot.clone();
        slot.dismiss();
        let records = self.engine.records();
        let write = signals::write(records, &signal.id, Some(&signal.entry), &slot, Duration::ZERO);
        applied(event.watch(write).await?)
    }

    /// Drops a slot's values, unless its operation may still need them.
    pub(super) async fn redact_slot(
        &self,
        id: &RecordId,
        entry: &Entry,
    ) -> Result<(), OperatorError> {
        let Some(waiter) = self.open_slot(id, entry)?.waiter else { return Ok(()) };
        match self.engine.records().entry(&waiter).await? {
            Some(operation) if operation.is_unsettled() => Ok(()),
            _ => self.change_slot(id, entry, Slot::redact).await,
        }
    }

    pub(super) async fn change_slot(
        &self,
        id: &RecordId,
        entry: &Entry,
        change: fn(&mut Slot),
    ) -> Result<(), OperatorError> {
        let mut slot = self.open_slot(id, entry)?;
        change(&mut slot);
        applied(
            signals::write(self.engine.records(), id, Some(entry), &slot, Duration::ZERO).await?,
        )
    }

    fn open_slot(&self, id: &RecordId, entry: &Entry) -> Result<Slot, Unreadable> {
        let slot = signals::open(self.engine.records(), id, entry);
        slot.map_err(|cause| Unreadable::new(id, entry.version(), cause))
    }
}
