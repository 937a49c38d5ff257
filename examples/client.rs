//! A client whose first response is lost. Its retry gets a replay, and there is one charge.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use axum::{Router, routing::post};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use tokio::net::TcpListener;
use tower::{BoxError, Layer, ServiceExt};
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope,
    client::{Receipt, RetryLayer},
};

static CHARGES: AtomicU32 = AtomicU32::new(0);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/v1/charges", listener.local_addr()?);
    tokio::spawn(serve_and_lose_a_response(listener));

    let client = RetryLayer::new().layer(Client::builder(TokioExecutor::new()).build_http());
    let request = Request::post(url)
        .header("idempotency-key", "order-17:charge")
        .header("content-type", "application/json")
        .body(r#"{"amount": 100}"#.to_owned())?;
    let (head, body) = client.oneshot(request).await?.into_parts();

    let receipt = head.extensions.get::<Receipt>().expect("every response has one");
    println!("client: {} {}", head.status, str::from_utf8(&body.collect().await?.to_bytes())?);
    println!("client: attempts: {}, replay: {}", receipt.attempts(), receipt.is_replay());
    println!("server: charges: {}", CHARGES.load(SeqCst));
    Ok(())
}

async fn serve_and_lose_a_response(listener: TcpListener) {
    static IS_FIRST: AtomicBool = AtomicBool::new(true);
    let charge = async || (StatusCode::CREATED, format!("ch_{}", CHARGES.fetch_add(1, SeqCst) + 1));
    let app = Router::new()
        .route("/v1/charges", post(charge))
        .layer(IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()));
    let lossy = service_fn(move |request| {
        let response = app.clone().oneshot(request);
        async {
            let Ok(response) = response.await;
            if IS_FIRST.swap(false, SeqCst) {
                println!("server: charged, but the connection closes before the response");
                return Err("lost");
            }
            Ok(response)
        }
    });
    while let Ok((socket, _)) = listener.accept().await {
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), lossy.clone()));
    }
}
