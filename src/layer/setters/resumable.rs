//! The layer's setters for handlers that have steps.

use std::{sync::Arc, time::Duration};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use crate::{
    layer::{IdempotencyLayer, KeepRequests, KeptBody, finisher::Resender},
    store::Store,
};

/// Steps, and finishing without the client.
impl<S: Store> IdempotencyLayer<S> {
    /// Promises that **every effect of every handler inside is in a [step](crate::Steps)**.
    ///
    /// A crash, a panic, a timeout or a 5xx then leaves an operation interrupted, and not unknown: a
    /// retry enters the handler again, and finished steps do not run. An effect outside a step would be
    /// repeated.
    ///
    /// Steps need a key, so this also [requires](Self::require_key) one. It takes the place of
    /// transactional mode, if that was set.
    pub fn resumable(self) -> Self {
        self.with_engine(self.engine().clone().resumable()).require_key()
    }

    /// How many steps one operation may have, and how large they may be. See
    /// [`Engine::journal_limits`](crate::Engine::journal_limits).
    #[track_caller]
    pub fn journal_limits(self, steps: usize, bytes: usize) -> Self {
        self.with_engine(self.engine().clone().journal_limits(steps, bytes))
    }

    /// Keeps each request of a resumable layer until its operation ends, for the
    /// [`finisher`](Self::finisher).
    pub fn keep_requests(self, keep: KeepRequests) -> Self {
        self.configure(|config| config.keep = Some(Arc::new(keep)))
    }

    /// Looks for interrupted operations every `interval`, for ever, and sends their kept requests to
    /// `app` again. Spawn it, on one replica or on all. It may be dropped at any point.
    ///
    /// `app` is the router with this layer and its full paths, but without the authentication around it:
    /// the requests have no credentials, and get their identity from [`KeepRequests::caller`]. It gets
    /// every kept request of the layer's namespace, so services that share a store need a namespace each.
    /// Leave any other idempotency layer out of `app`, also one that only observes.
    ///
    /// ```
    /// use axum::{Router, routing::post};
    /// use std::time::Duration;
    /// use tower_idempotency::{IdempotencyLayer, KeepRequests, MemoryStore, Scope};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// # async fn checkout() {}
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"))
    ///     .resumable()
    ///     .keep_requests(KeepRequests::new());
    /// let app: Router = Router::new().route("/orders", post(checkout).layer(layer.clone()));
    /// tokio::spawn(layer.finisher(app.clone(), Duration::from_secs(1)));
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the layer is not [`resumable`](Self::resumable), does not [`keep_requests`](Self::keep_requests),
    /// or if `interval` is zero.
    #[track_caller]
    pub fn finisher<App, B>(
        &self,
        app: App,
        interval: Duration,
    ) -> impl Future<Output = ()> + Send + use<S, App, B>
    where
        App: Service<Request<KeptBody>, Response = Response<B>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Body<Data: Send> + Send + 'static,
    {
        let keep = self.config.keep.clone().filter(|_| self.engine().settings().is_resumable());
        let keep =
            keep.expect("a finisher needs a layer with `resumable()` and `keep_requests(..)`");
        let max_tries = keep.max_tries;
        self.engine().finisher(Resender { app, keep }, interval, max_tries)
    }
}
