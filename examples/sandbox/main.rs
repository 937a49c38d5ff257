//! A payments server on which every verdict can be provoked with curl. See `docs/sandbox.md`.

#[cfg(feature = "postgres")]
mod drivers;
mod flags;
mod ledger;
mod orders;
mod pauses;
mod payments;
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
    if (flags.redis_sentinel.is_some() || flags.redis_replicas > 0) && scheme != "redis" {
        return Err("--redis-sentinel and --redis-replicas need a redis:// store".into());
    }
    let payments = Payments::new(Ledger::open(flags.ledger.as_deref(), flags.reconcile)?);
    match scheme {
        "memory" => serve(flags, payments, Table::None, layer_on(MemoryStore::new())).await,
        #[cfg(feature = "redis")]
        "redis" => {
            let store = tower_idempotency::RedisStore::connect_with(redis_options(flags)?).await?;
            serve(flags, payments, Table::None, layer_on(store)).await
        }
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => {
            let driver = flags.driver.unwrap_or_default();
            let database = drivers::Database::connect(&flags.store, driver).await?;
            let (layer, table) =
                (layer_on(database.store.clone()), Table::Postgres(database.clone()));
            if !flags.transactional {
                return serve(flags, payments, table, layer).await;
            }
            let payments = Payments { database: Some(database), ..payments };
            serve(flags, payments, table, layer.transactional()).await
        }
        #[cfg(feature = "sqlite")]
        "sqlite" => {
            let path =
                flags.store.strip_prefix("sqlite://").ok_or("--store: sqlite:// needs a path")?;
            let store = tower_idempotency::SqliteStore::open(path).await?;
            serve(flags, payments, Table::beside(&store).await?, layer_on(store)).await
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
    table: Table,
    layer: IdempotencyLayer<S>,
) -> Result<()> {
    let layer = with_keys(flags, configure(flags, layer, &payments.ledger))?;
    if flags.reconcile {
        tokio::spawn(layer.engine().sweep(Duration::from_secs(1)));
    }
    let (ledger, pauses) = (payments.ledger.clone(), payments.pauses.clone());
    let orders = Orders { ledger, pauses, table, has_look_up: flags.reconcile };
    let mut app = payments
        .pauses
        .routes(layer.engine().clone())
        .route_service("/v1/keys/{key}", layer.key_status())
        .merge(order_routes(flags, orders, &layer))
        .nest("/v1", payments.clone().routes(&["/charges", "/refunds"]).layer(layer.clone()));
    if !flags.resumable_v2 {
        app = app.nest("/v2", payments.routes(&["/charges"]).layer(layer.clone()));
    }
    app = app.layer(map_request(default_tenant));
    if let Some(token) = &flags.admin_token {
        app = app.nest("/admin", admin(&layer, token)?);
    }

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?.tap_io(|socket| _ = socket.set_nodelay(true));
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}

/// The resumable routes, whose finisher is spawned here.
fn order_routes<S: Store>(flags: &Flags, orders: Orders, layer: &IdempotencyLayer<S>) -> Router {
    let mut routes = Router::new().route("/v1/orders", orders.clone().route());
    if flags.resumable_v2 {
        routes = routes.route("/v2/charges", orders.route());
    }
    let layer = layer.clone().resumable();
    if !flags.finish {
        return routes.route_layer(layer);
    }
    let layer = layer.keep_requests(KeepRequests::new());
    let routes = routes.route_layer(layer.clone());
    tokio::spawn(layer.finisher(routes.clone(), Duration::from_secs(1)));
    routes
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
    let authenticate = move |mut request: Request| async move {
        let credentials = request.headers().get("authorization").and_then(|v| v.to_str().ok());
        match credentials.and_then(|credentials| credentials.split_once(' ')) {
            Some((scheme, token))
                if scheme.eq_ignore_ascii_case("bearer")
                    && Sha256::digest(token.trim()) == expected =>
            {
                request
                    .extensions_mut()
                    .insert(tower_idempotency::admin::Actor::new("admin-token"));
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
