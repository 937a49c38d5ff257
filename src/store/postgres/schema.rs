//! The table's name and definition.

/// PostgreSQL cuts longer names short without an error.
const MAX_NAME_BYTES: usize = 63;

const UNSETTLED_INDEX: &str = "_unsettled";
const EXPIRY_INDEX: &str = "_expiry";

#[derive(Clone, Debug)]
pub(super) struct TableName {
    schema: Option<String>,
    table: String,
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
        Self { schema: schema.map(str::to_owned), table: table.to_owned() }
    }

    pub(super) fn quoted(&self) -> String {
        match &self.schema {
            Some(schema) => format!("{}.{}", quote(schema), quote(&self.table)),
            None => quote(&self.table),
        }
    }

    /// The table's object id, which is the same however its name is spelled.
    pub(super) fn oid(&self) -> String {
        let name = self.quoted().replace('\\', r"\\").replace('\'', "''");
        format!("E'{name}'::regclass::oid::bigint")
    }

    pub(super) fn definition(&self) -> String {
        let table = self.quoted();
        let [unsettled, expiry] =
            [UNSETTLED_INDEX, EXPIRY_INDEX].map(|suffix| quote(&format!("{}{suffix}", self.table)));
        format!(
            "CREATE TABLE IF NOT EXISTS {table} (
    id         bytea PRIMARY KEY,
    version    bigint NOT NULL,
    unsettled  boolean NOT NULL,
    written_at timestamptz NOT NULL,
    expires_at timestamptz,
    record     bytea NOT NULL
);
CREATE INDEX IF NOT EXISTS {unsettled} ON {table} (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS {expiry} ON {table} (expires_at) WHERE expires_at IS NOT NULL;
"
        )
    }
}

fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
