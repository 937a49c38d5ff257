//! The transactions that handlers borrow. Each ends with its record, or not at all.

use std::{
    any::Any,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    sync::{Semaphore, oneshot},
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    calls::{Call, PATIENCE, Sender, while_awaited},
    driver::{Argument, Driver, DriverError, Rows, Transaction, sqlstate},
    lending::{self, Tag},
    statements::{Attempt, Statements, Table, is_applied, lock_key, write_arguments},
};
use crate::store::{
    Entry, HandlerWrites, OpenTransaction, RecordId, StoreError, TransactionClaim,
    TransactionError, Version, Write, Written,
    sql::{Lane, Witness, signed},
};

/// How long a rollback may wait behind a statement that its handler left running.
const ROLLBACK_GRACE: Duration = Duration::from_millis(500);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(3);

/// How many errors of the handler's own statements may surface before the answer to ours.
const MAX_LATE_ERRORS: usize = 64;

/// How often a transaction starts over, because its connection was dead or its row changed under it.
const MAX_ATTEMPTS: usize = 16;

/// How many transactions may be beginning at once. Any number may be open.
const MAX_BEGINNING: usize = 32;

/// Keeps callers from waiting inside the application's pool.
///
/// A pool drops the connection that it is testing or opening for a waiter who gives up. Under
/// overload it would serve only waiters who are about to, and never get a connection up again. So
/// callers wait here, and the pool is asked by a few tasks that outlast them.
struct Gate(Arc<Semaphore>);

impl Gate {
    fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BEGINNING)))
    }

    /// Nothing that `opening` does can have committed when it fails, or when its output is dropped.
    async fn pass<T: Send + 'static>(
        &self,
        opening: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let permit = self.0.clone().acquire_owned().await.map_err(StoreError::not_sent)?;
        let (caller, opened) = oneshot::channel();
        tokio::spawn(async move {
            let result = while_awaited(PATIENCE, || !caller.is_closed(), opening).await;
            drop(permit);
            result.map(|result| drop(caller.send(result)))
        });
        opened.await.map_err(|_| StoreError::not_sent("its task was stopped"))?
    }
}

/// Begins transactions, with a claim in them or without.
pub(super) struct Lender {
    driver: Arc<dyn Driver>,
    table: Arc<Table>,
    /// For ending the session of a transaction that does not answer.
    lane: Lane<Sender>,
    witness: Arc<Witness>,
    /// When a slow pool was last looked into.
    explained_at: Mutex<Option<Instant>>,
    claim_gate: Gate,
    step_gate: Gate,
}

impl Lender {
    pub(super) fn new(
        driver: Arc<dyn Driver>,
        table: Arc<Table>,
        lane: Lane<Sender>,
        witness: Arc<Witness>,
    ) -> Self {
        Self {
            driver,
            table,
            lane,
            witness,
            explained_at: Mutex::default(),
            claim_gate: Gate::new(),
            step_gate: Gate::new(),
        }
    }

    pub(super) async fn lend_with_claim(
        self: &Arc<Self>,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        let claim = Claim { id: id.clone(), expected, write: write.clone(), takes_over: false };
        let claiming = self.claim_gate.pass(self.clone().open(Some(claim)));
        let Some(send_by) = write.send_by() else { return claiming.await };
        tokio::select! {
            biased;
            claimed = claiming => claimed,
            () = sleep_until(send_by) => Err(StoreError::not_sent("no transaction began in time")),
        }
    }

