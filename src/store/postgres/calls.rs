//! Sends a batch of calls as one statement, on a connection of the store's own.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{
    Argument::{self, Bytes, BytesArray, Integer, IntegerArray},
    Connection, DriverError,
    connections::{Connections, Own, PATIENCE, while_awaited},
    driver::sqlstate,
    lending::{self, Tag},
    row::{self, life, lock_key},
    statements::Statements,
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
    List(Range),
    Purge,
    Terminate(Tag),
}

/// A call's rows, or `None` if it would have had to wait for a lock.
pub(super) type Answer = Option<Vec<Vec<u8>>>;

pub(super) struct Sender {
    connections: Arc<Connections>,
    statements: Arc<Statements>,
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
            Ok(_) => batch.fail(StoreError::unavailable, row::malformed().into()),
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
    pub(super) fn new(connections: Arc<Connections>, statements: Arc<Statements>) -> Self {
        Self { connections, statements, silences: AtomicU32::new(0) }
    }

    async fn send(
        &self,
        connection: &mut dyn Connection,
        calls: &[&Call],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        let (sql, columns) = (&*self.statements, Columns::of(calls));
        let arrays = columns.arguments();
        let (sql, arguments): (&str, &[Argument<'_>]) = match calls[0] {
            Call::Read(_) => (&sql.read, &arrays[..1]),
            Call::Insert(..) => (&sql.insert, &arrays[..5]),
            Call::Replace(..) => (&sql.replace, &arrays),
            Call::ReadWhole(id) => (&sql.read_whole, &[Bytes(id.as_str().as_bytes())]),
            Call::Remove(id, expected) => {
                (&sql.remove, &[Bytes(id.as_str().as_bytes()), Integer(signed(*expected))])
            }
            Call::List(range) => (
                if range.unsettled_only { &sql.list_unsettled } else { &sql.list },
                &[Bytes(&range.after), Bytes(&range.before), Integer(range.limit as i64)],
            ),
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
) -> Result<Vec<Vec<u8>>, DriverError> {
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
        self.lives.push(life(write));
        self.records.push(write.bytes());
        self.lock_keys.push(lock_key(id));
    }

    fn arguments(&self) -> [Argument<'_>; 6] {
        [
            BytesArray(&self.ids),
            IntegerArray(&self.versions),
            IntegerArray(&self.lives),
            BytesArray(&self.records),
            IntegerArray(&self.lock_keys),
            IntegerArray(&self.expected),
        ]
    }
}
