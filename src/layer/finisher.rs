//! What is kept of a request, and how it is sent through the application's router again.
//! `docs/formats.md` specifies its stored form.

use std::{
    fmt,
    future::poll_fn,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderName, Request, Response, StatusCode, request::Parts, response};
use http_body::Body;
use serde::{Serialize, de::DeserializeOwned};
use tower_service::Service;

use super::{
    RequestBody, body::Buffered, credentials::CredentialKind, request::full_uri,
    response::stored::append,
};
use crate::{
    BoxError,
    engine::{Finisher, Resend, Resumption, Sent},
    rejection::{Code, Rejection},
    validate::header_name,
    wire::{Field, Writer},
};

mod field {
    pub(crate) const METHOD: u64 = 1;
    pub(crate) const URI: u64 = 2;
    pub(crate) const HEADER: u64 = 3;
    pub(crate) const BODY: u64 = 4;
    pub(crate) const CALLER: u64 = 5;
}

/// These are not kept even if a setting names them.
const NEVER_KEPT: [&str; 5] =
    ["authorization", "proxy-authorization", "cookie", "x-api-key", "api-key"];

type Save = dyn Fn(&Parts) -> Option<serde_json::Result<Vec<u8>>> + Send + Sync;
type Restore = dyn Fn(&[u8], &mut Parts) -> serde_json::Result<()> + Send + Sync;

/// What a resumable layer keeps of each request, so that its
/// [finisher](crate::IdempotencyLayer::finisher) can send it again.
///
/// It keeps the method, the URI, the body and every header but credentials: those that are marked as
/// sensitive, and those whose name says auth, token, secret, password, session, cookie, signature or API
/// key. The request is dropped when its operation ends.
///
/// ```
/// use tower_idempotency::KeepRequests;
///
/// #[derive(Clone)]
/// struct Account(u64);
///
/// let keep = KeepRequests::new().caller(
///     |request| request.extensions.get().map(|account: &Account| account.0),
///     |id, request| _ = request.extensions.insert(Account(id)),
/// );
/// ```
#[derive(Clone)]
#[must_use]
pub struct KeepRequests {
    headers: Vec<HeaderName>,
    max_size: usize,
    caller: Option<(Arc<Save>, Arc<Restore>)>,
    max_tries: u32,
}

impl KeepRequests {
    /// The defaults: every request within the body limit, and 24 tries.
    pub fn new() -> Self {
        Self { headers: Vec::new(), max_size: usize::MAX, caller: None, max_tries: 24 }
    }

    /// Keeps a header that only looks like a credential, such as `x-page-token`. So are those that give
    /// the key, the scope or the content. A value that is marked as sensitive is still left out.
    ///
    /// # Panics
    ///
    /// If `name` is not a header name, or is that of a credential such as `Authorization` or `Cookie`.
    #[track_caller]
    pub fn header(mut self, name: impl AsRef<str>) -> Self {
        let name = header_name(name.as_ref());
        assert!(
            !NEVER_KEPT.contains(&name.as_str()),
            "{name} is a credential; keep who it proves with `caller`"
        );
        self.headers.push(name);
        self
    }

    /// Keeps a small value that says who the caller was, in place of the credentials that proved it.
    /// `save` takes it from the first request, and `restore` puts it into the finisher's.
    pub fn caller<T: Serialize + DeserializeOwned>(
        mut self,
        save: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
        restore: impl Fn(T, &mut Parts) + Send + Sync + 'static,
    ) -> Self {
        self.caller = Some((
            Arc::new(move |head| save(head).map(|caller| serde_json::to_vec(&caller))),
            Arc::new(move |json, head| {
                serde_json::from_slice(json).map(|caller| restore(caller, head))
            }),
        ));
        self
    }

    /// The most bytes that are kept of one request. A larger request runs with a warning in the log, and
    /// only its client can resume it.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.max_size = bytes;
        self
    }

    /// How often the finisher tries an operation that finishes no step, before it leaves it to an
    /// operator. The pause between tries doubles from the finisher's interval up to an hour.
    ///
    /// # Panics
    ///
    /// If `tries` is zero.
    #[track_caller]
    pub fn max_tries(mut self, tries: u32) -> Self {
        assert!(tries > 0, "the finisher's tries must not be zero");
        self.max_tries = tries;
        self
    }

    /// Whether `outer`, keeping requests in this one's place, keeps all that this one would.
    pub(crate) fn is_covered_by(&self, outer: &Self) -> bool {
        self.headers.iter().all(|name| outer.headers.contains(name))
            && self.max_size <= outer.max_size
            && (self.caller.is_none() || outer.caller.is_some())
    }

    /// `also` names the headers that the layer itself reads. The error says why nothing is kept.
    pub(crate) fn encode<'a>(
        &'a self,
        head: &Parts,
        body: &Bytes,
        also: impl Iterator<Item = &'a HeaderName>,
    ) -> Result<Bytes, &'static str> {
        const TOO_LARGE: &str = "it is larger than the limit on kept requests";
        if body.len() > self.max_size {
            return Err(TOO_LARGE);
        }
        let mut out = Writer::with_capacity(256 + body.len());
        out.bytes(field::METHOD, head.method.as_str())
            .bytes(field::URI, full_uri(head).to_string())
            .bytes(field::BODY, body);
        let named: Vec<_> = self.headers.iter().chain(also).collect();
        for (name, value) in &head.headers {
            let is_harmless = CredentialKind::named(name.as_str()).is_none()
                || named.contains(&name) && !NEVER_KEPT.contains(&name.as_str());
            if is_harmless && !value.is_sensitive() {
                out.joined(field::HEADER, &[name.as_ref(), b":", value.as_bytes()]);
            }
        }
        if let Some(caller) = self.caller.as_ref().and_then(|(save, _)| save(head)) {
            out.bytes(field::CALLER, caller.map_err(|_| "its caller has no JSON form")?);
        }
        Some(out.finish()).filter(|kept| kept.len() <= self.max_size).ok_or(TOO_LARGE)
    }

    pub(crate) fn decode(&self, kept: &Bytes) -> Result<Request<Bytes>, BoxError> {
        let (mut head, mut body) = Request::new(Bytes::new()).into_parts();
        let (mut input, mut caller) = (&kept[..], None);
        while let Some(next) = Field::next(&mut input)? {
            match next.number {
                field::METHOD => head.method = next.as_str()?.parse()?,
                field::URI => head.uri = next.as_str()?.parse()?,
                field::HEADER => append(&mut head.headers, kept, next.as_bytes()?)?,
                field::BODY => body = kept.slice_ref(next.as_bytes()?),
                field::CALLER => caller = Some(next.as_bytes()?),
                _ => {}
            }
        }
        if let Some((caller, (_, restore))) = caller.zip(self.caller.as_ref()) {
            restore(caller, &mut head)
                .map_err(|_| "its caller is of another type than the finisher restores")?;
        }
        Ok(Request::from_parts(head, body))
    }
}

