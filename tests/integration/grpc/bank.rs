//! The service under test. Metadata, which is no part of a fingerprint, steers it:
//! `x-hold` waits at the gate, `x-fail` ends with that status, `x-no-effect` says so, `x-panic` panics,
//! and `x-for-retries` is the id that retries get.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use prost::Message;
use tonic::{
    Code, Request, Response, Status, Streaming,
    codec::CompressionEncoding::Gzip,
    metadata::{MetadataMap, MetadataValue},
};
use tonic_types::{ErrorDetails, StatusExt};
use tower_idempotency::{Attempt, Effect, Reply};

use super::pb::{
    ChargeRequest, ChargeResponse, EchoMessage,
    payments_server::{Payments, PaymentsServer},
};
use crate::support::Gate;

pub(super) const RECEIPT: &[u8] = b"\x00\xff\r\n";

#[derive(Clone)]
pub(super) struct Bank {
    runs: Arc<AtomicUsize>,
    pub(super) gate: Gate,
}

impl Bank {
    pub(super) fn new() -> Self {
        Self { runs: Arc::default(), gate: Gate::new() }
    }

    pub(super) fn service(&self) -> PaymentsServer<Self> {
        PaymentsServer::new(self.clone()).accept_compressed(Gzip).send_compressed(Gzip)
    }

    pub(super) fn runs(&self) -> usize {
        self.runs.load(Ordering::SeqCst)
    }

    fn run(&self) -> String {
        format!("ch_{}", self.runs.fetch_add(1, Ordering::SeqCst) + 1)
    }
}

fn metadata(id: &str) -> MetadataMap {
    let mut metadata = MetadataMap::new();
    metadata.append("x-step", "authorized".parse().unwrap());
    metadata.append("x-step", id.parse().unwrap());
    metadata.insert_bin("x-receipt-bin", MetadataValue::from_bytes(RECEIPT));
    metadata
}

fn ordered_failure<T>(request: &Request<T>, id: &str) -> Option<Status> {
    let code = Code::from_bytes(request.metadata().get("x-fail")?.as_bytes());
    let details = ErrorDetails::with_resource_info("charge", id, "acme", "declined");
    Some(Status::with_error_details_and_metadata(code, "100% refusé", details, metadata(id)))
}

#[tonic::async_trait]
impl Payments for Bank {
    async fn charge(
        &self,
        request: Request<ChargeRequest>,
    ) -> Result<Response<ChargeResponse>, Status> {
        let id = self.run();
        if request.metadata().contains_key("x-hold") {
            self.gate.pass().await;
        }
        if request.metadata().contains_key("x-no-effect") {
            request.extensions().get::<Attempt>().unwrap().mark(Effect::None);
        }
        assert!(!request.metadata().contains_key("x-panic"), "the handler was told to panic");
        let mut extensions = http::Extensions::new();
        if let Some(id) = request.metadata().get("x-for-retries") {
            let message = ChargeResponse { id: id.to_str().unwrap().to_owned() };
            extensions.insert(Reply::grpc(message.encode_to_vec()));
        }
        match ordered_failure(&request, &id) {
            Some(status) => Err(status),
            None => Ok(Response::from_parts(metadata(&id), ChargeResponse { id }, extensions)),
        }
    }

    type EchoStream = Streaming<EchoMessage>;

    async fn echo(
        &self,
        request: Request<Streaming<EchoMessage>>,
    ) -> Result<Response<Self::EchoStream>, Status> {
        self.run();
        Ok(Response::new(request.into_inner()))
    }

    async fn import(
        &self,
        request: Request<Streaming<ChargeRequest>>,
    ) -> Result<Response<ChargeResponse>, Status> {
        let id = self.run();
        let charges: Vec<_> = request.into_inner().try_collect().await?;
        Ok(Response::new(ChargeResponse { id: format!("{id}x{}", charges.len()) }))
    }

    type WatchStream = BoxStream<'static, Result<ChargeResponse, Status>>;

    /// One message unless the amount is 0, then the gate, then `settled` or the failure.
    async fn watch(
        &self,
        request: Request<ChargeRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let id = self.run();
        let (failure, passed) = (ordered_failure(&request, &id), self.gate.pass());
        let first = (request.get_ref().amount != 0).then_some(Ok(ChargeResponse { id }));
        let last = async {
            passed.await;
            failure.map_or(Ok(ChargeResponse { id: "settled".to_owned() }), Err)
        };
        Ok(Response::new(stream::iter(first).chain(stream::once(last)).boxed()))
    }
}
