//! What can be wrong with a request's body.

use std::time::Duration;

use crate::rejection::{Code, Rejection};

/// A handler's read fails with this too, so it does not say whether anything ran.
#[derive(Clone, Debug, thiserror::Error)]
pub(in crate::layer) enum Fault {
    #[error("the request body does not match its Content-Digest")]
    Mismatch,
    #[error("the request body was cut off ({0})")]
    Cut(String),
    #[error("the request body is larger than {limit} bytes{hint}")]
    TooLarge { limit: u64, hint: &'static str },
    #[error("the request body stalled, and did not end within {timeout:?}{hint}")]
    Stalled { timeout: Duration, hint: &'static str },
}

impl Fault {
    /// A reset HTTP/2 upload can look like one that has ended.
    pub(super) fn if_short(read: u64, length: Option<u64>) -> Result<(), Self> {
        match length {
            Some(length) if read < length => {
                Err(Self::Cut(format!("it has {read} of {length} bytes")))
            }
            _ => Ok(()),
        }
    }

    /// `bytes` have arrived within the last `timeout`.
    pub(super) fn if_slow(bytes: u64, timeout: Duration, hint: &'static str) -> Result<(), Self> {
        const MIN_BYTES_PER_SECOND: f64 = 1024.0;
        if (bytes as f64) < MIN_BYTES_PER_SECOND * timeout.as_secs_f64() {
            return Err(Self::Stalled { timeout, hint });
        }
        Ok(())
    }
}

impl From<Fault> for Rejection {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Mismatch | Fault::Cut(_) => Self::bad_input(Code::BodyUnreadable, fault),
            Fault::TooLarge { .. } => Self::bad_input(Code::BodyTooLarge, fault),
            Fault::Stalled { .. } => Self::not_now(Code::BodyStalled, fault),
        }
    }
}
