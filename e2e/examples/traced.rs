//! A server that exports its spans to `OTEL_EXPORTER_OTLP_ENDPOINT`. With `HANG` set, its last step never ends.

use std::{collections::HashMap, env, error::Error, future::pending, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn},
    response::Response,
    routing::post,
};
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tokio::net::TcpListener;
use tower_idempotency::{IdempotencyLayer, KeepRequests, Scope, SqliteStore, Steps};
use tracing::{Instrument, level_filters::LevelFilter};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

async fn order(steps: Steps) -> Result<StatusCode, StatusCode> {
    steps.repeatable("reserve", async |_| Ok::<_, StatusCode>(())).await?;
    let ship = async {
        tracing::info_span!("carrier").in_scope(|| ());
        if env::var_os("HANG").is_some() { pending().await } else { Ok::<_, StatusCode>(()) }
    };
    steps.repeatable("ship", async |_| ship.await).await?;
    Ok(StatusCode::CREATED)
}

async fn join_trace(request: Request, next: Next) -> Response {
    let headers = request.headers().iter();
    let headers: HashMap<String, String> = headers
        .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())))
        .collect();
    let span = tracing::info_span!("request");
    span.set_parent(TraceContextPropagator::new().extract(&headers)).expect("the span is new");
    next.run(request).instrument(span).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_tonic().build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("orders"));
    tracing_subscriber::registry().with(spans).with(LevelFilter::INFO).init();

    let layer =
        IdempotencyLayer::new(SqliteStore::open("orders.db").await?, Scope::single_tenant())
            .resumable()
            .keep_requests(KeepRequests::new())
            .lease(Duration::from_secs(2));
    let routes = Router::new().route("/orders", post(order)).layer(layer.clone());
    tokio::spawn(layer.finisher(routes.clone(), Duration::from_millis(100)));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes.layer(from_fn(join_trace))).await?)
}
