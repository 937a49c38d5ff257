//! A transaction on the store's database, as a node holds it.

use std::{
    any::Any,
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;
use tower_idempotency::{
    async_trait,
    store::{
        HandlerWrites, OpenTransaction, RecordId, StoreError, TransactionError, Version, Write,
    },
};

use super::{
    database::{Call, Commit},
    history::Event,
    node::{Node, pass},
    plan::{OutageKind, STORE_TIMEOUT, Time},
    world::Parcel,
};

/// What a handler is lent.
pub(super) struct Connection {
    pub(super) number: u32,
    /// What happens if the handler's writes are committed.
    pub(super) rows: Vec<Event>,
}

/// A node's open transactions, each with the time at which its last call arrives.
#[derive(Default)]
pub(super) struct Sessions(Mutex<BTreeMap<u32, Time>>);

impl Sessions {
    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().unwrap().is_empty()
    }

    pub(super) fn close_all(&self, node: &Node) {
        for (number, last_arrival) in mem::take(&mut *self.0.lock().unwrap()) {
            hang_up(node, number, last_arrival);
        }
    }
}

/// The database may take a while to notice, and the id is locked until then.
fn hang_up(node: &Node, number: u32, last_arrival: Time) {
    let delay = if node.strikes(node.plan.store_faults) { node.below([30, 200]) } else { 0 };
    node.world().send(last_arrival.max(node.after(delay)), Parcel::Store(Call::Rollback(number)));
}

/// Its calls share one connection, so they arrive in order, and at most once.
pub(super) struct Transaction {
    node: Arc<Node>,
    connection: Connection,
}

impl Transaction {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let number = node.world().serial();
        node.sessions.0.lock().unwrap().insert(number, 0);
        Self { node, connection: Connection { number, rows: Vec::new() } }
    }

    pub(super) fn number(&self) -> u32 {
        self.connection.number
    }

    pub(super) fn send(&self, delay: u64, call: Call) {
        let arrival = self.last_arrival().max(self.node.after(delay));
        self.node.sessions.0.lock().unwrap().insert(self.number(), arrival);
        self.node.world().send(arrival, Parcel::Store(call));
    }

    fn last_arrival(&self) -> Time {
        self.node.sessions.0.lock().unwrap()[&self.number()]
    }

    /// Perhaps has the database end the session, while its handler goes on unaware.
    pub(super) fn risk_losing_session(&self) {
        let node = &self.node;
        if node.strikes(node.plan.store_faults / 3) {
            node.saw("transaction: lost its session");
            let at = node.after(node.below([5, 100]));
            node.world().send(at, Parcel::Store(Call::Rollback(self.number())));
        }
    }
}

#[async_trait]
impl OpenTransaction for Transaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        &mut self.connection
    }

    async fn commit(
        self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let node = self.node.clone();
        let fault = || StoreError::unavailable("an injected fault");
        let (arrives, is_heard) = match node.outage() {
            Some((OutageKind::Frozen, left)) => (Some(left), false),
            Some(_) => (None, false),
            None if !node.strikes(node.plan.store_faults) => (Some(node.pick([0, 0, 1])), true),
            None => {
                let (label, arrives, is_heard) = match node.below([5]) {
                    0 => ("commit: refused", None, true),
                    1 => ("commit: lost on its way", None, false),
                    2 => ("commit: its reply was lost", Some(0), false),
                    3 => ("commit: arrived late", Some(node.below([30, 100, 500])), false),
                    _ => ("commit: slow", Some(node.below([2 * STORE_TIMEOUT])), true),
                };
                node.saw(label);
                (arrives, is_heard)
            }
        };
        let (reply, mut answer) = oneshot::channel();
        if let Some(delay) = arrives {
            let rows = match writes {
                HandlerWrites::Keep => self.connection.rows.clone(),
                HandlerWrites::Undo => Vec::new(),
            };
            let (number, id, record) = (self.number(), id.clone(), record.clone());
            self.send(delay, Call::Commit(Commit { number, id, expected, record, rows }, reply));
        }
        node.risk_mishap();
        if !is_heard {
            pass(node.pick([0, 1, 3, 2 * STORE_TIMEOUT])).await;
            return Err(TransactionError::InDoubt(fault()));
        }
        node.sleep_until(self.last_arrival()).await;
        pass(node.pick([0, 0, 2])).await;
        match node.observe(|_| answer.try_recv()).await {
            Ok(true) => Ok(()),
            _ => Err(TransactionError::RolledBack(fault())),
        }
    }

    async fn rollback(self: Box<Self>) -> Result<(), TransactionError> {
        drop(self);
        pass(1).await;
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if let Some(last_arrival) = self.node.sessions.0.lock().unwrap().remove(&self.number()) {
            hang_up(&self.node, self.number(), last_arrival);
        }
    }
}
