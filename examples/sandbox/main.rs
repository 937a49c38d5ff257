//! A payments server on which every verdict can be provoked with curl. See `docs/sandbox.md`.

#[cfg(feature = "postgres")]
mod drivers;
mod ledger;
mod pauses;
mod payments;
#[path = "../support/mod.rs"]
mod support;
mod switches;

use std::{error::Error, num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration};

use axum::{Router, extract::Request, middleware::map_request, serve::ListenerExt};
use clap::{Parser, ValueEnum};
use http::HeaderValue;
use tower_idempotency::{Dialect, IdempotencyLayer, MemoryStore, Scope, Store};

use crate::{ledger::Ledger, payments::Payments};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TENANT: &str = "x-tenant-id";

/// A payments server on which every verdict can be provoked with curl.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Flags {
    /// The address to listen on [default: a free loopback port]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// memory, redis://…, postgres://… or sqlite://PATH
    #[arg(long, value_name = "URL", default_value = "memory")]
    store: String,
    /// Takes the redis:// store for a Sentinel, and uses the primary of this name
    #[arg(long, value_name = "NAME")]
    redis_sentinel: Option<String>,
    /// How many Redis replicas must have a claim before its handler runs
    #[arg(long, value_name = "N", default_value_t = 0)]
    redis_replicas: usize,
    /// The driver of a postgres:// store [default: sqlx]
    #[arg(long, value_enum, ignore_case = true)]
    driver: Option<DriverFlag>,
    /// The file that each effect appends a line to
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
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
    /// The statuses and bodies of rejections
    #[arg(long, value_enum, ignore_case = true, default_value = "default")]
    dialect: DialectFlag,
    /// Refuses a POST without a key
    #[arg(long)]
    require_key: bool,
    /// Settles unknown outcomes by looking them up in the ledger
    #[arg(long)]
    reconcile: bool,
    /// Makes the effect a row in the record's own transaction (PostgreSQL only)
    #[arg(long)]
    transactional: bool,
    /// Mounts the operator routes under /admin, behind this bearer token
    #[arg(long, value_name = "T")]
    admin_token: Option<String>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum DriverFlag {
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

#[tokio::main]
async fn main() -> std::process::ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Err(error) = open_store(&Flags::parse()).await else { return 0.into() };
    let causes = std::iter::successors(Some(&*error as &dyn Error), |&error| error.source());
    eprintln!("error: {}", causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
    1.into()
}

async fn open_store(flags: &Flags) -> Result<()> {
    let scheme = flags.store.split(':').next().unwrap_or_default();
    if flags.transactional && !scheme.starts_with("postgres") {
        return Err("--transactional needs a postgres:// store".into());
    }
    if flags.driver.is_some() && !scheme.starts_with("postgres") {
        return Err("--driver needs a postgres:// store".into());
    }
    if (flags.redis_sentinel.is_some() || flags.redis_replicas > 0) && scheme != "redis" {
        return Err("--redis-sentinel and --redis-replicas need a redis:// store".into());
    }
    let payments = Payments::new(Ledger::open(flags.ledger.as_deref(), flags.reconcile)?);
    match scheme {
        "memory" => serve(flags, payments, layer_on(MemoryStore::new())).await,
        #[cfg(feature = "redis")]
        "redis" => {
            let store = tower_idempotency::RedisStore::connect_with(redis_options(flags)?).await?;
            serve(flags, payments, layer_on(store)).await
        }
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => {
            let driver = flags.driver.unwrap_or_default();
            let database = drivers::Database::connect(&flags.store, driver).await?;
            let layer = layer_on(database.store.clone());
            if !flags.transactional {
                return serve(flags, payments, layer).await;
            }
            database.create_table().await?;
            serve(flags, Payments { database: Some(database), ..payments }, layer.transactional())
                .await
        }
        #[cfg(feature = "sqlite")]
        "sqlite" => {
            let path =
                flags.store.strip_prefix("sqlite://").ok_or("--store: sqlite:// needs a path")?;
            serve(flags, payments, layer_on(tower_idempotency::SqliteStore::open(path).await?))
                .await
        }
        _ => Err(format!("--store: {scheme:?} is unknown, or its cargo feature is off").into()),
    }
}

#[cfg(feature = "redis")]
fn redis_options(flags: &Flags) -> Result<tower_idempotency::store::RedisOptions> {
    use redis::sentinel::{SentinelClient, SentinelServerType::Master};
    use tower_idempotency::store::RedisOptions;
    let options = match flags.redis_sentinel.clone() {
        Some(name) => {
            RedisOptions::sentinel(SentinelClient::build(vec![&*flags.store], name, None, Master)?)
        }
        None => RedisOptions::new(redis::Client::open(&*flags.store)?),
    };
    Ok(options.wait_for_replicas(flags.redis_replicas))
}

fn layer_on<S: Store>(store: S) -> IdempotencyLayer<S> {
    IdempotencyLayer::new(store, Scope::header(TENANT))
}

async fn serve<S: Store>(
    flags: &Flags,
    payments: Payments,
    layer: IdempotencyLayer<S>,
) -> Result<()> {
    let layer = configure(flags, layer, &payments.ledger);
    if flags.reconcile {
        tokio::spawn(layer.engine().sweep(Duration::from_secs(1)));
    }
    let mut app = payments
        .pauses
        .routes(layer.engine().clone())
        .nest("/v1", payments.clone().routes(&["/charges", "/refunds"]).layer(layer.clone()))
        .nest("/v2", payments.routes(&["/charges"]).layer(layer.clone()))
        .layer(map_request(default_tenant));
    if let Some(token) = &flags.admin_token {
        app = app.nest("/admin", admin(&layer, token)?);
    }

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?.tap_io(|socket| _ = socket.set_nodelay(true));
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}

fn configure<S: Store>(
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
    if flags.require_key {
        layer = layer.require_key();
    }
    if flags.reconcile {
        // The effect is one local write, which cannot land after its process has stopped.
        layer = layer.reconciler("ledger", Duration::ZERO, payments::LedgerLookup(ledger.clone()));
    }
    layer.wait(Duration::from_millis(flags.wait_ms)).dialect(match flags.dialect {
        DialectFlag::Default => Dialect::Default,
        DialectFlag::Ietf => Dialect::Ietf,
        DialectFlag::Stripe => Dialect::Stripe,
        DialectFlag::AgenticCommerce => Dialect::AgenticCommerce,
    })
}

async fn default_tenant(mut request: Request) -> Request {
    request.headers_mut().entry(TENANT).or_insert(HeaderValue::from_static("demo"));
    request
}

#[cfg(feature = "admin")]
fn admin<S: Store>(layer: &IdempotencyLayer<S>, token: &str) -> Result<Router> {
    use sha2::{Digest, Sha256};
    // Digests are compared, so that the time taken says nothing of the token.
    let expected = Sha256::digest(token);
    let authenticate = move |request: Request| async move {
        let credentials = request.headers().get("authorization").and_then(|v| v.to_str().ok());
        match credentials.and_then(|credentials| credentials.split_once(' ')) {
            Some((scheme, token))
                if scheme.eq_ignore_ascii_case("bearer")
                    && Sha256::digest(token.trim()) == expected =>
            {
                Ok(request)
            }
            _ => Err(http::StatusCode::UNAUTHORIZED),
        }
    };
    Ok(tower_idempotency::admin::router(layer.engine().operator()).layer(map_request(authenticate)))
}

#[cfg(not(feature = "admin"))]
fn admin<S: Store>(_: &IdempotencyLayer<S>, _: &str) -> Result<Router> {
    Err("--admin-token needs the cargo feature `admin`".into())
}
