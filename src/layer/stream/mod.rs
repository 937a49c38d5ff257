//! Which responses pass as they come, and which of those are recorded.

mod events;
mod relay;

use std::{
    pin::{Pin, pin},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::response::Parts;
use http_body::Body;

pub(super) use self::{
    events::{LAST_EVENT_ID, skip_seen_events},
    relay::Relay,
};
use super::{
    body::{BoxError, Buffered, Collector, Stop},
    config::Config,
    protocol::Call,
};
use crate::engine::{Mode, within};

/// A response extension that has the body passed on as it comes, whatever its content type.
///
/// The response is still stored, up to `max_response_size`, and runs to its end if its caller leaves.
/// With axum it is a response part. In transactional mode the response waits for its commit all the same.
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{body::Body, response::IntoResponse};
/// use tower_idempotency::Streamed;
///
/// # fn rows() -> Body { Body::empty() }
/// async fn export() -> impl IntoResponse {
///     (Streamed, [("content-type", "text/csv")], rows())
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Streamed;

/// How one response gets to its first caller.
#[derive(Clone, Copy)]
pub(super) struct Passage {
    hold: Hold,
    /// What becomes of the response once it is no longer held.
    pub(super) recording: Recording,
}

/// For how long a response within the limit is kept from its caller.
#[derive(Clone, Copy)]
enum Hold {
    Not,
    /// Until it pauses after its first bytes, or has given none for this long.
    UntilItPauses(Duration),
    For(Duration),
    ToItsEnd,
}

/// Whether a stream within the limit is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recording {
    Never,
    /// Unless the process holds too many bytes. Event streams last long, so many can be open at once.
    IfThereIsRoom,
    /// It would be stored if it were held back, and passing it on must not make it less safe.
    Always,
}

impl Config {
    pub(super) fn passage(&self, call: Call, response: &Parts, mode: Mode) -> Passage {
        // A head that went out before the commit could claim a success that is then rolled back.
        let waits_for_commit = mode == Mode::Transactional;
        let as_it_comes = if waits_for_commit { Hold::ToItsEnd } else { Hold::Not };
        let is_streamed = response.extensions.get::<Streamed>().is_some();
        let (hold, recording) = match call.response_patience(self.read_timeout) {
            _ if is_streamed || call.sends_items(response) => (as_it_comes, Recording::Always),
            _ if call.sends_events(response) && self.records_streams => {
                (as_it_comes, Recording::IfThereIsRoom)
            }
            _ if call.sends_events(response) => (Hold::Not, Recording::Never),
            Some(patience) if waits_for_commit => (Hold::For(patience), Recording::Never),
            Some(patience) => (Hold::UntilItPauses(patience), Recording::Always),
            None => (Hold::ToItsEnd, Recording::Never),
        };
        Passage { hold, recording }
    }
}

impl Passage {
    /// Reads as much of `body` as is held back. Without a reason to stop, the rest is a stream.
    pub(super) async fn hold_back<B>(
        self,
        mut body: Pin<&mut B>,
        limit: usize,
    ) -> (Buffered, Option<Stop>)
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let mut collector = Collector::default();
        // A body that is all there already is no stream, and keeps its length.
        let may_be_ready = body.is_end_stream()
            || self.recording != Recording::Never && body.size_hint().exact().is_some();
        let stop = match self.hold {
            Hold::Not if may_be_ready => collector.read(body, limit).now_or_never(),
            Hold::Not => None,
            Hold::UntilItPauses(patience) => {
                let start = within(patience, pin!(collector.read(body.as_mut(), 0))).await;
                match start {
                    Some(Stop::PastLimit) if collector.len() <= limit => {
                        collector.read(body, limit).now_or_never()
                    }
                    stop => stop,
                }
            }
            Hold::For(patience) => within(patience, pin!(collector.read(body, limit))).await,
            Hold::ToItsEnd => Some(collector.read(body, limit).await),
        };
        (collector.finish(), stop)
    }
}
