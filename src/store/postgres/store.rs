//! The store itself, above any driver.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Buf;
use tokio::time::{Instant, sleep, timeout};

use super::{
    calls::{Call, Connections, Scan, Sender},
    driver::{Driver, DriverError, Rows, Split, sqlstate},
    scans::{Scanned, Scans},
    schema::TableName,
    statements::{Attempt, Found, Table, first, listed, malformed},
    transaction::Lender,
};
use crate::store::{
    DuePage, Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, TransactionClaim,
    TransactionalStore, Version, Write, Written,
    reclaimer::{Reclaim, Reclaimer},
    sql::{LARGE_RECORD, Lane, PURGE_INTERVAL, Witness, purge_all},
};

const DEFAULT_TABLE: &str = "idempotency_records";

/// How long a purge in the background may wait for one statement.
const PURGE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long `create_schema` waits for an upgrade, which then goes on in the background.
const UPGRADE_WAIT: Duration = Duration::from_secs(5);

/// How long a write is tried again while another session has its row locked.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// PostgreSQL answers a message of 1 GiB by closing the connection, and could not send such a row back.
const MAX_RECORD: usize = 1000 << 20;

/// A store in one table of a PostgreSQL database, version 12 or later, through any [`Driver`].
///
/// Calls that wait at the same time share a statement and a commit, on up to ten connections of the
/// store's own. Transactions that are lent to handlers come from the application's pool. Expired rows
/// are purged in the background. Clones share everything.
#[derive(Clone)]
pub struct DriverStore(Arc<Shared>);

struct Shared {
    driver: Arc<dyn Driver>,
    table: Arc<Table>,
    /// Each lane has its share of the connections, so new claims cannot hold up work that has begun.
    begun: Lane<Sender>,
    claims: Lane<Sender>,
    /// For writes that would hold up a lane: large ones, and those that have met a lock.
    slow: Lane<Sender>,
    reads: Lane<Sender>,
    scans: Scans,
    lender: Arc<Lender>,
    witness: Arc<Witness>,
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

    /// Takes the store's own connections from `driver`, and only handlers' transactions from the first.
    ///
    /// Use it behind a pooler, where the application's queries could take every server connection and
    /// starve renewals. It must lead to the same database, past the pooler or by a pool of its own there.
    #[must_use]
    pub fn own_connections(self, driver: impl Driver) -> Self {
        let split = Split { pool: self.0.driver.clone(), own: Box::new(driver) };
        self.with_driver(Arc::new(split))
    }

    pub(super) fn with_driver(self, driver: Arc<dyn Driver>) -> Self {
        Self::in_table(driver, self.0.table.name.clone())
    }

    fn in_table(driver: Arc<dyn Driver>, name: TableName) -> Self {
        let table = Arc::new(Table::new(name));
        let connections = Arc::new(Connections::new(driver.clone()));
        let lane = || Lane::new(Sender::new(connections.clone(), table.clone()));
        let (begun, reads, witness) = (lane(), lane(), Arc::new(Witness::default()));
        let lender = Lender::new(driver.clone(), table.clone(), begun.clone(), witness.clone());
        Self(Arc::new(Shared {
            claims: lane(),
            slow: lane(),
            scans: Scans::new(lane(), reads.clone()),
            lender: Arc::new(lender),
            reclaimer: Reclaimer::default(),
            driver,
            table,
            begun,
            reads,
            witness,
        }))
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    ///
    /// They also upgrade an earlier table, but stop its writes while they index it.
    pub fn schema_sql(&self) -> String {
        self.0.table.name.definition()
    }

    /// Creates the table and its indexes, or upgrades an earlier table while it is in use. Any number
    /// of replicas may call this at once.
    ///
    /// An upgrade that takes over 5 s goes on in the background. One that fails, as for a role that does
    /// not own the table, is logged. Meanwhile the store works, and recovery only costs more.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the table's schema is missing or may not be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        let Shared { driver, table, .. } = &*self.0;
        if table.name.create(&**driver).await.map_err(DriverError::into_store_error)? {
            table.set_has_schedule(true);
        } else {
            let upgrade = tokio::spawn(upgrade(Arc::downgrade(table), driver.clone()));
            let _ = timeout(UPGRADE_WAIT, upgrade).await;
        }
        Ok(())
    }

    /// Starts the background tasks unless they run.
    fn will_write(&self, id: &RecordId) {
        self.0.keep_reclaiming();
        self.0.witness.watch(&self.0, Self);
        self.0.witness.forget(id);
    }

    fn applied(&self, id: &RecordId, write: &Write) -> Written {
        self.0.witness.note(id, write);
        Written::Applied
    }

    fn lane_for(&self, write: &Write) -> Result<&Lane<Sender>, StoreError> {
        match write.bytes().len() {
            MAX_RECORD.. => Err(StoreError::refused("PostgreSQL holds no record of 1,000 MiB")),
            LARGE_RECORD.. => Ok(&self.0.slow),
            _ if write.send_by().is_some() => Ok(&self.0.claims),
            _ => Ok(&self.0.begun),
        }
    }

    /// Makes a call. One that meets a lock is tried again where it holds up no others.
    async fn call(
        &self,
        lane: &Lane<Sender>,
        call: Call,
        send_by: Option<Instant>,
    ) -> Result<Rows, StoreError> {
        let (mut lane, mut pauses) = (lane, Pauses::new(Duration::from_millis(100), send_by));
        loop {
            match lane.call(call.clone(), send_by).await? {
                Some(rows) => return Ok(rows),
                None => pauses.wait().await?,
            }
            lane = &self.0.slow;
        }
    }

