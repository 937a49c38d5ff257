//! Pages for whoever is on call: what needs a person, what each operation is waiting for, and the
//! [operator](crate::operator)'s actions. They need no JavaScript, and load nothing from elsewhere.
//!
//! The console reaches every scope. It shows no response, no step's value and no kept request. The
//! [runbook](crate::manual::runbook#the-console) describes it, and the example `console` has something in
//! each state to look at.
//!
//! ```
//! use axum::Router;
//! use http::request::Parts;
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, admin::Actor, console};
//!
//! /// What your authentication inserts, in a layer around the console.
//! #[derive(Clone)]
//! struct Employee {
//!     email: String,
//!     is_on_call: bool,
//! }
//!
//! fn identify(request: &Parts) -> Option<Actor> {
//!     let Employee { email, is_on_call } = request.extensions.get()?;
//!     Some(if *is_on_call { Actor::new(email) } else { Actor::read_only(email) })
//! }
//!
//! # #[derive(Clone)] struct User(u64);
//! let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
//! let app: Router =
//!     Router::new().nest_service("/admin/console", console::router(layer.engine().operator(), identify));
//! ```

mod action;
mod pages;
mod place;
mod rows;
mod visit;
mod words;

use std::sync::Arc;

use axum::{
    Router,
    extract::{FromRequest, Query, Request, State},
    response::Response,
    routing::get,
};
use bytes::Bytes;
use http::{Method, request::Parts};

use self::{pages::Page, visit::Visit};
use crate::{
    admin::{Actor, Failure, guard},
    operator::Operator,
};

/// The console, to be nested under a prefix of your choice. `nest_service` also serves the prefix with a
/// slash at its end.
///
/// `identify` says who sends a request, and whether they may change anything. If it gives `None`, the
/// request is answered 403. So is a change that a browser sends from another site.
pub fn router<S: Clone + Send + Sync + 'static>(
    operator: Operator,
    identify: impl Fn(&Parts) -> Option<Actor> + Send + Sync + 'static,
) -> Router<S> {
    let console = Console { operator, identify: Arc::new(identify) };
    Router::new().route("/", get(serve).post(serve)).with_state(console)
}

type Identify = dyn Fn(&Parts) -> Option<Actor> + Send + Sync;

#[derive(Clone)]
struct Console {
    operator: Operator,
    identify: Arc<Identify>,
}

async fn serve(State(console): State<Console>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Some(actor) = (console.identify)(&head) else {
        let failure = Failure::forbidden("NO_OPERATOR", "you are not signed in as an operator");
        return Page::of_failure(failure).render(None);
    };
    let answer = async {
        let Query(place) = Query::try_from_uri(&head.uri)?;
        let visit = Visit { operator: &console.operator, actor: &actor, place };
        if head.method != Method::POST {
            return visit.show().await;
        }
        guard::allow_change(&head, Some(&actor))?;
        let form = Bytes::from_request(Request::from_parts(head, body), &()).await;
        let form = form.map_err(|rejection| Failure::invalid(rejection.body_text()))?;
        visit.submit(serde_urlencoded::from_bytes(&form).map_err(Failure::invalid)?).await
    };
    answer.await.unwrap_or_else(|failure| Page::of_failure(failure).render(Some(&actor)))
}