    pub(super) async fn lend(self: &Arc<Self>) -> Result<Box<dyn OpenTransaction>, StoreError> {
        match self.step_gate.pass(self.clone().open(None)).await? {
            TransactionClaim::Held(transaction) => Ok(transaction),
            TransactionClaim::Lost(_) => unreachable!("only a claim can be lost"),
        }
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, StoreError> {
        let mut beginning = self.driver.begin();
        let begun = tokio::select! {
            biased;
            begun = &mut beginning => begun,
            () = self.explain_wait() => beginning.await,
        };
        begun.map_err(|error| StoreError::not_sent(error.cause))
    }

    /// A pool that is slow may be hiding the server's refusal, which a connection of our own brings to
    /// the log.
    async fn explain_wait(&self) {
        sleep(Duration::from_secs(1)).await;
        {
            let mut explained_at = self.explained_at.lock().unwrap_or_else(PoisonError::into_inner);
            if explained_at.is_some_and(|at| at.elapsed() < Duration::from_secs(30)) {
                return;
            }
            *explained_at = Some(Instant::now());
        }
        if let Err(error) = self.driver.connect().await {
            error.into_store_error().warn("the idempotency store cannot connect to PostgreSQL");
        }
    }

    /// Ends the session that still runs a lent transaction, and tells whether one did.
    async fn terminate(&self, tag: Tag) -> Result<bool, StoreError> {
        let ending = timeout(TERMINATE_TIMEOUT, self.lane.call(Call::Terminate(tag), None));
        let ended = ending.await.map_err(StoreError::unavailable)??;
        Ok(ended.is_some_and(|rows| !rows.is_empty()))
    }

    async fn open(
        self: Arc<Self>,
        mut claim: Option<Claim>,
    ) -> Result<TransactionClaim, StoreError> {
        let mut cause = "the record kept changing while it was being claimed".into();
        for _ in 0..MAX_ATTEMPTS {
            let (mut transaction, tag) = (self.begin().await?, Tag::fresh());
            let (statements, is_fenced_first) =
                (self.table.statements(), transaction.nested().is_some());
            let lost = match self.fence(&mut *transaction, tag, statements, claim.as_ref()).await {
                Ok(None) => {
                    let holds = match claim {
                        Some(claim) if is_fenced_first => Holds::UndoableClaim(claim),
                        Some(_) => Holds::Claim,
                        None => Holds::Nothing,
                    };
                    let open = Open { transaction, lender: self, tag, holds, is_taken_back: false };
                    return Ok(TransactionClaim::Held(Box::new(LentTransaction(Some(open)))));
                }
                Ok(Some(answer)) => Attempt::decode(answer).map(Some),
                // A pool that tests no connection hands out those that have died meanwhile.
                Err(error) if !error.is_from_server() => {
                    cause = error.cause;
                    continue;
                }
                Err(error) if error.is(sqlstate::SERIALIZATION_FAILURE) => Ok(None),
                Err(error) if self.table.falls_back(statements, &error) => Ok(None),
                Err(error) if error.spares_connection() => Err(error.into_store_error()),
                Err(error) => return Err(error.into_store_error()),
            };
            // Awaited, so that the caller's next claim does not meet this one's lock.
            transaction.rollback().await.map_err(DriverError::into_store_error)?;
            let (Some(Attempt { found, is_locked, .. }), Some(claim)) = (lost?, &mut claim) else {
                continue;
            };
            let found = found.entry();
            let differs = found.as_ref().map(Entry::version) != claim.expected;
            if differs && (found.is_some() || !is_locked) {
                return Ok(TransactionClaim::Lost(Written::Mismatch(found)));
            } else if is_locked {
                return Ok(TransactionClaim::Lost(Written::Locked));
            }
            // The row in the way has expired, or was committed after the statement began.
            claim.takes_over = true;
        }
        Err(StoreError::not_sent(cause))
    }

    /// Makes the claim and the savepoints. Gives the claim's answer if it was not applied.
    ///
    /// Where nesting takes round trips, the claim goes first, so that a replay is spared them.
    async fn fence(
        &self,
        transaction: &mut dyn Transaction,
        tag: Tag,
        statements: &Statements,
        claim: Option<&Claim>,
    ) -> Result<Option<Rows>, DriverError> {
        let answer = match (transaction.nested(), claim) {
            (Some(spares), None) => {
                return transaction.run(&lending::lend(tag, spares)).await.map(|()| None);
            }
            (Some(spares), Some(claim)) => {
                // Taken outside the savepoints, the id's lock outlasts an undoing of the claim.
                let (key, oid) = (lock_key(&claim.id), self.table.name.oid());
                let lend = lending::lend(tag, spares);
                let script =
                    format!("SELECT pg_try_advisory_xact_lock('{key}'::bigint # {oid}); {lend}");
                let answer = transaction
                    .query_after(&script, claim.sql(statements), &claim.arguments())
                    .await?;
                return Ok((!is_applied(&answer)).then_some(answer));
            }
            (None, Some(claim)) => {
                Some(transaction.query(claim.sql(statements), &claim.arguments()).await?)
            }
            (None, None) => None,
        };
        if answer.as_ref().is_some_and(|answer| !is_applied(answer)) {
            return Ok(answer);
        }
        let spares = transaction.nest().await?;
        let release = spares.first().map(|entered| format!("RELEASE {entered}; "));
        transaction
            .run(&(release.unwrap_or_default() + &lending::lend(tag, spares)))
            .await
            .map(|()| None)
    }
}

struct Claim {
    id: RecordId,
    expected: Option<Version>,
    write: Write,
    /// Whether it replaces an expired row. That locks the row even when it fails, which a replay must not.
    takes_over: bool,
}

impl Claim {
    fn sql<'a>(&self, statements: &'a Statements) -> &'a str {
        match self.expected {
            Some(_) => &statements.claim_version,
            None if self.takes_over => &statements.claim_expired,
            None => &statements.claim_new,
        }
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        let further = [lock_key(&self.id)].into_iter().chain(self.expected.map(signed));
        write_arguments(&self.id, &self.write, further)
    }
}

