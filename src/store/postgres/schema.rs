//! The table's name and definition, and the upgrade of a table that has no due times.

use super::driver::{Argument, Connection, Driver, DriverError};

/// The advisory lock under which tables are created: "idempote" in ASCII.
const SET_UP_LOCK: i64 = 0x6964_656d_706f_7465;

/// None of these rewrites the table.
const ADD_SCHEDULE: &str = "
    ADD COLUMN IF NOT EXISTS group_number smallint NOT NULL DEFAULT 0,
    ADD COLUMN IF NOT EXISTS due_at       timestamptz,
    ADD COLUMN IF NOT EXISTS due_version  bigint";

/// When an unsettled row is due. A writer that knows no due times changes the version alone, and so
/// makes the row due.
pub(super) const DUE: &str = "(CASE WHEN due_version = version THEN due_at ELSE written_at END)";

/// The start of `id`, up to and with its first separator.
pub(super) fn namespace(id: &str) -> String {
    format!("substr({id}, 1, position(decode('1f', 'hex') IN {id}))")
}

/// The suffix and the keys of each index that came with due times.
fn schedule_indexes() -> [(&'static str, String); 2] {
    [
        ("_due", format!("({}, {DUE}, id) WHERE unsettled", namespace("id"))),
        ("_group", "(group_number, id) WHERE unsettled".to_owned()),
    ]
}

/// Gives a row if the table `$1` has the columns for due times.
pub(super) const HAS_SCHEDULE: &str = "SELECT ''::bytea AS answer FROM pg_attribute \
    WHERE attrelid = to_regclass(convert_from($1::bytea, 'UTF8')) AND attname = 'due_version'";

/// Gives a row if an index of the table `$1` is being built, as by a session whose client has died.
const IS_BUILDING: &str = "SELECT ''::bytea AS answer \
    FROM pg_stat_progress_create_index, to_regclass(convert_from($1::bytea, 'UTF8')) AS root \
    WHERE datname = current_database() \
    AND (relid = root OR relid IN (SELECT relid FROM pg_partition_tree(root)))";

/// Gives the next statement on the way to the index with suffix `$2` and keys `$3` on the table `$1`.
///
/// An interrupted build leaves an invalid index, which is dropped. A partitioned table cannot be indexed
/// concurrently, so its partitions are, and its own index then only adopts theirs, under the lock `$4`.
const NEXT_INDEX_STEP: &str = "
    WITH given AS (
        SELECT to_regclass(convert_from($1::bytea, 'UTF8')) AS root,
               convert_from($2::bytea, 'UTF8') AS suffix, convert_from($3::bytea, 'UTF8') AS keys
    ), wanted AS (
        SELECT oid::regclass AS owner, relkind, relnamespace::regnamespace AS schema, keys, root,
               CASE WHEN oid = root THEN relname::text ELSE 'idempotency_' || oid END || suffix AS name
        FROM given, pg_class WHERE (oid = root AND relkind IN ('r', 'p'))
            OR (relkind = 'r' AND oid IN (SELECT relid FROM pg_partition_tree(root)))
    ), found AS (
        SELECT *, (SELECT indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
                   WHERE indrelid = owner AND relname = name) AS is_valid FROM wanted
    )
    SELECT convert_to(CASE
        WHEN relkind = 'p'
            THEN format('%s; CREATE INDEX %I ON %s %s', convert_from($4::bytea, 'UTF8'), name, owner, keys)
        WHEN NOT is_valid THEN format('DROP INDEX CONCURRENTLY %s.%I', schema, name)
        ELSE format('CREATE INDEX CONCURRENTLY %I ON %s %s', name, owner, keys)
    END, 'UTF8') AS answer
    FROM found WHERE is_valid IS NOT TRUE AND NOT EXISTS (SELECT FROM found WHERE owner = root AND is_valid)
    ORDER BY relkind = 'p' LIMIT 1";

/// PostgreSQL cuts longer names short without an error.
const MAX_NAME_BYTES: usize = 63;

/// The longest of the suffixes that name indexes.
const UNSETTLED_INDEX: &str = "_unsettled";

#[derive(Clone, Debug)]
pub(super) struct TableName {
    table: String,
    quoted: String,
}

impl TableName {
    #[track_caller]
    pub(super) fn new(name: &str) -> Self {
        let (schema, table) = match name.split_once('.') {
            Some((schema, table)) => (Some(schema), table),
            None => (None, name),
        };
        let max_table_bytes = MAX_NAME_BYTES - UNSETTLED_INDEX.len();
        assert!(
            !table.contains('.') && !name.contains('\0'),
            "the table name {name:?} must be `table` or `schema.table`, without a NUL"
        );
        assert!(
            (1..=max_table_bytes).contains(&table.len()),
            "the table name {table:?} must have 1 to {max_table_bytes} bytes"
        );
        assert!(
            schema.is_none_or(|schema| (1..=MAX_NAME_BYTES).contains(&schema.len())),
            "the schema name in {name:?} must have 1 to {MAX_NAME_BYTES} bytes"
        );
        let quoted = match schema {
            Some(schema) => format!("{}.{}", quote(schema), quote(table)),
            None => quote(table),
        };
        Self { table: table.to_owned(), quoted }
    }

    pub(super) fn quoted(&self) -> &str {
        &self.quoted
    }

    /// The table's object id, which is the same however its name is spelled.
    pub(super) fn oid(&self) -> String {
        let name = self.quoted().replace('\\', r"\\").replace('\'', "''");
        format!("E'{name}'::regclass::oid::bigint")
    }

    /// Creates the table and its indexes unless the table exists. Tells whether it needs no upgrade.
    pub(super) async fn create(&self, driver: &dyn Driver) -> Result<bool, DriverError> {
        const IS_MISSING: &str = "SELECT ''::bytea AS answer \
            WHERE to_regclass(convert_from($1::bytea, 'UTF8')) IS NULL";
        let mut transaction = driver.begin().await?;
        let lock = format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
             SELECT pg_advisory_xact_lock({SET_UP_LOCK})"
        );
        transaction.run(&lock).await?;
        // `CREATE INDEX IF NOT EXISTS` would stop all writes even where it has nothing to do.
        if self.holds(&mut *transaction, IS_MISSING).await? {
            transaction.run(&self.definition()).await?;
        }
        let is_current = self.next_upgrade_step(&mut *transaction).await?.is_none();
        transaction.commit().await.map(|()| is_current)
    }

    /// Adds what an earlier table lacks, and tells whether that is done or somebody else is at it.
    ///
    /// Two concurrent builds would deadlock, so one replica works at a time. Its lock is held by a
    /// transaction on a second connection, because behind a pooler no lock outlasts a transaction.
    pub(super) async fn upgrade(&self, driver: &dyn Driver) -> Result<bool, DriverError> {
        let mut worker = driver.connect().await?;
        if self.next_upgrade_step(&mut *worker).await?.is_none() {
            return Ok(true);
        }
        let mut guard = driver.connect().await?;
        let lock = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1ms'; \
             SET LOCAL idle_in_transaction_session_timeout = 0; \
             SELECT pg_advisory_xact_lock({SET_UP_LOCK} # {})",
            self.oid(),
        );
        guard.run(&lock).await?;
        if self.holds(&mut *worker, IS_BUILDING).await? {
            return Ok(false);
        }
        while let Some(step) = self.next_upgrade_step(&mut *worker).await? {
            worker.run(&step).await?;
        }
        guard.run("ROLLBACK").await.map(|()| true)
    }

    async fn next_upgrade_step(
        &self,
        connection: &mut dyn Connection,
    ) -> Result<Option<String>, DriverError> {
        let table = self.quoted();
        // Every statement queues behind one that waits for the whole table, so that wait is short. The
        // weaker lock stops none, and is awaited until autovacuum has made way.
        let lock = format!(
            "SET LOCAL lock_timeout = '3s'; LOCK {table} IN SHARE UPDATE EXCLUSIVE MODE; \
             SET LOCAL lock_timeout = '100ms'"
        );
        if !self.holds(connection, HAS_SCHEDULE).await? {
            return Ok(Some(format!("{lock}; ALTER TABLE {table}{ADD_SCHEDULE}")));
        }
        for (suffix, keys) in schedule_indexes() {
            let arguments =
                [table, suffix, &keys, &lock].map(|text| Argument::Bytes(text.as_bytes()));
            if let Some(step) = connection.query(NEXT_INDEX_STEP, &arguments).await?.pop() {
                return Ok(Some(String::from_utf8_lossy(&step).into_owned()));
            }
        }
        Ok(None)
    }

    /// Whether a statement that takes the table's name gives a row.
    async fn holds(&self, connection: &mut dyn Connection, sql: &str) -> Result<bool, DriverError> {
        let rows = connection.query(sql, &[Argument::Bytes(self.quoted().as_bytes())]).await?;
        Ok(!rows.is_empty())
    }

    pub(super) fn definition(&self) -> String {
        let table = self.quoted();
        let indexes = [
            (UNSETTLED_INDEX, "(id) WHERE unsettled".to_owned()),
            ("_expiry", "(expires_at) WHERE expires_at IS NOT NULL".to_owned()),
        ];
        let indexes = indexes.into_iter().chain(schedule_indexes()).map(|(suffix, keys)| {
            let name = quote(&format!("{}{suffix}", self.table));
            format!("CREATE INDEX IF NOT EXISTS {name} ON {table} {keys};\n")
        });
        format!(
            "CREATE TABLE IF NOT EXISTS {table} (
    id         bytea PRIMARY KEY,
    version    bigint NOT NULL,
    unsettled  boolean NOT NULL,
    written_at timestamptz NOT NULL,
    expires_at timestamptz,
    record     bytea NOT NULL
);
ALTER TABLE {table}{ADD_SCHEDULE};
{}",
            indexes.collect::<String>(),
        )
    }
}

fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
