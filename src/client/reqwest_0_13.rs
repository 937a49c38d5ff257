//! The layer as a middleware for reqwest 0.13.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryFutureExt;
use http::Extensions;
use reqwest_middleware::{
    Middleware, Next,
    reqwest::{Request, Response},
};
use tokio::time::sleep;

use super::{RetryLayer, error::BoxError, operation::Operation, policy::Policy};

/// Retries reqwest's requests by the same rules and settings.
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
        let method = request.method().clone();
        let operation = Operation::begin(&method, request.headers_mut(), &self.0);
        let operation = Arc::new(operation.map_err(reqwest_middleware::Error::middleware)?);
        let mut policy = Policy::new(self.0.clone(), operation.clone());
        let result = loop {
            let copy = request.try_clone();
            let response = next.clone().run(request, extensions).map_err(into_cause);
            let result = operation.attempt(response).await;
            let Some(copy) = copy else { break result };
            let head = result.as_ref().ok().map(|response| (response.status(), response.headers()));
            let Some(wait) = policy.wait(head) else { break result };
            // An unread response holds its connection.
            drop(result);
            sleep(wait).await;
            request = copy;
        };
        let mut response = result.map_err(reqwest_middleware::Error::middleware)?;
        let receipt = operation.receipt(response.headers());
        response.extensions_mut().insert(receipt);
        Ok(response)
    }
}

/// Unwraps the error, so that the caller can downcast the source to reqwest's own type.
fn into_cause(error: reqwest_middleware::Error) -> BoxError {
    match error {
        reqwest_middleware::Error::Reqwest(error) => error.into(),
        reqwest_middleware::Error::Middleware(error) => error.into(),
    }
}
