//! The store's SQL. None of it comes from a request.
//!
//! A transaction that has claimed an id holds the id's advisory lock exclusively, so that others can
//! turn back at once instead of waiting on a row that they cannot see. The lock is only that signal:
//! it is the primary key that stops a second claim.
//!
//! Every answer is one `bytea`, so that a driver decodes nothing. Its numbers are big-endian.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use sha2::{Digest, Sha256};

use super::{
    driver::{Argument, DriverError, sqlstate},
    lending::{self, LOCK_TIMEOUT},
    schema::{DUE, TableName, namespace},
};
use crate::store::{
    Entry, RecordId, StoreError, Version, Write,
    sql::{self, MAX_ROWS},
};

/// `now()` would be the start of a handler's transaction.
const NOW: &str = "statement_timestamp()";

const LIVE: &str = "(r.expires_at IS NULL OR r.expires_at > statement_timestamp())";

/// A statement gives up on a row that another session has locked, so that it holds up no other call
/// for long. This is a condition that always holds.
const IMPATIENT: &str = "(SELECT set_config('lock_timeout', '100ms', true)) IS NOT NULL";

/// A larger record is left out of the answer to a batch, and is then read by itself.
const MAX_SHARED_RECORD: usize = 32 << 10;

/// One write, as `c`, from `$1` to `$5`.
const ONE_WRITE: &str = "(SELECT $1::bytea AS id, $2::bigint AS version, $3::bigint AS grouped, \
    $4::bigint AS life, $5::bytea AS record) AS c";

/// A table, with the statements for the columns that it has.
pub(super) struct Table {
    pub(super) name: TableName,
    current: Statements,
    /// For a table that has not been given the columns for due times.
    unscheduled: Statements,
    has_schedule: AtomicBool,
}

impl Table {
    pub(super) fn new(name: TableName) -> Self {
        let [current, unscheduled] = [true, false].map(|has| Statements::new(&name, has));
        Self { name, current, unscheduled, has_schedule: AtomicBool::new(true) }
    }

    pub(super) fn statements(&self) -> &Statements {
        if self.has_schedule() { &self.current } else { &self.unscheduled }
    }

    /// It is taken to be so until a statement shows otherwise.
    pub(super) fn has_schedule(&self) -> bool {
        self.has_schedule.load(Relaxed)
    }

    pub(super) fn set_has_schedule(&self, has_schedule: bool) {
        if self.has_schedule.swap(has_schedule, Relaxed) && !has_schedule {
            tracing::warn!(
                table = self.name.quoted(),
                "the idempotency table has no due times, so recovery reads every unsettled record; \
                 call `create_schema` as the table's owner, or run the statements of `schema_sql`"
            );
        }
    }

    /// Whether one of `used` failed for lack of due times. If so, later statements do without.
    pub(super) fn falls_back(&self, used: &Statements, error: &DriverError) -> bool {
        let falls_back = std::ptr::eq(used, &self.current) && error.is(sqlstate::NO_SUCH_COLUMN);
        if falls_back {
            self.set_has_schedule(false);
        }
        falls_back
    }
}

pub(super) struct Statements {
    /// Takes ids, and answers for each.
    pub(super) read: String,
    /// Takes one id, and leaves no record out.
    pub(super) read_whole: String,
    /// Takes writes and lock keys, and answers for each. It reads first, so a replay writes and
    /// locks nothing.
    pub(super) insert: String,
    /// Takes writes, lock keys and expected versions, and answers for each. It passes over a row
    /// that is locked, and so never waits.
    pub(super) replace: String,
    /// It too passes over a row that is locked.
    pub(super) remove: String,
    /// The listings and counts take the bounds of the ids, and a limit.
    pub(super) list: String,
    pub(super) list_unsettled: String,
    /// Also takes a group. A table without due times has no groups, and lists all.
    pub(super) list_group: String,
    pub(super) count: String,
    pub(super) count_group: String,
    /// Takes the last id, a prefix, a limit and the last due time.
    pub(super) due: String,
    pub(super) purge: String,
    /// The claims in a transaction take a write and a lock key. This one is for no row at all.
    pub(super) claim_new: String,
    pub(super) claim_expired: String,
    /// Also takes the expected version.
    pub(super) claim_version: String,
    /// Takes a write, the expected version and a [`lending::Tag`], and keeps them in the transaction's
    /// variables. It works whatever the handler has set, and answers whether no savepoint was lost.
    pub(super) stage: String,
    /// Writes what was staged, or fails. It has no arguments, so it can share a script with `COMMIT`, and
    /// yet the record is in no statement's text.
    pub(super) settle: String,
    /// Takes the same as `stage`, for a handler that committed the transaction itself.
    pub(super) settle_committed: String,
}

