//! Counts the allocations of a request without a key. The counting allocator would slow the timed
//! parts, so this is a program of its own.

#[allow(dead_code)]
#[path = "../load.rs"]
mod load;

use std::{
    convert::Infallible,
    pin::pin,
    task::{Context, Waker},
};

use axum::extract::Request;
use bytes::Bytes;
use tower::{Layer, Service, layer::util::Identity, service_fn};
use tower_idempotency::MemoryStore;

use crate::load::{Kind, application, created, our_layer, ours_in_memory, request};

fn allocations(mut service: impl Service<Request>) -> u64 {
    let request = request(Kind::Keyless, 0, &Bytes::from_static(b"{}"));
    let mut context = Context::from_waker(Waker::noop());
    assert!(service.poll_ready(&mut context).is_ready());
    let call = || assert!(pin!(service.call(request)).poll(&mut context).is_ready());
    allocation_counter::measure(call).count_total
}

async fn handle<B>(_: http::Request<B>) -> Result<axum::response::Response, Infallible> {
    Ok(created())
}

fn main() {
    let layered = allocations(our_layer(MemoryStore::new()).layer(service_fn(handle)));
    println!(
        "a tower service: {} allocations alone, {layered} with the layer",
        allocations(service_fn(handle))
    );
    println!(
        "an axum Router: {} allocations with an empty layer, {} with this one",
        allocations(application().layer(Identity::new()).with_state(())),
        allocations(ours_in_memory()),
    );
}
