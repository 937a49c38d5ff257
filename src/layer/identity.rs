//! Which record a request's key names, and who has sent the request.

use http::request::Parts;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use super::{Dialect, IdempotencyLayer, Scope, config::Config, content::full_uri};
use crate::{
    engine::{self, CallerDigest, Resumption},
    key::{InvalidName, Part},
    rejection::Rejection,
    store::{RecordId, Store},
    validate::header_name,
};

/// With these escaped, the first space ends the path, and different paths stay different.
const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// A longer request id is cut to this many characters.
const MAX_REQUEST_ID_CHARS: usize = 255;

/// Callers.
impl<S: Store> IdempotencyLayer<S> {
    /// Binds each key to the caller that first used it, such as one user of a tenant. Another caller in
    /// the same scope gets a conflict, and not the response.
    ///
    /// The caller is read as a scope is, and a keyed request without one is refused. Records from before
    /// this was set are bound to nobody.
    ///
    /// ```
    /// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
    ///
    /// #[derive(Clone)]
    /// struct User {
    ///     id: u64,
    ///     account_id: u64,
    /// }
    ///
    /// let account = Scope::extension(|user: &User| user.account_id);
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), account)
    ///     .bind_caller(Scope::extension(|user: &User| user.id));
    /// ```
    pub fn bind_caller(self, caller: Scope) -> Self {
        self.configure(|config| config.caller = Some(caller))
    }

    /// Has each record keep this header of its first request, such as `x-request-id` or `traceparent`, as
    /// its [`request_id`](crate::Record::request_id). It does not count as content.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn request_id_header(self, name: impl AsRef<str>) -> Self {
        let name = header_name(name.as_ref());
        self.configure(|config| config.request_id_header = Some(name))
    }
}

impl Config {
    pub(super) fn record_id(&self, head: &Parts, key: &str) -> Result<RecordId, Rejection> {
        self.record_id_at(head, full_uri(head).path(), key)
    }

    /// The record that `key` would name if `head` had been sent to `path`.
    pub(super) fn record_id_at(
        &self,
        head: &Parts,
        path: &str,
        key: &str,
    ) -> Result<RecordId, Rejection> {
        let scope = self.scope.of(head)?;
        Ok(match self.renderer.dialect {
            Dialect::AgenticCommerce => self.engine.id(&scope, &key_at(path, key)?),
            _ => self.engine.id(&scope, key),
        }?)
    }

    /// `None` unless this layer binds keys to their callers.
    pub(super) fn caller_of(
        &self,
        id: &RecordId,
        head: &Parts,
    ) -> Result<Option<CallerDigest>, Rejection> {
        self.caller
            .as_ref()
            .map(|caller| Ok(CallerDigest::new(id, &caller.as_caller_of(head)?)))
            .transpose()
    }

    /// Adds to `request` its caller and its id, as far as the layer asks for them.
    pub(super) fn identify(
        &self,
        request: &mut engine::Request,
        id: &RecordId,
        head: &Parts,
    ) -> Result<(), Rejection> {
        // The finisher's request stands for the recorded one, whoever had sent that.
        if self.caller.is_some() && head.extensions.get::<Resumption>().is_none() {
            request.extras_mut().caller = self.caller_of(id, head)?;
        }
        if let Some(value) = self.request_id_header.as_ref().and_then(|name| head.headers.get(name))
        {
            let text = String::from_utf8_lossy(value.as_bytes());
            request.extras_mut().request_id =
                Some(text.trim().chars().take(MAX_REQUEST_ID_CHARS).collect());
        }
        Ok(())
    }
}

/// The key of a record that belongs to one path. The path does not go into the scope, because
/// budgets and erasure must still cover a whole tenant.
fn key_at(path: &str, key: &str) -> Result<String, InvalidName> {
    Part::Key.check(key)?;
    // A retry that escapes the path differently must find the record, or it would run again.
    let path: Vec<u8> = percent_decode_str(path).collect();
    let joined = format!("{} {key}", percent_encode(&path, ESCAPED_IN_PATH));
    let fits = Part::Key.check(&joined).is_ok();
    Ok(if fits { joined } else { hex::encode(Sha256::digest(joined)) })
}
