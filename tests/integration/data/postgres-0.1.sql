CREATE TABLE IF NOT EXISTS "idempotency_records" (
    id         bytea PRIMARY KEY,
    version    bigint NOT NULL,
    unsettled  boolean NOT NULL,
    written_at timestamptz NOT NULL,
    expires_at timestamptz,
    record     bytea NOT NULL
);
CREATE INDEX IF NOT EXISTS "idempotency_records_unsettled" ON "idempotency_records" (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS "idempotency_records_expiry" ON "idempotency_records" (expires_at) WHERE expires_at IS NOT NULL;