/// What a transaction has written when it is lent.
enum Holds {
    Nothing,
    Claim,
    /// A claim inside the handler's savepoint, which is made again if the handler's writes are undone.
    UndoableClaim(Claim),
}

/// Dropping it rolls it back in the background.
struct LentTransaction(Option<Open>);

struct Open {
    transaction: Box<dyn Transaction>,
    lender: Arc<Lender>,
    tag: Tag,
    holds: Holds,
    /// Whether the handler's savepoint has been reached, which proved that it was there.
    is_taken_back: bool,
}

/// Why the handler's savepoint could not be reached.
enum Breach {
    /// The session is in no transaction.
    Ended,
    /// It is in a transaction without the savepoint, which may or may not be the one that was lent.
    SavepointLost(DriverError),
    Other(DriverError),
}

impl Breach {
    fn of(error: DriverError) -> Self {
        if error.is(sqlstate::NO_TRANSACTION) {
            Self::Ended
        } else if error.is(sqlstate::NO_SUCH_SAVEPOINT)
            && error.to_string().contains(lending::SAVEPOINT)
        {
            Self::SavepointLost(error)
        } else {
            Self::Other(error)
        }
    }
}

impl LentTransaction {
    fn open(&mut self) -> &mut Open {
        self.0.as_mut().expect("ending the transaction consumes it")
    }

    /// Dropping what this gives closes the connection, which rolls back whatever is open.
    fn take(&mut self) -> Open {
        self.0.take().expect("ending the transaction consumes it")
    }

    /// In a task of its own, so that it finishes whoever stops waiting for it.
    fn start_rollback(&mut self) -> Option<JoinHandle<Result<(), TransactionError>>> {
        let open = self.0.take()?;
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(open.roll_back()))
    }
}

#[async_trait]
impl OpenTransaction for LentTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.open().transaction.lend()
    }

    async fn commit(
        mut self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let arguments = write_arguments(id, record, [signed(expected), self.open().tag.number()]);
        let settled = match self.open().stage(&arguments, writes).await {
            Ok(()) => {
                // The commit may go with this, so from here on a drop must not look for the savepoint.
                let mut open = self.take();
                match open.settle().await {
                    Err(Breach::Other(error))
                        if !error.spares_connection() || !error.is_refusal() =>
                    {
                        return Err(failed_commit(error));
                    }
                    settled => {
                        self.0 = Some(open);
                        settled
                    }
                }
            }
            Err(breach) => Err(breach),
        };
        match settled {
            Ok(()) => {
                let open = self.take();
                open.transaction.commit().await.map_err(failed_commit)?;
                open.lender.witness.note(id, record);
                Ok(())
            }
            Err(Breach::Ended) => {
                let mut open = self.take();
                let is_settled =
                    writes == HandlerWrites::Keep && open.settle_committed(&arguments).await;
                if is_settled { Ok(()) } else { Err(TransactionError::Escaped) }
            }
            Err(Breach::SavepointLost(error) | Breach::Other(error)) => {
                self.rollback().await?;
                Err(TransactionError::RolledBack(error.into_store_error()))
            }
        }
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), TransactionError> {
        let Some(task) = self.start_rollback() else { return Ok(()) };
        task.await.unwrap_or(Ok(()))
    }
}

impl Drop for LentTransaction {
    fn drop(&mut self) {
        self.start_rollback();
    }
}

fn failed_commit(error: DriverError) -> TransactionError {
    match error.is_refusal() {
        true => TransactionError::RolledBack(error.into_store_error()),
        false => TransactionError::InDoubt(error.into_store_error()),
    }
}

