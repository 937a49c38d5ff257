//! The layer as a middleware for reqwest 0.13.

use std::{mem, sync::Arc};

use async_trait::async_trait;
use futures_util::TryFutureExt;
use http::Extensions;
use reqwest_middleware::{
    Middleware, Next,
    reqwest::{Request, Response, ResponseBuilderExt, Url},
};
use tokio::time::sleep;

use super::{RetryLayer, policy::Policy, service::Operation};
use crate::BoxError;

/// As much as this crate's server stores of a response by default.
const LARGEST_READ: u64 = 4 << 20;

/// Retries reqwest's requests by the same rules and settings.
///
/// A response of a known length of up to 4 MiB is read within its attempt, and so is retried if it is
/// cut off.
///
/// A request whose body is a stream or a multipart form cannot be sent twice, so it gets a key and
/// **one attempt**. A call that gets no response fails with an [`Error`](super::Error), which has
/// the key, inside [`reqwest_middleware::Error::Middleware`].
///
/// ```
/// use reqwest_middleware::{ClientBuilder, reqwest};
/// use tower_idempotency::client::RetryLayer;
///
/// let client = ClientBuilder::new(reqwest::Client::new()).with(RetryLayer::new()).build();
/// ```
#[async_trait]
impl Middleware for RetryLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let (method, url) = (request.method().clone(), request.url().clone());
        let operation = Operation::begin(&method, request.headers_mut(), &self.0);
        let operation = Arc::new(operation.map_err(reqwest_middleware::Error::middleware)?);
        let mut policy = Policy::new(self.0.clone(), operation.clone());
        let result = loop {
            let copy = request.try_clone();
            let response = next.clone().run(request, extensions).map_err(into_cause);
            let result = operation.attempt(response.and_then(with_its_body)).await;
            let Some(copy) = copy else { break result };
            let head = result.as_ref().ok().map(|response| (response.status(), response.headers()));
            let Some(wait) = policy.wait(head) else { break result };
            // An unread response holds its connection.
            drop(result);
            sleep(wait).await;
            request = copy;
        };
        let mut response = result.map_err(reqwest_middleware::Error::middleware)?;
        let mut receipt = operation.receipt(response.headers());
        receipt.is_redirected = !is_same_target(url, response.url());
        response.extensions_mut().insert(receipt);
        Ok(response)
    }
}

/// Reads a body of a known, modest length, so that one that is cut off fails its attempt.
async fn with_its_body(mut response: Response) -> Result<Response, BoxError> {
    if !response.content_length().is_some_and(|length| (1..=LARGEST_READ).contains(&length)) {
        return Ok(response);
    }
    let head = http::Response::builder().status(response.status()).version(response.version());
    let mut whole = head.url(response.url().clone()).body(())?;
    *whole.headers_mut() = mem::take(response.headers_mut());
    whole.extensions_mut().extend(mem::take(response.extensions_mut()));
    let body = response.bytes().await?;
    Ok(whole.map(|()| body).into())
}

/// A fragment is never sent.
fn is_same_target(mut sent: Url, answered: &Url) -> bool {
    sent.set_fragment(answered.fragment());
    sent == *answered
}

/// Unwraps the error, so that the caller can downcast the source to reqwest's own type.
fn into_cause(error: reqwest_middleware::Error) -> BoxError {
    match error {
        reqwest_middleware::Error::Reqwest(error) => error.into(),
        reqwest_middleware::Error::Middleware(error) => error.into(),
    }
}
