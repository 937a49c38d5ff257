//! The store itself, above any driver.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Argument, Driver, DriverError,
    calls::{Call, Sender},
    connections::Connections,
    lending::Tag,
    opening::Gate,
    row::{self, Attempt, Found},
    schema::TableName,
    statements::Statements,
};
use crate::store::{
    Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    reclaimer::{Reclaim, Reclaimer},
    sql::{Lane, PURGE_INTERVAL, Range, Witness, purge_all},
};

const DEFAULT_TABLE: &str = "idempotency_records";

/// The advisory lock under which tables are created: "idempote" in ASCII.
const SET_UP_LOCK: i64 = 0x6964_656d_706f_7465;

/// How long a purge in the background may wait for one statement.
const PURGE_TIMEOUT: Duration = Duration::from_secs(30);

/// A store in one table of a PostgreSQL database, version 12 or later, through any [`Driver`].
///
/// Calls that wait at the same time share a statement and a commit, on up to six connections of the
/// store's own. Transactions that are lent to handlers come from the application's pool. Expired rows
/// are purged in the background. Clones share everything.
#[derive(Clone)]
pub struct DriverStore(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) driver: Arc<dyn Driver>,
    pub(super) statements: Arc<Statements>,
    pub(super) name: TableName,
    /// Each lane has its share of the connections, so new claims cannot hold up work that has begun.
    begun: Lane<Sender>,
    claims: Lane<Sender>,
    /// For all that may take long: reads, whose records may be large, listings and purges.
    reads: Lane<Sender>,
    pub(super) claim_gate: Gate,
    pub(super) step_gate: Gate,
    pub(super) witness: Witness,
    reclaimer: Reclaimer,
}

impl DriverStore {
    /// A store in the table `idempotency_records`. Nothing is sent to the database yet.
    pub fn new(driver: impl Driver) -> Self {
        Self::in_table(Arc::new(driver), TableName::new(DEFAULT_TABLE))
    }

    /// Sets the table, as `table` or `schema.table`. Both names are taken as they are written,
    /// letter case included.
    ///
    /// # Panics
    ///
    /// If a name is empty or holds a NUL, if there is a second dot, or if the table's name is over
    /// 53 bytes or the schema's over 63.
    #[must_use]
    #[track_caller]
    pub fn table(self, name: &str) -> Self {
        Self::in_table(self.0.driver.clone(), TableName::new(name))
    }

    fn in_table(driver: Arc<dyn Driver>, name: TableName) -> Self {
        let statements = Arc::new(Statements::new(&name));
        let connections = Arc::new(Connections::new(driver.clone()));
        let [begun, claims, reads] =
            [(); 3].map(|()| Lane::new(Sender::new(connections.clone(), statements.clone())));
        Self(Arc::new(Shared {
            driver,
            statements,
            name,
            begun,
            claims,
            reads,
            claim_gate: Gate::new(),
            step_gate: Gate::new(),
            witness: Witness::default(),
            reclaimer: Reclaimer::default(),
        }))
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        self.0.name.definition()
    }

    /// Creates the table and its indexes unless the table exists. Any number of replicas may call
    /// this at once.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the table's schema is missing or may not be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        const IS_MISSING: &str = "SELECT ''::bytea AS answer \
            WHERE to_regclass(convert_from($1::bytea, 'UTF8')) IS NULL";
        let create = async {
            let mut transaction = self.0.driver.begin().await?;
            let lock = format!(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                 SELECT pg_advisory_xact_lock({SET_UP_LOCK})"
            );
            transaction.run(&lock).await?;
            // `CREATE INDEX IF NOT EXISTS` would stop all writes even where it has nothing to do.
            let name = self.0.name.quoted();
            let missing =
                transaction.query(IS_MISSING, &[Argument::Bytes(name.as_bytes())]).await?;
            if !missing.is_empty() {
                transaction.run(&self.schema_sql()).await?;
            }
            transaction.commit().await
        };
        create.await.map_err(DriverError::into_store_error)
    }

    /// Starts the background tasks unless they run.
    pub(super) fn will_write(&self, id: &RecordId) {
        self.0.keep_reclaiming();
        self.0.witness.watch(&self.0, Self);
        self.0.witness.forget(id);
    }

    /// Ends the session that still runs a lent transaction, and tells whether one did.
    pub(super) async fn terminate(&self, tag: Tag) -> Result<bool, StoreError> {
        Ok(!call(&self.0.begun, Call::Terminate(tag), None).await?.is_empty())
    }

    fn applied(&self, id: &RecordId, write: &Write) -> Written {
        self.0.witness.note(id, write);
        Written::Applied
    }

    fn lane_for(&self, write: &Write) -> &Lane<Sender> {
        if write.send_by().is_some() { &self.0.claims } else { &self.0.begun }
    }

    /// Reads after a write that was not applied. It does not queue behind large or slow reads.
    async fn read_on(
        &self,
        lane: &Lane<Sender>,
        id: &RecordId,
    ) -> Result<Option<Entry>, StoreError> {
        let rows = call(lane, Call::Read(id.clone()), None).await?;
        self.whole(id, Found::decode(row::first(rows))?).await
    }

    async fn whole(&self, id: &RecordId, found: Found) -> Result<Option<Entry>, StoreError> {
        let Found::LeftOut = found else { return Ok(found.entry()) };
        let rows = call(&self.0.reads, Call::ReadWhole(id.clone()), None).await?;
        Ok(Found::decode(row::first(rows))?.entry())
    }
}