impl Open {
    /// Hands the record to the session. Nothing can have committed if this fails.
    async fn stage(
        &mut self,
        arguments: &[Argument<'_>],
        writes: HandlerWrites,
    ) -> Result<(), Breach> {
        let lender = self.lender.clone();
        let statements = lender.table.statements();
        if writes == HandlerWrites::Undo {
            self.undo().await?;
            if let Holds::UndoableClaim(claim) = &self.holds {
                let answer =
                    self.transaction.query(claim.sql(statements), &claim.arguments()).await;
                if !is_applied(&answer.map_err(Breach::Other)?) {
                    return Err(Breach::Other(DriverError::new(
                        "the record has changed hands",
                        None,
                    )));
                }
            }
        }
        let is_whole = self.transaction.query(&statements.stage, arguments).await;
        if is_whole.map_err(Breach::Other)? != [[1]] {
            // A lost savepoint may end the session, which together with the commit would leave a doubt.
            self.transaction.run(&lending::check()).await.map_err(Breach::of)?;
        }
        Ok(())
    }

    /// Writes the record. The driver may commit in the same round trip.
    async fn settle(&mut self) -> Result<(), Breach> {
        let statements = self.lender.table.statements();
        let script = format!("{}; {}", lending::keep(), statements.settle);
        let settled = self.transaction.run_last(&script).await.map_err(Breach::of);
        if let Err(Breach::Other(error)) = &settled {
            self.is_taken_back = true;
            self.lender.table.falls_back(statements, error);
        }
        settled
    }

    /// A driver may first report the errors of statements that the handler dropped, one for each
    /// call, and send nothing meanwhile.
    async fn undo(&mut self) -> Result<(), Breach> {
        let mut late_errors = 0;
        loop {
            match self.transaction.run(&lending::undo()).await.map_err(Breach::of) {
                Err(Breach::Other(error))
                    if error.is_from_server() && late_errors < MAX_LATE_ERRORS =>
                {
                    late_errors += 1;
                }
                result => return result,
            }
        }
    }

    /// If the handler committed, its writes stand, and so does the claim, which can be settled.
    async fn settle_committed(&mut self, arguments: &[Argument<'_>]) -> bool {
        let sql = &self.lender.table.statements().settle_committed;
        !matches!(self.holds, Holds::Nothing)
            && self.transaction.query(sql, arguments).await.is_ok_and(|rows| !rows.is_empty())
    }

    async fn roll_back(mut self) -> Result<(), TransactionError> {
        let (lender, tag) = (self.lender.clone(), self.tag);
        let undone = match self.is_taken_back {
            true => Ok(Ok(())),
            false => timeout(ROLLBACK_GRACE, self.undo()).await,
        };
        match undone {
            Ok(Ok(())) => {
                if let Ok(Ok(())) = timeout(ROLLBACK_GRACE, self.release()).await {
                    return Ok(());
                }
            }
            Ok(Err(Breach::Ended)) => return Err(TransactionError::Escaped),
            Ok(Err(Breach::SavepointLost(_))) => return self.judge_lost_savepoint().await,
            Ok(Err(Breach::Other(_))) | Err(_) => drop(self),
        }
        if let Err(error) = lender.terminate(tag).await {
            error.warn("an abandoned transaction may hold its key until its statement ends");
        }
        Ok(())
    }

    /// Rolls back, and gives the connection to the pool unless it leads to a demoted primary. A claim
    /// would have shown that.
    async fn release(mut self) -> Result<(), DriverError> {
        if matches!(self.holds, Holds::Nothing) {
            let read_only = self.transaction.query(lending::IS_READ_ONLY, &[]).await;
            if read_only.is_ok_and(|rows| !rows.is_empty()) {
                return Ok(());
            }
        }
        self.transaction.rollback().await
    }

    /// The handler has escaped only if its session lives on without the transaction that was lent.
    async fn judge_lost_savepoint(mut self) -> Result<(), TransactionError> {
        if let Ok(true) = self.lender.terminate(self.tag).await {
            return Ok(());
        }
        match timeout(ROLLBACK_GRACE, self.undo()).await {
            Ok(Err(Breach::Other(_))) => Ok(()),
            _ => Err(TransactionError::Escaped),
        }
    }
}
