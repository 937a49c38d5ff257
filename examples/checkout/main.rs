//! A checkout that reserves stock, charges a card, writes an order and mails a receipt. Whatever
//! interrupts it, it finishes with one charge and one order, even if its client never comes back.
//!
//! Run it with `cargo run --features sqlite --example checkout`, and try the lines that it prints. It
//! keeps its data in `checkout.db` and `checkout-services.db`, in the working directory.

mod customers;
mod handler;
mod orders;
mod services;
#[path = "../support/mod.rs"]
mod support;

use std::{net::SocketAddr, time::Duration};

use axum::{
    BoxError, Router,
    middleware::map_request,
    routing::{get, post},
};
use tower_idempotency::{IdempotencyLayer, KeepRequests, Scope, SqliteStore};

use crate::{
    customers::{Customer, authenticate},
    services::Services,
};

/// How long a killed server's checkouts wait. The default of 30 seconds outlasts longer stalls.
const LEASE: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let services = Services::open("checkout-services.db").await?;
    let store = SqliteStore::open("checkout.db").await?;
    let pool = store.pool().clone();
    sqlx::raw_sql(orders::SCHEMA).execute(&pool).await?;

    // The body is kept until its checkout ends, so a real one has a token for the card, never its number.
    let keep = KeepRequests::new().caller(
        |request| request.extensions.get::<Customer>().cloned(),
        |customer, request| _ = request.extensions.insert(customer),
    );
    let scope = Scope::extension(|customer: &Customer| customer.0.clone());
    let layer = IdempotencyLayer::new(store, scope).lease(LEASE).resumable().keep_requests(keep);
    let checkout = post(handler::checkout).route_layer(layer.clone()).with_state(services);
    let routes = Router::new()
        .route("/v1/checkout", checkout)
        .route("/v1/orders", get(orders::list).with_state(pool));
    // The finisher's requests have no credentials, so it gets the routes without the authentication.
    tokio::spawn(layer.finisher(routes.clone(), Duration::from_secs(1)));
    let app = routes.layer(map_request(authenticate));

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    print_tour(listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}

fn print_tour(address: SocketAddr) {
    let alice = "-H 'Authorization: Bearer alice'";
    let buy = |key: u8, item: &str, card: &str| {
        format!(
            "curl -i http://{address}/v1/checkout {alice} -H 'Idempotency-Key: cart-{key}' \
             -H 'Content-Type: application/json' -d '{{\"item\": \"{item}\", \"card\": \"{card}\"}}'"
        )
    };
    let kill = format!("{} &\nsleep 1; kill -9 {}", buy(4, "tea", "slow"), std::process::id());
    for (what, line) in [
        ("A declined card releases the only teapot: 402", buy(1, "teapot", "declined")),
        ("So another card can buy it: 201", buy(2, "teapot", "visa")),
        ("The bank charges, and does not answer in time: 500", buy(3, "tea", "slow")),
        ("The retry finds that charge: 201", buy(3, "tea", "slow")),
        ("Kill the server once the bank has charged, and start it again", kill),
        (
            "Within ten seconds its log shows the finisher at work, and the order is there",
            format!("curl -i http://{address}/v1/orders {alice}"),
        ),
    ] {
        println!("\n# {what}\n{line}");
    }
}
