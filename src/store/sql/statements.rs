//! The statements that differ between databases only in how they spell time.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::BATCH;

/// Pieces of SQL. None comes from a request.
pub(in crate::store) struct Dialect {
    /// The table's quoted name.
    pub(in crate::store) table: String,
    /// The time of this statement.
    pub(in crate::store) now: &'static str,
    /// `$4` milliseconds, as something to add to a time.
    pub(in crate::store) time_to_live: &'static str,
    /// Turns a time into seconds since the Unix epoch.
    pub(in crate::store) seconds: fn(&str) -> String,
    /// The column that says where a row lies.
    pub(in crate::store) address: &'static str,
    /// Picks out the rows whose addresses a subquery gives.
    pub(in crate::store) among: fn(&str) -> String,
}

impl Dialect {
    /// Whether the row `r` has not expired.
    pub(in crate::store) fn live(&self) -> String {
        format!("(r.expires_at IS NULL OR r.expires_at > {})", self.now)
    }

    /// Selects the live [`Row`](super::Row)s that meet a condition.
    pub(in crate::store) fn select(&self, condition: &str) -> String {
        let [written_at, expires_at, now] =
            ["written_at", "expires_at", self.now].map(self.seconds);
        format!(
            "SELECT id, version, unsettled, {written_at}, {expires_at}, {now}, record \
             FROM {} AS r WHERE {condition} AND {}",
            self.table,
            self.live(),
        )
    }

    /// Inserts the row if a condition holds. `action` is for an id that is taken, by the row `r`.
    pub(in crate::store) fn insert(&self, version: &str, condition: &str, action: &str) -> String {
        let Self { table, now, time_to_live, .. } = self;
        format!(
            "INSERT INTO {table} AS r (id, version, unsettled, written_at, expires_at, record) \
             SELECT $1, {version}, $3, {now}, {now} + {time_to_live}, $5 WHERE {condition} \
             ON CONFLICT (id) DO {action}"
        )
    }

    /// Inserts the row if a condition holds and no live row has its id.
    pub(in crate::store) fn insert_if_absent(&self, condition: &str) -> String {
        self.insert("$2", condition, &format!("UPDATE {} WHERE NOT {}", self.set(), self.live()))
    }

    pub(in crate::store) fn set(&self) -> String {
        let Self { now, time_to_live, .. } = self;
        format!(
            "SET version = $2, unsettled = $3, written_at = {now}, \
             expires_at = {now} + {time_to_live}, record = $5"
        )
    }
}

pub(in crate::store) struct Statements {
    pub(super) read: SqlStr,
    pub(in crate::store) replace: SqlStr,
    pub(super) remove: SqlStr,
    pub(super) list: SqlStr,
    pub(super) list_unsettled: SqlStr,
    pub(super) purge: SqlStr,
}

impl Statements {
    pub(super) fn new(dialect: &Dialect) -> Self {
        let Dialect { table, now, address, among, .. } = dialect;
        let (set, live) = (dialect.set(), dialect.live());
        // The upper bound is applied last. A planner that sees both bounds may take the range for
        // a small one, and sort all the rest of it for every page.
        let list = |condition| {
            let page = dialect.select(condition) + " ORDER BY id LIMIT $3";
            statement(format!("SELECT * FROM ({page}) AS page WHERE id < $2 ORDER BY id"))
        };
        let expired = among(&format!(
            "SELECT {address} FROM {table} WHERE expires_at <= {now} \
             ORDER BY expires_at LIMIT {BATCH}"
        ));
        Self {
            read: statement(dialect.select("id = $1")),
            replace: statement(format!(
                "UPDATE {table} AS r {set} WHERE id = $1 AND version = $6 AND {live}"
            )),
            remove: statement(format!(
                "DELETE FROM {table} AS r WHERE id = $1 AND version = $2 AND {live}"
            )),
            list: list("id > $1"),
            list_unsettled: list("id > $1 AND unsettled"),
            purge: statement(format!("DELETE FROM {table} WHERE {address} {expired}")),
        }
    }
}

/// Vouches for SQL that was built from a [`Dialect`], and makes it cheap to clone.
pub(in crate::store) fn statement(sql: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str()
}
