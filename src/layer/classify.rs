//! How a handler with a given response has ended, by the layer's settings.

use std::sync::Arc;

use http::{Extensions, HeaderMap, response::Parts};

use super::protocol::Status;
use crate::{
    engine::{Attempt, AttemptId, Effect, Ending, Exit},
    headers::IDEMPOTENCY_ERROR,
};

type Custom = dyn Fn(&Parts, Option<&HeaderMap>) -> Option<Effect> + Send + Sync;

/// In a response's extensions: which request this crate, or a handler behind it, has spoken for.
///
/// A handler may have an effect, then call another protected service, and return that service's
/// response. Whatever that response says about effects, it says about the other request alone.
#[derive(Clone, Copy)]
pub(super) struct SpokeFor {
    /// The attempt that the request was a part of when it arrived.
    attempt: Option<AttemptId>,
    /// The [`Effect`] in the response at that time.
    stated: Option<Effect>,
    /// Whether this crate answered in the handler's place.
    did_not_run: bool,
}

impl SpokeFor {
    /// Labels a response that this crate has made, to a request that was a part of `attempt`.
    pub(super) fn label(
        response: &mut Extensions,
        attempt: Option<AttemptId>,
        stated: Option<Effect>,
    ) {
        if let Some(effect) = stated {
            response.insert(effect);
        }
        response.insert(Self { attempt, stated, did_not_run: stated.is_none() });
    }

    /// Labels a stated effect on its way out of a layer that has claimed nothing, as for a request
    /// without a key. A label from further in stays.
    #[inline]
    pub(super) fn label_passing(response: &mut Extensions, attempt: Option<AttemptId>) {
        if let stated @ Some(_) = response.get::<Effect>().copied()
            && response.get::<Self>().is_none_or(|label| label.stated != stated)
        {
            Self::label(response, attempt, stated);
        }
    }
}

/// What a response's extensions and headers say about the effect of one attempt.
#[derive(Clone, Copy)]
pub(super) enum Statement {
    Nothing,
    Stated(Effect),
    /// The handler was never called. Unlike a stated effect, this does not cover work begun before.
    NotRun,
    /// The response is another request's, and that request was rejected or stated its effect.
    AboutAnother,
}

impl Statement {
    /// Reads what `response` says about `attempt`, and relabels it for the attempt further out.
    pub(super) fn take(response: &mut Parts, attempt: &Attempt) -> Self {
        let stated = response.extensions.get::<Effect>().copied();
        let label = response.extensions.get::<SpokeFor>().copied();
        let statement = match (label, stated) {
            (Some(label), _)
                if label.attempt != Some(attempt.attempt_id()) && label.stated == stated =>
            {
                return Self::AboutAnother;
            }
            (_, Some(effect)) => Self::Stated(effect),
            (Some(SpokeFor { did_not_run: true, .. }), None) => Self::NotRun,
            // A rejection that has come over the network has only its header.
            _ if response.headers.contains_key(IDEMPOTENCY_ERROR) => return Self::AboutAnother,
            _ => return Self::Nothing,
        };
        SpokeFor::label(&mut response.extensions, attempt.outer().map(Attempt::attempt_id), stated);
        statement
    }

    pub(super) fn effect(self) -> Option<Effect> {
        if let Self::Stated(effect) = self { Some(effect) } else { None }
    }
}

#[derive(Clone, Default)]
pub(super) struct Classifier {
    pub(super) custom: Option<Arc<Custom>>,
    pub(super) server_errors_have_no_effect: bool,
}

impl Classifier {
    pub(super) fn ending(
        &self,
        statement: Statement,
        status: Status,
        head: &Parts,
        trailers: Option<&HeaderMap>,
    ) -> Ending {
        let ending = Ending { stated: statement.effect(), ..Ending::without_status(status.exit) };
        let inferred = match statement {
            Statement::NotRun => Effect::Refused,
            Statement::AboutAnother => {
                let is_success = status.exit == Exit::Success && status.effect == Effect::Committed;
                let says_otherwise =
                    head.extensions.get().is_some_and(|&it: &Effect| it != Effect::Committed);
                if is_success && !says_otherwise { Effect::Committed } else { Effect::Unknown }
            }
            _ => match self.custom.as_ref().and_then(|custom| custom(head, trailers)) {
                Some(inferred) => return Ending { inferred, is_classified: true, ..ending },
                None if status.is_server_error && self.server_errors_have_no_effect => Effect::None,
                None => status.effect,
            },
        };
        Ending { inferred, ..ending }
    }

    /// Whether `outer`, judging in this one's place, frees no key that this one would keep.
    pub(super) fn is_honoured_by(&self, outer: &Self) -> bool {
        let has_the_same_custom = match (&self.custom, &outer.custom) {
            (Some(own), Some(outer)) => Arc::ptr_eq(own, outer),
            (own, outer) => own.is_none() && outer.is_none(),
        };
        has_the_same_custom
            && (self.server_errors_have_no_effect || !outer.server_errors_have_no_effect)
    }
}
