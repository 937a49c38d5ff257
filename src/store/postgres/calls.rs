//! Sends a batch of calls as one statement, on a connection of the store's own.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

use super::{
    driver::{
        Argument::{self, Bytes, BytesArray, Integer, IntegerArray},
        Connection, Driver, DriverError, Rows, sqlstate,
    },
    lending::{self, Tag},
    schema::HAS_SCHEDULE,
    statements::{Statements, Table, group, life, lock_key, malformed},
};
use crate::{
    BoxError,
    store::{
        RecordId, StoreError, Version, Write,
        sql::{Batch, Range, Server, signed},
    },
};

/// Reads, inserts and replaces share a statement with their own kind. The rest go alone.
#[derive(Clone)]
pub(super) enum Call {
    Read(RecordId),
    Insert(RecordId, Write),
    Replace(RecordId, Write, Version),
    ReadWhole(RecordId),
    Remove(RecordId, Version),
    Scan(Scan, Range),
    HasSchedule,
    Purge,
    Terminate(Tag),
}

/// A call that walks an index.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scan {
    List,
    Count,
    Due,
}

/// A call's rows, or `None` if it would have had to wait for a lock.
pub(super) type Answer = Option<Rows>;

pub(super) struct Sender {
    connections: Arc<Connections>,
    table: Arc<Table>,
    /// How many batches in a row got no answer.
    silences: AtomicU32,
}

impl Server for Sender {
    type Call = Call;
    type Answer = Answer;
    type Connection = Own;

    const WORKERS: usize = 2;

    fn joins(first: &Call, other: &Call) -> bool {
        matches!(
            (first, other),
            (Call::Read(_), Call::Read(_))
                | (Call::Insert(..), Call::Insert(..))
                | (Call::Replace(..), Call::Replace(..))
        )
    }

    fn size(call: &Call) -> usize {
        match call {
            Call::Insert(_, write) | Call::Replace(_, write, _) => write.bytes().len(),
            _ => 0,
        }
    }

    async fn connect(&self, is_awaited: impl Fn() -> bool + Send + Sync) -> Result<Own, BoxError> {
        self.connections.take(is_awaited).await
    }

    async fn serve(&self, mut own: Own, batch: Batch<Self>) {
        let calls = batch.calls();
        let count = calls.len();
        if count == 0 {
            return self.connections.put_back(own);
        }
        // If new connections are silent too, the server is stuck, as on a table's lock or a standby.
        // Each one that is given up then leaves a session behind, so they are given up ever later.
        let patience = PATIENCE * (1 << self.silences.load(Relaxed).min(5));
        let sending = self.send(&mut *own.connection, &calls);
        let Some(result) = while_awaited(patience, || batch.is_awaited(), sending).await else {
            self.silences.fetch_add(1, Relaxed);
            return self.connections.condemn(own);
        };
        self.silences.store(0, Relaxed);
        match result.as_ref().err().is_none_or(DriverError::spares_connection) {
            true => self.connections.put_back(own),
            false => self.connections.condemn(own),
        }
        match result {
            Ok(rows) if count == 1 => batch.answer([Ok(Some(rows))]),
            Ok(rows) if rows.len() == count => {
                batch.answer(rows.into_iter().map(|row| Ok(Some(vec![row]))));
            }
            Ok(_) => batch.fail(StoreError::unavailable, malformed().into()),
            Err(error) if count == 1 && error.is(sqlstate::LOCK_TIMEOUT) => {
                batch.answer([Ok(None)]);
            }
            Err(error) if error.is(sqlstate::READ_ONLY) => {
                batch.fail(StoreError::not_sent, error.cause);
            }
            Err(error) if error.is_refusal() => batch.refuse(error.into_store_error()),
            Err(error) => batch.fail(StoreError::unavailable, error.cause),
        }
    }
}

