//! Which headers are credentials. Those are never stored, and some say who has sent a request.

/// What a credential says of its sender, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Credential {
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

impl Credential {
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
        Credential::{self, *},
    };

    #[test]
    fn the_shortcut_passes_over_no_credential() {
        assert_eq!(COMMONEST.map(Credential::of_words), [None; COMMONEST.len()]);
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
                assert_eq!(Credential::named(name), expected, "{name}");
            }
        }
    }
}
