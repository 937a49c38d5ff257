//! The statements that take an id's advisory lock.
//!
//! A transaction that has claimed an id holds its lock exclusively, so that others can turn back at
//! once instead of waiting on a row that they cannot see. The lock is only that signal: it is the
//! primary key that stops a second claim.

use sha2::{Digest, Sha256};
use sqlx::{FromRow, Row as _, SqlStr, postgres::PgRow};

use super::{failure, schema::TableName};
use crate::store::{
    Entry, RecordId, StoreError,
    sql::{self, Argument, Dialect, statement},
};

/// Each binds a write and then the [`lock_key`] as `$6`, and answers with an [`Attempt`].
pub(super) struct Claims {
    /// Inserts outside a transaction. It reads first, so a replay writes and locks nothing.
    pub(super) insert: SqlStr,
    /// Inserts in a transaction, where there is no row at all.
    pub(super) insert_new: SqlStr,
    /// Writes in a transaction over the version `$7`, or over an expired row if that is null.
    pub(super) take_over: SqlStr,
    /// Writes outside a transaction over the version `$7`. No [`Attempt`].
    pub(super) replace: SqlStr,
    /// Writes the final record, if the transaction is still the one numbered `$6`. No [`Attempt`].
    pub(super) settle: SqlStr,
}

impl Claims {
    pub(super) fn new(dialect: &Dialect, name: &TableName) -> Self {
        let (key, set, live) = (format!("$6 # {}", name.oid()), dialect.set(), dialect.live());
        let is_free = "(SELECT free FROM lock)";
        let answer = |applied: &str| {
            format!(
                "SELECT found.*, {is_free} AS free, {applied} AS applied \
                 FROM (SELECT) AS one LEFT JOIN found ON true"
            )
        };

        let insert = format!(
            "WITH found AS ({}), \
             lock AS (SELECT pg_try_advisory_xact_lock_shared({key}) AS free \
                      WHERE NOT EXISTS (SELECT FROM found)), \
             put AS ({} RETURNING txid_current() AS id) {}",
            dialect.select("id = $1"),
            dialect.insert_if_absent(is_free),
            answer("(SELECT id FROM put)"),
        );

        // Under SERIALIZABLE, a scan would lock its index page or the whole table against other
        // keys' claims. `ON CONFLICT` finds a row without one, so these statements scan only once
        // the claim has failed, and their transaction is then rolled back.
        let in_transaction = |put: String| {
            statement(format!(
                "WITH lock AS (SELECT pg_try_advisory_xact_lock({key}) AS free), \
                 put AS ({put} RETURNING version), \
                 claimed AS (SELECT txid_current() AS id FROM put WHERE version = $2), \
                 found AS MATERIALIZED ({}) {}",
                dialect.select("NOT EXISTS (SELECT FROM claimed) AND id = $1"),
                answer("(SELECT id FROM claimed)"),
            ))
        };
        // Where a row was expected and there is none, the one inserted has the version `$7`, and so
        // does not count as a claim.
        let take_over = dialect.insert(
            "coalesce($7, $2)",
            is_free,
            &format!(
                "UPDATE {set} WHERE CASE WHEN {live} THEN r.version END IS NOT DISTINCT FROM $7"
            ),
        );

        // Only a settled row can have been taken over by a transaction. An owner's own writes must
        // not be turned back by a duplicate that has the lock for a moment.
        let replace = format!(
            "UPDATE {} AS r {set} WHERE id = $1 AND version = $7 AND {live} \
             AND CASE WHEN unsettled THEN true ELSE pg_try_advisory_xact_lock_shared({key}) END",
            dialect.table,
        );

        Self {
            replace: statement(replace),
            insert: statement(insert),
            insert_new: in_transaction(dialect.insert("$2", is_free, "NOTHING")),
            take_over: in_transaction(take_over),
            settle: statement(dialect.insert(
                "$2",
                "txid_current_if_assigned() = $6",
                &format!("UPDATE {set} WHERE r.version = $7"),
            )),
        }
    }
}

/// An id's share of its lock's key. Replicas of different releases must agree on it.
pub(super) fn lock_key(id: &RecordId) -> Argument<'static> {
    let digest = Sha256::digest(id.as_str());
    Argument::Integer(digest.first_chunk().copied().map(i64::from_be_bytes))
}

/// What a claiming statement did and saw.
pub(super) struct Attempt {
    /// The number of the transaction that wrote the row, if it was written.
    pub(super) applied: Option<i64>,
    /// The live row, as of the statement's start.
    pub(super) found: Option<Entry>,
    /// Whether another transaction has the lock.
    pub(super) locked: bool,
}

impl Attempt {
    pub(super) fn decode(rows: &[PgRow]) -> Result<Self, StoreError> {
        let row = rows.first().ok_or_else(|| failure(sqlx::Error::RowNotFound))?;
        let id: Option<&[u8]> = row.try_get("id").map_err(failure)?;
        let found = id.map(|_| sql::entry(FromRow::from_row(row).map_err(failure)?));
        Ok(Self {
            applied: row.try_get("applied").map_err(failure)?,
            found: found.transpose()?,
            locked: row.try_get::<Option<bool>, _>("free").map_err(failure)? == Some(false),
        })
    }
}
