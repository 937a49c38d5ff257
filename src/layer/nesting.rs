//! A request that a layer further out has already claimed.

use std::sync::Arc;

use http::request::Parts;

use super::config::Config;
use crate::{
    engine::{self, Admitted, Attempt, Mode, Operation, Work},
    rejection::{Code, Rejection},
    store::RecordId,
};

/// Whether an attempt further out holds `id` by a transaction, whose claim no read can see.
pub(super) fn is_held_by_a_transaction(id: &RecordId, head: &Parts) -> bool {
    let attempts = head.extensions.get().into_iter().flat_map(Attempt::with_outer_ones);
    attempts
        .filter(holds_a_key)
        .any(|outer| outer.mode() == Mode::Transactional && outer.id() == id)
}

fn holds_a_key(attempt: &&Attempt) -> bool {
    attempt.is_running() && !attempt.is_dry_run()
}

impl Config {
    /// Whether a claim further out is on the very record that this layer would claim. The request
    /// then passes through. Otherwise this layer claims its own.
    pub(super) async fn is_claimed_outside(
        self: &Arc<Self>,
        id: &RecordId,
        head: &Parts,
        innermost: &Attempt,
    ) -> Result<bool, Rejection> {
        for outer in innermost.with_outer_ones().filter(holds_a_key) {
            if let Some(leak) = self.leak_through(outer, id, head) {
                return Err(engine::misconfigured(leak));
            }
            if outer.id() == id && self.engine.has_record_of(outer).await? {
                return match self.setting_overridden_by(outer) {
                    None => Ok(true),
                    Some(setting) => Err(engine::misconfigured(format_args!(
                        "an idempotency layer further out has claimed this route's key, so the \
                         {setting} of the route's own layer would be ignored"
                    ))),
                };
            }
        }
        Ok(false)
    }

    /// Admits an operation whose id [`is_held_by_a_transaction`].
    ///
    /// A key that is in flight without a record is locked, so that transaction is in this layer's own
    /// table, and every retry would be turned back in the same way.
    pub(super) async fn admit_inside_a_transaction<W: Work>(
        &self,
        operation: Operation<'_>,
        work: W,
    ) -> Result<Admitted<W::Output>, Rejection> {
        let id = operation.id.clone();
        let in_flight = match self.engine.admit(operation, work).await {
            Err(rejection) if rejection.code() == Code::InFlight => rejection,
            admitted => return admitted,
        };
        if self.engine.has_record(&id).await? {
            return Err(in_flight);
        }
        Err(engine::misconfigured(
            "a transactional idempotency layer further out has locked this route's key in the same \
             table; make the route's own layer from a clone of that one",
        ))
    }

    /// The outer layer stores the response too, and replays it before this one is asked. So it must keep
    /// the response from everyone that this layer would.
    fn leak_through(&self, outer: &Attempt, id: &RecordId, head: &Parts) -> Option<&'static str> {
        let is_bound_alike = match self.caller_of(outer.id(), head) {
            Ok(own) => own.is_none() || own == outer.caller(),
            // Only the finisher's request gets past a layer that binds callers without having one.
            Err(_) => outer.layer::<Self>().is_some_and(|outer| outer.caller.is_some()),
        };
        if outer.scope() != id.scope() {
            Some(
                "two idempotency layers around this route give its request different scopes, so the \
                 outer one could replay a response across the inner one's scopes",
            )
        } else if !is_bound_alike {
            Some(
                "an idempotency layer further out does not bind keys to callers as the route's own \
                 layer does, so it could replay one caller's response to another",
            )
        } else {
            self.engine.hides_more_than(outer).then_some(
                "an idempotency layer further out lacks the keys that the route's own layer has, so \
                 its record would show what that layer seals",
            )
        }
    }

    /// A setting of this layer that safety depends on, and that `outer` does not honour.
    fn setting_overridden_by(self: &Arc<Self>, outer: &Attempt) -> Option<&'static str> {
        let of_the_layer = outer.layer::<Self>().and_then(|outer| {
            if self.fingerprinter.settings() != outer.fingerprinter.settings()
                && self.has_content_settings()
            {
                Some("content settings")
            } else {
                (!self.classifier.is_honoured_by(&outer.classifier)).then_some("outcome settings")
            }
        });
        of_the_layer.or_else(|| self.engine.setting_overridden_by(outer))
    }

    fn has_content_settings(&self) -> bool {
        self.fingerprinter.settings() != crate::fingerprint::Fingerprinter::new().settings()
    }
}
