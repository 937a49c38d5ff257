//! The preferences of RFC 7240 that the layer honours.

use std::time::Duration;

use http::HeaderMap;

/// The longest that a request is held for `wait`. Proxies commonly give up after a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// What a request's `Prefer` headers ask for. Whatever is not understood is ignored, as the RFC requires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Preferences {
    pub(crate) respond_async: bool,
    pub(crate) wait: Option<Duration>,
}

impl Preferences {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let mut preferences = Self::default();
        for item in headers.get_all("prefer").iter().flat_map(|value| items(value.as_bytes())) {
            let item = String::from_utf8_lossy(item);
            let (name, value) = item.split_once('=').unwrap_or((&item, ""));
            if name.trim().eq_ignore_ascii_case("respond-async") {
                preferences.respond_async = true;
            } else if name.trim().eq_ignore_ascii_case("wait") {
                preferences.wait = preferences.wait.or(seconds(value.trim().trim_matches('"')));
            }
        }
        preferences
    }
}

/// Splits outside quotes. A semicolon should only begin a parameter, but many clients use it as a comma.
fn items(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    value.split(move |&byte| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        !is_quoted && matches!(byte, b',' | b';')
    })
}

fn seconds(text: &str) -> Option<Duration> {
    // As a float, so that more digits than fit are a long wait and not an unreadable one.
    let seconds = text.parse::<f64>().ok().filter(|seconds| *seconds >= 0.0)?;
    Some(Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64())))
}
