//! The engine's setters, offered on the layer.

use std::time::Duration;

use crate::{
    engine::{Engine, Reconciler},
    layer::IdempotencyLayer,
    store::Store,
};

/// Leases, retention and reconciling. [`Engine`] has each one's default and details.
impl<S: Store> IdempotencyLayer<S> {
    /// Separates environments that share a store. See [`Engine::namespace`].
    #[track_caller]
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        self.with_engine(self.engine().clone().namespace(namespace))
    }

    /// How long a key stays in flight after its owner was last heard from. See [`Engine::lease`].
    #[track_caller]
    pub fn lease(self, lease: Duration) -> Self {
        self.with_engine(self.engine().clone().lease(lease))
    }

    /// How long a settled record is kept. See [`Engine::retention`].
    #[track_caller]
    pub fn retention(self, retention: impl Into<Option<Duration>>) -> Self {
        self.with_engine(self.engine().clone().retention(retention))
    }

    /// How long a duplicate waits for the in-flight result. See [`Engine::wait`].
    #[track_caller]
    pub fn wait(self, wait: Duration) -> Self {
        self.with_engine(self.engine().clone().wait(wait))
    }

    /// Brakes a key that keeps failing. See [`Engine::failure_limit`].
    #[track_caller]
    pub fn failure_limit(self, failures: u32, cool_down: Duration) -> Self {
        self.with_engine(self.engine().clone().failure_limit(failures, cool_down))
    }

    /// Brakes a scope that keeps failing. See [`Engine::budget`].
    #[track_caller]
    pub fn budget(self, attempts: u32, window: Duration) -> Self {
        self.with_engine(self.engine().clone().budget(attempts, window))
    }

    /// How long a handler may run. See [`Engine::run_timeout`].
    #[track_caller]
    pub fn run_timeout(self, timeout: Duration) -> Self {
        self.with_engine(self.engine().clone().run_timeout(timeout))
    }

    /// How long one store call may take. See [`Engine::store_timeout`].
    #[track_caller]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        self.with_engine(self.engine().clone().store_timeout(timeout))
    }

    /// How many operations may run or wait at once. See [`Engine::max_operations`].
    #[track_caller]
    pub fn max_operations(self, operations: usize) -> Self {
        self.with_engine(self.engine().clone().max_operations(operations))
    }

    /// How many bytes of requests and responses may be in memory. See [`Engine::max_buffered_bytes`].
    #[track_caller]
    pub fn max_buffered_bytes(self, bytes: usize) -> Self {
        self.with_engine(self.engine().clone().max_buffered_bytes(bytes))
    }

    /// The largest response body that is stored. See [`Engine::max_response_size`].
    #[track_caller]
    pub fn max_response_size(self, bytes: usize) -> Self {
        self.with_engine(self.engine().clone().max_response_size(bytes))
    }

    /// Installs what finds out whether an unknown effect happened. See [`Engine::reconciler`].
    #[track_caller]
    pub fn reconciler(
        self,
        name: impl Into<String>,
        quiet_period: Duration,
        reconciler: impl Reconciler,
    ) -> Self {
        self.with_engine(self.engine().clone().reconciler(name, quiet_period, reconciler))
    }

    /// How long the reconciler may take over one record. See [`Engine::reconciler_timeout`].
    #[track_caller]
    pub fn reconciler_timeout(self, timeout: Duration) -> Self {
        self.with_engine(self.engine().clone().reconciler_timeout(timeout))
    }

    pub(super) fn with_engine(&self, engine: Engine) -> Self {
        self.clone().configure(|config| config.engine = engine)
    }
}

/// Settings that keep records from whoever can read the store.
#[cfg(feature = "sealing")]
impl<S: Store> IdempotencyLayer<S> {
    /// Encrypts each record. See [`Engine::seal`].
    pub fn seal(self, keys: crate::KeyRing) -> Self {
        self.with_engine(self.engine().clone().seal(keys))
    }

    /// Keeps content from being guessed from its fingerprint. See [`Engine::keyed_fingerprints`].
    pub fn keyed_fingerprints(self, keys: crate::KeyRing) -> Self {
        self.with_engine(self.engine().clone().keyed_fingerprints(keys))
    }

    /// Has a conflict name the fields that differ. See [`Engine::name_differing_fields`].
    #[track_caller]
    pub fn name_differing_fields(self, limit: usize) -> Self {
        self.with_engine(self.engine().clone().name_differing_fields(limit))
    }
}

impl<S: crate::store::TransactionalStore> IdempotencyLayer<S> {
    /// Lends each handler the [transaction](crate::SharedTransaction) that holds its record, so that both
    /// commit or neither does, and no crash leaves an outcome unknown.
    ///
    /// **This covers effects in that database only.** After a crash the request simply runs again.
    /// It takes the place of [`resumable`](Self::resumable), if that was set.
    pub fn transactional(self) -> Self {
        self.with_engine(self.engine().clone().share_transactions(self.store.clone()))
    }
}
