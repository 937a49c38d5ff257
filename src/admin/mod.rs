//! The [operator API](crate::operator) as JSON routes.
//!
//! **They have no authentication of their own**, and reach every scope. Mount them behind yours, and
//! have it say who the [`Actor`] is.
//!
//! They show (`GET /record`), list (`GET /records`), resolve (`POST /resolve`, `POST /resolve-all`),
//! redact (`POST /redact`), free (`DELETE /record`), erase (`DELETE /records`), purge (`POST /purge`) and,
//! with the `sealing` feature, reseal (`POST /reseal`). The [runbook](crate::manual::runbook) has their
//! parameters.
//!
//! ```
//! use axum::{Router, extract::Request, http::StatusCode, middleware::map_request};
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, admin};
//!
//! # fn authenticate_operator(_: &Request) -> Option<String> { None }
//! async fn operators_only(mut request: Request) -> Result<Request, StatusCode> {
//!     let name = authenticate_operator(&request).ok_or(StatusCode::UNAUTHORIZED)?;
//!     request.extensions_mut().insert(admin::Actor::new(name));
//!     Ok(request)
//! }
//!
//! let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"));
//! let routes = admin::router(layer.engine().operator()).layer(map_request(operators_only));
//! let app: Router = Router::new().nest("/admin", routes);
//! ```

mod changing;
mod failure;
mod params;
mod reading;
mod resolution;

use axum::{
    Json, Router,
    routing::{delete, get, post},
};

use self::failure::Failure;
use crate::operator::Operator;

type Answer = Result<Json<serde_json::Value>, Failure>;

/// The routes, to be nested under a prefix of your choice.
pub fn router<S: Clone + Send + Sync + 'static>(operator: Operator) -> Router<S> {
    let routes = reading_routes()
        .route("/record", delete(changing::forget))
        .route("/records", delete(changing::erase))
        .route("/resolve", post(changing::resolve))
        .route("/resolve-all", post(changing::resolve_all))
        .route("/redact", post(changing::redact))
        .route("/purge", post(changing::purge));
    #[cfg(feature = "sealing")]
    let routes = routes.route("/reseal", post(changing::reseal));
    routes.with_state(operator)
}

/// Only the routes that show and list records, for support staff and dashboards.
pub fn read_only_router<S: Clone + Send + Sync + 'static>(operator: Operator) -> Router<S> {
    reading_routes().with_state(operator)
}

fn reading_routes() -> Router<Operator> {
    Router::new().route("/record", get(reading::show)).route("/records", get(reading::list))
}

/// A request extension that says who is calling, for the audit trail. Only your authentication can
/// insert it, so no caller can give another's name.
#[derive(Clone, Debug)]
pub struct Actor(String);

impl Actor {
    /// The person or program with this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self(name.into())
    }
}
