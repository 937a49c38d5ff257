//! The command line, and the layer's settings that it gives.

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration};

use clap::{Parser, ValueEnum};
use tower_idempotency::{Dialect, IdempotencyLayer, Store};

use crate::{charges, ledger::Ledger};

/// A payments server on which every verdict can be provoked with curl.
#[derive(Parser)]
#[command(args_override_self = true)]
pub(crate) struct Flags {
    /// The address to listen on [default: a free loopback port]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// memory, redis://…, postgres://… or sqlite://PATH
    #[arg(long, value_name = "URL", default_value = "memory")]
    pub(crate) store: String,
    /// Takes the redis:// store for a Sentinel, and uses the primary of this name
    #[arg(long, value_name = "NAME")]
    pub(crate) redis_sentinel: Option<String>,
    /// Takes the redis:// store for one node of a cluster
    #[arg(long, conflicts_with = "redis_sentinel")]
    pub(crate) redis_cluster: bool,
    /// How many Redis replicas must have a claim before its handler runs
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) redis_replicas: usize,
    /// The driver of a postgres:// store [default: sqlx]
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) driver: Option<DriverFlag>,
    /// The file that each effect appends a line to
    #[arg(long, value_name = "FILE")]
    pub(crate) ledger: Option<PathBuf>,
    /// How long a key stays in flight after its owner was last heard from
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    lease_ms: Option<u64>,
    /// How long a settled record is kept
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    retention_ms: Option<u64>,
    /// How long a duplicate waits for the in-flight result
    #[arg(long, value_name = "N", default_value_t = 0)]
    wait_ms: u64,
    /// How long one store call may take
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    store_timeout_ms: Option<u64>,
    /// How long a request's body may take to arrive
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    read_timeout_ms: Option<u64>,
    /// How many operations may run or wait at once
    #[arg(long, value_name = "N")]
    max_operations: Option<NonZeroUsize>,
    /// How many bytes of requests and responses may be in memory at once
    #[arg(long, value_name = "N")]
    max_buffered_bytes: Option<NonZeroUsize>,
    /// Stores event streams, and replays them
    #[arg(long)]
    record_streams: bool,
    /// Verifies Content-Digest, and lets a body that has one stream, up to this many bytes
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    stream_uploads: Option<u64>,
    /// The statuses and bodies of rejections
    #[arg(long, value_enum, ignore_case = true, default_value = "default")]
    dialect: DialectFlag,
    /// Refuses a POST without a key
    #[arg(long)]
    require_key: bool,
    /// Settles unknown outcomes by looking them up in the ledger
    #[arg(long)]
    pub(crate) reconcile: bool,
    /// Finishes orders and payments without their clients, and honours Prefer: respond-async
    #[arg(long)]
    pub(crate) finish: bool,
    /// How long a payment waits for its confirmation, up to 366 days
    #[arg(long, value_name = "N", default_value_t = 600_000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=366 * 86_400_000))]
    pub(crate) confirm_ms: u64,
    /// Makes the effect a row in the record's own transaction (PostgreSQL only)
    #[arg(long)]
    pub(crate) transactional: bool,
    /// Seals records under this key of 32 bytes. If it is repeated, the first seals and all open
    #[arg(long, value_name = "HEX")]
    seal_key: Vec<String>,
    /// Keys the fingerprints, and has conflicts name the fields that differ. It can be repeated too
    #[arg(long, value_name = "HEX")]
    fingerprint_key: Vec<String>,
    /// Logs each verdict and acts on none
    #[arg(long)]
    observe: bool,
    /// Mounts the operator routes under /admin, behind this bearer token
    #[arg(long, value_name = "T")]
    pub(crate) admin_token: Option<String>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum DriverFlag {
    #[default]
    Sqlx,
    Deadpool,
    Diesel,
    SeaOrm,
}

#[derive(Clone, Copy, ValueEnum)]
enum DialectFlag {
    Default,
    Ietf,
    Stripe,
    #[value(alias = "acp")]
    AgenticCommerce,
}

pub(crate) fn configure<S: Store>(
    flags: &Flags,
    mut layer: IdempotencyLayer<S>,
    ledger: &Arc<Ledger>,
) -> IdempotencyLayer<S> {
    if let Some(lease) = flags.lease_ms {
        layer = layer.lease(Duration::from_millis(lease));
    }
    if let Some(retention) = flags.retention_ms {
        layer = layer.retention(Duration::from_millis(retention));
    }
    if let Some(timeout) = flags.store_timeout_ms {
        layer = layer.store_timeout(Duration::from_millis(timeout));
    }
    if let Some(timeout) = flags.read_timeout_ms {
        layer = layer.read_timeout(Duration::from_millis(timeout));
    }
    if let Some(bytes) = flags.max_buffered_bytes {
        layer = layer.max_buffered_bytes(bytes.get());
    }
    if let Some(operations) = flags.max_operations {
        layer = layer.max_operations(operations.get());
    }
    if flags.record_streams {
        layer = layer.record_streams();
    }
    if let Some(bytes) = flags.stream_uploads {
        layer = layer.stream_uploads(bytes);
    }
    if flags.observe {
        layer = layer.observe();
    }
    if flags.require_key {
        layer = layer.require_key();
    }
    if flags.reconcile {
        // The effect is one local write, which cannot land after its process has stopped.
        layer = layer.reconciler("ledger", Duration::ZERO, charges::reconciler(ledger.clone()));
    }
    layer.request_id_header("x-request-id").wait(Duration::from_millis(flags.wait_ms)).dialect(
        match flags.dialect {
            DialectFlag::Default => Dialect::Default,
            DialectFlag::Ietf => Dialect::Ietf,
            DialectFlag::Stripe => Dialect::Stripe,
            DialectFlag::AgenticCommerce => Dialect::AgenticCommerce,
        },
    )
}

/// The keys are read here and not by clap, whose errors would show them.
#[cfg(feature = "sealing")]
pub(crate) fn with_keys<S: Store>(
    flags: &Flags,
    mut layer: IdempotencyLayer<S>,
) -> crate::Result<IdempotencyLayer<S>> {
    let ring = |flag: &str, keys: &[String]| {
        keys.join(",").parse().map_err(|error| format!("{flag}: {error}"))
    };
    if !flags.seal_key.is_empty() {
        layer = layer.seal(ring("--seal-key", &flags.seal_key)?);
    }
    if !flags.fingerprint_key.is_empty() {
        layer = layer
            .keyed_fingerprints(ring("--fingerprint-key", &flags.fingerprint_key)?)
            .name_differing_fields(16);
    }
    Ok(layer)
}

#[cfg(not(feature = "sealing"))]
pub(crate) fn with_keys<S: Store>(
    flags: &Flags,
    layer: IdempotencyLayer<S>,
) -> crate::Result<IdempotencyLayer<S>> {
    if flags.seal_key.is_empty() && flags.fingerprint_key.is_empty() {
        return Ok(layer);
    }
    Err("--seal-key and --fingerprint-key need the cargo feature `sealing`".into())
}
