//! A node's unreliable connection to the store.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::oneshot;
use tower_idempotency::{
    Store, async_trait,
    store::{
        DuePage, Entry, OpenTransaction, Page, Query, RecordId, StoreError, TransactionClaim,
        TransactionalStore, Version, Write, Written,
    },
};

use super::{
    database::{Call, Put, Role},
    history::{Event, Receipt},
    node::{Node, pass},
    parts::{is_part, is_request},
    plan::{Breach, OutageKind, STORE_TIMEOUT},
    transaction::Transaction,
    world::Parcel,
};

pub(super) struct Link {
    node: Arc<Node>,
    /// Nothing gets through before this time.
    cut_until: AtomicU64,
}

/// What becomes of one call, in milliseconds from its sending.
struct Fate {
    /// When a copy reaches the store whose answer nobody hears.
    unheard: Option<u64>,
    /// When the copy that is answered reaches the store. Without one, the call fails.
    heard: Option<u64>,
    returns: u64,
    /// Whether a failure says that the call was never sent.
    is_unsent: bool,
}

impl Link {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, cut_until: AtomicU64::new(0) }
    }

    fn fate(&self) -> Fate {
        let node = &self.node;
        let answered = |there, back| Fate {
            unheard: None,
            heard: Some(there),
            returns: there + back,
            is_unsent: false,
        };
        let failed = |unheard| Fate {
            unheard,
            heard: None,
            returns: node.pick([0, 1, 3, 2 * STORE_TIMEOUT]),
            is_unsent: node.plan.breach == Some(Breach::StoreDeniesSending),
        };
        let unsent = || Fate { is_unsent: true, ..failed(None) };
        // The longest outlasts a tombstone.
        let lateness = || node.below([30, 100, 200, 500]);

        let (label, fate) = if let Some((kind, left)) = node.outage() {
            let times_out = |unheard| Fate { returns: 2 * STORE_TIMEOUT, ..failed(unheard) };
            match kind {
                OutageKind::Down => ("outage: no connection", unsent()),
                OutageKind::Silent => ("outage: a call vanished", times_out(None)),
                OutageKind::Frozen => (
                    "outage: a call was served afterwards",
                    times_out(Some(left + node.below([3]))),
                ),
            }
        } else if node.now() < self.cut_until.load(Relaxed) {
            ("store: cut off", failed(None))
        } else if !node.strikes(node.plan.store_faults) {
            let (there, back) = node.pick([(0, 0), (0, 0), (0, 1), (1, 0), (1, 2)]);
            return answered(there, back);
        } else {
            match node.below([14]) {
                0 | 1 => ("store: slow", answered(node.below([15, 30]), node.below([15, 30]))),
                2 | 3 => ("store: failed before applying", failed(None)),
                4 | 5 => ("store: failed after applying", failed(Some(0))),
                6 | 7 => ("store: failed and arrived late", failed(Some(lateness()))),
                8 | 9 => (
                    "store: arrived again later",
                    Fate { unheard: Some(lateness()), ..answered(0, 1) },
                ),
                10 | 11 => {
                    let resent = answered(node.below([STORE_TIMEOUT]), 0);
                    ("store: resent after applying", Fate { unheard: Some(0), ..resent })
                }
                12 => ("store: not sent", unsent()),
                _ => {
                    self.cut_until.store(node.after(node.below([100, 250])), Relaxed);
                    ("store: cut off", failed(None))
                }
            }
        };
        node.saw(label);
        fate
    }

    async fn call<T>(&self, call: impl Fn(oneshot::Sender<T>) -> Call) -> Result<T, StoreError> {
        let (node, fate) = (&self.node, self.fate());
        let send = |delay| {
            let (reply, answer) = oneshot::channel();
            node.world().send(node.after(delay), Parcel::Store(call(reply)));
            answer
        };
        drop(fate.unheard.map(send));
        self.hear(fate.heard.map(send), fate).await
    }

    async fn hear<T>(
        &self,
        answer: Option<oneshot::Receiver<T>>,
        fate: Fate,
    ) -> Result<T, StoreError> {
        let node = &self.node;
        node.risk_mishap();
        pass(fate.returns).await;
        let mut answer = answer.ok_or_else(|| match fate.is_unsent {
            true => StoreError::not_sent("an injected fault"),
            false => StoreError::unavailable("an injected fault"),
        })?;
        Ok(node.observe(|_| answer.try_recv().expect("the call has arrived")).await)
    }

    async fn put(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let role = match id.attachment() {
            Some(_) => Role::Other,
            None => self.node.world().role_of(tokio::task::id(), write),
        };
        let sent_at = self.node.now();
        let put = || Put { id: id.clone(), expected, write: write.clone(), role, sent_at };
        let mut unanswered = Unanswered(&self.node, Receipt::within(write.bytes()));
        match role {
            Role::Claim { owner } => {
                self.node.log(Event::Claiming { owner, node: self.node.index })
            }
            Role::Release { owner } => self.node.log(Event::Releasing { owner }),
            _ => {}
        }
        let written = self.call(|reply| Call::Put(put(), reply)).await?;
        unanswered.1 = None;
        if is_part(id) {
            self.node.saw(if is_request(id) {
                "parts: a request written"
            } else {
                "parts: steps written"
            });
        }
        // A record that is in the way keeps the claim out too, unless it is about to expire.
        let keeps_claim_out = match written {
            Written::Applied => true,
            Written::Locked => false,
            _ => self.node.plan.retention.is_none(),
        };
        if let (Role::Release { owner }, true) = (role, keeps_claim_out) {
            self.node.log(Event::Released { owner });
        }
        Ok(written)
    }
}

