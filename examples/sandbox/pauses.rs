//! Where a handler stops for a while, and the routes that show and end that.

use std::time::Duration;

use axum::{
    Json, Router,
    routing::{get, post},
};
use http::StatusCode;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tower_idempotency::Engine;

#[derive(Clone, Copy)]
pub(crate) enum Pause {
    For(Duration),
    UntilReleased,
}

impl Pause {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match text {
            "hold" => Some(Self::UntilReleased),
            ms => ms.parse().ok().map(Duration::from_millis).map(Self::For),
        }
    }
}

/// Each held handler is one receiver.
#[derive(Clone, Default)]
pub(crate) struct Pauses(watch::Sender<()>);

impl Pauses {
    pub(crate) async fn take(&self, pause: Option<Pause>) {
        match pause {
            Some(Pause::For(time)) => sleep(time).await,
            Some(Pause::UntilReleased) => _ = self.0.subscribe().changed().await,
            None => {}
        }
    }

    pub(crate) fn routes(&self, engine: Engine) -> Router {
        let (held, release) = (self.0.clone(), self.0.clone());
        let status = async move || {
            Json(json!({"operations": engine.operations(), "held": held.receiver_count()}))
        };
        let release = async move || {
            release.send_replace(());
            StatusCode::NO_CONTENT
        };
        Router::new().route("/status", get(status)).route("/release", post(release))
    }
}
