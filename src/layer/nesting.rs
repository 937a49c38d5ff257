//! A request that a layer further out has already claimed.

use std::sync::Arc;

use super::config::Config;
use crate::{
    engine::{self, Attempt},
    rejection::Rejection,
    store::RecordId,
};

impl Config {
    /// Whether a claim further out is on the very record that this layer would claim. The request
    /// then passes through. Otherwise this layer claims its own.
    pub(super) async fn is_claimed_outside(
        self: &Arc<Self>,
        id: &RecordId,
        innermost: &Attempt,
    ) -> Result<bool, Rejection> {
        for outer in innermost.with_outer_ones().filter(|attempt| attempt.is_running()) {
            // The outer layer replays before this one is asked, so its scope is the one that counts.
            if outer.scope() != id.scope() {
                return Err(engine::misconfigured(
                    "two idempotency layers around this route give its request different scopes, so \
                     the outer one could replay a response across the inner one's scopes",
                ));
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
