//! The console, on a shop that has just had an outage and so has something in each state.
//!
//! Run it with `cargo run --features console --example console`, and open the link that it prints.

#[path = "../support/operators.rs"]
mod operators;
mod shop;
#[path = "../support/mod.rs"]
mod support;

use axum::{BoxError, Router, middleware::map_request_with_state};
use tower_idempotency::console;

use crate::{operators::operators_only, shop::Shop};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let shop = Shop::after_an_outage().await?;
    let token = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);

    // The authentication inserts the `Actor`, which says who the operator is and what they may do.
    let console = console::router(shop.operator(), |request| request.extensions.get().cloned());
    let app = Router::new()
        .nest_service("/admin/console", console)
        .layer(map_request_with_state(Some(token.clone()), operators_only));

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    println!("\nOpen http://on-call:{token}@{}/admin/console", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(shutdown).await?)
}
