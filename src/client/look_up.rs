//! The exact look-up for a step that calls another service on this crate.

use std::{collections::BTreeMap, fmt, future::poll_fn, pin::pin, sync::Arc};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::{BufMut, Bytes};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header::IF_NONE_MATCH};
use http_body::Body;
use serde::Deserialize;
use tower::ServiceExt;
use tower_service::Service;

use crate::{
    BoxError,
    headers::IDEMPOTENT_REPLAYED,
    key::{Part, key_to_segment},
    validate::header_name,
};

/// Room for a stored response of the default size, however much its JSON has to escape.
const LARGEST_ANSWER: usize = 32 << 20;

type Answer = BoxFuture<'static, Result<Response<Vec<u8>>, BoxError>>;

/// Asks another service on this crate what became of a key, for [`or_void`](crate::OnceStep::or_void).
///
/// That service must mount [`key_status().cancelling()`](crate::layer::KeyStatus::cancelling). It makes the
/// key void if nothing has happened under it, so a call that is still on its way will never run.
///
/// ```
/// use bytes::Bytes;
/// use http::Response;
/// use tower::BoxError;
/// use tower_idempotency::{Steps, client::LookUp};
///
/// # async fn post_charge(_: &str) -> Result<Response<Bytes>, BoxError> { Ok(Response::default()) }
/// # fn read_charge(_: Response<Bytes>) -> Result<u64, BoxError> { Ok(1) }
/// async fn charge(steps: &Steps, bank: &LookUp) -> Result<u64, BoxError> {
///     steps
///         .once("charge", async |key| read_charge(post_charge(key).await?))
///         .or_void(async |key| bank.find_or_void(key).await?.map(read_charge).transpose())
///         .await
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct LookUp {
    send: Arc<dyn Fn(Request<()>) -> Answer + Send + Sync>,
    keys: String,
    headers: HeaderMap,
}

/// A look-up that has no answer. Pass it on, and the step stays in doubt until a later attempt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LookUpError {
    /// The request could not be made, got no response, or its answer could not be read.
    #[error("the look-up failed")]
    Failed(#[source] BoxError),
    /// The operation has not ended, its outcome is unknown, or the request was refused.
    #[error("the look-up was answered {status}, with the state {}", state.as_deref().unwrap_or("left out"))]
    Undecided {
        /// The status of the answer.
        status: StatusCode,
        /// The key's state, such as `in_flight`, if the answer has one.
        state: Option<String>,
    },
    /// The operation has had its effect, and its response was too large to store or has been erased.
    #[error("the operation has run, and its response is not stored")]
    ResponseNotStored,
}

#[derive(Deserialize)]
struct Status {
    key: String,
    state: String,
    response: Option<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    status: u16,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    body: Option<String>,
    body_base64: Option<String>,
}

impl LookUp {
    /// Asks through `client`, such as hyper-util's. `keys` is the status service's URL without the key, such
    /// as `https://bank.example/v1/keys`. It may have a query.
    pub fn new<S, B, ResB>(client: S, keys: impl Into<String>) -> Self
    where
        S: Service<Request<B>, Response = Response<ResB>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: Default + Send + 'static,
        ResB: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        Self::sending(keys.into(), move |request| {
            let response = client.clone().oneshot(request.map(|()| B::default()));
            Box::pin(async move {
                let response = response.await.map_err(Into::into)?;
                read(response).await
            })
        })
    }

    /// The same through reqwest. A `reqwest::Client` becomes such a client with `into()`.
    #[cfg(feature = "reqwest-0-13")]
    pub fn reqwest(
        client: reqwest_middleware::ClientWithMiddleware,
        keys: impl Into<String>,
    ) -> Self {
        Self::sending(keys.into(), move |request| {
            let (head, ()) = request.into_parts();
            let response = client.delete(head.uri.to_string()).headers(head.headers).send();
            Box::pin(async move { read(Response::from(response.await?)).await })
        })
    }

    fn sending(keys: String, send: impl Fn(Request<()>) -> Answer + Send + Sync + 'static) -> Self {
        let headers = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
        Self { send: Arc::new(send), keys, headers }
    }

    /// Adds a header to each request. **Give the same scope and credentials as the step's own call has**, or
    /// another key is made void.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn header(mut self, name: impl AsRef<str>, value: HeaderValue) -> Self {
        self.headers.insert(header_name(name.as_ref()), value);
        self
    }

    /// The key's stored response, whatever its status, or `None` if the key is void.
    ///
    /// # Errors
    ///
    /// For anything else.
    pub async fn find_or_void(&self, key: &str) -> Result<Option<Response<Bytes>>, LookUpError> {
        let request = self.request(key).map_err(LookUpError::Failed)?;
        let answer = (self.send)(request).await.map_err(LookUpError::Failed)?;
        let status = answer.status();
        let said = serde_json::from_slice::<Status>(answer.body()).ok().filter(|it| it.key == key);
        match said {
            Some(Status { state, .. }) if state == "cancelled" && status == StatusCode::OK => {
                Ok(None)
            }
            Some(Status { state, response: Some(stored), .. }) if state == "committed" => {
                stored.into_response().map(Some)
            }
            said => Err(LookUpError::Undecided { status, state: said.map(|it| it.state) }),
        }
    }

    fn request(&self, key: &str) -> Result<Request<()>, BoxError> {
        Part::Key.check(key)?;
        let (path, query) = self.keys.split_at(self.keys.find('?').unwrap_or(self.keys.len()));
        let uri = format!("{}/{}{query}", path.trim_end_matches('/'), key_to_segment(key));
        let mut request = Request::delete(uri).body(())?;
        request.headers_mut().clone_from(&self.headers);
        Ok(request)
    }
}

impl Stored {
    fn into_response(self) -> Result<Response<Bytes>, LookUpError> {
        let body = match (self.body, self.body_base64) {
            (Some(text), _) => Bytes::from(text),
            (None, Some(encoded)) => {
                let decoded = BASE64_STANDARD.decode(encoded);
                decoded.map_err(|error| LookUpError::Failed(error.into()))?.into()
            }
            (None, None) => return Err(LookUpError::ResponseNotStored),
        };
        let mut response = Response::builder().status(self.status);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        let response = response.header(IDEMPOTENT_REPLAYED, "true").body(body);
        response.map_err(|error| LookUpError::Failed(error.into()))
    }
}

async fn read<B>(response: Response<B>) -> Result<Response<Vec<u8>>, BoxError>
where
    B: Body<Error: Into<BoxError>>,
{
    let (head, body) = response.into_parts();
    let (mut body, mut whole) = (pin!(body), Vec::new());
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Into::into)).await {
        if let Ok(chunk) = frame?.into_data() {
            whole.put(chunk);
        }
        if whole.len() > LARGEST_ANSWER {
            return Err("the answer is larger than 32 MiB".into());
        }
    }
    Ok(Response::from_parts(head, whole))
}

/// Leaves out the headers and the query, which may be credentials.
impl fmt::Debug for LookUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LookUp").finish_non_exhaustive()
    }
}
