//! Follows an operation across two processes, in what a real OTLP exporter sends to a collector.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::Span,
};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    example::Example,
    support::{Edit, eventually, keyed},
};

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|it| it.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|it| it.spans));
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    /// Gives its URL.
    async fn serve(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Routes::new(TraceServiceServer::new(self.clone())).into_axum_router();
        tokio::spawn(axum::serve(listener, routes).into_future());
        url
    }

    async fn span(&self, what: &str, is_it: impl Fn(&Span) -> bool) -> Span {
        eventually(what, async || self.0.lock().unwrap().iter().find(|it| is_it(it)).cloned()).await
    }
}

fn text<'a>(span: &'a Span, key: &str) -> Option<&'a str> {
    match span.attributes.iter().find(|it| it.key == key)?.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

/// Kills the server of an order, and has another finish it. Gives the id of the first request's trace.
async fn follow(traceparent: Option<&str>) -> String {
    let (directory, collector) = (TempDir::new().unwrap(), Collector::default());
    let mut command = Example::command("traced");
    command.current_dir(&directory).env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.serve().await);
    command.env("OTEL_BSP_SCHEDULE_DELAY", "20");

    let first = Example::run(command.env("HANG", "1")).await;
    let request = keyed("k").at("/orders");
    let request = traceparent.into_iter().fold(request, |it, value| it.with("traceparent", value));
    let client = first.client();
    let caller = tokio::spawn(async move { client.send(request).await });
    let reserve = collector.span("the first step", |it| text(it, "name") == Some("reserve")).await;
    collector.span("the call in the second step", |it| it.name == "carrier").await;
    caller.abort();
    first.kill().await;

    let _second = Example::run(command.env_remove("HANG")).await;
    let is_linked = |span: &Span| span.links.iter().any(|link| link.trace_id == reserve.trace_id);
    let attempt = collector.span("a span that is linked to the first trace", is_linked).await;
    assert_eq!(attempt.name, "attempt");
    assert_ne!(attempt.trace_id, reserve.trace_id);

    let step = collector.span("its step", |it| it.parent_span_id == attempt.span_id).await;
    let described = ["name", "kind", "state"].map(|key| text(&step, key).unwrap());
    assert_eq!(described, ["ship", "repeatable", "finished"]);
    let call = collector.span("the step's call", |it| it.parent_span_id == step.span_id).await;
    assert_eq!(call.name, "carrier");
    hex::encode(reserve.trace_id)
}

#[tokio::test]
async fn a_killed_operation_can_be_followed_from_its_clients_trace() {
    let trace = "5c".repeat(16);
    assert_eq!(follow(Some(&format!("00-{trace}-{}-01", "e1".repeat(8)))).await, trace);
}

#[tokio::test]
async fn without_a_traceparent_it_can_be_followed_from_the_servers_own_trace() {
    assert_ne!(follow(None).await, "0".repeat(32));
}