impl Statements {
    fn new(name: &TableName, has_schedule: bool) -> Self {
        let (table, oid) = (name.quoted(), name.oid());
        let (columns, values): (Vec<_>, Vec<_>) = written_columns(has_schedule).into_iter().unzip();
        let excluded: Vec<_> = columns.iter().map(|column| format!("excluded.{column}")).collect();
        let (columns, values, excluded) =
            (columns.join(", "), values.join(", "), excluded.join(", "));
        let set =
            |version: &str| format!("UPDATE SET (version, {columns}) = ({version}, {excluded})");
        let overwrite = set("excluded.version");
        let select = |record: &str, condition: &str| {
            format!(
                "SELECT r.id, int8send(r.version) || boolsend(r.unsettled) \
                 || timestamptz_send(r.written_at) || timestamptz_send({NOW}) \
                 || timestamptz_send(coalesce(r.expires_at, 'infinity')) \
                 || int4send(octet_length(r.record)) || {record} AS entry \
                 FROM {table} AS r WHERE {condition} AND {LIVE}"
            )
        };
        // The limit keeps the planner from a join, which for a table that is still small would scan
        // it whole, and go on doing so as it grows.
        let small = format!(
            "CASE WHEN octet_length(r.record) > {MAX_SHARED_RECORD} THEN '' ELSE r.record END"
        );
        let look_up =
            format!("LEFT JOIN LATERAL ({} LIMIT 1) AS found", select(&small, "r.id = c.id"));
        let put = |rows: &str, action: &str| {
            format!(
                "INSERT INTO {table} AS r (id, version, {columns}) \
                 {rows} ON CONFLICT (id) DO {action} RETURNING r.id, r.version"
            )
        };
        let row = |version: &str| format!("c.id, {version}, {values}");
        let applied = "(c.id, c.version) IN (SELECT id, version FROM put)";

        // Ids go in order, so that two replicas' batches cannot deadlock, and each id only once.
        let distinct = format!("SELECT DISTINCT ON (c.id) {} FROM call AS c", row("c.version"));
        let shared_lock = format!("pg_try_advisory_xact_lock_shared(c.key # {oid})");
        let insert = format!(
            "WITH call AS (SELECT c.*, entry, CASE WHEN entry IS NULL THEN {shared_lock} END AS free \
                           FROM {} {look_up} ON true), \
             put AS ({}) SELECT {} || coalesce(entry, '') AS answer FROM call AS c ORDER BY n",
            calls(6),
            put(
                &format!("{distinct} WHERE free AND {IMPATIENT} ORDER BY c.id, n"),
                &format!("{overwrite} WHERE NOT {LIVE}"),
            ),
            verdict(applied),
        );
        // Only a settled row can have been taken over by a transaction. An owner's own writes must
        // not be turned back by a duplicate that has the advisory lock for a moment. The row's lock
        // makes it certain that the insert conflicts.
        let held = format!(
            "LATERAL (SELECT FROM {table} AS r WHERE r.id = c.id AND r.version = expected AND {LIVE} \
             AND (r.unsettled OR free) FOR NO KEY UPDATE SKIP LOCKED) AS held"
        );
        let replace = format!(
            "WITH call AS (SELECT c.*, {shared_lock} AS free FROM {}), \
             put AS ({}) SELECT {} AS answer FROM call AS c ORDER BY n",
            calls(7),
            put(&format!("{distinct}, {held} ORDER BY c.id, n"), &overwrite),
            verdict(applied),
        );

        // Under SERIALIZABLE, a scan would lock its index page or the whole table against other
        // keys' claims. `ON CONFLICT` finds a row without one, so a claim scans only once it has
        // failed, and its transaction is then rolled back.
        let claim = |version: &str, action: &str| {
            let claimed = "EXISTS (SELECT FROM put WHERE version = $2)";
            format!(
                "WITH lock AS (SELECT pg_try_advisory_xact_lock($6::bigint # {oid}) AS free, \
                     current_setting('lock_timeout') AS patience, set_config('lock_timeout', {LOCK_TIMEOUT}, true)), \
                 put AS ({}), found AS MATERIALIZED ({}) \
                 SELECT {} || coalesce(entry, '') AS answer FROM lock LEFT JOIN found ON true",
                put(&format!("SELECT {} FROM {ONE_WRITE}, lock WHERE free", row(version)), action),
                select("r.record", &format!("NOT {claimed} AND r.id = $1")),
                verdict(&format!(
                    "CASE WHEN {claimed} THEN set_config('lock_timeout', patience, true) END IS NOT NULL"
                )),
            )
        };
        // Where a row was expected and there is none, the one inserted has the expected version, and
        // so does not count.
        let overwrite_version = |expected: &str, version: &str| {
            format!("{} WHERE r.version = {expected} AND {LIVE}", set(version))
        };
        let [version, expected] = ["version", "expected"].map(staged_number);
        let staged = format!(
            "(SELECT {} AS id, {version} AS version, {} AS grouped, {} AS life, {} AS record) AS c",
            staged_bytes("id"),
            staged_number("grouped"),
            staged_number("life"),
            staged_bytes("record"),
        );
        let settle = put(
            &format!("SELECT {} FROM {staged}", row(&expected)),
            &overwrite_version(&expected, &version),
        );

        // Statistics may be stale or missing, and no scan may then sort all the rest for every page. A
        // planner prefers an index's order if it cannot see the limit and expects several rows. So what
        // would narrow its estimate is applied last, or in a form that it takes to hold for most rows.
        let list = |condition: &str, order: &str| {
            format!(
                "SELECT int4send(length(id)) || id || entry AS answer \
                 FROM ({} ORDER BY {order} LIMIT (SELECT $3::bigint)) AS page WHERE id < $2::bytea ORDER BY id",
                select("r.record", condition),
            )
        };
        let count = |condition: &str, order: &str| {
            format!(
                "SELECT int8send(count(*)) AS answer FROM (SELECT id FROM {table} WHERE {condition} \
                 ORDER BY {order} LIMIT (SELECT $3::bigint)) AS counted WHERE id < $2::bytea"
            )
        };
        let unsettled = "unsettled AND id > $1::bytea";
        // With an equality, the index of all unsettled rows would give the order too.
        let (in_group, by_group) = match has_schedule {
            true => (
                "unsettled AND (group_number, id) > ((SELECT $4::bigint::smallint), $1::bytea) \
                 AND group_number <= (SELECT $4::bigint::smallint)",
                "group_number, id",
            ),
            false => ("unsettled AND id > $1::bytea AND $4::bigint IS NOT NULL", "id"),
        };
        // Times further than 10^17 microseconds from the year 2000 are no row's.
        let due = format!(
            "SELECT timestamptz_send({DUE}) || id AS answer FROM {table} WHERE unsettled \
             AND {} = (SELECT {}) AND (substr(id, 1, length($2::bytea)) = $2::bytea)::int <> 0 \
             AND ({DUE}, id) > ((SELECT CASE WHEN $4::bigint < -1e17 THEN '-infinity' \
                 ELSE timestamptz '2000-01-01Z' + least($4::bigint, 1e17) * interval '1 microsecond' \
                 END), $1::bytea) \
             AND {DUE} <= {NOW} ORDER BY {DUE}, id LIMIT (SELECT $3::bigint)",
            namespace("id"),
            namespace("$2::bytea"),
        );
        Self {
            read: format!(
                "SELECT coalesce(entry, '') AS answer FROM {} {look_up} ON true ORDER BY n",
                calls(1),
            ),
            read_whole: format!(
                "SELECT entry AS answer FROM ({}) AS found",
                select("r.record", "r.id = $1::bytea"),
            ),
            insert,
            replace,
            remove: format!(
                "DELETE FROM {table} WHERE id = (SELECT id FROM {table} AS r WHERE id = $1::bytea \
                 AND version = $2::bigint AND {LIVE} FOR UPDATE SKIP LOCKED) \
                 AND version = $2::bigint RETURNING ''::bytea AS answer"
            ),
            list: list("id > $1::bytea", "id"),
            list_unsettled: list(unsettled, "id"),
            list_group: list(in_group, by_group),
            count: count(unsettled, "id"),
            count_group: count(in_group, by_group),
            due,
            // By id, because a row's address is unique only within one partition.
            purge: format!(
                "DELETE FROM {table} WHERE id = ANY (ARRAY(SELECT id FROM {table} \
                 WHERE expires_at <= {NOW} ORDER BY expires_at LIMIT {MAX_ROWS} FOR UPDATE SKIP LOCKED)) \
                 AND (expires_at <= {NOW}) IS TRUE RETURNING ''::bytea AS answer"
            ),
            claim_new: claim("c.version", "NOTHING"),
            claim_expired: claim("c.version", &format!("{overwrite} WHERE NOT {LIVE}")),
            claim_version: claim("$7::bigint", &overwrite_version("$7", "$2")),
            stage: format!(
                "SELECT boolsend(ARRAY[\
                     set_config('idempotency.id', encode($1::bytea, 'base64'), true), \
                     set_config('idempotency.version', $2::bigint::text, true), \
                     set_config('idempotency.grouped', $3::bigint::text, true), \
                     set_config('idempotency.life', $4::bigint::text, true), \
                     set_config('idempotency.record', encode($5::bytea, 'base64'), true), \
                     set_config('idempotency.expected', $6::bigint::text, true)\
                 ] IS NOT NULL AND coalesce({}, false)) AS answer",
                lending::is_whole("$7::bigint"),
            ),
            // Asking for a setting that does not exist is how plain SQL raises an error with a text.
            settle: format!(
                "WITH put AS ({settle}) SELECT CASE WHEN EXISTS (SELECT FROM put WHERE version = {version}) \
                 THEN ARRAY[{}]::text ELSE current_setting('the record has changed hands') END",
                lending::resume_handlers_settings(),
            ),
            settle_committed: format!(
                "UPDATE {table} AS r SET (version, {columns}) = (c.version, {values}) FROM {ONE_WRITE} \
                 WHERE r.id = c.id AND r.version = $6::bigint AND {} RETURNING ''::bytea AS answer",
                lending::is_whole("$7::bigint"),
            ),
        }
    }
}

