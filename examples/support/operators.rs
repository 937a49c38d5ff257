//! Stands in for the authentication of an application's staff.

use axum::{
    extract::{Request, State},
    http::{HeaderName, StatusCode, header},
};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};
use tower_idempotency::admin::Actor;

/// Has a browser ask for the token.
type Challenge = (StatusCode, [(HeaderName, &'static str); 1]);

/// Operators reach every account's keys, so they have a token of their own. Without one, nobody is let in.
pub(crate) async fn operators_only(
    State(token): State<Option<String>>,
    mut request: Request,
) -> Result<Request, Challenge> {
    // Digests are compared, so that the time taken says nothing of the token.
    match given_token(&request).zip(token) {
        Some((given, token)) if Sha256::digest(&given) == Sha256::digest(&token) => {
            request.extensions_mut().insert(Actor::new("admin-token"));
            Ok(request)
        }
        _ => Err((
            StatusCode::UNAUTHORIZED,
            [(header::WWW_AUTHENTICATE, "Basic realm=\"operators\"")],
        )),
    }
}

/// A bearer token, or from a browser the Basic password.
fn given_token(request: &Request) -> Option<String> {
    let credentials = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, given) = credentials.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(given.trim().into()),
        "basic" => {
            let login = String::from_utf8(BASE64_STANDARD.decode(given.trim()).ok()?).ok()?;
            login.split_once(':').map(|(_, password)| password.into())
        }
        _ => None,
    }
}
