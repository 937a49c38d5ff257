//! How a handler with a given response has ended, by the layer's settings.

use std::sync::Arc;

use http::{HeaderMap, response::Parts};

use super::protocol::Status;
use crate::engine::{Effect, Ending};

type Custom = dyn Fn(&Parts, Option<&HeaderMap>) -> Option<Effect> + Send + Sync;

/// In a response's extensions: this crate answered in a handler's place. Whatever the status, that is a
/// refusal. Unlike a stated [`Effect`], it does not speak for work that was begun before.
#[derive(Clone, Copy)]
pub(super) struct NotRun;

#[derive(Clone, Default)]
pub(super) struct Classifier {
    pub(super) custom: Option<Arc<Custom>>,
    pub(super) server_errors_have_no_effect: bool,
}

impl Classifier {
    pub(super) fn ending(
        &self,
        status: Status,
        head: &Parts,
        trailers: Option<&HeaderMap>,
    ) -> Ending {
        let inferred = if head.extensions.get::<NotRun>().is_some() {
            Effect::Refused
        } else if let Some(effect) = self.custom.as_ref().and_then(|custom| custom(head, trailers))
        {
            effect
        } else if status.is_server_error && self.server_errors_have_no_effect {
            Effect::None
        } else {
            status.effect
        };
        Ending {
            exit: status.exit,
            stated: head.extensions.get().copied(),
            inferred,
            is_whole: true,
        }
    }
}
