//! The fake bank's word on a payment, and the route that gives it.

use std::{io, path::Path, sync::Arc};

use axum::{
    Json,
    body::Bytes,
    extract::{Query, State},
    response::{IntoResponse, Response},
    routing::{MethodRouter, post},
};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tower_idempotency::{Engine, SignalError, Signalled, store::RecordId};

use crate::{
    TENANT,
    charges::failure,
    ledger::{Ledger, Line},
};

/// The name of a payment's wait. Its topic is the payment's key.
pub(crate) const WAIT: &str = "confirm";

/// Keeps what it is told in a ledger of its own, whose ids are `true` and `false`.
#[derive(Clone)]
pub(crate) struct Bank(Arc<Ledger>);

impl Bank {
    /// Processes that share the file `ledger` share the bank too.
    pub(crate) fn beside(ledger: Option<&Path>) -> io::Result<Self> {
        let path = ledger.filter(|path| path.is_file()).map(|path| {
            let mut path = path.as_os_str().to_owned();
            path.push(".bank");
            path
        });
        Ok(Self(Arc::new(Ledger::open(path.as_ref().map(Path::new), true)?)))
    }

    /// The latest word on a payment.
    pub(crate) fn find(&self, tenant: &str, key: &str) -> io::Result<Option<bool>> {
        Ok(self.0.find(tenant, key)?.map(|word| word == "true"))
    }

    fn tell(&self, tenant: &str, key: &str, ok: bool) -> io::Result<()> {
        self.0.append(&Line { id: ok.to_string(), tenant: tenant.into(), key: Some(key.into()) })
    }
}

pub(crate) fn route(bank: Bank, engine: Engine) -> MethodRouter {
    post(confirm).with_state((bank, engine))
}

#[derive(Deserialize)]
struct Address {
    key: String,
    #[serde(default)]
    silent: bool,
}

#[derive(Deserialize)]
struct Confirmation {
    ok: bool,
}

/// The body is read whatever its content type, as `curl -d` sends it.
async fn confirm(
    State((bank, engine)): State<(Bank, Engine)>,
    Query(Address { key, silent }): Query<Address>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let Ok(Confirmation { ok }) = serde_json::from_slice(&body) else {
        return failure(
            StatusCode::BAD_REQUEST,
            r#"the body must be {"ok": true} or {"ok": false}"#,
        );
    };
    let tenant = String::from_utf8_lossy(headers[TENANT].as_bytes());
    if let Err(cause) = RecordId::new("", &tenant, &key) {
        return failure(StatusCode::BAD_REQUEST, &cause.to_string());
    }
    if let Err(error) = bank.tell(&tenant, &key, ok) {
        return failure(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string());
    }
    if silent {
        return Json(json!({"signalled": false})).into_response();
    }
    match engine.signal(&tenant, WAIT, &key, &ok).await {
        Ok(Signalled::Accepted) => Json(json!({"signalled": true})).into_response(),
        Ok(Signalled::Behind) => failure(StatusCode::CONFLICT, "another confirmation came first"),
        Ok(_) => failure(StatusCode::CONFLICT, "the wait has ended without this confirmation"),
        Err(error @ SignalError::Store(_)) => {
            failure(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())
        }
        Err(error) => failure(StatusCode::BAD_REQUEST, &error.to_string()),
    }
}
