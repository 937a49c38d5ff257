//! A tonic server whose charges are safe to retry. `docs/grpc.md` has a client's retry policy.

#[path = "../support/mod.rs"]
mod support;

// What tonic-prost-build generates from `payments.proto`. An application does that in `build.rs`.
#[allow(unreachable_pub)]
mod pb {
    include!("payments.v1.rs");
}

use std::{
    error::Error,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use pb::{
    ChargeRequest, ChargeResponse, EchoMessage,
    payments_server::{Payments, PaymentsServer},
};
use prost::Message;
use tonic::{
    Request, Response, Status, Streaming,
    codec::CompressionEncoding::Gzip,
    transport::{Server, server::TcpIncoming},
};
use tower_idempotency::{
    Attempt, Effect, IdempotencyLayer, KeySource, MemoryStore, Scope, fingerprint::Descriptors,
};

#[derive(Default)]
struct Bank {
    charges: AtomicU64,
}

#[tonic::async_trait]
impl Payments for Bank {
    async fn charge(
        &self,
        request: Request<ChargeRequest>,
    ) -> Result<Response<ChargeResponse>, Status> {
        if request.get_ref().amount < 1 {
            // Nothing has happened, and saying so keeps the key free for a corrected request.
            request.extensions().get::<Attempt>().inspect(|it| it.mark(Effect::Refused));
            return Err(Status::invalid_argument("the amount must be at least 1"));
        }
        // Stands in for the call to a payment provider.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let id = format!("ch_{}", self.charges.fetch_add(1, Ordering::Relaxed) + 1);
        Ok(Response::new(ChargeResponse { id }))
    }

    type EchoStream = Streaming<EchoMessage>;

    async fn echo(
        &self,
        request: Request<Streaming<EchoMessage>>,
    ) -> Result<Response<Self::EchoStream>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

/// An application embeds the descriptor set that its `build.rs` wrote instead.
fn descriptors() -> Result<Descriptors, Box<dyn Error>> {
    let file = protox::file::File::from_source("payments.proto", include_str!("payments.proto"))?;
    let file = vec![file.into()];
    let set = protox::prost_reflect::prost_types::FileDescriptorSet { file };
    Ok(Descriptors::decode(&set.encode_to_vec())?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // With several tenants, authenticate outside the layer and use `Scope::extension`.
    let idempotency = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant())
        .descriptors(descriptors()?)
        .key_source(KeySource::default().or(KeySource::protobuf_field("request_id")));
    let payments =
        PaymentsServer::new(Bank::default()).accept_compressed(Gzip).send_compressed(Gzip);

    let shutdown = support::shutdown_signal()?;
    let incoming = TcpIncoming::from(support::listen().await?).with_nodelay(Some(true));
    Server::builder()
        .layer(idempotency.clone())
        .add_service(payments)
        .serve_with_incoming_shutdown(incoming, shutdown)
        .await?;
    // A handler goes on when its call's deadline fires, so wait for those too.
    idempotency.drain().await;
    Ok(())
}
