//! Notices a handler that has awaited something without ever being suspended.
//!
//! A thread that is woken for a write may finish it before the handler first asks, so that the await is
//! ready at once. It still costs a unit of tokio's cooperative budget, as every channel, lock and task does.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, StatusCode};
use tokio::task::coop::{has_budget_remaining, poll_proceed};

use crate::{engine::Hint, layer::protocol::http::classify};

/// Awaits `handler`, and says whether its last poll awaited something and then refused the request.
pub(super) fn refuses_after_await<B, E>(
    mut handler: Pin<&mut impl Future<Output = Result<Response<B>, E>>>,
) -> impl Future<Output = (Result<Response<B>, E>, bool)> {
    poll_fn(move |cx| {
        // This takes a unit, and puts the budget back to where it is now when it is dropped.
        let restore = ready!(poll_proceed(cx));
        let polled = handler.as_mut().poll(cx);
        if !matches!(&polled, Poll::Ready(Ok(response)) if is_a_handlers_refusal(response.status()))
        {
            restore.made_progress();
            return polled.map(|output| (output, false));
        }
        let after = budget_left(cx);
        drop(restore);
        polled.map(|output| (output, budget_left(cx) > after + 1))
    })
}

/// A token check or a limiter may take a lock, and its refusal must still block nothing.
fn is_a_handlers_refusal(status: StatusCode) -> bool {
    classify(status).hint == Hint::Refusal && !matches!(status.as_u16(), 401 | 403 | 407)
}

/// tokio does not tell, so this spends the budget and then puts it back.
fn budget_left(cx: &mut Context<'_>) -> usize {
    let mut take = || match has_budget_remaining().then(|| poll_proceed(cx)) {
        Some(Poll::Ready(unit)) => Some(unit),
        _ => None,
    };
    let Some(_restore) = take() else { return 0 };
    // An unconstrained task has no end to its budget.
    1 + std::iter::from_fn(take).take(u8::MAX.into()).map(|unit| unit.made_progress()).count()
}
