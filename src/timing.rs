//! Time limits, pauses and dates.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;
use tokio::{
    task::coop::{Unconstrained, unconstrained},
    time::{Sleep, sleep},
};

/// The output of `future`, unless it takes longer than `limit`.
///
/// Most futures here are ready at once. Unlike [`tokio::time::timeout`], those never touch a clock,
/// and make no room for a timer.
pub(crate) fn within<F: Future + Unpin>(
    limit: Duration,
    mut future: F,
) -> impl Future<Output = Option<F::Output>> {
    let mut timer = None;
    poll_fn(move |cx| poll_within(&mut timer, limit, &mut future, cx))
}

/// The same, with a timer that the caller keeps, so that several futures can share one limit.
pub(crate) fn within_window<F: Future + Unpin>(
    timer: &mut Option<Timer>,
    limit: Duration,
    mut future: F,
) -> impl Future<Output = Option<F::Output>> {
    poll_fn(move |cx| poll_within(timer, limit, &mut future, cx))
}

/// Unconstrained, so that a busy future cannot use up the turn that the timer needs.
type Timer = Pin<Box<Unconstrained<Sleep>>>;

fn poll_within<F: Future + Unpin>(
    timer: &mut Option<Timer>,
    limit: Duration,
    future: &mut F,
    cx: &mut Context<'_>,
) -> Poll<Option<F::Output>> {
    if let Poll::Ready(output) = future.poll_unpin(cx) {
        return Poll::Ready(Some(output));
    }
    timer.get_or_insert_with(|| Box::pin(unconstrained(sleep(limit)))).poll_unpin(cx).map(|()| None)
}

/// Pauses that double up to a ceiling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub(crate) fn new(first: Duration, ceiling: Duration) -> Self {
        Self { next: first.min(ceiling), ceiling }
    }

    pub(crate) fn next(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.ceiling);
        pause
    }

    pub(crate) async fn pause(&mut self) {
        sleep(self.next()).await;
    }
}

/// Between half of `pause` and all of it, so that calls that failed together are not retried together.
pub(crate) fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// The present by this process's clock, in milliseconds since the Unix epoch. It decides nothing.
pub(crate) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// The last second of the year 9999, past which RFC 3339 has no spelling.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

/// The time that is `millis` after the Unix epoch.
pub(crate) fn time_of(millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis).min(LAST_DATE)
}

/// A time as answers and operator routes write it.
pub(crate) fn rfc3339(time: SystemTime) -> String {
    let time = time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LAST_DATE);
    humantime::format_rfc3339_millis(time).to_string()
}

/// Rounded up, because others must never think a lease or a retention shorter than it is.
pub(crate) fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
