//! Answers 202 for an operation that is sure to end without its client.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    HeaderValue, Response, StatusCode,
    header::{LOCATION, RETRY_AFTER},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::{
    Dialect, nesting,
    prefer::Preferences,
    protocol::Call,
    request::{Incoming, full_uri},
    response::json_response,
};
use crate::{
    decision::SOON,
    engine::{Attempt, Resumption},
    headers::IDEMPOTENCY_STATE,
    key::{key_from_header, key_to_segment},
    model::data::Data,
    rejection::{Code, Rejection},
    store::RecordId,
};

/// A path is already percent-encoded, so only what has a meaning in a query is escaped.
const ESCAPED_IN_QUERY: &AsciiSet = &CONTROLS.add(b'&').add(b'+');

/// When a layer answers 202.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct RespondAsync {
    /// Where the status service is mounted, without a final slash.
    keys: String,
    is_always: bool,
}

impl RespondAsync {
    #[track_caller]
    pub(crate) fn new(keys: &str, is_always: bool) -> Self {
        let is_in_path = |byte: u8| byte.is_ascii_graphic() && !b"?#{}".contains(&byte);
        assert!(
            (keys.starts_with('/') || keys.contains("://")) && keys.bytes().all(is_in_path),
            "{keys:?} is not a path or a URL that a key can follow, such as \"/v1/keys\""
        );
        Self { keys: keys.trim_end_matches('/').to_owned(), is_always }
    }
}

/// The 202 that one request gets, if its operation is accepted.
pub(crate) struct Acceptance {
    key: String,
    location: HeaderValue,
    is_preferred: bool,
    /// Until then the client would rather have the result.
    not_before: Instant,
}

impl Acceptance {
    /// `None` unless `request` may be answered 202.
    pub(crate) fn of<B>(request: &Incoming<B>, id: &RecordId) -> Option<Arc<Self>> {
        let Incoming { config, head, call, echo, .. } = request;
        let setting = config.respond_async.as_ref()?;
        let preferences = Preferences::of(&head.headers);
        // Neither the finisher nor a layer further out, with a record of its own, would come back to ask.
        let is_from_a_client = head.extensions.get::<Resumption>().is_none()
            && !head.extensions.get().is_some_and(nesting::holds_a_key);
        let is_wanted = setting.is_always || preferences.respond_async;
        if !(is_wanted && is_from_a_client && matches!(call, Call::Http)) {
            return None;
        }
        let (key, query) = if config.renderer.dialect == Dialect::AgenticCommerce {
            let path = utf8_percent_encode(full_uri(head).path(), ESCAPED_IN_QUERY);
            (key_from_header(echo.as_ref()?.as_bytes()).ok()?.into_owned(), format!("?path={path}"))
        } else {
            (id.key().to_owned(), String::new())
        };
        let location = format!("{}/{}{query}", setting.keys, key_to_segment(&key));
        let patience = preferences.wait.filter(|_| !setting.is_always).unwrap_or_default();
        Some(Arc::new(Self {
            key,
            location: location.try_into().ok()?,
            is_preferred: preferences.respond_async,
            not_before: Instant::now() + patience,
        }))
    }

    /// Polls `handler` to its end, and gives `answer` the 202 as soon as that is true.
    pub(crate) async fn beside<F: Future>(
        &self,
        attempt: &Attempt,
        mut handler: Pin<&mut F>,
        mut answer: impl FnMut(Response<Bytes>),
    ) -> F::Output {
        let mut accepting = pin!(
            async {
                until_accepted(attempt).await;
                if Instant::now() < self.not_before {
                    sleep_until(self.not_before).await;
                }
                answer(self.response("in_flight", SOON));
            }
            .fuse()
        );
        poll_fn(|cx| {
            // Before the handler, or a quick one would answer in its place.
            let _ = accepting.as_mut().poll(cx);
            let polled = handler.as_mut().poll(cx);
            // And after it, so that the acceptance shares the write that its first step has asked for.
            if polled.is_pending() {
                let _ = accepting.as_mut().poll(cx);
            }
            polled
        })
        .await
    }

    /// The 202 that takes the place of `rejection`, if that is about an accepted operation.
    pub(crate) fn in_place_of(&self, rejection: &Rejection) -> Option<Response<Bytes>> {
        let state = match rejection.code() {
            Code::InFlight => "in_flight",
            Code::Waiting => "waiting",
            _ => "interrupted",
        };
        let retry_after = rejection.retry_after().unwrap_or(SOON);
        rejection.is_of_accepted().then(|| self.response(state, retry_after))
    }

    fn response(&self, state: &'static str, retry_after: Duration) -> Response<Bytes> {
        let message = "This operation has been accepted, and has not ended. Ask at its Location, or \
                       send the request again with the same key.";
        let body = json!({"key": self.key, "state": state, "message": message});
        let mut response = json_response(StatusCode::ACCEPTED, &body);
        let headers = response.headers_mut();
        headers.insert(LOCATION, self.location.clone());
        headers.insert(IDEMPOTENCY_STATE, HeaderValue::from_static(state));
        headers.insert(RETRY_AFTER, retry_after.max(SOON).as_secs().into());
        if self.is_preferred {
            headers.insert("preference-applied", HeaderValue::from_static("respond-async"));
        }
        response
    }
}

/// Ends once the store has the operation as accepted. Until its first effect it can still be refused.
///
/// Poll it before the handler's first poll and after each one, since nothing wakes it for that effect.
async fn until_accepted(attempt: &Attempt) {
    let hold = attempt.hold();
    // The claim has stored what an earlier attempt left.
    if hold.inspect(Data::is_accepted) {
        return;
    }
    let has_begun = || hold.inspect(Data::has_effect_steps) && attempt.can_come_back();
    poll_fn(|_| if has_begun() { Poll::Ready(()) } else { Poll::Pending }).await;
    hold.edit_and_save(Data::accept);
    hold.until_saved().await;
}
