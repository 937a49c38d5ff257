//! Reads a request's body, within the limits.

use std::pin::pin;

use bytes::Bytes;
use http_body::Body;

use super::{
    body::{BoxError, Buffered, Collector, Stop},
    config::Config,
    protocol::Call,
};
use crate::{
    engine::within,
    rejection::{Code, Rejection},
};

impl Config {
    pub(super) async fn read_body<B>(&self, body: B, call: Call) -> Result<Buffered, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let limit = self.fingerprinter.get_max_body_size();
        let mut collector = Collector::default();
        // A body that is never polled is never invited with a `100 Continue`.
        let stop = if body.size_hint().lower() > limit as u64 {
            Some(Stop::PastLimit)
        } else {
            within(self.read_timeout, pin!(collector.read(pin!(body), limit))).await
        };
        let (code, cause) = match stop {
            Some(Stop::End) => return Ok(collector.finish()),
            Some(Stop::PastLimit) => {
                (Code::BodyTooLarge, format!("the request body is larger than {limit} bytes"))
            }
            Some(Stop::Error(error)) => {
                (Code::BodyUnreadable, format!("the request body was cut off ({error})"))
            }
            None => {
                let (timeout, hint) = (self.read_timeout, call.slow_body_hint());
                (
                    Code::BodyUnreadable,
                    format!("the request body did not end within {timeout:?}{hint}"),
                )
            }
        };
        Err(Rejection::bad_input(code, cause))
    }
}
