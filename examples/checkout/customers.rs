//! Stands in for an application's own authentication.

use axum::{
    extract::Request,
    http::{StatusCode, header::AUTHORIZATION},
};
use serde::{Deserialize, Serialize};

/// Who sent a request. The finisher is given this, and never the token that proved it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Customer(pub(crate) String);

/// Knows the bearer tokens `alice` and `bob`.
pub(crate) async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let credentials = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = credentials.and_then(|credentials| credentials.strip_prefix("Bearer "));
    let name = token.filter(|token| ["alice", "bob"].contains(token));
    let customer = Customer(name.ok_or(StatusCode::UNAUTHORIZED)?.to_owned());
    request.extensions_mut().insert(customer);
    Ok(request)
}