fn staged_number(name: &str) -> String {
    format!("current_setting('idempotency.{name}')::bigint")
}

fn staged_bytes(name: &str) -> String {
    format!("decode(current_setting('idempotency.{name}'), 'base64')")
}

/// The columns after `version`, each with its value for the write `c`.
fn written_columns(has_schedule: bool) -> Vec<(&'static str, String)> {
    let deadline = |condition: &str| {
        format!(
            "CASE WHEN {condition} AND c.life >= 0 THEN {NOW} + c.life * interval '1 millisecond' END"
        )
    };
    let (settled, unsettled) =
        (format!("c.grouped = {SETTLED}"), format!("c.grouped <> {SETTLED}"));
    let mut columns = vec![
        ("unsettled", unsettled.clone()),
        ("written_at", NOW.to_owned()),
        ("expires_at", deadline(&settled)),
        ("record", "c.record".to_owned()),
    ];
    if has_schedule {
        columns.extend([
            ("group_number", "greatest(c.grouped, 0)".to_owned()),
            ("due_at", deadline(&unsettled)),
            ("due_version", format!("CASE WHEN {unsettled} THEN c.version END")),
        ]);
    }
    columns
}

/// The first byte of the answer to a write.
fn verdict(applied: &str) -> String {
    let [yes, locked, missed] = [APPLIED, LOCKED, MISSED].map(char::from);
    format!(
        "CASE WHEN {applied} THEN '{yes}' WHEN NOT free THEN '{locked}' ELSE '{missed}'::bytea END"
    )
}

