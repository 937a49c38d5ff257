//! Drives one operation to its end, as its client and the world around it would.

use std::{
    fmt::Display,
    future::poll_fn,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    events::Kind,
    points::Crash,
    store::{Controls, TestStore},
};
use crate::{
    BoxError, Code, Rejection, Store,
    headers::{IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    model::signal::LONGEST_WAIT,
};

const MAX_TRIES: usize = 10;

/// A try that ends in a wait has not failed. This only stops a handler that waits for ever.
const MAX_WAITS: usize = 256;

/// Longer than any lease, quiet period, cool-down or wait.
const BETWEEN_TRIES: Duration = LONGEST_WAIT.saturating_add(Duration::from_secs(1));

/// One run of a test under [`crash_at_every_point`](super::crash_at_every_point), with at most one crash.
#[derive(Clone, Debug)]
pub struct Run(pub(super) Arc<Controls>);

impl Run {
    /// Wraps the store that the application is to use. Its records must be new in each run, so use an
    /// empty store or a new key.
    pub fn store<S: Store>(&self, store: S) -> TestStore<S> {
        TestStore::under(self.0.clone(), store)
    }

    /// Sends `request` until its operation has ended, and gives the last response. It is sent again after
    /// the crash, after a 5xx that was not stored, after an interim response, and when the layer says to retry.
    ///
    /// # Panics
    ///
    /// As [`retry`](Self::retry) does.
    pub async fn send<App, In, Out>(&self, mut app: App, request: Request<In>) -> Response<Bytes>
    where
        App: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>>,
        In: Clone,
        Out: Body<Error: Into<BoxError>>,
    {
        self.retry(async || -> Result<_, BoxError> {
            poll_fn(|cx| app.poll_ready(cx)).await.map_err(Into::into)?;
            let (head, body) = app.call(request.clone()).await.map_err(Into::into)?.into_parts();
            let body = read(body).await.map_err(Into::into)?;
            let is_final = match head.extensions.get::<Rejection>() {
                _ if head.headers.contains_key(IDEMPOTENCY_STATE) => false,
                Some(it) => it.retry_after().is_none() && it.code() != Code::ReconcileRequired,
                None if head.headers.contains_key(IDEMPOTENT_REPLAYED) => true,
                None => !head.status.is_server_error(),
            };
            match is_final {
                true => Ok(Response::from_parts(head, body)),
                false => Err(format!("{} {}", head.status, String::from_utf8_lossy(&body)).into()),
            }
        })
        .await
    }

    /// Calls `operation` until it gives `Ok` and leaves no record unsettled. Use it for a job, a gRPC client,
    /// or a client with rules of its own. Between tries, a waiting operation gets its next
    /// [signal](Self::signal). Otherwise every lease, quiet period, cool-down and deadline passes.
    ///
    /// # Panics
    ///
    /// If ten tries are not enough, as when the operation waits for an operator, or if the effects
    /// given to [`did`](Self::did) do not balance.
    pub async fn retry<T, E: Display>(
        &self,
        mut operation: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let Controls { points, clock, events, effects, .. } = &*self.0;
        let (mut tries, mut waits, mut last) = (0, 0, String::new());
        while tries < MAX_TRIES && waits < MAX_WAITS {
            points.begin_try();
            let result = AssertUnwindSafe(operation()).catch_unwind().await;
            let has_lived = points.end_try();
            // A try that has seen its operation end is still true after an event that comes now.
            let unsettled = points.an_unsettled_id();
            let was_waiting = points.is_waiting();
            let mut has_heard = self.0.deliver_due().await;
            self.0.raise_events_panic();
            match (result, has_lived) {
                (Err(panic), _) if !panic.is::<Crash>() => resume_unwind(panic),
                (Ok(Ok(value)), true) => match (unsettled, effects.fault(points.is_undone())) {
                    (Some(id), _) => last = left_unsettled(id.key()),
                    (None, Some(fault)) => panic!("{fault}"),
                    (None, None) => return value,
                },
                (Ok(Err(error)), true) => last = format!("gave: {error}"),
                // Nobody hears from a process that has crashed.
                _ => {}
            }
            *(if was_waiting { &mut waits } else { &mut tries }) += 1;
            if was_waiting
                && !has_heard
                && let Some(signal) = events.next_signal()
            {
                self.0.deliver(signal).await;
                has_heard = true;
            }
            if !(was_waiting && has_heard) {
                clock.skip(BETWEEN_TRIES);
            }
        }
        panic!("the operation had not ended after {} tries. The last one {last}", tries + waits);
    }

    /// Gives the operation a signal, which `send` sends as its provider would: to the webhook, or with
    /// [`Engine::signal`](crate::Engine::signal). Call this before [`send`](Self::send).
    ///
    /// Signals come in the order of these calls, one each time that the operation waits. In further runs,
    /// this one comes at every point, twice, and never. So it may be early or too late, and the test's
    /// assertions must hold for a timeout too. Nothing crashes while `send` runs.
    pub fn signal<Fut>(&self, send: impl FnOnce() -> Fut + Clone + Send + 'static)
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.0.events.add(Kind::Signal, Box::new(move || send.clone()().boxed()));
    }

    /// Adds runs in which `cancel` is called at every point, once and twice. It may be too late, and for a
    /// handler without steps it may be told to come back. Call this before [`send`](Self::send).
    pub fn cancel<Fut>(&self, cancel: impl FnOnce() -> Fut + Clone + Send + 'static)
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.0.events.add(Kind::Cancel, Box::new(move || cancel.clone()().boxed()));
    }

    /// Notes that an effect has happened. Call it from a fake, unless that takes the call for a repeat.
    ///
    /// The run fails if one name has two effects, or if the operation ends undone or cancelled and an
    /// effect has not been [taken back](Self::undid).
    pub fn did(&self, effect: &str) {
        self.0.effects.did(effect);
    }

    /// Notes that `effect` has been taken back, as a refund does with `"charge"`. The run fails if that
    /// happens twice, or to an effect that never happened.
    pub fn undid(&self, effect: &str) {
        self.0.effects.undid(effect);
    }

    /// Adds a point to crash at. Call it from a fake, between two effects of one step, with no lock held.
    pub fn point(&self, name: &str) {
        self.0.points.pass(format!("named {name:?}")).unwrap_or_else(|crash| crash.unwind());
    }
}

fn left_unsettled(key: &str) -> String {
    format!(
        "was answered, but left the key {key:?} interrupted or unknown. Once a step may have begun, a \
         refusal ends the operation only if it is marked `Effect::Committed`."
    )
}

async fn read<B: Body>(body: B) -> Result<Bytes, B::Error> {
    let (mut body, mut bytes) = (pin!(body), Vec::new());
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        if let Ok(data) = frame?.into_data() {
            bytes.put(data);
        }
    }
    Ok(bytes.into())
}
