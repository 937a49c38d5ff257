//! A request that a layer further out has already claimed.

use std::sync::Arc;

use http::request::Parts;

use super::config::Config;
use crate::{
    engine::{self, Admitted, Attempt, Engine, Mode, Operation, Work},
    fingerprint::Fingerprinter,
    rejection::{Code, Rejection},
    store::RecordId,
};

/// Whether `innermost` or an attempt around it holds `id` by a transaction, whose claim no read can see.
pub(crate) fn is_locked_by(innermost: &Attempt, id: &RecordId) -> bool {
    claims(innermost).any(|outer| outer.mode() == Mode::Transactional && outer.id() == id)
}

/// Whether `innermost` or an attempt around it holds `id`, in any mode.
pub(crate) fn is_held_by(innermost: &Attempt, id: &RecordId) -> bool {
    claims(innermost).any(|outer| outer.id() == id)
}

/// Whether `innermost` or an attempt around it holds any key.
pub(crate) fn holds_a_key(innermost: &Attempt) -> bool {
    claims(innermost).next().is_some()
}

/// The attempts that hold a key, from `innermost` outwards.
fn claims(innermost: &Attempt) -> impl Iterator<Item = &Attempt> {
    innermost.with_outer_ones().filter(|attempt| attempt.is_running() && !attempt.is_dry_run())
}

/// Whether a claim further out is on the very record that this layer would claim. The request
/// then passes through. Otherwise this layer claims its own.
pub(crate) async fn is_claimed_outside(
    config: &Config,
    id: &RecordId,
    head: &Parts,
    innermost: &Attempt,
) -> Result<bool, Rejection> {
    for outer in claims(innermost) {
        if let Some(leak) = leak_through(config, outer, id, head) {
            return Err(engine::misconfigured(leak));
        }
        if outer.id() == id && config.engine.has_record_of(outer).await? {
            return match setting_overridden_by(config, outer) {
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

/// Admits an operation whose id [`is_locked_by`] an outer attempt.
///
/// A key that is in flight without a record is locked, so that transaction is in this layer's own
/// table, and every retry would be turned back in the same way.
pub(crate) async fn admit_inside_a_transaction<W: Work>(
    engine: &Engine,
    operation: Operation<'_>,
    work: W,
) -> Result<Admitted<W::Output>, Rejection> {
    let id = operation.id.clone();
    let in_flight = match engine.admit(operation, work).await {
        Err(rejection) if rejection.code() == Code::InFlight => rejection,
        admitted => return admitted,
    };
    if engine.has_record(&id).await? {
        return Err(in_flight);
    }
    Err(engine::misconfigured(
        "a transactional idempotency layer further out has locked this route's key in the same \
             table; make the route's own layer from a clone of that one",
    ))
}

/// The outer layer stores the response too, and replays it before this one is asked. So it must keep
/// the response from everyone that this layer would.
fn leak_through(
    config: &Config,
    outer: &Attempt,
    id: &RecordId,
    head: &Parts,
) -> Option<&'static str> {
    let is_bound_alike = match config.caller_of(outer.id(), head) {
        Ok(own) => own.is_none() || own == outer.caller(),
        // Only the finisher's request gets past a layer that binds callers without having one.
        Err(_) => outer.layer::<Config>().is_some_and(|outer| outer.caller.is_some()),
    };
    let binds_nobody = |outer: &Config| outer.caller.is_none() && !outer.binds_credentials();
    let is_bound_alike =
        is_bound_alike && !(config.binds_credentials() && outer.layer().is_some_and(binds_nobody));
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
    } else if !config.stores_cookies && outer.layer::<Config>().is_some_and(|it| it.stores_cookies)
    {
        Some(
            "an idempotency layer further out has store_cookies, so its record would hold credentials \
             that the route's own layer leaves out",
        )
    } else {
        config.engine.hides_more_than(outer).then_some(
            "an idempotency layer further out lacks the keys that the route's own layer has, so \
                 its record would show what that layer seals",
        )
    }
}

/// A setting of this layer that would be lost under the claim of `outer`.
fn setting_overridden_by(config: &Config, outer: &Attempt) -> Option<&'static str> {
    let of_the_layer = outer.layer::<Config>().and_then(|outer| layer_setting_lost(config, outer));
    config.engine.setting_overridden_by(outer).or(of_the_layer)
}

fn layer_setting_lost(inner: &Config, outer: &Config) -> Option<&'static str> {
    // Every field is named, so that a new setting does not compile until it has its place here.
    let Config {
        fingerprinter,
        classifier,
        keep,
        respond_async,
        records_streams,
        max_upload_size,
        stores_cookies,
        replay_hook,
        // The engine compares its own, and `leak_through` who is answered.
        engine: _,
        scope: _,
        caller: _,
        slow_hash: _,
        // The inner layer has acted on these before it lets a request pass.
        key_source: _,
        requires_key: _,
        observed: _,
        streams: _,
        // The outer layer's limits and wording apply, and change no outcome.
        read_timeout: _,
        request_id_header: _,
        renderer: _,
    } = inner;
    let content = fingerprinter.settings();
    let settings = [
        (
            "content settings",
            content == outer.fingerprinter.settings() || content == Fingerprinter::new().settings(),
        ),
        ("outcome settings", classifier.is_honoured_by(&outer.classifier)),
        ("keep_requests", is_covered(keep, &outer.keep, |own, outer| own.is_covered_by(outer))),
        ("respond_async", is_covered(respond_async, &outer.respond_async, PartialEq::eq)),
        ("stream_uploads", is_covered(max_upload_size, &outer.max_upload_size, u64::ge)),
        ("rewrite_replay", is_covered(replay_hook, &outer.replay_hook, Arc::ptr_eq)),
        ("record_streams", !records_streams || outer.records_streams),
        ("store_cookies", !stores_cookies || outer.stores_cookies),
    ];
    settings.into_iter().find_map(|(name, is_honoured)| (!is_honoured).then_some(name))
}

/// Whether a setting is off, or the outer layer has one that does its work.
fn is_covered<T>(own: &Option<T>, outer: &Option<T>, covers: impl Fn(&T, &T) -> bool) -> bool {
    own.as_ref().is_none_or(|own| outer.as_ref().is_some_and(|outer| covers(own, outer)))
}
