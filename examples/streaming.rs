//! An answer that streams token by token, and is made once however often its caller hangs up.
//! Run it, and try the curl lines that it prints.

#[path = "support/accounts.rs"]
mod accounts;
mod support;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use axum::{
    Router,
    middleware::map_request,
    response::{Sse, sse::Event},
    routing::post,
    serve::ListenerExt,
};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

use crate::accounts::{Account, authenticate};

/// Stands in for a language model, whose every answer costs money.
fn generate(_question: String) -> impl Stream<Item = &'static str> {
    let tokens = "A retry gets the rest of this answer, which is made once.".split_inclusive(' ');
    stream::iter(tokens).then(|token| async move {
        tokio::time::sleep(Duration::from_millis(300)).await;
        token
    })
}

/// The handler only numbers its events. The layer records them, and honours `Last-Event-ID`.
async fn answer(question: String) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    static NEXT_ANSWER: AtomicU64 = AtomicU64::new(1);
    let answer = NEXT_ANSWER.fetch_add(1, Ordering::Relaxed);
    Sse::new(generate(question).enumerate().map(move |(index, token)| {
        let data = json!({"answer": answer, "token": token});
        Ok(Event::default().id((index + 1).to_string()).data(data.to_string()))
    }))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let scope = Scope::extension(|account: &Account| account.0);
    // Replicas that share a durable store replay each other's streams.
    let idempotency = IdempotencyLayer::new(MemoryStore::new(), scope)
        .record_streams()
        // A retry that comes while the answer is being made waits for its end.
        .wait(Duration::from_secs(30));
    let app = Router::new()
        .route("/v1/answers", post(answer))
        .layer(idempotency.clone())
        // Added last, so it runs first: a replay skips whatever is inside the idempotency layer.
        .layer(map_request(authenticate));

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    let address = listener.local_addr()?;
    for (step, option) in [
        ("Ask, and hang up after a second", " --max-time '1'"),
        ("Resume after the last id that you saw", " -H 'Last-Event-ID: 3'"),
        ("Replay the whole answer", ""),
    ] {
        println!(
            "\n# {step}\ncurl -iN http://{address}/v1/answers -H 'Authorization: Bearer alice' \
             -H 'Idempotency-Key: question-1' -d 'What does a retry get?'{option}"
        );
    }
    // Each token leaves at once, without waiting to fill a packet.
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    // An answer goes on when its caller hangs up, so wait for those too.
    idempotency.drain().await;
    Ok(())
}
