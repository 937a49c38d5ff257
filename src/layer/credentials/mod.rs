//! Tells senders apart by their credentials, for scopes that say nothing of who has sent a request.
//! `docs/formats.md` specifies the digest.

mod names;
mod slow_hash;

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderName, header::COOKIE, request::Parts};
use percent_encoding::percent_decode_str;

pub(crate) use self::{names::Credential, slow_hash::SlowHash};
use crate::{engine::CallerDigest, rejection::Rejection, store::RecordId, wire::Writer};

/// A request's credentials, in a form that does not depend on how they were spelled.
#[derive(Default)]
pub(crate) struct Credentials {
    /// Each is a name, `:` and a value.
    lines: Vec<Vec<u8>>,
    /// Whether a person may have chosen one of them, so that it can be guessed.
    has_password: bool,
}

impl Credentials {
    /// Cookies and the like count only without a key, because a browser's change all the time.
    /// `is_exempt` holds for the headers that have another meaning for the layer.
    pub(crate) fn of(head: &Parts, is_exempt: impl Fn(&HeaderName) -> bool) -> Self {
        let (mut keys, mut sessions) = (Self::default(), Self::default());
        for (name, value) in head.headers.iter().filter(|(name, _)| !is_exempt(name)) {
            let found = match Credential::named(name.as_str()) {
                Some(Credential::Key) => &mut keys,
                Some(Credential::Session) => &mut sessions,
                _ => continue,
            };
            if name == COOKIE {
                // HTTP/2 may send each cookie in a line of its own.
                let cookies = value.as_bytes().split(|&byte| byte == b';');
                cookies.for_each(|cookie| found.add(name.as_str(), cookie));
            } else if name.as_str().ends_with("authorization") {
                found.add_authorization(name.as_str(), value.as_bytes());
            } else {
                found.add(name.as_str(), value.as_bytes());
            }
        }
        let parameters = head.uri.query().into_iter().flat_map(|query| query.split('&'));
        for (name, value) in parameters.filter_map(|parameter| parameter.split_once('=')) {
            let name = name.to_ascii_lowercase();
            if Credential::named(&name) == Some(Credential::Key) {
                keys.add(&name, &percent_decode_str(value).collect::<Vec<_>>());
            }
        }
        if keys.lines.is_empty() { sessions } else { keys }
    }

    /// What stands for these credentials in the record `id`.
    pub(crate) async fn digest(
        mut self,
        id: &RecordId,
        slow_hash: &SlowHash,
    ) -> Result<CallerDigest, Rejection> {
        if self.lines.is_empty() {
            return Ok(CallerDigest::NO_CREDENTIALS);
        }
        self.lines.sort_unstable();
        self.lines.dedup();
        let mut joined = Writer::with_capacity(128);
        for line in &self.lines {
            joined.bytes(1, line);
        }
        Ok(if self.has_password {
            CallerDigest::of_credentials(id, &Box::pin(slow_hash.of(joined.finish(), id)).await?)
        } else {
            CallerDigest::of_credentials(id, &joined.finish())
        })
    }

    fn add(&mut self, name: &str, value: &[u8]) {
        if !is_placeholder(value) {
            self.has_password |= name.contains("password");
            self.lines.push([name.as_bytes(), b":", value.trim_ascii()].concat());
        }
    }

    fn add_authorization(&mut self, name: &str, value: &[u8]) {
        let value = value.trim_ascii();
        let Some(space) = value.iter().position(u8::is_ascii_whitespace) else {
            return self.add(name, value);
        };
        let (scheme, mut rest) = (value[..space].to_ascii_lowercase(), value[space..].trim_ascii());
        if is_placeholder(rest) {
            return;
        }
        if scheme == b"basic" {
            while let Some(unpadded) = rest.strip_suffix(b"=") {
                rest = unpadded;
            }
            // Many APIs take their key as the user name, and no password.
            let is_key = BASE64_STANDARD_NO_PAD.decode(rest).is_ok_and(|pair| {
                pair.strip_suffix(b":").is_some_and(|user| !user.contains(&b':'))
            });
            self.has_password |= !is_key;
        }
        self.add(name, &[&scheme[..], b" ", rest].concat());
    }
}

/// What a script sends when it has no token, as in `Bearer null`. Its cookies then say who it is.
fn is_placeholder(value: &[u8]) -> bool {
    let words = ["", "null", "undefined", "none", "bearer", "basic"];
    words.iter().any(|word| value.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
}
