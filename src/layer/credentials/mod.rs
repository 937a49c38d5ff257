//! Says which headers are credentials, and tells senders apart by them where a scope does not.
//! `docs/formats.md` specifies the digest.

mod slow_hash;

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderName, header::COOKIE, request::Parts};
use percent_encoding::percent_decode_str;

pub(crate) use self::slow_hash::SlowHash;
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
    /// Cookies and the like count only without an API key or `Authorization`, because a browser's
    /// change all the time.
    /// `is_exempt` holds for the headers that have another meaning for the layer.
    pub(crate) fn of(head: &Parts, is_exempt: impl Fn(&HeaderName) -> bool) -> Self {
        let (mut keys, mut sessions) = (Self::default(), Self::default());
        for (name, value) in head.headers.iter().filter(|(name, _)| !is_exempt(name)) {
            let found = match CredentialKind::named(name.as_str()) {
                Some(CredentialKind::Key) => &mut keys,
                Some(CredentialKind::Session) => &mut sessions,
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
            if CredentialKind::named(&name) == Some(CredentialKind::Key) {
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

/// What a credential says of its sender, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CredentialKind {
    /// It may differ in a retry, as a signature does, or is meant for a proxy.
    Transient,
    /// It may be the caller's, as a cookie may, or be about something else.
    Session,
    /// `Authorization`, an API key or the like.
    Key,
}

/// Most messages have these, and their words need not be read each time.
const COMMONEST: [&str; 6] =
    ["content-type", "content-length", "host", "accept", "accept-encoding", "user-agent"];

impl CredentialKind {
    /// What the words of a lower-case `name` say, if they say that it is a credential's.
    pub(crate) fn named(name: &str) -> Option<Self> {
        if COMMONEST.contains(&name) { None } else { Self::of_words(name) }
    }

    fn of_words(name: &str) -> Option<Self> {
        let words = || name.split(['-', '_', '.']);
        let (mut before, mut strongest) = ("", None);
        for word in words() {
            strongest = strongest.max(Self::of_word(before, word));
            before = word;
        }
        strongest.map(|kind| if words().any(is_transient) { Self::Transient } else { kind })
    }

    fn of_word(before: &str, word: &str) -> Option<Self> {
        const OF_A_KEY: [&str; 9] = [
            "access",
            "api",
            "app",
            "auth",
            "private",
            "secret",
            "session",
            "subscription",
            "user",
        ];
        let secret = ["key", "token", "secret"].into_iter().find_map(|it| word.strip_suffix(it));
        // `api-key` and `apikey` are one name.
        let owner = secret.map(|prefix| if prefix.is_empty() { before } else { prefix });
        match word {
            "authorization" | "password" => Some(Self::Key),
            _ if owner.is_some_and(|owner| OF_A_KEY.contains(&owner)) => Some(Self::Key),
            "authentication" | "authn" | "authz" | "credential" | "credentials" | "jwt" => {
                Some(Self::Session)
            }
            "hmac" => Some(Self::Transient),
            _ if word.ends_with("signature") => Some(Self::Transient),
            _ if ["auth", "secret", "token"].iter().any(|it| word.ends_with(it)) => {
                Some(Self::Session)
            }
            _ if word.starts_with("cookie") || word.starts_with("session") => Some(Self::Session),
            _ => None,
        }
    }
}

fn is_transient(word: &str) -> bool {
    matches!(word, "proxy" | "hmac" | "nonce" | "timestamp" | "date" | "turnstile")
        || ["signature", "csrf", "xsrf", "captcha", "verification"]
            .iter()
            .any(|it| word.contains(it))
}

#[cfg(test)]
mod tests {
    use super::{
        COMMONEST,
        CredentialKind::{self, *},
    };

    #[test]
    fn the_shortcut_passes_over_no_credential() {
        assert_eq!(COMMONEST.map(CredentialKind::of_words), [None; COMMONEST.len()]);
    }

    #[test]
    fn a_name_says_what_kind_of_credential_it_is() {
        #[rustfmt::skip]
        let table = [
            (Some(Key), "authorization x-forwarded-authorization x-api-key api_key apikey x-goog-api-key"),
            (Some(Key), "x-auth-token x-authtoken private-token x-shopify-access-token x-password"),
            (Some(Key), "ocp-apim-subscription-key x-secret-key x-session-token"),
            (Some(Session), "cookie set-cookie set-cookie2 x-session-id sessionid x-token x-auth x-jwt"),
            (Some(Session), "x-client-secret x-oauth authentication-info x-amz-security-token"),
            (Some(Transient), "stripe-signature x-hub-signature-256 x-shopify-hmac-sha256 x-csrftoken"),
            (Some(Transient), "x-xsrf-token proxy-authorization x-auth-timestamp x-recaptcha-token"),
            (None, "idempotency-key x-test-mode x-author x-max-tokens x-timestamp user-agent x-tenant-id"),
            (None, "www-authenticate x-partition-key x-monkey date"),
        ];
        for (expected, names) in table {
            for name in names.split(' ') {
                assert_eq!(CredentialKind::named(name), expected, "{name}");
            }
        }
    }
}