/// Logs the write of a response that ends without an answer, which a timeout does by dropping it.
struct Unanswered<'a>(&'a Node, Option<Receipt>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some(receipt) = self.1 {
            self.0.log(Event::WriteFailed(receipt));
        }
    }
}

#[async_trait]
impl Store for Link {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let entry = self.call(|reply| Call::Read(id.clone(), reply)).await?;
        if is_part(id) {
            self.node.saw(match entry {
                Some(_) if is_request(id) => "parts: a request read",
                Some(_) => "parts: steps read",
                None => "parts: found missing",
            });
        }
        Ok(entry)
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.put(id, None, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.put(id, Some(expected), write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        assert!(is_part(id), "no operator here erases a scope");
        let written = self.call(|reply| Call::Remove(id.clone(), expected, reply)).await?;
        if let Written::Applied = written {
            let is_by_owner = self.node.world().owner(tokio::task::id()).is_some();
            self.node.saw(if is_by_owner {
                "parts: removed by an attempt"
            } else {
                "parts: removed by recovery"
            });
        }
        Ok(written)
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        assert!(query.unsettled_only(), "only sweeps and finishers list");
        self.call(Call::ListUnsettled).await
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        if !self.node.plan.payments.is_some_and(|terms| terms.has_due_times) {
            return Ok(None);
        }
        self.call(|reply| Call::ListDue(query.clone(), reply)).await.map(Some)
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        unreachable!("no operator here purges")
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        let (transaction, fate) = (Transaction::new(self.node.clone()), self.fate());
        let (reply, answer) = oneshot::channel();
        _ = reply.send(());
        self.hear(fate.heard.and(Some(answer)), fate).await?;
        transaction.risk_losing_session();
        Ok(Some(Box::new(transaction)))
    }

    fn reads_are_cheap(&self) -> bool {
        self.node.plan.reads_are_cheap
    }
}

#[async_trait]
impl TransactionalStore for Link {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        let (transaction, fate) = (Transaction::new(self.node.clone()), self.fate());
        let role = Role::ClaimIn { transaction: transaction.number() };
        let put =
            Put { id: id.clone(), expected, write: claim.clone(), role, sent_at: self.node.now() };
        let (reply, answer) = oneshot::channel();
        if let Some(delay) = fate.heard.or(fate.unheard) {
            transaction.send(delay, Call::Put(put, reply));
        }
        Ok(match self.hear(fate.heard.and(Some(answer)), fate).await? {
            Written::Applied => {
                transaction.risk_losing_session();
                TransactionClaim::Held(Box::new(transaction))
            }
            Written::Locked => {
                self.node.saw("transaction: found its key locked");
                TransactionClaim::Lost(Written::Locked)
            }
            lost => TransactionClaim::Lost(lost),
        })
    }
}