impl Sender {
    pub(super) fn new(connections: Arc<Connections>, table: Arc<Table>) -> Self {
        Self { connections, table, silences: AtomicU32::new(0) }
    }

    async fn send(
        &self,
        connection: &mut dyn Connection,
        calls: &[&Call],
    ) -> Result<Rows, DriverError> {
        let sql = self.table.statements();
        match self.send_as(sql, connection, calls).await {
            Err(error) if self.table.falls_back(sql, &error) => {
                self.send_as(self.table.statements(), connection, calls).await
            }
            result => result,
        }
    }

    async fn send_as(
        &self,
        sql: &Statements,
        connection: &mut dyn Connection,
        calls: &[&Call],
    ) -> Result<Rows, DriverError> {
        let columns = Columns::of(calls);
        let arrays = columns.arguments();
        let (sql, arguments): (&str, &[Argument<'_>]) = match calls[0] {
            Call::Read(_) => (&sql.read, &arrays[..1]),
            Call::Insert(..) => (&sql.insert, &arrays[..6]),
            Call::Replace(..) => (&sql.replace, &arrays),
            Call::ReadWhole(id) => (&sql.read_whole, &[Bytes(id.as_str().as_bytes())]),
            Call::Remove(id, expected) => {
                (&sql.remove, &[Bytes(id.as_str().as_bytes()), Integer(signed(*expected))])
            }
            // Only a statement that has just failed for lack of due times gets here.
            Call::Scan(Scan::Due, _) if !self.table.has_schedule() => return Ok(Vec::new()),
            Call::Scan(Scan::Due, range) => (
                &sql.due,
                &[
                    Bytes(&range.after),
                    Bytes(&range.prefix),
                    Integer(range.limit),
                    Integer(range.due_from),
                ],
            ),
            Call::Scan(scan, range @ Range { group: Some(group), .. }) => (
                if *scan == Scan::Count { &sql.count_group } else { &sql.list_group },
                &[
                    Bytes(&range.after),
                    Bytes(&range.before),
                    Integer(range.limit),
                    Integer(group.number().into()),
                ],
            ),
            Call::Scan(scan, range) => (
                match scan {
                    Scan::Count => &sql.count,
                    _ if range.unsettled_only => &sql.list_unsettled,
                    _ => &sql.list,
                },
                &[Bytes(&range.after), Bytes(&range.before), Integer(range.limit)],
            ),
            Call::HasSchedule => (HAS_SCHEDULE, &[Bytes(self.table.name.quoted().as_bytes())]),
            Call::Purge => (&sql.purge, &[]),
            Call::Terminate(tag) => (lending::TERMINATE, &tag.halves().map(Integer)),
        };
        at_any_isolation_level(connection, sql, arguments).await
    }
}

/// Runs one statement. If a stricter default isolation level makes it fail, it runs again under
/// READ COMMITTED, which is all that it needs and where it cannot fail so.
async fn at_any_isolation_level(
    connection: &mut dyn Connection,
    sql: &str,
    arguments: &[Argument<'_>],
) -> Result<Rows, DriverError> {
    match connection.query(sql, arguments).await {
        Err(error) if error.is(sqlstate::SERIALIZATION_FAILURE) => {
            connection.run("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
            let rows = connection.query(sql, arguments).await;
            connection.run(if rows.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
            rows
        }
        result => result,
    }
}

/// A batch as one array for each of its fields.
#[derive(Default)]
struct Columns<'a> {
    ids: Vec<&'a [u8]>,
    versions: Vec<i64>,
    groups: Vec<i64>,
    lives: Vec<i64>,
    records: Vec<&'a [u8]>,
    lock_keys: Vec<i64>,
    expected: Vec<i64>,
}

impl<'a> Columns<'a> {
    fn of(calls: &[&'a Call]) -> Self {
        let mut columns = Self::default();
        for call in calls {
            match call {
                Call::Read(id) => columns.ids.push(id.as_str().as_bytes()),
                Call::Insert(id, write) => columns.push_write(id, write),
                Call::Replace(id, write, expected) => {
                    columns.push_write(id, write);
                    columns.expected.push(signed(*expected));
                }
                _ => {}
            }
        }
        columns
    }

    fn push_write(&mut self, id: &'a RecordId, write: &'a Write) {
        self.ids.push(id.as_str().as_bytes());
        self.versions.push(signed(write.version()));
        self.groups.push(group(write));
        self.lives.push(life(write));
        self.records.push(write.bytes());
        self.lock_keys.push(lock_key(id));
    }

    fn arguments(&self) -> [Argument<'_>; 7] {
        [
            BytesArray(&self.ids),
            IntegerArray(&self.versions),
            IntegerArray(&self.groups),
            IntegerArray(&self.lives),
            BytesArray(&self.records),
            IntegerArray(&self.lock_keys),
            IntegerArray(&self.expected),
        ]
    }
}

/// A connection that has rested for longer is tested before a call is risked on it.
const TRUSTED_REST: Duration = Duration::from_millis(100);
const TEST_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(60);

/// The least time that the database gets to answer, even if nobody waits for the answer any more.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Runs `work` for at least `patience`, and after that for as long as it is awaited.
///
/// So the callers' own time limit says when a connection counts as silent, and yet callers that give
/// up quickly cost no connection.
pub(super) async fn while_awaited<T>(
    patience: Duration,
    is_awaited: impl Fn() -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let abandoned = async {
        sleep(patience).await;
        while is_awaited() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        biased;
        output = work => Some(output),
        () = abandoned => None,
    }
}

/// The store's own connections, which the application cannot exhaust.
pub(super) struct Connections {
    driver: Arc<dyn Driver>,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// The last one is the most recently used.
    connections: Vec<Own>,
    /// When a connection last went bad. Those that are older probably lead to the same place.
    last_fault: Option<Instant>,
}

pub(super) struct Own {
    connection: Box<dyn Connection>,
    opened_at: Instant,
    used_at: Instant,
}

impl Connections {
    pub(super) fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn take(&self, is_awaited: impl Fn() -> bool) -> Result<Own, BoxError> {
        self.close_stale();
        if self.driver.is_closed() {
            return Err("the pool is closed".into());
        }
        let rested = self.idle().connections.pop();
        if let Some(mut own) = rested {
            if own.used_at.elapsed() < TRUSTED_REST {
                return Ok(own);
            }
            match timeout(TEST_TIMEOUT, own.connection.run("SELECT")).await {
                Ok(Ok(())) => return Ok(own),
                _ => self.condemn(own),
            }
        }
        let connecting = while_awaited(PATIENCE, is_awaited, self.driver.connect());
        let connected = connecting.await.ok_or("the database accepted no connection in time")?;
        let connection = connected.map_err(|error| error.cause)?;
        Ok(Own { connection, opened_at: Instant::now(), used_at: Instant::now() })
    }

    fn put_back(&self, own: Own) {
        self.idle().connections.push(Own { used_at: Instant::now(), ..own });
    }

    /// Closes a connection that is broken, silent or read-only, and the others of its time.
    fn condemn(&self, own: Own) {
        let mut idle = self.idle();
        if idle.last_fault.is_none_or(|fault| fault < own.opened_at) {
            idle.last_fault = Some(Instant::now());
        }
    }

    fn close_stale(&self) {
        let (is_closed, lifetime) = (self.driver.is_closed(), self.driver.max_lifetime());
        let now = Instant::now();
        let Idle { connections, last_fault } = &mut *self.idle();
        connections.retain(|own| {
            !is_closed
                && now - own.used_at < MAX_REST
                && lifetime.is_none_or(|lifetime| now - own.opened_at < lifetime)
                && last_fault.is_none_or(|fault| fault <= own.opened_at)
        });
    }
}