impl Default for KeepRequests {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for KeepRequests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeepRequests")
            .field("headers", &self.headers)
            .field("max_size", &self.max_size)
            .field("max_tries", &self.max_tries)
            .finish_non_exhaustive()
    }
}

/// The body of a request that the [finisher](crate::IdempotencyLayer::finisher) sends.
pub type KeptBody = RequestBody<String>;

/// Sending.
impl KeepRequests {
    pub(crate) fn keeps_caller(&self) -> bool {
        self.caller.is_some()
    }

    pub(crate) fn finisher<App, B>(self: Arc<Self>, app: App) -> Finisher
    where
        App: Service<Request<KeptBody>, Response = Response<B>, Future: Send>,
        App: Clone + Send + 'static,
        B: Body<Data: Send> + Send + 'static,
    {
        // A service need not be `Sync`.
        let (app, max_tries) = (Mutex::new(app), self.max_tries);
        let resend: Resend = Box::new(move |resumption, kept| {
            let app = app.lock().unwrap_or_else(PoisonError::into_inner).clone();
            Box::pin(self.clone().resend(app, resumption, kept))
        });
        Finisher { resend, max_tries }
    }

    async fn resend<App, B>(
        self: Arc<Self>,
        mut app: App,
        resumption: Resumption,
        kept: Bytes,
    ) -> Sent
    where
        App: Service<Request<KeptBody>, Response = Response<B>>,
        B: Body,
    {
        let Ok(request) = self.decode(&kept) else {
            let cause = "its kept request does not decode; has the type of its caller changed?";
            return Sent::Failed { cause: cause.into() };
        };
        if poll_fn(|cx| app.poll_ready(cx)).await.is_err() {
            return Sent::Failed { cause: "the router did not become ready".into() };
        }
        let mut request = request.map(|body| KeptBody::buffered(Buffered::from(body)));
        request.extensions_mut().insert(resumption.clone());

        let mut polls = 0_u32;
        let mut call = pin!(AssertUnwindSafe(call(app, request)).catch_unwind());
        let head = poll_fn(|cx| {
            polls = polls.saturating_add(1);
            call.as_mut().poll(cx)
        });
        match head.await {
            Ok(Some(head)) => judge(&head, resumption.has_arrived(), polls > 1),
            _ => {
                failure("the router panicked or returned an error".into(), resumption.has_arrived())
            }
        }
    }
}

/// Gives the response's head once its body has been read, since a stream's operation ends only then.
async fn call<App, B>(mut app: App, request: Request<KeptBody>) -> Option<response::Parts>
where
    App: Service<Request<KeptBody>, Response = Response<B>>,
    B: Body,
{
    let (head, body) = app.call(request).await.ok()?.into_parts();
    let mut body = pin!(body);
    while poll_fn(|cx| body.as_mut().poll_frame(cx).map_ok(drop).map_err(drop)).await
        == Some(Ok(()))
    {}
    Some(head)
}

fn judge(head: &response::Parts, has_arrived: bool, has_waited: bool) -> Sent {
    if let Some(rejection) = head.extensions.get::<Rejection>() {
        let cause = format!("the finisher's request got {}", rejection.code().as_str());
        return match rejection.retry_after() {
            _ if has_arrived && matches!(rejection.code(), Code::Waiting | Code::Cancelled) => {
                Sent::Finished
            }
            // Either the record has changed, and no try is counted, or a layer on another store has
            // taken the request, and will take the next one too.
            Some(retry_after) if rejection.code() != Code::InFlight => {
                Sent::TooEarly { cause, retry_after }
            }
            _ => Sent::Failed { cause },
        };
    }
    let cause = format!("the router answered {}", head.status);
    // What refuses a request without waiting for anything has done nothing.
    let is_turned_away = !has_waited && head.status.is_client_error();
    match head.status {
        status if has_arrived && status.is_success() => Sent::Finished,
        StatusCode::NOT_FOUND if !has_arrived && is_turned_away => {
            Sent::Failed { cause: cause + "; it needs the routes under their full paths" }
        }
        _ => failure(cause, has_arrived || is_turned_away),
    }
}

fn failure(cause: String, is_harmless: bool) -> Sent {
    if is_harmless { Sent::Failed { cause } } else { Sent::Astray { cause } }
}