/// A batch as the rows `c`, numbered `n`, from the first so many arrays.
///
/// Each array is behind a subquery. A planner that saw its length would plan every short batch anew.
fn calls(arrays: usize) -> String {
    const COLUMNS: [(&str, &str); 7] = [
        ("id", "bytea"),
        ("version", "bigint"),
        ("grouped", "bigint"),
        ("life", "bigint"),
        ("record", "bytea"),
        ("key", "bigint"),
        ("expected", "bigint"),
    ];
    let columns = COLUMNS[..arrays].iter().zip(1..);
    let (names, arrays): (Vec<_>, Vec<_>) =
        columns.map(|((name, kind), n)| (*name, format!("(SELECT ${n}::{kind}[])"))).unzip();
    format!("unnest({}) WITH ORDINALITY AS c ({}, n)", arrays.join(", "), names.join(", "))
}

/// Stands for the group of a settled write.
const SETTLED: i64 = -1;

/// Stands for the life of a write that never expires or is never due.
const FOR_EVER: i64 = -1;

/// The answer to a write is one of these, and then what was found in its way, if the statement looked.
const APPLIED: u8 = b'a';
const LOCKED: u8 = b'l';
const MISSED: u8 = b'm';

/// The year 2000, from which PostgreSQL counts its microseconds.
const EPOCH: i64 = 946_684_800_000_000;

