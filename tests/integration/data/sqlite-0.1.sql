CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BLOB PRIMARY KEY,
    version    INTEGER NOT NULL,
    unsettled  INTEGER NOT NULL,
    written_at INTEGER NOT NULL,
    expires_at INTEGER,
    record     BLOB NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS idempotency_records_unsettled ON idempotency_records (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS idempotency_records_expiry ON idempotency_records (expires_at) WHERE expires_at IS NOT NULL;