/// Makes a call, again and again while its row is locked.
async fn call(
    lane: &Lane<Sender>,
    call: Call,
    send_by: Option<Instant>,
) -> Result<Vec<Vec<u8>>, StoreError> {
    let mut pauses = Pauses::from_millis(100);
    loop {
        match lane.call(call.clone(), send_by).await? {
            Some(rows) => return Ok(rows),
            None => pauses.wait(send_by).await?,
        }
    }
}

/// Ever longer waits for a row that another session has locked.
struct Pauses(Duration);

impl Pauses {
    fn from_millis(first: u64) -> Self {
        Self(Duration::from_millis(first))
    }

    async fn wait(&mut self, send_by: Option<Instant>) -> Result<(), StoreError> {
        if send_by.is_some_and(|send_by| send_by <= Instant::now() + self.0) {
            return Err(StoreError::not_sent("another session has locked the record's row"));
        }
        sleep(self.0).await;
        self.0 = Duration::from_millis(500).min(2 * self.0);
        Ok(())
    }
}

#[async_trait]
impl Store for DriverStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.read_on(&self.0.reads, id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.will_write(id);
        let (lane, insert) = (self.lane_for(write), Call::Insert(id.clone(), write.clone()));
        Ok(match Attempt::decode(call(lane, insert, write.send_by()).await?)? {
            Attempt { is_applied: true, .. } => self.applied(id, write),
            Attempt { is_locked: true, .. } => Written::Locked,
            // The row in the way was written by this batch, or committed after it began.
            Attempt { found: Found::Nothing, .. } => {
                Written::Mismatch(self.read_on(lane, id).await?)
            }
            Attempt { found, .. } => Written::Mismatch(self.whole(id, found).await?),
        })
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.will_write(id);
        let (lane, mut pauses) = (self.lane_for(write), Pauses::from_millis(1));
        loop {
            let replace = Call::Replace(id.clone(), write.clone(), expected);
            let attempt = Attempt::decode(call(lane, replace, write.send_by()).await?)?;
            if attempt.is_applied {
                return Ok(self.applied(id, write));
            }
            // A version never comes back, so if it is there, it was a lock that stopped the write.
            match self.read_on(lane, id).await? {
                Some(entry) if entry.version() == expected => {
                    if attempt.is_locked && !entry.is_unsettled() {
                        return Ok(Written::Locked);
                    }
                }
                current => return Ok(Written::Mismatch(current)),
            }
            pauses.wait(write.send_by()).await?;
        }
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.will_write(id);
        self.0.witness.give_notice(self).await;
        let lane = &self.0.begun;
        while call(lane, Call::Remove(id.clone(), expected), None).await?.is_empty() {
            // If the version has appeared between the two statements, there is no mismatch to show.
            let current = self.read_on(lane, id).await?;
            if current.as_ref().map(Entry::version) != Some(expected) {
                return Ok(Written::Mismatch(current));
            }
        }
        Ok(Written::Applied)
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let range = Range::of(query)?;
        let rows = call(&self.0.reads, Call::List(range.clone()), None).await?;
        Ok(range.page(rows.into_iter().map(row::listed).collect()))
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        purge_all(|| self.0.purge_some()).await
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        self.begin_step().await.map(Some)
    }
}

impl Shared {
    async fn purge_some(&self) -> Result<u64, StoreError> {
        Ok(call(&self.reads, Call::Purge, None).await?.len() as u64)
    }
}

impl Reclaim for Shared {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    fn pause(&self) -> Duration {
        PURGE_INTERVAL
    }

    async fn reclaim(&self) {
        let purge_some = || async {
            timeout(PURGE_TIMEOUT, self.purge_some()).await.map_err(StoreError::unavailable)?
        };
        if let Err(error) = purge_all(purge_some).await
            && !self.driver.is_closed()
        {
            error.warn("expired idempotency records could not be purged");
        }
    }
}

impl fmt::Debug for DriverStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DriverStore").field("table", &self.0.name.quoted()).finish_non_exhaustive()
    }
}
