//! How a handler with a given response has ended, by the layer's settings.

use std::sync::Arc;

use http::{Extensions, HeaderMap, HeaderName, response::Parts};

use crate::{
    engine::{Attempt, AttemptId, Effect, Ending, Exit, Hint},
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENCY_STATE},
    layer::protocol::Status,
};

type Custom = dyn Fn(&Parts, Option<&HeaderMap>) -> Option<Effect> + Send + Sync;

/// In a response's extensions: which request this crate, or a handler behind it, has spoken for.
///
/// A handler may have an effect, then call another protected service, and return that service's
/// response. Whatever that response says about effects, it says about the other request alone.
#[derive(Clone, Copy)]
pub(crate) struct SpokeFor {
    /// The attempt that the request was a part of when it arrived.
    attempt: Option<AttemptId>,
    /// The [`Effect`] in the response at that time.
    stated: Option<Effect>,
    speaker: Speaker,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Speaker {
    /// The attempt's own handler, behind a layer that has claimed nothing.
    Handler,
    /// An extractor of this crate, which has kept the handler from running.
    #[cfg_attr(not(feature = "axum"), expect(dead_code))]
    Extractor,
    /// A layer further in, which has rejected the request or run it under a claim of its own.
    Layer,
}

impl SpokeFor {
    /// Labels the response to a request that was a part of `attempt`.
    pub(crate) fn label(
        response: &mut Extensions,
        speaker: Speaker,
        attempt: Option<AttemptId>,
        stated: Option<Effect>,
    ) {
        if let Some(effect) = stated {
            response.insert(effect);
        }
        response.insert(Self { attempt, stated, speaker });
    }

    /// Labels a stated effect on its way out of a layer that has claimed nothing, as for a request
    /// without a key. A label from further in stays.
    #[inline]
    pub(crate) fn label_passing(response: &mut Extensions, attempt: Option<AttemptId>) {
        if let stated @ Some(_) = response.get::<Effect>().copied()
            && response.get::<Self>().is_none_or(|label| label.stated != stated)
        {
            Self::label(response, Speaker::Handler, attempt, stated);
        }
    }
}

/// What a response's extensions and headers say about the effect of one attempt.
#[derive(Clone, Copy)]
pub(crate) enum Statement {
    Nothing,
    Stated(Effect, Speaker),
    /// The handler was never called. Unlike a stated effect, this does not cover work begun before.
    NotRun(Speaker),
    /// The response is another request's, and that request was rejected or stated its effect.
    AboutAnother,
}

impl Statement {
    /// Reads what `response` says about `attempt`, and relabels it for the attempt further out.
    pub(crate) fn take(response: &mut Parts, attempt: &Attempt) -> Self {
        let stated = response.extensions.get::<Effect>().copied();
        let label = response.extensions.get::<SpokeFor>().filter(|label| label.stated == stated);
        // A response has few headers, and comparing them costs less than hashing a name.
        let has = |name: HeaderName| response.headers.keys().any(|it| it == name);
        let statement = match (label, stated) {
            (Some(label), _) if label.attempt != Some(attempt.attempt_id()) => {
                return Self::AboutAnother;
            }
            (_, Some(effect)) => {
                Self::Stated(effect, label.map_or(Speaker::Handler, |it| it.speaker))
            }
            (Some(label), None) => Self::NotRun(label.speaker),
            // An interim response or a 202 is not the result of anything.
            _ if has(IDEMPOTENCY_STATE) => Self::NotRun(Speaker::Layer),
            // A rejection that has come over the network has only its header.
            _ if has(IDEMPOTENCY_ERROR) => return Self::AboutAnother,
            _ => return Self::Nothing,
        };
        let outer = attempt.outer().map(Attempt::attempt_id);
        SpokeFor::label(&mut response.extensions, Speaker::Layer, outer, stated);
        statement
    }

    /// An ending that has this statement and no status.
    pub(crate) fn ending(self, exit: Exit) -> Ending {
        let ending = Ending::without_status(exit);
        let Self::Stated(effect, speaker) = self else { return ending };
        Ending { stated: Some(effect), is_relayed: speaker == Speaker::Layer, ..ending }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Classifier {
    pub(crate) custom: Option<Arc<Custom>>,
    pub(crate) server_errors_have_no_effect: bool,
}

impl Classifier {
    pub(crate) fn ending(
        &self,
        statement: Statement,
        status: Status,
        head: &Parts,
        trailers: Option<&HeaderMap>,
    ) -> Ending {
        let hint = match statement {
            Statement::NotRun(Speaker::Extractor) => Hint::Known(Effect::Refused),
            // This attempt's handler may have charged before it passed its request on.
            Statement::NotRun(_) => Hint::ComeBack,
            Statement::AboutAnother => {
                let committed = Hint::Status(Effect::Committed);
                let is_success = status.exit == Exit::Success && status.hint == committed;
                let says_otherwise =
                    head.extensions.get().is_some_and(|&it: &Effect| it != Effect::Committed);
                if is_success && !says_otherwise {
                    committed
                } else {
                    Hint::Status(Effect::Unknown)
                }
            }
            _ => match self.custom.as_ref().and_then(|custom| custom(head, trailers)) {
                Some(effect) => Hint::Known(effect),
                None if status.is_server_error && self.server_errors_have_no_effect => {
                    Hint::Status(Effect::None)
                }
                None => status.hint,
            },
        };
        Ending { hint, is_inconclusive: status.is_inconclusive, ..statement.ending(status.exit) }
    }

    /// Whether `outer`, judging in this one's place, frees no key that this one would keep.
    pub(crate) fn is_honoured_by(&self, outer: &Self) -> bool {
        let has_the_same_custom = match (&self.custom, &outer.custom) {
            (Some(own), Some(outer)) => Arc::ptr_eq(own, outer),
            (own, outer) => own.is_none() && outer.is_none(),
        };
        has_the_same_custom
            && (self.server_errors_have_no_effect || !outer.server_errors_have_no_effect)
    }
}
