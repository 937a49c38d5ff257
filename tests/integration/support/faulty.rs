//! A store that counts its calls, and fails those it is told to.

use std::sync::{Arc, Mutex};

use tower_idempotency::{
    Store, async_trait,
    store::{Entry, Page, Query, RecordId, StoreError, Version, Write, Written},
};

use super::AnyStore;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Read,
    Insert,
    /// Replaces a record with an unsettled one: a renewal, a note or an unknown outcome.
    Renew,
    /// Replaces a record with a settled one.
    Settle,
    Remove,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The call fails, and has no effect.
    Refuse,
    /// The call has its effect, and then fails.
    LoseReply,
    /// The call never returns, and has no effect.
    Hang,
    /// The call fails, and has its effect at [`Faulty::deliver_late_writes`].
    Delay,
    /// The call has its effect twice, as when a driver resends it.
    Repeat,
    /// The write is a mismatch, as when it loses to a rival.
    Beaten,
}

type LateWrite = (RecordId, Option<Version>, Write);

#[derive(Clone)]
pub(crate) struct Faulty {
    store: AnyStore,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    once: Vec<(Call, Fault)>,
    always: Option<Fault>,
    late: Vec<LateWrite>,
}

impl Faulty {
    pub(crate) fn new(store: impl Store) -> Self {
        Self { store: Arc::new(store), state: Arc::default() }
    }

    pub(crate) fn next(&self, call: Call, fault: Fault) {
        self.state.lock().unwrap().once.push((call, fault));
    }

    pub(crate) fn always(&self, fault: impl Into<Option<Fault>>) {
        self.state.lock().unwrap().always = fault.into();
    }

    /// The calls since this was last asked.
    pub(crate) fn calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.state.lock().unwrap().calls)
    }

    /// Whether every fault asked for with [`Faulty::next`] has happened.
    pub(crate) fn has_struck(&self) -> bool {
        self.state.lock().unwrap().once.is_empty()
    }

    pub(crate) async fn deliver_late_writes(&self) -> Vec<Written> {
        let late = std::mem::take(&mut self.state.lock().unwrap().late);
        let mut results = Vec::new();
        for (id, expected, write) in late {
            results.push(self.apply(&id, expected, &write).await.unwrap());
        }
        results
    }

    async fn fault(&self, call: Call) -> Result<Option<Fault>, StoreError> {
        let fault = {
            let mut state = self.state.lock().unwrap();
            state.calls.push(call);
            let planned = state.once.iter().position(|&(planned, _)| planned == call);
            planned.map(|index| state.once.remove(index).1).or(state.always)
        };
        match fault {
            Some(Fault::Refuse) => Err(injected()),
            Some(Fault::Hang) => std::future::pending().await,
            other => Ok(other),
        }
    }

    async fn apply(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        match expected {
            None => self.store.insert(id, write).await,
            Some(expected) => self.store.replace(id, expected, write).await,
        }
    }

    async fn write(
        &self,
        call: Call,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        match self.fault(call).await? {
            Some(Fault::Delay) => {
                self.state.lock().unwrap().late.push((id.clone(), expected, write.clone()));
                Err(injected())
            }
            Some(Fault::LoseReply) => self.apply(id, expected, write).await.and(Err(injected())),
            Some(Fault::Beaten) => self.store.read(id).await.map(Written::Mismatch),
            Some(Fault::Repeat) => {
                let _first = self.apply(id, expected, write).await?;
                self.apply(id, expected, write).await
            }
            _ => self.apply(id, expected, write).await,
        }
    }
}

fn injected() -> StoreError {
    StoreError::unavailable("an injected fault")
}

#[async_trait]
impl Store for Faulty {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.fault(Call::Read).await?;
        self.store.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.write(Call::Insert, id, None, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let call = if write.is_unsettled() { Call::Renew } else { Call::Settle };
        self.write(call, id, Some(expected), write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        match self.fault(Call::Remove).await? {
            Some(Fault::Beaten) => self.store.read(id).await.map(Written::Mismatch),
            _ => self.store.remove(id, expected).await,
        }
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.fault(Call::Other).await?;
        self.store.list(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.fault(Call::Other).await?;
        self.store.purge().await
    }
}
