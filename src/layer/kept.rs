//! What is kept of a request for the finisher, and its stored form. `docs/formats.md` specifies that.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderName, Request, request::Parts};
use serde::{Serialize, de::DeserializeOwned};

use super::stored::append;
use crate::{
    BoxError,
    validate::header_name,
    wire::{Field, Writer},
};

mod field {
    pub(super) const METHOD: u64 = 1;
    pub(super) const URI: u64 = 2;
    pub(super) const HEADER: u64 = 3;
    pub(super) const BODY: u64 = 4;
    pub(super) const CALLER: u64 = 5;
}

const CREDENTIALS: [&str; 5] =
    ["authorization", "proxy-authorization", "cookie", "x-api-key", "api-key"];

/// The headers that say how to read the body, and so are always kept.
const OF_THE_BODY: [&str; 4] = ["content-type", "content-encoding", "grpc-encoding", "te"];

type Save = dyn Fn(&Parts) -> Option<serde_json::Result<Vec<u8>>> + Send + Sync;
type Restore = dyn Fn(&[u8], &mut Parts) -> serde_json::Result<()> + Send + Sync;

/// What a resumable layer keeps of each request, so that its
/// [finisher](crate::IdempotencyLayer::finisher) can send it again.
///
/// It keeps the method, the URI and the body, and the headers that give the key, the scope and the
/// content. It never keeps credentials. The request is dropped when its operation ends.
///
/// ```
/// use tower_idempotency::KeepRequests;
///
/// #[derive(Clone)]
/// struct Account(u64);
///
/// let keep = KeepRequests::new().header("accept-language").caller(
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
    pub(super) max_tries: u32,
}

impl KeepRequests {
    /// The defaults: requests of up to 64 KiB, and 24 tries.
    pub fn new() -> Self {
        let headers = OF_THE_BODY.map(HeaderName::from_static).into();
        Self { headers, max_size: 64 << 10, caller: None, max_tries: 24 }
    }

    /// Keeps one more header. A value that is marked as sensitive is still left out.
    ///
    /// # Panics
    ///
    /// If `name` is not a header name, or is that of a credential such as `Authorization` or `Cookie`.
    #[track_caller]
    pub fn header(mut self, name: impl AsRef<str>) -> Self {
        let name = header_name(name.as_ref());
        assert!(
            !CREDENTIALS.contains(&name.as_str()),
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

    /// The most bytes that are kept of one request, which are written again with each step. A larger
    /// request runs with a warning in the log, and only its client can resume it.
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

    /// `also` names the headers that the layer itself reads. The error says why nothing is kept.
    pub(super) fn encode<'a>(
        &'a self,
        (head, uri, body): (&Parts, &http::Uri, &Bytes),
        also: impl Iterator<Item = &'a HeaderName>,
    ) -> Result<Bytes, &'static str> {
        const TOO_LARGE: &str = "it is larger than the limit on kept requests";
        if body.len() > self.max_size {
            return Err(TOO_LARGE);
        }
        let mut out = Writer::with_capacity(256 + body.len());
        out.bytes(field::METHOD, head.method.as_str())
            .bytes(field::URI, uri.to_string())
            .bytes(field::BODY, body);
        let mut names: Vec<_> = self.headers.iter().chain(also).map(HeaderName::as_str).collect();
        names.sort_unstable();
        names.dedup();
        for name in names.into_iter().filter(|name| !CREDENTIALS.contains(name)) {
            for value in head.headers.get_all(name).iter().filter(|value| !value.is_sensitive()) {
                out.joined(field::HEADER, &[name.as_bytes(), b":", value.as_bytes()]);
            }
        }
        if let Some(caller) = self.caller.as_ref().and_then(|(save, _)| save(head)) {
            out.bytes(field::CALLER, caller.map_err(|_| "its caller has no JSON form")?);
        }
        Some(out.finish()).filter(|kept| kept.len() <= self.max_size).ok_or(TOO_LARGE)
    }

    pub(super) fn decode(&self, kept: &Bytes) -> Result<Request<Bytes>, BoxError> {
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
