//! The audit trail: one structured event for each change by an operator and each answer of a reconciler.

use crate::{
    model::resolution::Actor,
    store::{RecordId, StoreError, Written},
};

/// The `tracing` target of the events, by which a subscriber can send them somewhere of their own.
const TARGET: &str = "tower_idempotency::audit";

/// It is emitted when it is dropped, so that a call which fails or is cancelled is in the trail too.
pub(crate) struct Event<'a> {
    pub(crate) actor: Actor<'a>,
    pub(crate) reason: Option<&'a str>,
    pub(crate) action: &'static str,
    pub(crate) namespace: &'a str,
    pub(crate) scope: Option<&'a str>,
    pub(crate) key: Option<&'a str>,
    pub(crate) step: Option<&'a str>,
    pub(crate) impact: Impact,
}

/// What an action did to the store.
#[derive(Clone, Copy)]
pub(crate) enum Impact {
    Written,
    /// There was nothing to write, or someone else had changed the record first.
    Unchanged,
    /// The store failed, and may have taken the write.
    Unconfirmed,
}

impl<'a> Event<'a> {
    /// An action on the record `id`, which has changed nothing so far.
    pub(crate) fn on(id: &'a RecordId, actor: Actor<'a>, action: &'static str) -> Self {
        let mut event = Self::across(id.namespace(), actor, action);
        (event.scope, event.key) = (Some(id.scope()), Some(id.key()));
        event
    }

    /// An action on many records.
    pub(crate) fn across(namespace: &'a str, actor: Actor<'a>, action: &'static str) -> Self {
        let (reason, scope, key, step) = Default::default();
        Self { actor, reason, action, namespace, scope, key, step, impact: Impact::Unchanged }
    }

    /// Makes the action's write, and notes what became of it.
    pub(crate) async fn watch(
        &mut self,
        write: impl Future<Output = Result<Written, StoreError>>,
    ) -> Result<Written, StoreError> {
        self.impact = Impact::Unconfirmed;
        let written = write.await?;
        let is_applied = matches!(written, Written::Applied);
        self.impact = if is_applied { Impact::Written } else { Impact::Unchanged };
        Ok(written)
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        let Self { actor, reason, action, namespace, scope, key, step, impact } = *self;
        let result = match impact {
            Impact::Written => "written",
            Impact::Unchanged => "unchanged",
            Impact::Unconfirmed => "unconfirmed",
        };
        // As a string, which subscribers quote and escape. They print a `Display` as it is.
        let actor = actor.to_string();
        tracing::info!(target: TARGET, action, actor, reason, namespace, scope, key, step, result);
    }
}