    /// `None` if the table has no due times.
    async fn scan_schedule(
        &self,
        scan: Scan,
        query: &Query,
    ) -> Result<Option<Scanned>, StoreError> {
        self.0.keep_reclaiming();
        if !self.0.table.has_schedule() {
            return Ok(None);
        }
        let scanned = self.0.scans.run(scan, query).await?;
        Ok(self.0.table.has_schedule().then_some(scanned))
    }

    /// Reads after a write that was not applied. It does not queue behind large or slow reads.
    async fn read_on(
        &self,
        lane: &Lane<Sender>,
        id: &RecordId,
    ) -> Result<Option<Entry>, StoreError> {
        let rows = self.call(lane, Call::Read(id.clone()), None).await?;
        self.whole(id, Found::decode(first(rows))?).await
    }

    async fn whole(&self, id: &RecordId, found: Found) -> Result<Option<Entry>, StoreError> {
        let Found::LeftOut = found else { return Ok(found.entry()) };
        let rows = self.call(&self.0.reads, Call::ReadWhole(id.clone()), None).await?;
        Ok(Found::decode(first(rows))?.entry())
    }
}

/// Upgrades the table, and tries again for as long as something is in the way and the store lives.
async fn upgrade(table: Weak<Table>, driver: Arc<dyn Driver>) {
    let mut pause = Duration::from_millis(100);
    while let Some(table) = table.upgrade().filter(|_| !driver.is_closed()) {
        match table.name.upgrade(&*driver).await {
            Ok(true) => return table.set_has_schedule(true),
            Ok(false) => {}
            Err(error) if error.is(sqlstate::LOCK_TIMEOUT) || error.is(sqlstate::DEADLOCK) => {}
            Err(error) => {
                let is_for_good = error.is_refusal() || error.is(sqlstate::CANCELLED);
                error.into_store_error().warn(
                    "the idempotency table could not be upgraded, so recovery reads more than is due; \
                     call `create_schema` as its owner, without a statement timeout",
                );
                if is_for_good {
                    return;
                }
            }
        }
        drop(table);
        sleep(pause).await;
        pause = Duration::from_secs(30).min(2 * pause);
    }
}

fn locked() -> StoreError {
    StoreError::not_sent("another session has locked the record's row").into_local()
}

/// Ever longer waits for a row that another session has locked, until the write gives up.
struct Pauses {
    next: Duration,
    left: Duration,
    send_by: Option<Instant>,
}

impl Pauses {
    fn new(first: Duration, send_by: Option<Instant>) -> Self {
        Self { next: first, left: LOCK_PATIENCE, send_by }
    }

    async fn wait(&mut self) -> Result<(), StoreError> {
        let is_late = self.send_by.is_some_and(|send_by| send_by <= Instant::now() + self.next);
        self.left = self.left.checked_sub(self.next).filter(|_| !is_late).ok_or_else(locked)?;
        sleep(self.next).await;
        self.next *= 2;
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
        let (lane, insert) = (self.lane_for(write)?, Call::Insert(id.clone(), write.clone()));
        Ok(match Attempt::decode(self.call(lane, insert, write.send_by()).await?)? {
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
        let lane = self.lane_for(write)?;
        let mut pauses = Pauses::new(Duration::from_millis(1), write.send_by());
        loop {
            let replace = Call::Replace(id.clone(), write.clone(), expected);
            let attempt = Attempt::decode(self.call(lane, replace, write.send_by()).await?)?;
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
            pauses.wait().await?;
        }
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.will_write(id);
        self.0.witness.will_remove(id, self).await;
        let (lane, mut pauses) = (&self.0.begun, Pauses::new(Duration::from_millis(1), None));
        while self.call(lane, Call::Remove(id.clone(), expected), None).await?.is_empty() {
            let current = self.read_on(lane, id).await?;
            if current.as_ref().map(Entry::version) != Some(expected) {
                return Ok(Written::Mismatch(current));
            }
            pauses.wait().await?;
        }
        Ok(Written::Applied)
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.0.keep_reclaiming();
        Ok(match self.0.scans.run(Scan::List, query).await? {
            Scanned::Done(range, rows) => range.page(rows.into_iter().map(listed).collect()),
            Scanned::Unfinished(cursor) => Page::new(Vec::new(), Some(cursor)),
        })
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        Ok(self.scan_schedule(Scan::Due, query).await?.map(|scanned| match scanned {
            Scanned::Done(range, rows) => range.due_page(&rows),
            Scanned::Unfinished(cursor) => DuePage::new(Vec::new(), Some(cursor)),
        }))
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        match self.scan_schedule(Scan::Count, query).await? {
            Some(Scanned::Done(_, rows)) => {
                first(rows).try_get_u64().map(Some).map_err(|_| malformed())
            }
            Some(Scanned::Unfinished(_)) => Err(StoreError::local("the count is not ready yet")),
            None => Ok(None),
        }
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        purge_all(|| self.0.purge_some()).await
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        self.0.lender.lend().await.map(Some)
    }
}

#[async_trait]
impl TransactionalStore for DriverStore {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        self.will_write(id);
        self.0.lender.lend_with_claim(id, expected, claim).await
    }
}

impl Shared {
    async fn purge_some(&self) -> Result<u64, StoreError> {
        Ok(self.scans.lane.call(Call::Purge, None).await?.map_or(0, |rows| rows.len() as u64))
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
        self.scans.reclaim();
        // Another replica may have upgraded the table.
        if !self.table.has_schedule()
            && let Ok(Ok(Some(rows))) =
                timeout(PURGE_TIMEOUT, self.reads.call(Call::HasSchedule, None)).await
        {
            self.table.set_has_schedule(!rows.is_empty());
        }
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
        f.debug_struct("DriverStore")
            .field("table", &self.0.table.name.quoted())
            .finish_non_exhaustive()
    }
}
