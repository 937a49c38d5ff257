//! A payments server on which every verdict can be provoked with curl. See `docs/sandbox.md`.

mod charges;
mod confirmations;
#[cfg(feature = "postgres")]
mod drivers;
mod flags;
mod ledger;
#[cfg(feature = "admin")]
#[path = "../support/operators.rs"]
mod operators;
mod orders;
mod pauses;
mod payments;
mod payouts;
mod step_switches;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod switches;
mod table;

use std::{error::Error, time::Duration};

use axum::{Router, extract::Request, middleware::map_request, serve::ListenerExt};
use clap::Parser;
use http::HeaderValue;
use tower_idempotency::{IdempotencyLayer, KeepRequests, MemoryStore, Scope, Store};

use crate::{
    charges::Charges,
    confirmations::Bank,
    flags::{Flags, configure, with_keys},
    ledger::Ledger,
    orders::Orders,
    payments::Payments,
    table::Table,
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TENANT: &str = "x-tenant-id";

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
    let needs_redis =
        flags.redis_cluster || flags.redis_sentinel.is_some() || flags.redis_replicas > 0;
    if needs_redis && scheme != "redis" {
        return Err(
            "--redis-cluster, --redis-sentinel and --redis-replicas need a redis:// store".into()
        );
    }
    let charges = Charges::new(Ledger::open(flags.ledger.as_deref(), flags.reconcile)?);
    match scheme {
        "memory" => serve(flags, charges, Table::None, layer_on(MemoryStore::new())).await,
        #[cfg(feature = "redis")]
        "redis" => {
            let store = tower_idempotency::RedisStore::connect_with(redis_options(flags)?).await?;
            serve(flags, charges, Table::None, layer_on(store)).await
        }
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => {
            let driver = flags.driver.unwrap_or_default();
            let database = drivers::Database::connect(&flags.store, driver).await?;
            let (layer, table) =
                (layer_on(database.store.clone()), Table::Postgres(database.clone()));
            if !flags.transactional {
                return serve(flags, charges, table, layer).await;
            }
            let charges = Charges { database: Some(database), ..charges };
            serve(flags, charges, table, layer.transactional()).await
        }
        #[cfg(feature = "sqlite")]
        "sqlite" => {
            let path =
                flags.store.strip_prefix("sqlite://").ok_or("--store: sqlite:// needs a path")?;
            let store = tower_idempotency::SqliteStore::open(path).await?;
            serve(flags, charges, Table::beside(&store).await?, layer_on(store)).await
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
        None if flags.redis_cluster => RedisOptions::cluster([redis::Client::open(&*flags.store)?]),
        None => RedisOptions::new(redis::Client::open(&*flags.store)?),
    };
    // No money moves here, so a stock `redis-server` will do. The store still logs a warning.
    let options = options.accept_eviction().accept_loss_on_restart();
    Ok(options.wait_for_replicas(flags.redis_replicas))
}

fn layer_on<S: Store>(store: S) -> IdempotencyLayer<S> {
    IdempotencyLayer::new(store, Scope::header(TENANT))
}

async fn serve<S: Store>(
    flags: &Flags,
    charges: Charges,
    table: Table,
    layer: IdempotencyLayer<S>,
) -> Result<()> {
    let layer = with_keys(flags, configure(flags, layer, &charges.ledger))?;
    if flags.reconcile {
        tokio::spawn(layer.engine().sweep(Duration::from_secs(1)));
    }
    let (ledger, pauses) = (charges.ledger.clone(), charges.pauses.clone());
    let orders = Orders { ledger, pauses, table, has_look_up: flags.reconcile };
    let bank = Bank::beside(flags.ledger.as_deref())?;
    let confirm_within = Duration::from_millis(flags.confirm_ms);
    let payments = Payments { orders: orders.clone(), bank: bank.clone(), confirm_within };
    let mut app = charges
        .pauses
        .routes(layer.engine().clone())
        .route_service("/v1/keys/{key}", layer.key_status().cancelling())
        .route("/v1/confirmations", confirmations::route(bank, layer.engine().clone()))
        .merge(resumable_routes(flags, orders, payments, &layer))
        .nest("/v1", charges.clone().routes(&["/charges", "/refunds"]).layer(layer.clone()))
        .nest("/v2", charges.routes(&["/charges"]).layer(layer.clone()))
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

/// Their finisher is spawned here.
fn resumable_routes<S: Store>(
    flags: &Flags,
    orders: Orders,
    payments: Payments,
    layer: &IdempotencyLayer<S>,
) -> Router {
    let endpoints = ["POST /v1/orders", "POST /v1/payments", "POST /v1/payouts"];
    let layer =
        endpoints.into_iter().fold(layer.clone().resumable(), IdempotencyLayer::takes_steps);
    // Only an operation whose request is kept can wait.
    let keeping = layer.clone().keep_requests(KeepRequests::new());
    let accepting = keeping.clone().respond_async("/v1/keys");
    let (for_orders, for_payments) =
        if flags.finish { (accepting.clone(), accepting) } else { (layer, keeping.clone()) };
    let routes = Router::new()
        .route("/v1/payouts", payouts::route(orders.clone()).route_layer(for_payments.clone()))
        .route("/v1/orders", orders.route().route_layer(for_orders))
        .route("/v1/payments", payments.route().route_layer(for_payments));
    if flags.finish {
        let resent = routes.clone().layer(map_request(without_switches));
        tokio::spawn(keeping.finisher(resent, Duration::from_secs(1)));
    }
    routes
}

/// A kept request has all its headers, and its switches would fail or hold every try of the finisher.
async fn without_switches(mut request: Request) -> Request {
    request.headers_mut().remove("x-sandbox");
    request
}

async fn default_tenant(mut request: Request) -> Request {
    request.headers_mut().entry(TENANT).or_insert(HeaderValue::from_static("demo"));
    request
}

#[cfg(feature = "admin")]
fn admin<S: Store>(layer: &IdempotencyLayer<S>, token: &str) -> Result<Router> {
    use axum::middleware::map_request_with_state;
    let routes = tower_idempotency::admin::router(layer.engine().operator());
    #[cfg(feature = "console")]
    let routes = routes.nest_service(
        "/console",
        tower_idempotency::console::router(layer.engine().operator(), |it| {
            it.extensions.get().cloned()
        }),
    );
    Ok(routes.layer(map_request_with_state(Some(token.to_owned()), operators::operators_only)))
}

#[cfg(not(feature = "admin"))]
fn admin<S: Store>(_: &IdempotencyLayer<S>, _: &str) -> Result<Router> {
    Err("--admin-token needs the cargo feature `admin`".into())
}
