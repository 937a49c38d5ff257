//! Stands in for an application's own authentication.

use axum::{extract::Request, http::StatusCode};

/// Who sent a request.
#[derive(Clone)]
pub(crate) struct Account(pub(crate) &'static str);

/// Knows the bearer tokens `alice` and `bob`.
pub(crate) async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let account = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer alice") => Account("alice"),
        Some(b"Bearer bob") => Account("bob"),
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(account);
    Ok(request)
}
