//! Reads a request's body into memory, within the limits.

use std::{borrow::Cow, pin::pin};

use bytes::Bytes;
use http::request::Parts;
use http_body::Body;

use super::{expected_length, fault::Fault};
use crate::{
    engine::{Buffer, within_window},
    layer::{
        body::{BoxError, Buffered, Collector, Stop},
        config::Config,
        protocol::Call,
        scope::UNKNOWN_SCOPE,
    },
    rejection::Rejection,
};

pub(super) enum Read {
    Whole(Buffered),
    /// Holds as much as it took to find that out.
    PastLimit(Bytes),
}

impl Config {
    pub(super) async fn read_whole<B>(
        &self,
        head: &Parts,
        body: B,
        call: Call,
    ) -> Result<Read, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let limit = self.fingerprinter.get_max_body_size();
        // A body that is never polled is never invited with a `100 Continue`.
        let size = body.size_hint();
        if size.lower() > limit as u64 {
            return Ok(Read::PastLimit(Bytes::new()));
        }

        let (mut body, mut collector) = (pin!(body), Collector::default());
        // Reading pauses whenever the body has grown by an eighth, so that it is counted as it comes.
        let mut buffer = None;
        let (mut window_began_at, mut window) = (0, None);
        let stop = loop {
            let room = limit.min((collector.len() + collector.len() / 8).max(Buffer::SMALL));
            let stop = within_window(
                &mut window,
                self.read_timeout,
                pin!(collector.read(body.as_mut(), room)),
            )
            .await;
            match stop {
                Some(Stop::PastLimit) if collector.len() <= limit => {
                    let scope = || self.scope.of(head).unwrap_or(Cow::Borrowed(UNKNOWN_SCOPE));
                    buffer
                        .get_or_insert_with(|| self.engine.buffer(&scope()))
                        .grow_to(collector.len())?;
                }
                Some(stop) => break stop,
                None => {
                    let arrived = (collector.len() - window_began_at) as u64;
                    Fault::if_slow(arrived, self.read_timeout, call.slow_body_hint())?;
                    (window_began_at, window) = (collector.len(), None);
                }
            }
        };

        let mut read = collector.finish();
        if let Some(buffer) = buffer {
            read.data = buffer.hold(read.data);
        }
        match stop {
            Stop::PastLimit => Ok(Read::PastLimit(read.data)),
            Stop::Error(error) => Err(Fault::Cut(error.to_string()).into()),
            Stop::End => {
                Fault::if_short(read.data.len() as u64, expected_length(head, &size))?;
                Ok(Read::Whole(read))
            }
        }
    }
}
