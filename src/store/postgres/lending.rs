//! The SQL that fences a transaction while a handler has it.
//!
//! The handler runs inside the savepoint [`SAVEPOINT`]. For as long as that exists, the transaction
//! is the one that was lent, and the handler's writes can be undone alone. All that is set here ends
//! with the transaction, but for one inert variable, so a transaction pooler works.

use crate::store::Version;

pub(super) const SAVEPOINT: &str = "idempotency_claim";

/// What decides which table the record goes to, by what right, and how long it waits for a lock. The
/// first one resets the second.
const SETTINGS: [&str; 4] = ["session_authorization", "role", "search_path", "lock_timeout"];

/// How long the record's write waits for a row that another session has locked.
pub(super) const LOCK_TIMEOUT: &str = "'1s'";

/// Ends the session that holds a [`Tag`], since closing its socket would not stop its statement.
/// That takes the right of the role that logged in.
pub(super) const TERMINATE: &str = "SELECT boolsend(pg_terminate_backend(pid)) AS answer \
    FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 \
    AND classid::bigint = $1::bigint AND objid::bigint = $2::bigint \
    AND (SELECT set_config('role', 'none', true)) IS NOT NULL";

pub(super) const IS_READ_ONLY: &str =
    "SELECT ''::bytea AS answer WHERE current_setting('transaction_read_only')::boolean";

/// Names one lent transaction, which holds it as an advisory lock of two numbers. Unlike a
/// transaction's id or a process's, it is not given out again after a crash.
#[derive(Clone, Copy)]
pub(super) struct Tag(u64);

impl Tag {
    pub(super) fn fresh() -> Self {
        Self(Version::fresh().to_bits())
    }

    pub(super) fn number(self) -> i64 {
        self.0.cast_signed()
    }

    /// Each fits an `integer`, and is not negative.
    pub(super) fn halves(self) -> [i64; 2] {
        [self.number() >> 31, self.number()].map(|half| half & i64::from(i32::MAX))
    }
}

/// What runs just before the handler. `spares` is what [`nest`](super::Transaction::nest) gave.
///
/// The spare savepoints are made while any error ends the session and no table can be found. A
/// driver that falls back to one of them thereby restores those settings, and the session ends
/// before the driver can lose the transaction itself and let later statements commit.
pub(super) fn lend(tag: Tag, spares: &[&str]) -> String {
    let [high, low] = tag.halves();
    let tagged = format!("SELECT pg_advisory_xact_lock({high}, {low}), {}", save("store"));
    let lent = format!("set_config('idempotency.lent', '{}', false)", tag.number());
    if spares.is_empty() {
        return format!("{tagged}, {lent}; SAVEPOINT {SAVEPOINT}");
    }
    let spares: String = spares.iter().rev().map(|name| format!("SAVEPOINT {name}; ")).collect();
    format!(
        "{tagged}; SET LOCAL exit_on_error = on; SET LOCAL search_path = ''; \
         {spares}SET LOCAL exit_on_error TO DEFAULT; \
         SELECT set_config('search_path', current_setting('idempotency.store_search_path'), true), \
         {lent}; SAVEPOINT {SAVEPOINT}"
    )
}

/// Keeps the handler's writes, and readies the transaction for the record. It fails if the transaction
/// is aborted, where COMMIT would quietly roll back. Leaving the savepoint also ends a `READ ONLY`.
pub(super) fn keep() -> String {
    let (save, restore) = (save("handler"), restore("store"));
    format!(
        "RELEASE {SAVEPOINT}; SELECT {save}, {restore}; SET LOCAL lock_timeout = {LOCK_TIMEOUT}"
    )
}

/// Fails unless the handler's savepoint is there, and leaves one in its place.
pub(super) fn check() -> String {
    format!("RELEASE {SAVEPOINT}; SAVEPOINT {SAVEPOINT}")
}

/// Undoes the handler's writes and settings.
pub(super) fn undo() -> String {
    format!("ROLLBACK TO {SAVEPOINT}")
}

/// Expressions that undo what [`keep`] set, because deferred triggers have yet to run.
pub(super) fn resume_handlers_settings() -> String {
    restore("handler")
}

/// Whether the session has lost no spare savepoint of the transaction with this tag, and has not rolled
/// it back. `RESET ALL` makes this false too.
pub(super) fn is_whole(tag: &str) -> String {
    format!("current_setting('idempotency.lent', true) = {tag}::text")
}

fn save(owner: &str) -> String {
    let save =
        |name| format!("set_config('idempotency.{owner}_{name}', current_setting('{name}'), true)");
    SETTINGS.map(save).join(", ")
}

/// What was never saved, or has been wiped by `RESET ALL`, is left as it is.
fn restore(owner: &str) -> String {
    let restore = |name| {
        let saved = format!("current_setting('idempotency.{owner}_{name}', true)");
        format!(
            "CASE WHEN {saved} NOT IN ('', current_setting('{name}')) \
             THEN set_config('{name}', {saved}, true) END"
        )
    };
    SETTINGS.map(restore).join(", ")
}
