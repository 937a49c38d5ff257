//! The handler of charges and refunds, and the reconciler that finds its effects.

use std::{pin::pin, sync::Arc};

use axum::{
    Extension, Router,
    body::Body,
    extract::{OriginalUri, State},
    response::{IntoResponse, Response},
    routing::post,
};
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use serde_json::json;
use tower_idempotency::{Attempt, Effect, Reconciler, Record, Reply, Resolution, reconciler_fn};

#[cfg(feature = "postgres")]
use crate::drivers::{Database, Within};
use crate::{
    Result, TENANT,
    ledger::{Ledger, Line},
    pauses::Pauses,
    streams,
    switches::Switches,
};

#[derive(Clone)]
pub(crate) struct Charges {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) pauses: Pauses,
    /// Set in transactional mode, where the effect is a row instead of a line.
    #[cfg(feature = "postgres")]
    pub(crate) database: Option<Database>,
}

impl Charges {
    pub(crate) fn new(ledger: Ledger) -> Self {
        Self {
            ledger: Arc::new(ledger),
            pauses: Pauses::default(),
            #[cfg(feature = "postgres")]
            database: None,
        }
    }

    pub(crate) fn routes(self, paths: &[&str]) -> Router {
        paths
            .iter()
            .fold(Router::new(), |router, path| router.route(path, post(pay)))
            .with_state(self)
    }

    async fn perform(&self, attempt: Option<&Attempt>, line: &Line) -> Result<()> {
        attempt.inspect(|attempt| attempt.set_resource_id(&line.id));
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            let within = attempt.map_or(Within::Nothing, Within::Attempt);
            // Boxed, or each held request would keep room for a database call.
            return Box::pin(database.insert(within, line)).await;
        }
        Ok(self.ledger.append(line)?)
    }
}

async fn pay(
    State(charges): State<Charges>,
    OriginalUri(uri): OriginalUri,
    attempt: Option<Extension<Attempt>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let switches = match Switches::parse(&headers) {
        Ok(switches) => switches,
        Err(cause) => return refusal(StatusCode::BAD_REQUEST, &cause),
    };
    let mut body = pin!(body);
    while let Some(frame) = body.frame().await {
        if frame.is_err() {
            return refusal(StatusCode::BAD_REQUEST, "the body was cut off");
        }
    }
    charges.pauses.take(switches.before).await;
    if let Some(status) = switches.refuse {
        return refusal(status, "refused, as asked");
    }
    if switches.no_effect {
        return (
            Extension(Effect::None),
            failure(StatusCode::SERVICE_UNAVAILABLE, "nothing was done"),
        )
            .into_response();
    }

    let line = Line {
        id: format!("ch_{:032x}", u128::from_ne_bytes(random_bytes())),
        tenant: String::from_utf8_lossy(headers[TENANT].as_bytes()).into_owned(),
        key: attempt.as_ref().map(|attempt| attempt.key().to_owned()),
    };
    if let Err(error) = charges.perform(attempt.as_deref(), &line).await {
        return failure(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string());
    }

    charges.pauses.take(switches.after).await;
    assert!(!switches.panic, "panicking, as asked");
    let mut response = created(uri.path(), &line.id);
    if let Some(status) = switches.status {
        *response.status_mut() = status;
    }
    match (switches.items, switches.bytes) {
        (Some(items), size) => items.in_place_of(response, line.id, size),
        (None, Some(size)) => streams::resized(response, size),
        (None, None) => response.map(Body::from),
    }
}

fn random_bytes() -> [u8; 16] {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the operating system gives random numbers");
    bytes
}

fn created(path: &str, id: &str) -> http::Response<Vec<u8>> {
    http::Response::builder()
        .status(StatusCode::CREATED)
        .header(header::CONTENT_TYPE, "application/json")
        .header(header::LOCATION, format!("{path}/{id}"))
        .header(header::LINK, format!("<{path}/{id}>; rel=\"self\""))
        .header(header::LINK, format!("<{path}>; rel=\"collection\""))
        .header(header::SET_COOKIE, format!("session={}; HttpOnly", hex::encode(random_bytes())))
        .body(json!({"id": id, "object": "charge"}).to_string().into_bytes())
        .expect("the path is a route's, and the id is ours")
}

pub(crate) fn refusal(status: StatusCode, message: &str) -> Response {
    (Extension(Effect::Refused), failure(status, message)).into_response()
}

pub(crate) fn failure(status: StatusCode, message: &str) -> Response {
    (status, axum::Json(json!({"error": {"message": message}}))).into_response()
}

/// Answers for these routes alone, whose effect happened if, and only if, the ledger has its line.
pub(crate) fn reconciler(ledger: Arc<Ledger>) -> impl Reconciler {
    let look_up = reconciler_fn(async move |record: Record| -> Result<Resolution> {
        Ok(match ledger.find(record.scope(), record.key())? {
            Some(id) => {
                Resolution::Applied(Reply::http(created(record.path(), &id)).resource_id(id))
            }
            None => Resolution::NotApplied,
        })
    });
    if cfg!(feature = "axum") {
        look_up
            .endpoint("POST /v1/charges")
            .endpoint("POST /v1/refunds")
            .endpoint("POST /v2/charges")
    } else {
        // The layer then sees a path without the prefix that it is nested under.
        look_up.endpoint("POST /charges").endpoint("POST /refunds")
    }
}