pub(super) fn group(write: &Write) -> i64 {
    write.group().map_or(SETTLED, |group| group.number().into())
}

pub(super) fn life(write: &Write) -> i64 {
    sql::life(write).unwrap_or(FOR_EVER)
}

/// An id's share of its lock's key. Replicas of different releases must agree on it.
pub(super) fn lock_key(id: &RecordId) -> i64 {
    Sha256::digest(id.as_str()).as_slice().get_i64()
}

/// A write's id, version, group, life and record, and then `further` numbers.
pub(super) fn write_arguments<'a>(
    id: &'a RecordId,
    write: &'a Write,
    further: impl IntoIterator<Item = i64>,
) -> Vec<Argument<'a>> {
    let first = [
        Argument::Bytes(id.as_str().as_bytes()),
        Argument::Integer(sql::signed(write.version())),
        Argument::Integer(group(write)),
        Argument::Integer(life(write)),
        Argument::Bytes(write.bytes()),
    ];
    first.into_iter().chain(further.into_iter().map(Argument::Integer)).collect()
}

/// What a statement saw under an id.
pub(super) enum Found {
    Nothing,
    Entry(Entry),
    /// A record that was too large for the answer to a batch.
    LeftOut,
}

impl Found {
    pub(super) fn decode(mut answer: Bytes) -> Result<Self, StoreError> {
        /// The version, the unsettled flag, three times and the record's length.
        const HEAD: usize = 8 + 1 + 3 * 8 + 4;
        match answer.len() {
            0 => return Ok(Self::Nothing),
            1..HEAD => return Err(malformed()),
            _ => {}
        }
        let (version, unsettled) = (Version::from_bits(answer.get_u64()), answer.get_u8() != 0);
        let [written_at, now, expires_at] = [(); 3].map(|()| answer.get_i64());
        if answer.get_u32() as usize != answer.len() {
            return Ok(Self::LeftOut);
        }
        let time = |micros: i64| sql::time(micros.saturating_add(EPOCH));
        let entry = Entry::new(answer, version, time(written_at)?, time(now)?);
        let expires_at = (expires_at != i64::MAX).then(|| time(expires_at)).transpose()?;
        Ok(Self::Entry(entry.with_unsettled(unsettled).with_expiry(expires_at)))
    }

    pub(super) fn entry(self) -> Option<Entry> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }
}

/// What a writing statement did and saw.
pub(super) struct Attempt {
    pub(super) is_applied: bool,
    /// Whether another transaction has the id's advisory lock.
    pub(super) is_locked: bool,
    /// The live row, as of the statement's start.
    pub(super) found: Found,
}

impl Attempt {
    pub(super) fn decode(rows: Vec<Vec<u8>>) -> Result<Self, StoreError> {
        let mut answer = first(rows);
        let verdict = answer.try_get_u8().map_err(|_| malformed())?;
        let found = Found::decode(answer)?;
        Ok(Self { is_applied: verdict == APPLIED, is_locked: verdict == LOCKED, found })
    }
}

pub(super) fn is_applied(rows: &[Vec<u8>]) -> bool {
    rows.first().is_some_and(|answer| answer.first() == Some(&APPLIED))
}

/// The first row, or no bytes.
pub(super) fn first(rows: Vec<Vec<u8>>) -> Bytes {
    rows.into_iter().next().unwrap_or_default().into()
}

/// A row of a listing: the id's length, the id and the entry.
pub(super) fn listed(row: Vec<u8>) -> (Vec<u8>, Result<Entry, StoreError>) {
    let mut row = Bytes::from(row);
    let length = row.try_get_u32().unwrap_or_default() as usize;
    let id = row.split_to(length.min(row.len())).to_vec();
    (id, Found::decode(row).and_then(|found| found.entry().ok_or_else(malformed)))
}

pub(super) fn malformed() -> StoreError {
    StoreError::unavailable("the driver's answer does not fit the statement")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_key_is_the_start_of_the_ids_digest() {
        // printf '\037acme\037k' | sha256sum
        let key = lock_key(&RecordId::new("", "acme", "k").unwrap());
        assert_eq!(key, 0x71c3_5cb3_f32c_053c_u64.cast_signed());
    }
}
