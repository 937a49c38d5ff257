//! A checkout that reserves stock, charges a card, waits for the bank if it must, ships, writes an order
//! and mails a receipt. Whatever interrupts it, it ends with one charge and one parcel or else is undone,
//! even if its client never comes back.
//!
//! Run it with `cargo run --features console,sqlite --example checkout`, and try the lines that it prints. It
//! keeps its data in `checkout.db` and `checkout-services.db`, in the working directory. With
//! `ADMIN_TOKEN` set, the console is at `/admin/console`, and that token is its password.

mod bank;
mod customers;
mod handler;
#[path = "../support/operators.rs"]
mod operators;
mod orders;
mod services;
#[path = "../support/mod.rs"]
mod support;
mod webhook;

use std::{net::SocketAddr, time::Duration};

use axum::{
    BoxError, Router,
    middleware::{map_request, map_request_with_state},
    routing::{get, post},
};
use tower_idempotency::{IdempotencyLayer, KeepRequests, Scope, SqliteStore, console};

use crate::{
    bank::Charge,
    customers::{Customer, authenticate},
    operators::operators_only,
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
    let layer = IdempotencyLayer::new(store, scope)
        .lease(LEASE)
        .resumable()
        .takes_steps("POST /v1/checkout")
        .keep_requests(keep);
    let bank = services.bank.clone();
    let checkout = post(handler::checkout).route_layer(layer.clone()).with_state(services);
    let routes = Router::new()
        .route("/v1/checkout", checkout)
        .route("/v1/orders", get(orders::list).with_state(pool));
    // The finisher's requests have no credentials, so it gets the routes without the authentication.
    tokio::spawn(layer.finisher(routes.clone(), Duration::from_secs(1)));

    // A real bank gives you its secret, and hosts its own page.
    let signer = bank::new_signer()?;
    let webhook = webhook::route(layer.engine().clone(), signer.clone());
    let page = bank.page(webhook.clone(), signer);
    let app = routes.layer(map_request(authenticate)).merge(webhook).merge(page);

    let token = std::env::var("ADMIN_TOKEN").ok().filter(|token| !token.trim().is_empty());
    let console = console::router(layer.engine().operator(), |it| it.extensions.get().cloned())
        .layer(map_request_with_state(token, operators_only));
    let app = app.nest_service("/admin/console", console);

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    print_tour(listener.local_addr()?, &bank.pending().await?);
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}

fn print_tour(server: SocketAddr, pending: &[Charge]) {
    let alice = "-H 'Authorization: Bearer alice'";
    let buy = |key: u8, item: &str, card: &str, address: &str| {
        let cart = serde_json::json!({"item": item, "card": card, "address": address});
        format!(
            "curl -i http://{server}/v1/checkout {alice} -H 'Idempotency-Key: cart-{key}' \
             -H 'Content-Type: application/json' -d '{cart}'"
        )
    };
    let kill =
        format!("{} &\nsleep 1; kill -9 {}", buy(6, "tea", "slow", "home"), std::process::id());
    for (what, line) in [
        ("A declined card releases the only teapot: 402", buy(1, "teapot", "declined", "home")),
        (
            "Shipping refuses after the charge, which is refunded: 422",
            buy(2, "teapot", "visa", "moon"),
        ),
        ("So the teapot can still be bought: 201", buy(3, "teapot", "visa", "home")),
        ("The bank charges, and does not answer in time: 500", buy(4, "tea", "slow", "home")),
        ("The retry finds that charge: 201", buy(4, "tea", "slow", "home")),
        (
            "This card needs a confirmation, and the next start prints how to give it: 202",
            buy(5, "tea", "secure", "home"),
        ),
        ("Kill the server once the bank has charged, and start it again", kill),
        (
            "Within ten seconds its log shows the finisher at work, and the order is there",
            format!("curl -i http://{server}/v1/orders {alice}"),
        ),
    ] {
        println!("\n# {what}\n{line}");
    }
    for charge in pending {
        println!("\n# A checkout is still waiting. Confirm its charge at the bank, or send 'no'");
        println!("curl -i http://{server}{} -d 'yes'", charge.page());
    }
}
