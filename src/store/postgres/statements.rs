//! The store's SQL. None of it comes from a request.
//!
//! A transaction that has claimed an id holds the id's advisory lock exclusively, so that others can
//! turn back at once instead of waiting on a row that they cannot see. The lock is only that signal:
//! it is the primary key that stops a second claim.
//!
//! [`row`](super::row) has the forms of the arguments and the answers.

use super::{
    lending,
    row::{APPLIED, LOCKED, MISSED, UNSETTLED},
    schema::TableName,
};
use crate::store::sql::MAX_ROWS;

/// `now()` would be the start of a handler's transaction.
const NOW: &str = "statement_timestamp()";

const LIVE: &str = "(r.expires_at IS NULL OR r.expires_at > statement_timestamp())";

const OVERWRITE: &str = "UPDATE SET version = excluded.version, unsettled = excluded.unsettled, \
    written_at = excluded.written_at, expires_at = excluded.expires_at, record = excluded.record";

/// A statement gives up on a row that another session has locked, so that it holds up no other call
/// for long. This is a condition that always holds.
const IMPATIENT: &str = "(SELECT set_config('lock_timeout', '100ms', true)) IS NOT NULL";

/// A larger record is left out of the answer to a batch, and is then read by itself.
const MAX_SHARED_RECORD: usize = 32 << 10;

/// One write, as `c`, from `$1` to `$4`.
const ONE_WRITE: &str =
    "(SELECT $1::bytea AS id, $2::bigint AS version, $3::bigint AS life, $4::bytea AS record) AS c";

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
    pub(super) remove: String,
    pub(super) list: String,
    pub(super) list_unsettled: String,
    pub(super) purge: String,
    /// The claims in a transaction take a write and a lock key. This one is for no row at all.
    pub(super) claim_new: String,
    pub(super) claim_expired: String,
    /// Also takes the expected version.
    pub(super) claim_version: String,
    /// Takes a write and the expected version. If it gives no row, its transaction must not commit.
    pub(super) settle: String,
    /// Takes the same and a [`lending::Tag`], for a handler that committed the transaction itself.
    pub(super) settle_committed: String,
}

impl Statements {
    pub(super) fn new(name: &TableName) -> Self {
        let (table, oid) = (name.quoted(), name.oid());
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
                "INSERT INTO {table} AS r (id, version, unsettled, written_at, expires_at, record) \
                 {rows} ON CONFLICT (id) DO {action} RETURNING r.id, r.version"
            )
        };
        let row = |version: &str| format!("c.id, {version}, {}, c.record", times("c.life"));
        let applied = "(c.id, c.version) IN (SELECT id, version FROM put)";

        // Ids go in order, so that two replicas' batches cannot deadlock, and each id only once.
        let distinct = format!("SELECT DISTINCT ON (c.id) {} FROM call AS c", row("c.version"));
        let shared_lock = format!("pg_try_advisory_xact_lock_shared(c.key # {oid})");
        let insert = format!(
            "WITH call AS (SELECT c.*, entry, CASE WHEN entry IS NULL THEN {shared_lock} END AS free \
                           FROM {} {look_up} ON true), \
             put AS ({}) SELECT {} || coalesce(entry, '') AS answer FROM call AS c ORDER BY n",
            calls(5),
            put(
                &format!("{distinct} WHERE free AND {IMPATIENT} ORDER BY c.id, n"),
                &format!("{OVERWRITE} WHERE NOT {LIVE}"),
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
            calls(6),
            put(&format!("{distinct}, {held} ORDER BY c.id, n"), OVERWRITE),
            verdict(applied),
        );

        // Under SERIALIZABLE, a scan would lock its index page or the whole table against other
        // keys' claims. `ON CONFLICT` finds a row without one, so a claim scans only once it has
        // failed, and its transaction is then rolled back.
        let claim = |version: &str, action: &str| {
            let claimed = "EXISTS (SELECT FROM put WHERE version = $2)";
            format!(
                "WITH lock AS (SELECT pg_try_advisory_xact_lock($5::bigint # {oid}) AS free), \
                 put AS ({}), found AS MATERIALIZED ({}) \
                 SELECT {} || coalesce(entry, '') AS answer FROM lock LEFT JOIN found ON true",
                put(&format!("SELECT {} FROM {ONE_WRITE}, lock WHERE free", row(version)), action),
                select("r.record", &format!("NOT {claimed} AND r.id = $1")),
                verdict(claimed),
            )
        };
        // Where a row was expected and there is none, the one inserted has the expected version, and
        // so does not count.
        let overwrite_version = |expected: &str| {
            let overwrite = OVERWRITE.replace("excluded.version", "$2");
            format!("{overwrite} WHERE r.version = {expected} AND {LIVE}")
        };
        let settle = put(
            &format!("SELECT {} FROM {ONE_WRITE}", row("$5::bigint")),
            &overwrite_version("$5"),
        );

        // The upper bound is applied last. A planner that sees both bounds may take the range for
        // a small one, and sort all the rest of it for every page.
        let list = |condition| {
            format!(
                "SELECT int4send(length(id)) || id || entry AS answer \
                 FROM ({} ORDER BY id LIMIT $3::bigint) AS page WHERE id < $2::bytea ORDER BY id",
                select("r.record", condition),
            )
        };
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
                "DELETE FROM {table} AS r WHERE id = $1::bytea AND version = $2::bigint AND {LIVE} \
                 AND {IMPATIENT} RETURNING ''::bytea AS answer"
            ),
            list: list("id > $1::bytea"),
            list_unsettled: list("id > $1::bytea AND unsettled"),
            // By id, because a row's address is unique only within one partition.
            purge: format!(
                "DELETE FROM {table} WHERE id = ANY (ARRAY(SELECT id FROM {table} \
                 WHERE expires_at <= {NOW} ORDER BY expires_at LIMIT {MAX_ROWS} FOR UPDATE SKIP LOCKED)) \
                 AND (expires_at <= {NOW}) IS TRUE RETURNING ''::bytea AS answer"
            ),
            claim_new: claim("c.version", "NOTHING"),
            claim_expired: claim("c.version", &format!("{OVERWRITE} WHERE NOT {LIVE}")),
            claim_version: claim("$6::bigint", &overwrite_version("$6")),
            settle: format!(
                "WITH put AS ({settle}) SELECT boolsend(ARRAY[{}] IS NOT NULL) AS answer \
                 FROM put WHERE version = $2",
                lending::resume_handlers_settings(),
            ),
            settle_committed: format!(
                "UPDATE {table} AS r SET (version, unsettled, written_at, expires_at, record) \
                 = ($2::bigint, {}, $4::bytea) WHERE id = $1::bytea AND version = $5::bigint AND {} \
                 RETURNING ''::bytea AS answer",
                times("$3::bigint"),
                lending::was_committed_whole("$6::bigint"),
            ),
        }
    }
}

/// The columns `unsettled`, `written_at` and `expires_at` of a write.
fn times(life: &str) -> String {
    format!(
        "{life} = {UNSETTLED}, {NOW}, \
         CASE WHEN {life} >= 0 THEN {NOW} + {life} * interval '1 millisecond' END"
    )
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
    const COLUMNS: [(&str, &str); 6] = [
        ("id", "bytea"),
        ("version", "bigint"),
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
